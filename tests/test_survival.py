"""Runs that are interrupted, killed, starved of disk, or that diverge."""

import contextlib
import fcntl
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from fakes.checkpoints import save_policy
from fakes.commands import ROOT, command, refusal, rows, run, succeed
from fakes.training import parse, spy_on, train_tiny, train_unscored

import distill_student
import teacher_sac

TEACHER, STUDENT = "teacher_sac.py", "distill_student.py"
LONG = ("--total-timesteps", 500, "--buffer-size", 2000, "--cams", 1)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def living(group):
    pids = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, its_group = stat.read_text().rpartition(")")[2].split()[:3]
            if int(its_group) == group and state != "Z":
                pids.append(int(stat.parent.name))
    return pids


def workers(pid):
    """The run's forked children, without multiprocessing's resource tracker."""
    command_lines = {each: Path(f"/proc/{each}/cmdline").read_bytes() for each in living(pid)}
    return [
        each for each, line in command_lines.items() if each != pid and line == command_lines[pid]
    ]


def stop_midway(script, flags, folder, stop, after_step=60):
    """Start a run in a process group of its own, apply `stop`, and see that nothing is left running."""
    line = command(script, *flags, "--run-dir", folder)
    process = subprocess.Popen(line, stderr=subprocess.PIPE, text=True, process_group=0)
    wait_for(
        lambda: (
            (folder / "metrics.jsonl").exists()
            and any(row["step"] > after_step for row in rows(folder))
        )
    )
    stop(process.pid)
    errors = process.communicate(timeout=120)[1]
    wait_for(lambda: not living(process.pid))
    return process.returncode, errors


def interrupt(pid):
    os.killpg(pid, signal.SIGINT)


def saved(folder):
    return torch.load(folder / "state.pt", weights_only=True)


def assert_finished_cleanly(folder):
    steps = [row["step"] for row in rows(folder)]
    assert steps == sorted(set(steps)) and len(steps) == 101  # step 0, and each hundredth
    assert (folder / "result.json").exists() and not list(folder.glob("state.*"))


def test_a_student_resumes_after_ctrl_c(tmp_path):
    code, errors = stop_midway(STUDENT, LONG[:4], tmp_path, interrupt)
    assert code == 130 and "--resume" in errors and "Traceback" not in errors
    before = rows(tmp_path)
    assert "holds a run" in refusal(STUDENT, "--run-dir", tmp_path)
    assert "--feat-loss mse" in refusal(
        STUDENT, *LONG[:4], "--run-dir", tmp_path, "--resume", "--feat-loss", "sim"
    )
    subprocess.run(
        [*command(STUDENT)[:2], "--resume", "--run-dir", tmp_path], check=True
    )  # with no other flag
    assert_finished_cleanly(tmp_path)
    assert rows(tmp_path)[: len(before)] == before
    cpu_seconds = [row["cpu_seconds"] for row in rows(tmp_path)]
    assert cpu_seconds == sorted(cpu_seconds)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP])
@pytest.mark.slow
def test_a_run_saves_when_nothing_can_be_printed(stop, tmp_path):
    """Ctrl-C ends `tee` in `trainer 2>&1 | tee log` too, and a closed terminal takes the output."""
    line = command(TEACHER, *LONG, "--run-dir", tmp_path)
    process = subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
    )
    wait_for(lambda: (tmp_path / "metrics.jsonl").exists() and len(rows(tmp_path)) > 5)
    process.stdout.close()
    logged = len(rows(tmp_path))
    wait_for(lambda: len(rows(tmp_path)) > logged + 2)  # losing its reader does not end it
    os.killpg(process.pid, stop)
    assert process.wait(timeout=120) == 128 + stop
    assert saved(tmp_path)["progress"]["rows"] == rows(tmp_path)


def stop_here(monkeypatch, trainer, folder, *flags, number=signal.SIGINT, step=30):
    """Train in this process, as a notebook does, and signal it once it has reached a step."""

    def signal_when_due(progress, **_):
        if progress.step >= step:
            os.kill(os.getpid(), number)

    with monkeypatch.context() as patch:
        spy_on(patch, trainer.Progress, "count", signal_when_due)
        with pytest.raises(KeyboardInterrupt) as stopped:
            train_tiny(trainer, *flags, "--run-dir", folder)
    assert stopped.value.number == number


def resume_here(trainer, folder):
    return train_unscored(trainer, trainer.parse_flags(["--resume", "--run-dir", str(folder)]))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("name", ["TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU", "ALRM"])
def test_each_stop_signal_saves(name, tmp_path, monkeypatch):
    stop_here(monkeypatch, teacher_sac, tmp_path, "--cams", 1, number=signal.Signals[f"SIG{name}"])
    assert saved(tmp_path)["progress"]["step"] == 32 and (tmp_path / "policy.pt").exists()


def test_a_second_ctrl_c_does_not_cut_the_save_short(tmp_path, monkeypatch):
    def interrupt_again(state):
        if state.progress.step:
            os.kill(os.getpid(), signal.SIGINT)

    spy_on(monkeypatch, distill_student.Snapshot, "as_dict", interrupt_again)
    stop_here(monkeypatch, distill_student, tmp_path)
    assert saved(tmp_path)["progress"]["step"] >= 30 and not list(tmp_path.glob("*.partial"))


def test_a_bug_in_an_edited_script_saves_first(tmp_path, monkeypatch):
    def crash(progress, **_):
        if progress.step >= 30:
            raise ZeroDivisionError

    spy_on(monkeypatch, distill_student.Progress, "count", crash)
    with pytest.raises(ZeroDivisionError):
        train_tiny(distill_student, "--run-dir", tmp_path)
    assert saved(tmp_path)["progress"]["step"] >= 30


@pytest.mark.parametrize("trainer", [teacher_sac, distill_student])
def test_a_notebook_can_stop_and_resume_and_keeps_what_is_its_own(trainer, tmp_path, monkeypatch):
    handlers = [signal.getsignal(number) for number in trainer.STOP_SIGNALS]
    own_child = multiprocessing.Process(target=time.sleep, args=(300,), daemon=True)
    own_child.start()
    stop_here(monkeypatch, trainer, tmp_path)

    def check_unmapped(*_):
        assert "state.pt" not in Path("/proc/self/maps").read_text()

    spy_on(monkeypatch, trainer.Muon, "step", check_unmapped)
    resume_here(trainer, tmp_path)
    assert rows(tmp_path)[-1]["step"] >= 60
    assert multiprocessing.active_children() == [own_child]
    assert [signal.getsignal(number) for number in trainer.STOP_SIGNALS] == handlers
    own_child.kill()
    own_child.join()


@pytest.mark.parametrize("trainer", [teacher_sac, distill_student])
@pytest.mark.slow
def test_an_evaluation_that_a_stop_cut_short_is_measured_on_resuming(
    trainer, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        spy_on(patch, trainer, "run_trials", lambda *_, **__: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            train_tiny(trainer, "--evals", 2, "--run-dir", tmp_path)
    stopped_at = saved(tmp_path)["progress"]["step"]
    resume_here(trainer, tmp_path)
    evaluated = [row["step"] for row in rows(tmp_path) if "eval/success_rate" in row]
    assert len(evaluated) == 3 and evaluated[0] == stopped_at


def test_a_worker_that_dies_in_the_final_scoring_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(teacher_sac, "play_in", lambda *_: os._exit(1))
    args = parse(teacher_sac, "--cams", 1, "--evals", 0, "--run-dir", tmp_path)
    with pytest.raises(SystemExit, match="error: a simulator process died"):
        teacher_sac.run_script(lambda: teacher_sac.train(args))
    assert saved(tmp_path)["progress"]["step"] >= 60


def test_a_student_resumes_from_anywhere_once_its_teacher_and_init_are_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = ROOT / "checkpoints/teacher-cube-1cam.pt"
    shutil.copy(original, "teacher.pt")
    save_policy(Path("first.pt"))
    flags = ("--teacher", "teacher.pt", "--init", "first.pt", "--width", 16)
    stop_here(monkeypatch, distill_student, "run", *flags)
    os.remove("first.pt")
    shutil.copy(ROOT / "checkpoints/teacher-cube-2cam.pt", "teacher.pt")
    stop_here(monkeypatch, distill_student, "run", *flags, "--resume", step=40)

    teachers = []
    spy_on(monkeypatch, distill_student, "load_teacher", lambda _, file: teachers.append(file))
    monkeypatch.chdir(ROOT)
    resume_here(distill_student, tmp_path / "run")
    assert teachers[0].content == original.read_bytes()


def test_a_teacher_refuses_changed_demonstrations_but_not_moved_ones(tmp_path, monkeypatch):
    demos = Path(shutil.copy(ROOT / "tests/released/recording.jsonl", tmp_path))
    stop_here(monkeypatch, teacher_sac, tmp_path / "run", "--demos", demos)
    demos.write_text(demos.read_text().splitlines()[0])
    with pytest.raises(ValueError, match="has changed"):
        resume_here(teacher_sac, tmp_path / "run")
    demos.unlink()
    resume_here(teacher_sac, tmp_path / "run")


def test_the_adaptive_curriculum_carries_on_with_its_recent_returns(tmp_path, monkeypatch):
    flags = ("--curriculum", "adaptive", "--total-timesteps", 120, "--teacher-steps", 120)
    stop_here(monkeypatch, distill_student, tmp_path, *flags, step=80)
    before = saved(tmp_path)["progress"]
    assert min(before["recent_returns"]) > 0
    resume_here(distill_student, tmp_path)
    later = rows(tmp_path)[len(before["rows"]) :]
    assert later[0]["charts/success_rate"] == 1
    assert min(row["charts/camera_spread"] for row in later) >= before["spread"]


def test_a_run_does_not_resume_in_a_network_that_has_changed(tmp_path, monkeypatch):
    stop_here(monkeypatch, distill_student, tmp_path)
    monkeypatch.setattr(distill_student.Residual, "forward", lambda _, x: x)
    monkeypatch.setattr(distill_student, "matches_version_1", lambda _: True)  # for the teacher
    with pytest.raises(ValueError, match=r"stored action for .*state\.pt"):
        resume_here(distill_student, tmp_path)


def test_resuming_without_the_saved_state_is_refused_and_changes_nothing(tmp_path, monkeypatch):
    stop_here(monkeypatch, distill_student, tmp_path)
    (tmp_path / "state.pt").unlink()
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"has no state\.pt"):
        resume_here(distill_student, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["policy.pt", "state.pt", "metrics.jsonl", "curve.png"])
def test_a_new_run_does_not_overwrite_a_file_of_its_own_kind(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=f"would overwrite {name}"):
        train_tiny(teacher_sac, "--run-dir", tmp_path)
    assert contents(tmp_path) == {name: b"mine"}


def test_the_lock_is_one_that_nfs_honours(tmp_path, monkeypatch):
    """flock(2): over NFS, an exclusive lock needs a file that is open for writing."""
    locked = []
    spy_on(monkeypatch, fcntl, "flock", lambda file, _: locked.append(file.writable()))
    train_tiny(teacher_sac, "--cams", 1, "--run-dir", tmp_path)
    assert locked and all(locked)


@pytest.mark.slow
def test_a_teacher_survives_sigterm_a_full_disk_and_kill_9_without_doubling_its_demonstrations(
    tmp_path,
):
    flags = (
        *LONG,
        "--paper",
        "--resume",
    )  # --paper puts the 2 demonstrations, 202 frames, in the one buffer
    code, _ = stop_midway(TEACHER, flags[:-1], tmp_path, lambda pid: os.killpg(pid, signal.SIGTERM))
    first = saved(tmp_path)
    assert code == 143

    def fill_disk_and_interrupt(pid):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (10**6, 10**6))
        interrupt(pid)

    code, errors = stop_midway(
        TEACHER, flags, tmp_path, fill_disk_and_interrupt, rows(tmp_path)[-1]["step"]
    )
    assert code == 1 and "error: cannot write" in errors and "Traceback" not in errors
    assert len(saved(tmp_path)["replay"]["images"]) == len(first["replay"]["images"])

    stop_midway(
        TEACHER,
        flags,
        tmp_path,
        lambda pid: os.kill(pid, signal.SIGKILL),
        rows(tmp_path)[-1]["step"],
    )
    stop_midway(TEACHER, flags, tmp_path, interrupt, rows(tmp_path)[-1]["step"])
    last = saved(tmp_path)
    counters = last["progress"]
    assert counters["step"] > first["progress"]["step"]
    assert 0 <= len(last["replay"]["images"]) - 202 - counters["step"] <= counters["episodes"]
    assert last["optimizer"]["adam"][0]["step"] == counters["updates"]
    succeed(TEACHER, *flags, "--run-dir", tmp_path)
    assert_finished_cleanly(tmp_path)


@pytest.mark.slow
def test_a_dead_worker_stops_the_run_which_nothing_else_may_write_to(tmp_path):
    def intrude_then_kill_a_worker(pid):
        os.kill(pid, signal.SIGSTOP)
        intrusion = run(TEACHER, *LONG, "--run-dir", tmp_path, "--resume")
        os.kill(workers(pid)[0], signal.SIGKILL)
        os.kill(pid, signal.SIGCONT)
        assert "another run" in intrusion.stderr

    code, errors = stop_midway(TEACHER, LONG, tmp_path, intrude_then_kill_a_worker)
    assert code == 1 and "process died" in errors and "Traceback" not in errors
    (tmp_path / "state.pt").write_bytes((tmp_path / "state.pt").read_bytes()[:5000])
    assert "damaged" in refusal(TEACHER, *LONG, "--run-dir", tmp_path, "--resume")


def test_a_non_finite_loss_stops_the_run(tmp_path):
    poison = "s.feature_loss = lambda kind, ours, theirs: ours.sum() * float('nan')"
    program = f"import sys, distill_student as s; {poison}; s.train(s.parse_flags(sys.argv[1:]))"
    line = command(STUDENT, "--run-dir", tmp_path)
    result = subprocess.run(
        [line[0], "-c", program, *line[2:]],
        cwd=Path(line[1]).parent,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "losses/loss is nan at step" in result.stderr
    assert not (tmp_path / "policy.pt").exists()


@pytest.mark.slow
def test_runs_started_together_get_their_own_folders(tmp_path):
    line = command(TEACHER, "--cams", 1, "--total-timesteps", 8, "--evals", 0)
    processes = [subprocess.Popen(line, cwd=tmp_path) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(list(tmp_path.glob("runs/*/result.json"))) == 2
