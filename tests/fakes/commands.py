"""Running the scripts as a user does, at the smallest useful size."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
TINY = "--total-timesteps 60 --num-envs 2 --threads 1 --evals 1 --eval-episodes 1 --batch-size 8 --no-cuda"
SMALLEST = {
    "teacher_sac.py": f"{TINY} --buffer-size 300 --width 8 --num-demos 2 --warmup-updates 2".split(),
    "distill_student.py": f"{TINY} --buffer-size 300 --width 8 --teacher-steps 10".split(),
}


def command(script, *flags):
    return [sys.executable, str(ROOT / script), *SMALLEST.get(script, []), *map(str, flags)]


def run(script, *flags, **options):
    environment = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    return subprocess.run(
        command(script, *flags),
        capture_output=True,
        text=True,
        env=environment,
        timeout=300,
        **options,
    )


def succeed(script, *flags, **options):
    result = run(script, *flags, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(script, *flags, **options):
    """The one line that a refused command prints, apart from PyBullet's own greeting."""
    result = run(script, *flags, **options)
    lines = [
        line for line in result.stderr.splitlines() if not line.startswith("pybullet build time")
    ]
    assert result.returncode != 0 and len(lines) == 1, result.stderr
    return lines[0]


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().split("\n")[:-1]]


def checkpoint(folder):
    return torch.load(folder / "policy.pt", weights_only=True)


def same_weights(first, second):
    return all(
        map(
            torch.equal,
            checkpoint(first)["weights"].values(),
            checkpoint(second)["weights"].values(),
            strict=False,
        )
    )
