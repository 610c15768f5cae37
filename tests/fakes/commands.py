"""Running the scripts as a user does, at the smallest useful size."""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
PROJECT_FOLDERS = [ROOT, ROOT / "tools", ROOT / "benchmark", ROOT / "tests"]
TINY = "--total-timesteps 60 --num-envs 2 --threads 1 --evals 1 --eval-episodes 1 --batch-size 8 --no-cuda"
SMALLEST = {
    "teacher_sac.py": f"{TINY} --buffer-size 300 --width 8 --num-demos 2 --warmup-updates 2".split(),
    "distill_student.py": f"{TINY} --buffer-size 300 --width 8 --teacher-steps 10".split(),
}
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
TIMEOUT_SECONDS = 300

# Importing these takes longer than most of the commands, so each is forked from a process that has.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch._dynamo", "matplotlib.figure", "scipy.stats", "tyro"])


def command(script, *flags):
    return [sys.executable, str(ROOT / script), *SMALLEST.get(script, []), *map(str, flags)]


def run_as_main(line, cwd, environment, outputs):
    for stream, output in zip((sys.stdout, sys.stderr), outputs, strict=True):
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), stream.fileno())
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = line[1:]
    script = Path(sys.argv[0])
    libraries = [entry for entry in sys.path if Path(entry) not in PROJECT_FOLDERS]
    sys.path = [str(script.parent), *libraries]
    runpy.run_path(str(script), run_name="__main__")


def run(script, *flags, cwd=None):
    line = command(script, *flags)
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        inputs = line, cwd or Path.cwd(), os.environ | OFFLINE, outputs
        process = PROCESSES.Process(target=run_as_main, args=inputs)
        process.start()
        process.join(TIMEOUT_SECONDS)
        process.kill()
        process.join()
        printed = [output.read_text() for output in outputs]
    return subprocess.CompletedProcess(line, process.exitcode, *printed)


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
