"""Time to a success rate: from launching a trainer to the first of two 100-trial evaluations that reach it.

python benchmark/training_speed.py teacher --peer
"""

import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

import tyro
from measure import ROOT, write_result

PATIENCE = 5  # the peer is stopped at this multiple of our time


def time_to(target: float, command: list[str]) -> dict[str, Any]:
    """Follow a run's log until it gets there or ends. The clock leaves out the evaluations."""
    curve: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        log, launched = Path(folder, "metrics.jsonl"), time.monotonic()
        process = subprocess.Popen([sys.executable, *command, "--run-dir", folder], stdout=output, stderr=output)
        try:
            while True:
                ended = process.poll() is not None
                lines = log.read_text().split("\n")[:-1] if log.exists() else []
                for row in [row for row in map(json.loads, lines) if "eval/success_rate" in row][len(curve) :]:
                    seconds = round(time.monotonic() - launched - row["eval/seconds"], 1)
                    curve.append({"step": row["step"], "seconds": seconds, "success_rate": row["eval/success_rate"]})
                    if len(curve) > 1 and min(point["success_rate"] for point in curve[-2:]) >= target:
                        return {"seconds": curve[-2]["seconds"], "curve": curve}
                if ended:
                    output.seek(0)
                    if process.returncode:
                        sys.exit(output.read()[-2000:])
                    return {"seconds": None, "curve": curve}
                time.sleep(0.2)
        finally:
            process.kill()
            process.wait()


def main(
    trainer: Literal["teacher", "student"],
    /,
    target: float = 0.9,
    seeds: tuple[int, ...] = (1, 2, 3),
    flags: str = "--evals 20",
    peer: bool = False,
    json: Path | None = None,
) -> None:
    """Time a trainer to a success rate.

    Args:
        trainer: teacher_sac.py, from the fixed view, or distill_student.py, from random views
        target: the success rate to reach
        seeds: one run each; the result is their median
        flags: for the trainer, as --flags="--task mug --evals 20"
        peer: then run Stable-Baselines3's SAC on the cube, with the first seed
        json: write the result to this file
    """
    script = str(ROOT / {"teacher": "teacher_sac.py", "student": "distill_student.py"}[trainer])
    runs = {}
    for seed in seeds:
        runs[seed] = time_to(target, [script, *shlex.split(flags), "--seed", str(seed)])
        print(f"seed {seed}: {runs[seed]['seconds']} s to {target:.0%}", flush=True)
    times = [run["seconds"] for run in runs.values()]
    median = None if None in times else statistics.median(times)
    print(f"median: {median} s" if median else "not every seed got there")
    result = {"trainer": trainer, "flags": flags, "target": target, "median_seconds": median, "runs": runs}
    write_result(result, json)
    if peer and median and trainer == "teacher":
        options = ["--seed", str(seeds[0]), "--seconds", str(PATIENCE * median)]
        theirs = time_to(target, [str(ROOT / "benchmark/sb3_teacher.py"), *options])
        print(f"Stable-Baselines3: {theirs['seconds'] or f'not within {PATIENCE * median:.0f}'} s")
        write_result(result | {"stable_baselines3": theirs}, json)


if __name__ == "__main__":
    tyro.cli(main)
