"""Time an env step beside panda-gym's, a policy call, an evaluation, and the trainers.

python benchmark/env_speed.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import torch
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from measure import ROOT, prepare_result, write_result
from sweep_plan import read_metrics

import evaluate
from evaluate import require, run_script, tell

WITHOUT_AVX512 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
CAMERAS_AND_SIZES = ((1, 84), (2, 84), (3, 84), (1, 64), (1, 128))
SHORT_RUNS = {
    "teacher_sac.py": ["--total-timesteps", "1500", "--warmup-updates", "5"],
    "distill_student.py": ["--total-timesteps", "800"],
}
SETTLING_ROWS = 10  # of a run's log, which are left out of its pace


def milliseconds(call: Callable[[], object], repeats: int = 200) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def step_milliseconds(env: gym.Env, render: bool = False) -> float:
    env.reset(seed=0)
    env.action_space.seed(0)

    def step() -> None:
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated:
            env.reset()
        if render:
            env.render()

    return milliseconds(step)


def panda_gym_milliseconds() -> float:
    env = gym.make("panda_gym:PandaPickAndPlace-v3", render_width=84, render_height=84)
    return step_milliseconds(env, render=True)


def start_and_pace(
    script: str, flags: list[str], environment: dict[str, str]
) -> tuple[float, float]:
    """Seconds from launch to the progress bar, and control steps a second in a short run."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, str(ROOT / script), "--run-dir", folder]
        command += ["--evals", "0", "--eval-episodes", "1", *flags]
        launched = time.monotonic()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=os.environ | environment
        ) as process:
            assert process.stdout
            process.stdout.readline()  # the start-up line, which the bar follows at once
            start = time.monotonic() - launched
            process.communicate()
        errors.seek(0)
        last_line = errors.read().strip().rpartition("\n")[2]
        require(process.returncode == 0, f"{script} failed: {last_line}")
        first, *_, last = read_metrics(Path(folder))[SETTLING_ROWS:]
    return start, (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


def time_envs() -> dict[str, float]:
    times = {}
    for task in ("cube", "mug"):
        for cams, size in CAMERAS_AND_SIZES:
            with evaluate.LiftEnv(task, cams, size) as env:
                times[f"{task} step, {cams} x {size} pixels (ms)"] = step_milliseconds(env)
    return times


def time_policies() -> dict[str, float]:
    times = {}
    for name in ("student-cube", "teacher-cube-3cam"):
        policy = evaluate.load_policy(name)
        frames = policy.reference_frame[None].numpy()
        times[f"{name}, one call (ms)"] = milliseconds(partial(policy.act, frames))
        command = [sys.executable, str(ROOT / "evaluate.py"), "--checkpoint", name, "--seed", "0"]
        seconds = milliseconds(partial(subprocess.check_call, command), repeats=1) / 1000
        times[f"{name}, evaluate.py with 100 trials (s)"] = seconds
    return times


def time_trainers() -> dict[str, float]:
    times = {}
    for script, flags in SHORT_RUNS.items():
        start, pace = start_and_pace(script, flags, environment={})
        _, avx2_pace = start_and_pace(script, flags, WITHOUT_AVX512)
        times[f"{script}, start-up (s)"] = start
        times[f"{script} (steps/s)"] = pace
        times[f"{script}, AVX2 only (steps/s)"] = avx2_pace
    return times


def main(peer: bool = True, json: Path | None = None) -> None:
    """Time the simulator and what is built on it.

    Args:
        peer: time panda-gym too, from the `peers` extra
        json: write the result to this file
    """
    json = prepare_result(json)
    require(not peer or find_spec("panda_gym"), "add --no-peer, or `pip install '.[peers]'`")
    torch.set_num_threads(1)
    times = {"panda-gym step, 1 view of 84 (ms)": panda_gym_milliseconds()} if peer else {}
    times |= time_envs() | time_policies() | time_trainers()
    for name, value in times.items():
        tell(f"{value:8.2f}  {name}")
    write_result({name: round(value, 2) for name, value in times.items()}, json)


if __name__ == "__main__":
    run_script(lambda: tyro.cli(main))
