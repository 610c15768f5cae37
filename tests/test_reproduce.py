"""The paper's experiments: their plan, the report from made-up results, and one tiny real unit."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import paper_claims
import paper_report
import paper_results
import pytest
import reproduce
from fakes.commands import ROOT

import evaluate
import teacher_sac
from evaluate import InputError

TINY = "--total-timesteps 16 --num-envs 1 --eval-episodes 1 --evals 1 --width 8 --batch-size 4"
TINY += " --buffer-size 200 --no-cuda"
TINY_TEACHER = f"{TINY} --num-demos 1 --warmup-updates 1"
TINY_STUDENT = f"{TINY} --teacher-steps 4"
KEPT = ROOT / "benchmark/results/paper"
LEVELLED = ROOT / "benchmark/results/paper_levelled"


@pytest.fixture(scope="module")
def experiments():
    return reproduce.Experiments(reproduce.Args())


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def run(**flags):
    tiny = {"teacher_flags": TINY_TEACHER, "student_flags": TINY_STUDENT}
    reproduce.reproduce(reproduce.Args(**tiny | flags))


def write_run(into, name, fixed=1.0, random=1.0, **others):
    scores = {
        view: {"success_rate": rate, "mean_return": 9000 * rate, "episodes": 100}
        for view, rate in (("fixed", fixed), ("random", random))
    }
    content = {"hardware": "a test", "folder": "run-0", "code": "1234", "commit": "abcd"}
    content |= {"args": {"total_timesteps": 9}, "scores": scores, "curve": [[4, 0], [9, random]]}
    (into / f"{name}.json").write_text(json.dumps(content | others))


def write_row(folder, row, rates):
    for seed, rate in enumerate(rates, 1):
        write_run(folder, f"{row}-seed{seed}", rate, rate)


def test_every_cell_of_the_report_has_its_runs(experiments):
    jobs = experiments.jobs
    rows = {f"{task}-{row}" for task in ("cube", "mug") for row in paper_results.ROWS}
    rows |= {f"cube-{row}" for row in paper_results.FEATURE_LOSSES}
    cells = {f"{row}-seed{seed}" for row in rows for seed in (1, 2, 3)}
    cells |= {f"cube-{row}-seed1" for row in paper_report.CURRICULA | paper_report.DEPARTURES}
    assert jobs.keys() == cells
    assert len({job.folder for job in jobs.values()}) == len(cells) == 58
    assert jobs["cube-teacher-paper-seed1"].args.n_step == 1
    assert jobs["cube-student-paper-seed1"].args.views == 1
    assert experiments.folders.keys() == {file.stem for file in KEPT.iterdir()}


@pytest.mark.parametrize("task", paper_results.TASKS)
def test_every_teacher_has_the_steps_that_one_camera_needs(task, experiments):
    needed = teacher_sac.default_flags(teacher_sac.Args(task=task, cams=1)).total_timesteps
    for kind in ("1cam", "2cam", "3cam", "cross-view"):
        assert experiments.jobs[f"{task}-teacher-{kind}-seed1"].args.total_timesteps == needed
    assert experiments.jobs[f"{task}-teacher-random-camera-seed1"].args.total_timesteps >= needed


def test_the_timed_teachers_differ_only_in_their_cameras(experiments):
    jobs = experiments.timings("cube")["teacher"].jobs
    one, two, three = (vars(job.args) | {"cams": None, "run_dir": None} for job in jobs)
    assert one == two == three


def test_students_follow_their_teacher_and_three_cameras_come_first(experiments):
    teachers = []
    for job in experiments.jobs.values():
        if job.role == "teacher":
            teachers.append(job)
        else:
            assert job.teacher is teachers[-1]
            assert (job.args.seed, job.args.task) == (job.teacher.args.seed, job.teacher.args.task)
    assert [job.args.cams for job in teachers[:7]] == [3] * 6 + [2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"teacher_flags": "--cams 2"}, "set each teacher's --cams"),
        ({"student_flags": "--teacher teacher-cube-1cam"}, "set each student's --teacher"),
        ({"student_flags": "--width 8 16"}, "takes one value"),
        ({"only": "("}, "not a regular expression"),
        ({"page": Path("weights.md")}, "not a report"),
        ({"page": Path("results/x.json")}, "must name a .md"),
        ({"page": Path("figures/page.md")}, "not an earlier result"),
        ({"results": Path("run")}, "belongs to a run"),
        ({"results": Path("weights.md")}, "not a folder"),
        ({"results": Path("figures")}, "not a result file"),
        ({"results": KEPT}, "comes from other code"),
        ({"out": Path("~/run")}, "belongs to a run"),
    ],
)
def test_what_cannot_be_right_is_refused_before_any_run(flags, message, monkeypatch):
    monkeypatch.setattr(reproduce, "run", lambda *_: pytest.fail("the runs began"))
    for name in (
        "weights.md",
        "run/args.json",
        "figures/mine.json",
        "figures/images/view_maps.png",
    ):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / "checkpoints/student-cube.pt", name)
    with pytest.raises(InputError, match=message):
        run(**flags)


def test_the_plan_writes_nothing(tmp_path, capsys):
    run(plan=True)
    assert "58 of 58 runs to do" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("mse", "sim", "verdict"),
    [
        ((0.97, 0.98, 0.99), (0.8, 0.82, 0.84), "holds"),
        ((0.8, 0.82, 0.84), (0.97, 0.98, 0.99), "does not hold"),
        ((0.7, 0.9, 0.99), (0.7, 0.8, 0.9), "no clear difference"),  # the seeds disagree
        ((0.91, 0.91, 0.91), (0.9, 0.9, 0.9), "no clear difference"),  # too few trials to tell
        ((0.99, 0.99), (0.1, 0.1, 0.1), "not settled, as runs are missing"),
    ],
)
def test_a_claim_needs_three_seeds_and_a_lead_beyond_noise(mse, sim, verdict, tmp_path):
    write_row(tmp_path, "cube-student-3cam", mse)
    write_row(tmp_path, "cube-student-feat-sim", sim)
    claims = paper_claims.list_claims(paper_results.Results(tmp_path))
    assert f"5. **`mse` beats `sim`**: {verdict}." in claims


def test_more_cameras_are_judged_by_the_steps_needed_too(tmp_path):
    for task in paper_results.TASKS:
        for cams, steps in ((1, 900), (2, 500), (3, 100)):
            for seed in (1, 2, 3):
                curve = [[0, 0], [steps + seed, 1], [1000, 1]]
                write_run(tmp_path, f"{task}-teacher-{cams}cam-seed{seed}", curve=curve)
    results = paper_results.Results(tmp_path)
    verdict = "by the last score, no clear difference; by the steps needed, holds."
    assert verdict in paper_claims.list_claims(results)
    assert "3 cameras 82, against teacher, 2 cameras 402" in paper_claims.evidence_table(results)


def test_the_page_puts_each_figure_in_its_cell(experiments, tmp_path):
    for name, job in experiments.jobs.items():
        write_run(tmp_path, name, args=vars(job.args))
    write_row(tmp_path, "mug-teacher-1cam", (0.5, 0.6, 0.7))
    write_row(tmp_path, "cube-teacher-random-camera", (0, 0, 0.03))
    seconds = {"teacher": [100, 110, 150], "student": [300, 300, 330]}
    write_run(tmp_path, "mug-camera-cost", seconds=seconds)
    paper_report.main(tmp_path, tmp_path / "page/results.md")
    page = re.sub(" +", " ", (tmp_path / "page/results.md").read_text(encoding="utf-8"))
    ours = "60.0 ± 10.0 (5400 ± 900)"
    assert f"| teacher, 1 camera | 3 of 3 | 9 | {ours} | 0.0 (0) | {ours} | 0.0 (0) |" in page
    assert "| 91.6 (7567) | 100.0 ± 0.0 (9000 ± 0) | 81.7 (6334) |" in page
    assert (
        "cannot learn the mug**: does not hold" in page and "alone fails**: holds in part" in page
    )
    assert "mug, 3 cameras: +20% (teacher +50%, student +10%) | disagrees" in page
    assert "(teacher +10%, student +0%) | agrees" in page and "**58 of the 58 runs" in page
    assert "Code: commit abcd." in page and "lacked" not in page
    assert all(
        (tmp_path / "page" / link).is_file() for link in re.findall(r"\]\((images/.*)\)", page)
    )


def test_the_docs_page_is_the_report_of_the_kept_results(tmp_path):
    page = tmp_path / "results.md"
    paper_report.main(page=Path("~/results.md"))
    assert page.read_bytes() == (ROOT / "docs/results.md").read_bytes()

    edited = page.read_text(encoding="utf-8").replace("holds in part", "holds")
    page.write_text(edited, encoding="utf-8")
    with pytest.raises(InputError, match="has been edited"):
        paper_report.main(page=page)
    assert page.read_text(encoding="utf-8") == edited


def test_the_levelled_page_is_the_report_of_its_results(tmp_path):
    paper_report.main(LEVELLED, tmp_path / "results.md")
    assert (tmp_path / "results.md").read_bytes() == (LEVELLED / "results.md").read_bytes()


def test_the_page_says_which_code_made_it_and_what_its_paper_rows_lacked(tmp_path):
    write_run(tmp_path, "cube-teacher-paper-seed1", commit=None)
    results = paper_results.Results(tmp_path)
    assert paper_report.name_code(results) == "not committed; digest 1234"
    table = paper_report.departures_table(results)
    assert (
        "`--twin-q min`" in table
        and "`--target-encoder`" in table
        and "student lacked" not in table
    )


@pytest.mark.parametrize(
    ("difference", "message"),
    [({"code": "5678"}, "different code"), ({"folder": "run-1"}, "different flags or inputs")],
)
def test_one_table_never_mixes_recipes(difference, message, tmp_path):
    write_run(tmp_path, "cube-student-3cam-seed1")
    write_run(tmp_path, "cube-student-3cam-seed2", **difference)
    with pytest.raises(InputError, match=message):
        paper_report.main(tmp_path, tmp_path / "page.md")
    assert not (tmp_path / "page.md").exists()


def test_a_commit_is_named_only_if_it_holds_the_code(tmp_path, monkeypatch):
    def git(*words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
        return subprocess.check_output(command, text=True).strip()

    monkeypatch.setattr(reproduce, "ROOT", tmp_path)
    script = tmp_path / "script.py"
    script.write_text("first")
    git("init", "-q")
    assert reproduce.last_commit([script]) is None
    git("add", script)
    git("commit", "-qm", "Add a script")
    assert git("rev-parse", "HEAD").startswith(reproduce.last_commit([script]))
    script.write_text("edited")
    assert reproduce.last_commit([script]) is None


@pytest.mark.slow
def test_a_unit_runs_once_and_its_results_outlive_its_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "MAP_COLUMNS", 2)
    monkeypatch.setattr(evaluate, "MAP_ROWS", 1)
    flags = {"results": Path("~/kept"), "page": Path("page.md"), "only": "cube-student-1cam-seed1"}
    run(**flags)
    kept = {file.stem for file in (tmp_path / "kept").iterdir()}
    assert kept == {"cube-teacher-1cam-seed1", "cube-student-1cam-seed1"}
    page = (tmp_path / "page.md").read_text(encoding="utf-8")
    assert "**2 of the 58 runs" in page and "images/view_maps.png" in page

    shutil.rmtree(tmp_path / "runs")
    run(**flags)
    assert not (tmp_path / "runs").exists()
    with pytest.raises(InputError, match="other flags or inputs"):
        run(**flags, teacher_flags=TINY)
    Path("mine.py").write_text((ROOT / "distill_student.py").read_text() + "# an edit\n")
    with pytest.raises(InputError, match="other code"):
        run(**flags, student_flags=f"{TINY_STUDENT} --script mine.py")


@pytest.mark.slow
def test_the_cameras_are_timed_side_by_side_and_once(tmp_path, capsys):
    run(only="cube-camera-cost")
    events = re.findall("starting|finished", capsys.readouterr().out)
    assert events == (["starting"] * 3 + ["finished"] * 3) * 2
    run(only="cube-camera-cost")
    assert "starting" not in capsys.readouterr().out
    page = (tmp_path / "runs/paper/results.md").read_text(encoding="utf-8")
    assert re.search(r"cube, 3 cameras: [+-]\d+%", page) and "mug, 3 cameras" not in page
