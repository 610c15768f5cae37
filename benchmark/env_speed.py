"""Time an env step beside panda-gym's, a policy call, an evaluation, and the trainers' start and pace.

python benchmark/env_speed.py
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium as gym
import torch
import tyro
from measure import ROOT, write_result

sys.path.insert(0, str(ROOT))

import evaluate

WITHOUT_AVX512 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}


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
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
        if render:
            env.render()

    return milliseconds(step)


def panda_gym_milliseconds() -> float:
    return step_milliseconds(gym.make("panda_gym:PandaPickAndPlace-v3", render_width=84, render_height=84), render=True)


def start_and_pace(script: str, environment: dict[str, str], flags: list[str]) -> tuple[float, float]:
    """Seconds from launch to the progress bar, and control steps a second between two rows of a short run's log."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            str(ROOT / script),
            "--run-dir",
            folder,
            "--evals",
            "0",
            "--eval-episodes",
            "1",
            *flags,
        ]
        launched = time.monotonic()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | environment
        ) as process:
            assert process.stdout
            process.stdout.readline()  # the start-up line, which the bar follows at once
            start = time.monotonic() - launched
            process.communicate()
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return start, (rows[-1]["step"] - rows[10]["step"]) / (rows[-1]["seconds"] - rows[10]["seconds"])


def main(peer: bool = True, json: Path | None = None) -> None:
    """Time the simulator and what is built on it.

    Args:
        peer: time panda-gym too, from the `peers` extra
        json: write the result to this file
    """
    torch.set_num_threads(1)
    times = {"panda-gym step, 1 view of 84 (ms)": panda_gym_milliseconds()} if peer else {}
    for task in ("cube", "mug"):
        for cams, size in ((1, 84), (2, 84), (3, 84), (1, 64), (1, 128)):
            times[f"{task} step, {cams} x {size} pixels (ms)"] = step_milliseconds(evaluate.LiftEnv(task, cams, size))
    for name in ("student-cube", "teacher-cube-3cam"):
        policy = evaluate.load_policy(name)
        times[f"{name}, one call (ms)"] = milliseconds(partial(policy.act, policy.reference_frame[None].numpy()))
        command = [sys.executable, str(ROOT / "evaluate.py"), "--checkpoint", name, "--seed", "0"]
        times[f"{name}, evaluate.py with 100 trials (s)"] = (
            milliseconds(partial(subprocess.check_call, command), 1) / 1000
        )
    short_runs = {
        "teacher_sac.py": ["--total-timesteps", "1500", "--warmup-updates", "5"],
        "distill_student.py": ["--total-timesteps", "800"],
    }
    for script, flags in short_runs.items():
        times[f"{script}, start-up (s)"], times[f"{script} (steps/s)"] = start_and_pace(script, {}, flags)
        times[f"{script}, AVX2 only (steps/s)"] = start_and_pace(script, WITHOUT_AVX512, flags)[1]
    for name, value in times.items():
        print(f"{value:8.2f}  {name}")
    write_result({name: round(value, 2) for name, value in times.items()}, json)


if __name__ == "__main__":
    tyro.cli(main)
