"""The paper's experiments: their plan, the report from made-up result files, and one tiny real unit."""

import json
import re
import shutil
import subprocess
import sys

import paper_report
import pytest
import reproduce
from fakes.commands import ROOT

import teacher_sac

TINY = "--total-timesteps 16 --num-envs 1 --eval-episodes 1 --evals 1 --width 8 --batch-size 4 --no-cuda"


@pytest.fixture(scope="module")
def units():
    return reproduce.experiments(reproduce.Args())


def write_run(folder, name, fixed=1.0, random=1.0):
    scores = {"fixed": fixed, "random": random}
    run = {"hardware": "a test", "folder": name, "args": {"task": name.split("-")[0], "total_timesteps": 9}}
    run["scores"] = {view: {"success_rate": r, "mean_return": 9000 * r, "episodes": 100} for view, r in scores.items()}
    run["curve"] = [[4, 0], [9, random]]
    (folder / f"{name}.json").write_text(json.dumps(run))


def write_row(folder, row, rates):
    for seed, rate in enumerate(rates, 1):
        write_run(folder, f"{row}-seed{seed}", rate, rate)


def test_every_cell_of_the_report_has_its_runs_at_one_budget(units):
    named = {name: job for unit in units for name, job in unit.items()}
    cells = {f"{task}-{row}-seed{seed}" for task in ("cube", "mug") for row in paper_report.ROWS for seed in (1, 2, 3)}
    cells |= {f"cube-{row}-seed{seed}" for row in paper_report.FEATURE_LOSSES for seed in (1, 2, 3)}
    cells |= {f"cube-{row}-seed1" for row in paper_report.CURRICULA | paper_report.DEPARTURES}
    assert named.keys() == cells and len({job.folder for job in named.values()}) == len(cells) == 58
    assert len({(job.role, job.args.task, job.args.total_timesteps) for job in named.values()}) == 4
    assert named["cube-teacher-paper-seed1"].args.n_step == named["cube-student-paper-seed1"].args.views == 1


def test_a_unit_is_a_teacher_and_its_students_and_three_cameras_come_first(units):
    for teacher, *students in map(dict.values, units):
        assert teacher.role == "teacher"
        for student in students:
            assert student.teacher is teacher
            assert (student.args.seed, student.args.task) == (teacher.args.seed, teacher.args.task)
    assert [next(iter(unit.values())).args.cams for unit in units[:7]] == [3] * 6 + [2]


def test_flags_for_every_run():
    assert reproduce.read_flags("--width=8 --no-cuda --joint_state --learning-rate 1e-3") == {
        "width": "8",
        "cuda": "false",
        "joint-state": "true",
        "learning-rate": "1e-3",
    }
    with pytest.raises(teacher_sac.InputError, match="cannot read"):
        reproduce.read_flags("--seed 1 2")


@pytest.mark.parametrize(
    ("mse", "sim", "verdict"),
    [
        ((0.97, 0.98, 0.99), (0.8, 0.82, 0.84), "holds"),
        ((0.8, 0.82, 0.84), (0.97, 0.98, 0.99), "does not hold"),
        ((0.7, 0.9, 0.99), (0.7, 0.8, 0.9), "no clear difference"),  # the seeds disagree
        ((0.91, 0.91, 0.91), (0.9, 0.9, 0.9), "no clear difference"),  # they agree by chance: 300 trials cannot tell
        ((0.99, 0.99), (0.1, 0.1, 0.1), "not settled, as runs are missing"),
    ],
)
def test_a_claim_needs_three_seeds_and_a_lead_beyond_noise(mse, sim, verdict, tmp_path):
    write_row(tmp_path, "cube-student-3cam", mse)
    write_row(tmp_path, "cube-student-feat-sim", sim)
    assert f"5. **`mse` beats `sim`**: {verdict}." in paper_report.list_claims(paper_report.Results(tmp_path))


def test_the_page_puts_each_figure_in_its_cell(units, tmp_path):
    for name in (name for unit in units for name in unit):
        write_run(tmp_path, name)
    write_row(tmp_path, "mug-teacher-1cam", (0.5, 0.6, 0.7))
    write_row(tmp_path, "cube-teacher-random-camera", (0, 0, 0.03))
    timing = {"hardware": "a test", "folder": "", "seconds": {"teacher": [100, 110, 150], "student": [300, 300, 330]}}
    (tmp_path / "mug-camera-cost.json").write_text(json.dumps(timing))
    paper_report.main(tmp_path, tmp_path / "page/results.md")
    page = re.sub(" +", " ", (tmp_path / "page/results.md").read_text(encoding="utf-8"))
    ours = "60.0 ± 10.0 (5400 ± 900)"
    assert f"| teacher, 1 camera | 3 of 3 | {ours} | 0.0 (0) | {ours} | 0.0 (0) |" in page
    assert "| 91.6 (7567) | 100.0 ± 0.0 (9000 ± 0) | 81.7 (6334) |" in page
    assert "cannot learn the mug**: does not hold" in page and "alone fails**: holds in part" in page
    assert "mug, 3 cameras: +20% (teacher +50%, student +10%): disagrees" in page
    assert "(teacher +10%, student +0%): agrees" in page and "**58 of the 58 runs" in page
    assert all((tmp_path / "page" / link).is_file() for link in re.findall(r"\]\((images/.*)\)", page))


def test_the_docs_page_is_the_report_of_the_kept_results(tmp_path):
    paper_report.main(page=tmp_path / "results.md")
    assert (tmp_path / "results.md").read_bytes() == (ROOT / "docs/results.md").read_bytes()


def test_the_kept_results_come_from_todays_defaults(units):
    named = {name: job for unit in units for name, job in unit.items()}
    named |= reproduce.timings(named)
    files = list(ROOT.glob("benchmark/results/paper/*.json"))
    assert files and all(reproduce.is_kept(file, named[file.stem]) for file in files)


def test_a_unit_runs_once_and_its_results_outlive_its_folders(tmp_path):
    def run(*flags, teacher_flags=f"{TINY} --num-demos 1 --warmup-updates 1"):
        command = [sys.executable, reproduce.__file__, f"--teacher-flags={teacher_flags}", f"--student-flags={TINY}"]
        command += ["--results", "kept", "--page", "page.md", "--only", "cube-student-2cam-seed2", *flags]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    first = run()
    assert first.returncode == 0, first.stdout + first.stderr
    kept = {file.stem for file in (tmp_path / "kept").iterdir()}
    assert kept == {"cube-teacher-2cam-seed2", "cube-student-2cam-seed2"}
    assert "**2 of the 58 runs" in (tmp_path / "page.md").read_text(encoding="utf-8")
    shutil.rmtree(tmp_path / "runs")
    assert run().returncode == 0 and not (tmp_path / "runs").exists()
    other = run(teacher_flags=TINY)
    assert other.returncode == 1 and "other flags or defaults" in other.stderr


def test_the_cameras_are_timed_side_by_side_and_once(tmp_path):
    command = [sys.executable, reproduce.__file__, "--only", "cube-camera-cost", f"--student-flags={TINY}"]
    command += [f"--teacher-flags={TINY} --num-demos 1 --warmup-updates 1"]
    first, second = (subprocess.run(command, cwd=tmp_path, capture_output=True, text=True) for _ in range(2))
    assert first.returncode == second.returncode == 0, first.stdout + first.stderr
    assert re.findall("starting|finished", first.stdout) == (["starting"] * 3 + ["finished"] * 3) * 2
    assert "starting" not in second.stdout
    page = (tmp_path / "runs/paper/results.md").read_text(encoding="utf-8")
    assert re.search(r"cube, 3 cameras: [+-]\d+%", page) and "mug, 3 cameras" not in page
