"""Sweeps: the scheduler, Slurm and the report, then tiny real runs through the command line."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import sweep
import sweep_plan
import sweep_plots
import sweep_report
import sweep_run
from fakes.commands import ROOT
from matplotlib.figure import Figure

from evaluate import InputError

TINY = "--total-timesteps 16 --num-envs 1 --eval-episodes 1 --evals 1 --width 8 --batch-size 4"
TINY += " --buffer-size 200 --no-cuda"
TINY_TEACHER = f"{TINY} --num-demos 1 --warmup-updates 1"
# A stand-in trainer. At SIGTERM it starts a save, which lasts until the test lets it end.
SLOW_SAVER = """
trap 'touch saving; until [ -f may-end ]; do sleep 0.02; done; touch saved; exit 143' TERM
touch training
while [ -f training ]; do sleep 0.02; done
"""


def plan(line, out):
    args, grid = sweep.read_command_line(shlex.split(line))
    return sweep_plan.plan(args.trainer, grid, out, args.train_teachers)


def command(line, out):
    return [sys.executable, sweep.__file__, *shlex.split(line), "--out", str(out)]


def finish(job, success=1.0, curve=()):
    job.folder.mkdir(parents=True, exist_ok=True)
    result = {
        "fixed": {"success_rate": 1.0, "mean_return": 8000, "episodes": 10},
        "random": {"success_rate": success, "mean_return": 1000 * success, "episodes": 10},
    }
    (job.folder / "result.json").write_text(json.dumps(result))
    rows = [{"step": 1}, *({"step": step, "eval/success_rate": rate} for step, rate in curve)]
    lines = [json.dumps(row) + "\n" for row in rows]
    (job.folder / "metrics.jsonl").write_text("".join(lines) + '{"st')


def cells(table):
    rows = [re.split(r"(?<!\\)\|", line)[1:-1] for line in table.splitlines()]
    return [[cell.strip() for cell in row] for row in rows if row]


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, "it ended too early"
        time.sleep(0.02)


def test_the_plan_runs_and_writes_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sweep_run, "seconds_left", lambda job: 0 if job.finished else 600)
    jobs = plan("teacher --seed 1 2 3 4 5 --total-timesteps 60000", tmp_path)
    finish(jobs[0])
    sweep.sweep(jobs, sweep.Args("teacher", tmp_path, plan=True, cores=4, memory_gb=100))
    assert "4 of 5 runs to do, 2 at a time: roughly 20 min" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == [jobs[0].folder]
    with pytest.raises(InputError, match="--buffer-size"):
        sweep.sweep(jobs, sweep.Args("teacher", tmp_path, memory_gb=2))


@pytest.mark.parametrize(("cores", "gigabytes", "at_once"), [(1, 100, 1), (6, 100, 3), (64, 10, 2)])
def test_runs_keep_within_the_cores_and_the_memory(cores, gigabytes, at_once, tmp_path):
    running = []
    crowds = []

    class Machine(sweep_run.Local):
        def start(self, job):
            running.append(job)
            crowds.append(len(running))

        def ending(self, job):
            running.remove(job)
            finish(job)
            return "exit status 0"

    jobs = plan("teacher --seed 1 2 3 4 --buffer-size 50000", tmp_path)  # 3.2 GB of frames each
    sweep_run.run_all(jobs, Machine(cores, gigabytes))
    assert max(crowds) == at_once
    assert all(job.finished for job in jobs)


def test_the_time_left_follows_the_pace_so_far(monkeypatch, capsys):
    work = {"first": 100, "second": 300}
    clock = [0]
    monkeypatch.setattr(sweep_run, "seconds_left", work.get)
    monkeypatch.setattr(sweep_run.time, "monotonic", lambda: clock[0])
    progress = sweep_run.SweepProgress(list(work))
    clock[0] = 240
    progress.show_if_due(["second"])
    assert "25% done, 1 of 2 runs ended, about 12 min left" in capsys.readouterr().out


# ---- The report ----------------------------------------------------------------------------------


def test_the_report_averages_the_finished_seeds(tmp_path):
    jobs = plan("teacher --cams 1 2 --seed 1 2 3 --total-timesteps 200", tmp_path)
    finish(jobs[0], 0.5, [(100, 0.0), (200, 0.4)])
    finish(jobs[1], 0.7, [(100, 0.2), (200, 0.8)])
    _, _, first, second = cells(sweep_report.scores_table(jobs))
    assert first[:2] == ["teacher, cams 1", "2 of 3"]
    assert first[2:6] == ["100.0 ± 0.0", "8000 ± 0", "60.0 ± 14.1", "600 ± 141"]
    assert second == ["teacher, cams 2", "0 of 3", *"-" * 8]

    (axes,) = sweep_plots.plot_curves(jobs).axes
    *seeds, mean = axes.lines
    assert mean.get_xydata().ravel() == pytest.approx([100, 10, 200, 60])
    assert [seed.get_ydata().tolist() for seed in seeds] == [[0, 40], [20, 80]]


def test_swept_text_stays_text(tmp_path):
    labels = ["a|b.jsonl", "c$_$.jsonl", "_first.jsonl"]
    (job,) = plan("teacher", tmp_path)
    finish(job)
    table = sweep_report.scores_table([replace(job, label=label) for label in labels])
    assert [row[0] for row in cells(table)[2:]] == [
        r"a\|b.jsonl",
        r"c\$\_\$.jsonl",
        r"\_first.jsonl",
    ]

    figure = Figure()
    sweep_plots.draw_curves(figure.add_subplot(), "", {label: [[(1, 0.5)]] for label in labels})
    figure.savefig(tmp_path / "curves.png")
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == labels


def test_only_an_unedited_table_is_replaced_and_that_is_checked_first(tmp_path):
    first, second = plan("teacher --seed 1 2", tmp_path)
    finish(first)
    args = sweep.Args("teacher", tmp_path)
    sweep.sweep([first], args)
    finish(first, success=0.25)
    sweep.sweep([first], args)
    table = tmp_path / "table.md"
    assert "25.0" in table.read_text()

    edited = table.read_text() + "My conclusions.\n"
    table.write_text(edited)
    with pytest.raises(InputError, match="has been edited"):
        sweep.sweep([first, second], args)
    assert table.read_text() == edited

    table.unlink()
    shutil.copyfile(ROOT / "checkpoints/student-cube.pt", tmp_path / "curves.png")
    with pytest.raises(InputError, match="not an earlier result"):
        sweep.sweep([first, second], args)
    assert not second.folder.exists()


def test_out_is_neither_a_run_nor_a_file(tmp_path):
    (tmp_path / "args.json").write_text("{}")
    for out, message in (
        (tmp_path, "belongs to a run"),
        (tmp_path / "args.json/x", "not a folder"),
    ):
        with pytest.raises(InputError, match=message):
            sweep.read_command_line(["teacher", "--out", str(out)])


# ---- Slurm ---------------------------------------------------------------------------------------


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """The real submitit, over stand-ins for Slurm's commands that only record their calls."""
    pytest.importorskip("submitit")
    for name in ("sbatch", "srun", "scancel", "scontrol", "sacct"):
        stand_in = tmp_path / "bin" / name
        stand_in.parent.mkdir(exist_ok=True)
        reply = "echo Submitted batch job 7" if name == "sbatch" else ""
        stand_in.write_text(f'#!/bin/sh\necho {name} "$@" >>{tmp_path}/calls\n{reply}\n')
        stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return sweep_run.Slurm(("partition=gpu", "time=5"))


def test_slurm_gets_each_runs_needs_and_the_users_options(slurm, tmp_path):
    (job,) = plan("teacher --buffer-size 50000", tmp_path)
    slurm.start(job)
    script = (job.folder / "slurm/7_submission.sh").read_text()
    for option in ("cpus-per-task=2", "mem=5G", "partition=gpu", "time=5"):
        assert f"#SBATCH --{option}\n" in script
    slurm.stop()
    assert "scancel 7\n" in (tmp_path / "calls").read_text()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2], ids=["cancel", "time limit"])
def test_slurms_signal_reaches_the_trainer_which_has_time_to_save(number, slurm, tmp_path):
    (job,) = plan("teacher", tmp_path)
    job.command = lambda: ["sh", "-c", SLOW_SAVER]
    slurm.start(job)
    node = [sys.executable, "-m", "submitit.core._submit", str(job.folder / "slurm")]
    environment = os.environ | {"SLURM_JOB_ID": "7", "SUBMITIT_EXECUTOR": "slurm"}
    with subprocess.Popen(node, cwd=tmp_path, env=environment) as process:
        try:
            wait_for((tmp_path / "training").exists, process)
            process.send_signal(number)
            wait_for((tmp_path / "saving").exists, process)
            assert "requeue" not in (tmp_path / "calls").read_text()
        finally:
            (tmp_path / "may-end").touch()
            (tmp_path / "training").unlink(missing_ok=True)
    assert (tmp_path / "saved").exists()
    requeued = "scontrol requeue 7" in (tmp_path / "calls").read_text()
    assert requeued == (number == signal.SIGUSR2)


# ---- Real runs -----------------------------------------------------------------------------------


def test_a_failed_teacher_blocks_only_its_students_and_a_repeat_trains_nothing(tmp_path):
    teachers = TINY_TEACHER.replace("--", "--teachers.")
    line = f"student {TINY} --views 1 --seed 1 2 --teacher-cams 1 --train-teachers {teachers}"
    broken, blocked, teacher, student = jobs = plan(line, tmp_path)
    broken.folder.mkdir()
    (broken.folder / "args.json").write_text('{"flag_of_another_script": 1}')

    first = subprocess.run(command(line, tmp_path), capture_output=True, text=True)
    assert first.returncode == 1 and "error: 2 of 4 runs have no result" in first.stderr
    assert "holds a run of another script" in first.stdout and "BLOCKED" in first.stdout
    assert [job.finished for job in jobs] == [False, False, True, True]
    assert json.loads((student.folder / "args.json").read_text())["teacher"] == str(teacher.folder)
    assert (tmp_path / "table.md").read_text().count("1 of 2") == 2

    finish(broken)
    finish(blocked)
    (tmp_path / "curves.png").unlink()
    logs = [teacher.log.read_text(), student.log.read_text()]
    sweep.sweep(jobs, sweep.Args("student", tmp_path))
    assert [teacher.log.read_text(), student.log.read_text()] == logs
    assert (tmp_path / "table.md").read_text().count("2 of 2") == 2
    assert (tmp_path / "curves.png").stat().st_size > 0


def test_a_copy_runs_as_it_was_planned_though_its_files_are_replaced(tmp_path):
    source = (ROOT / "distill_student.py").read_text()
    source = source.replace(
        "    feat_weight: float", "    extra: float = 0\n    feat_weight: float"
    )
    script = tmp_path / "my copy.py"
    script.write_text(source)
    teacher = tmp_path / "teacher.pt"
    shutil.copyfile(ROOT / "checkpoints/teacher-cube-1cam.pt", teacher)
    planned = teacher.read_bytes()
    out = tmp_path / "out"
    (job,) = plan(f"student {TINY} --script '{script}' --extra -2 --teacher {teacher}", out)

    script.write_text("raise SystemExit('a later edit')")
    shutil.copyfile(ROOT / "checkpoints/teacher-cube-2cam.pt", teacher)
    sweep.sweep([job], sweep.Args("student", out))
    assert json.loads((job.folder / "args.json").read_text())["extra"] == -2
    assert (job.folder / "teacher-copy.pt").read_bytes() == planned


@pytest.mark.slow
def test_ctrl_c_saves_though_repeated_and_unheard_and_a_repeat_resumes(tmp_path):
    line = f"teacher {TINY_TEACHER} --cams 1".replace("timesteps 16", "timesteps 100")
    (job,) = plan(line, tmp_path)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command(line, tmp_path), **pipes) as process:
        wait_for(lambda: sweep_plan.read_metrics(job.folder), process)
        process.stdout.close()  # as when Ctrl-C ends `tee` too
        while process.poll() is None and "saved; carry on" not in job.log.read_text():
            process.send_signal(signal.SIGINT)
            time.sleep(0.02)
    assert process.returncode == 130
    assert "saved; carry on" in job.log.read_text() and not job.finished
    before = sweep_plan.read_metrics(job.folder)

    sweep.sweep([job], sweep.Args("teacher", tmp_path))
    assert job.finished
    after = sweep_plan.read_metrics(job.folder)
    assert after[: len(before)] == before, "it carried on, and did not start afresh"
