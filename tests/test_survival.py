"""Runs that are interrupted, killed, starved of disk, or that diverge."""

import contextlib
import json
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
from fakes.commands import ROOT, checkpoint, command, refusal, rows, run, succeed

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


def stop_midway(script, flags, folder, stop, after_step=60):
    """Start a run in a process group of its own, apply `stop`, and see that nothing is left running."""
    line = command(script, *flags, "--run-dir", folder)
    process = subprocess.Popen(line, stderr=subprocess.PIPE, text=True, process_group=0)
    wait_for(lambda: (folder / "metrics.jsonl").exists() and any(row["step"] > after_step for row in rows(folder)))
    stop(process.pid)
    errors = process.communicate(timeout=120)[1]
    wait_for(lambda: not living(process.pid))
    return process.returncode, errors


def interrupt(pid):
    os.killpg(pid, signal.SIGINT)


def saved(folder):
    return torch.load(folder / "state.pt", weights_only=True)


def as_release_0_1_0_saved_it(folder):
    args, state = json.loads((folder / "args.json").read_text()), saved(folder)
    del args["carry_share"], state["teacher_checksum"]
    (folder / "args.json").write_text(json.dumps(args))
    torch.save(state, folder / "state.pt")


def assert_finished_cleanly(folder):
    steps = [row["step"] for row in rows(folder)]
    assert steps == sorted(set(steps)) and len(steps) == 100
    assert (folder / "result.json").exists() and not list(folder.glob("state.*"))


def test_a_student_resumes_after_ctrl_c(tmp_path):
    code, errors = stop_midway(STUDENT, LONG[:4], tmp_path, interrupt)
    assert code == 130 and "--resume" in errors and "Traceback" not in errors
    before = rows(tmp_path)
    as_release_0_1_0_saved_it(tmp_path)
    assert "holds a run" in refusal(STUDENT, "--run-dir", tmp_path)
    assert "--feat-loss mse" in refusal(STUDENT, *LONG[:4], "--run-dir", tmp_path, "--resume", "--feat-loss", "sim")
    subprocess.run([*command(STUDENT)[:2], "--resume", "--run-dir", tmp_path], check=True)  # with no other flag
    assert_finished_cleanly(tmp_path)
    assert rows(tmp_path)[: len(before)] == before
    assert checkpoint(tmp_path)["args"]["carry_share"] == 1
    cpu_seconds = [row["cpu_seconds"] for row in rows(tmp_path)]
    assert cpu_seconds == sorted(cpu_seconds)


def test_a_student_does_not_resume_from_another_teacher(tmp_path):
    teacher, folder = shutil.copy(ROOT / "checkpoints/teacher-cube-1cam.pt", tmp_path / "teacher.pt"), tmp_path / "run"
    flags = (*LONG[:4], "--teacher", teacher)
    stop_midway(STUDENT, flags, folder, interrupt)
    shutil.copy(ROOT / "checkpoints/teacher-cube-2cam.pt", teacher)
    assert "teacher's weights have changed" in refusal(STUDENT, *flags, "--run-dir", folder, "--resume")
    shutil.copy(ROOT / "checkpoints/teacher-cube-1cam.pt", teacher)
    succeed(STUDENT, *flags, "--run-dir", folder, "--resume")


def test_a_teacher_survives_sigterm_a_full_disk_and_kill_9_without_doubling_its_demonstrations(tmp_path):
    flags = (*LONG, "--paper", "--resume")  # --paper puts the 2 demonstrations, 202 frames, in the one buffer
    code, _ = stop_midway(TEACHER, flags[:-1], tmp_path, lambda pid: os.killpg(pid, signal.SIGTERM))
    first = saved(tmp_path)
    assert code == 143

    def fill_disk_and_interrupt(pid):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (10**6, 10**6))
        interrupt(pid)

    code, errors = stop_midway(TEACHER, flags, tmp_path, fill_disk_and_interrupt, rows(tmp_path)[-1]["step"])
    assert code == 1 and "error: cannot write" in errors and "Traceback" not in errors
    assert len(saved(tmp_path)["replay"]["images"]) == len(first["replay"]["images"])

    stop_midway(TEACHER, flags, tmp_path, lambda pid: os.kill(pid, signal.SIGKILL), rows(tmp_path)[-1]["step"])
    stop_midway(TEACHER, flags, tmp_path, interrupt, rows(tmp_path)[-1]["step"])
    last = saved(tmp_path)
    counters = last["counters"]
    assert counters["step"] > first["counters"]["step"]
    assert 0 <= len(last["replay"]["images"]) - 202 - counters["step"] <= counters["episodes"]
    assert last["optimizer"]["adam"][0]["step"] == counters["updates"]
    succeed(TEACHER, *flags, "--run-dir", tmp_path)
    assert_finished_cleanly(tmp_path)


def test_a_dead_worker_stops_the_run_which_nothing_else_may_write_to(tmp_path):
    def intrude_then_kill_a_worker(pid):
        os.kill(pid, signal.SIGSTOP)
        intrusion = run(TEACHER, *LONG, "--run-dir", tmp_path, "--resume")
        os.kill(max(set(living(pid)) - {pid}), signal.SIGKILL)
        os.kill(pid, signal.SIGCONT)
        assert "another run" in intrusion.stderr

    code, errors = stop_midway(TEACHER, LONG, tmp_path, intrude_then_kill_a_worker)
    assert code == 1 and "process died" in errors and "Traceback" not in errors
    (tmp_path / "state.pt").write_bytes((tmp_path / "state.pt").read_bytes()[:5000])
    assert "damaged" in refusal(TEACHER, *LONG, "--run-dir", tmp_path, "--resume")


def test_a_non_finite_loss_stops_the_run(tmp_path):
    poison = "s.feature_loss = lambda kind, ours, theirs: ours.sum() * float('nan')"
    program = f"import distill_student as s; {poison}; s.train(s.parse_flags(s.Args(), s.PAPER, s.LIMITS))"
    line = command(STUDENT, "--run-dir", tmp_path)
    result = subprocess.run(
        [line[0], "-c", program, *line[2:]], cwd=Path(line[1]).parent, capture_output=True, text=True
    )
    assert result.returncode == 1 and "losses/loss is nan at step" in result.stderr
    assert not (tmp_path / "policy.pt").exists()


def test_runs_started_together_get_their_own_folders(tmp_path):
    processes = [subprocess.Popen(command(TEACHER, "--cams", 1), cwd=tmp_path) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(list(tmp_path.glob("runs/*/result.json"))) == 2
