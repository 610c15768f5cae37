"""Sweeps: the plan, the scheduler and the report, then tiny real runs through the command line."""

import json
import shlex
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import sweep
import sweep_plan
import sweep_report
from fakes.checkpoints import save_policy

import teacher_sac
from teacher_sac import InputError

TINY = "--total-timesteps 16 --num-envs 1 --eval-episodes 1 --evals 1 --width 8 --batch-size 4"
TINY += " --buffer-size 200 --no-cuda"
TINY_TEACHER = f"{TINY} --num-demos 1 --warmup-updates 1"


def plan(line, out):
    args, grid = sweep.read_command_line(shlex.split(line))
    return sweep_plan.plan(args.trainer, grid, out, args.train_teachers)


def command(line, out):
    return [sys.executable, sweep.__file__, *shlex.split(line), "--out", str(out)]


def finish(job, success=1.0, curve=()):
    job.folder.mkdir(parents=True, exist_ok=True)
    scores = {"fixed": (1.0, 8000), "random": (success, 1000 * success)}
    result = {view: {"success_rate": rate, "mean_return": total} for view, (rate, total) in scores.items()}
    (job.folder / "result.json").write_text(json.dumps(result))
    rows = [{"step": 1}, *({"step": step, "eval/success_rate": rate} for step, rate in curve)]
    (job.folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"st')


def test_a_grid_is_every_combination_once(tmp_path):
    jobs = plan("teacher --seed=1 2 2 --joint_state true False --no-cuda --paper", tmp_path)
    combinations = [(job.args.seed, job.args.joint_state) for job in jobs]
    assert combinations == [(1, True), (1, False), (2, True), (2, False)]
    assert {(job.args.cuda, job.args.n_step, job.args.threads, job.cores) for job in jobs} == {(False, 1, 1, 2)}


def test_each_student_follows_its_own_teacher(tmp_path):
    grid = "--feat-loss mse sim --seed 1 2 --task mug --teacher-cams 2 --teachers.num-demos 7"
    jobs = plan(f"student --train-teachers {grid}", tmp_path)
    assert [job.role for job in jobs] == ["teacher", "student", "student"] * 2
    for teacher, *students in (jobs[:3], jobs[3:]):
        assert (teacher.args.task, teacher.args.cams, teacher.args.num_demos) == ("mug", 2, 7)
        assert {(job.teacher.folder, job.args.seed) for job in students} == {(teacher.folder, teacher.args.seed)}
    assert plan("teacher --task mug --cams 2 --num-demos 7", tmp_path)[0].folder == jobs[0].folder


def test_the_folders_of_a_released_sweep_keep_their_names(tmp_path):
    line = "student --train-teachers --train-frequency 4 --carry-share 1 --teachers.wobble 0 0.3"
    names = [job.folder.name for job in plan(line, tmp_path)]
    assert names[:2] == ["teacher-cube-seed1-bcc4d34f0a", "student-cube-seed1-939b1bcb0d"]  # as 0.1.0 named them
    assert len(set(names)) == 4


def test_a_folder_belongs_to_one_run(tmp_path, monkeypatch):
    def folder(line):
        return plan(line, tmp_path)[-1].folder

    default = folder("teacher")
    assert default == folder("teacher --cams 3") != folder("teacher --gamma 0.5")
    assert folder("student --train-teachers") != folder("student --train-teachers --teachers.gamma 0.5")

    checkpoint = save_policy(tmp_path / "teacher.pt", "teacher")
    before = folder(f"student --teacher {checkpoint}")
    save_policy(checkpoint, "teacher", action=[0.5] * 5)
    assert folder(f"student --teacher {checkpoint}") != before

    before = folder("teacher --paper")
    monkeypatch.setitem(teacher_sac.PAPER, "n_step", 2)
    assert folder("teacher --paper") != before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--seed 1", "name the trainer first"),
        ("teacher --cams 3 4", "'4'"),
        ("teacher --gamma 0.5 2", "--gamma must be"),
        ("teacher --feat-loss mse", "--feat-loss is a flag of neither"),
        ("teacher --paper yes", "true or false"),
        ("teacher --seed 1 --seed 2", "given twice"),
        ("teacher --cuda --no-cuda", "with and without"),
        ("teacher --run-dir x", "sets --run-dir itself"),
        ("teacher --fusion cross-view --cams 2 3", "needs --cams 2"),
        ("teacher --train-teachers", "sweep of students"),
        ("teacher --slurm --slurm-options gpu", "NAME=VALUE"),
        ("student --teacher nowhere", "no checkpoint at nowhere"),
        ("student --teachers.gamma 0.5", "needs --train-teachers"),
        ("student --train-teachers --teachers.seed 2", "follow their students"),
        ("student --train-teachers --teacher x", "exclude each other"),
    ],
)
def test_bad_flags_are_refused_in_one_line(line, message, tmp_path):
    with pytest.raises(sweep_plan.INPUT_ERRORS, match=message) as caught:
        plan(line, tmp_path)
    assert "\n" not in str(caught.value)


def test_the_plan_runs_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sweep_plan.STEPS_PER_SECOND, "teacher", 100)
    jobs = plan("teacher --seed 1 2 3 4 5 --total-timesteps 60000", tmp_path)
    finish(jobs[0])
    sweep.sweep(jobs, sweep.Args("teacher", tmp_path, plan=True, cores=4, memory_gb=100))
    assert "4 of 5 runs to do, 2 at a time: roughly 20 min" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == [jobs[0].folder]
    with pytest.raises(InputError, match="--buffer-size"):
        sweep.sweep(jobs, sweep.Args("teacher", tmp_path, memory_gb=2))


@pytest.mark.parametrize(("cores", "gigabytes", "at_once"), [(1, 100, 1), (6, 100, 3), (64, 10, 2)])
def test_runs_keep_within_the_cores_and_the_memory(cores, gigabytes, at_once, tmp_path):
    machine, running, crowds = sweep.Local(cores, gigabytes), [], []

    def start(job):
        running.append(job)
        crowds.append(len(running))

    def ending(job):
        running.remove(job)
        finish(job)
        return "exit status 0"

    machine.start, machine.ending = start, ending
    jobs = plan("teacher --seed 1 2 3 4 --buffer-size 50000", tmp_path)  # 3.2 GB of frames each
    sweep.run_all(jobs, machine)
    assert max(crowds) == at_once
    assert all(job.finished for job in jobs)


def test_the_report_averages_the_finished_seeds(tmp_path):
    jobs = plan("teacher --cams 1 3 --seed 1 2 3", tmp_path)
    finish(jobs[0], 0.5, [(100, 0.0), (200, 0.4)])
    finish(jobs[1], 0.7, [(100, 0.2), (200, 0.8)])
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in sweep_report.table(jobs).splitlines()]
    assert rows[2] == ["teacher, cams 1", "2 of 3", "100.0 ± 0.0", "8000 ± 0", "60.0 ± 14.1", "600 ± 141"]
    assert rows[3] == ["teacher, cams 3", "0 of 3", "-", "-", "-", "-"]

    (axes,) = sweep_report.plot(jobs).axes
    (line,), (band,) = axes.lines, axes.collections
    assert line.get_xydata().ravel() == pytest.approx([100, 10, 200, 60])
    assert set(band.get_paths()[0].vertices[:, 1].round()) == {0, 20, 40, 80}


def test_slurm_gets_each_runs_needs_and_the_users_options(tmp_path, monkeypatch):
    submitit = pytest.importorskip("submitit")
    scripts = []

    def submit(executor, function, words):
        scripts.append(executor._make_submission_file_text("command", "uid"))
        return SimpleNamespace(done=lambda: True, job_id="7")

    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", classmethod(lambda _: 2))
    monkeypatch.setattr(submitit.SlurmExecutor, "submit", submit)
    jobs = plan("teacher --buffer-size 50000", tmp_path)
    sweep.run_all(jobs, sweep.Slurm(("partition=gpu", "time=5")))
    (script,) = scripts
    for option in ("cpus-per-task=2", "mem=5G", "partition=gpu", "time=5"):
        assert f"#SBATCH --{option}\n" in script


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


def test_ctrl_c_saves_the_run_and_a_repeat_resumes_it(tmp_path):
    line = f"teacher {TINY_TEACHER} --cams 1".replace("--total-timesteps 16", "--total-timesteps 100")
    (job,) = plan(line, tmp_path)
    with subprocess.Popen(command(line, tmp_path), stdout=subprocess.DEVNULL) as process:
        while not list(job.metrics()) and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert (job.folder / "state.pt").exists() and not job.finished
    before = list(job.metrics())

    sweep.sweep([job], sweep.Args("teacher", tmp_path))
    assert job.finished
    assert list(job.metrics())[: len(before)] == before, "it carried on, and did not start afresh"
