"""Time from launching a trainer to the first of two evaluations in a row that reach a success rate.

python benchmark/training_speed.py teacher --peer
"""

import math
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from measure import ROOT, prepare_result, write_result
from sweep_flags import read_line
from sweep_plan import Job, Planner, read_metrics
from sweep_run import POLL_SECONDS, run_command

from evaluate import SCORE_TRIALS, require, tell
from teacher_sac import StopSignals

PATIENCE = 3  # the peer is stopped at this multiple of our time
IN_A_ROW = 2  # evaluations that must reach the target


def time_to(target: float, command: list[str], folder: Path) -> dict[str, Any]:
    """Follow a run's log until it gets there or ends. The clock leaves out the evaluations."""
    curve: list[dict[str, float]] = []
    log = folder / "log.txt"
    with StopSignals() as stop, log.open("a") as output:
        launched = time.monotonic()
        process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            ended = False
            while not ended:
                with stop.allowed():
                    time.sleep(POLL_SECONDS)
                ended = process.poll() is not None
                evaluations = [row for row in read_metrics(folder) if "eval/success_rate" in row]
                for row in evaluations[len(curve) :]:
                    seconds = round(time.monotonic() - launched - row["eval/seconds"], 1)
                    rate = row["eval/success_rate"]
                    curve.append({"step": row["step"], "seconds": seconds, "success_rate": rate})
                    reached = [point["success_rate"] >= target for point in curve[-IN_A_ROW:]]
                    if sum(reached) == IN_A_ROW:
                        return {"seconds": curve[-IN_A_ROW]["seconds"], "curve": curve}
        finally:
            process.kill()
            process.wait()
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    require(process.returncode == 0, f"the timed run failed: {last_line}")
    return {"seconds": None, "curve": curve}


def time_peer(target: float, job: Job, seconds: float, folder: Path) -> dict[str, Any]:
    """The peer has the job's seed, and is evaluated at the same steps, on the same trials."""
    folder.mkdir()
    command = [sys.executable, str(ROOT / "benchmark/sb3_teacher.py"), f"--run-dir={folder}"]
    command += [f"--seed={job.args.seed}", f"--seconds={seconds}", f"--target={target}"]
    command += [f"--total-timesteps={job.args.total_timesteps}", f"--evals={job.args.evals}"]
    return time_to(target, command, folder)


def median_seconds(runs: dict[int, dict[str, Any]]) -> float | None:
    """A run that never got there counts as slower than any that did."""
    median = statistics.median(run["seconds"] or math.inf for run in runs.values())
    return median if math.isfinite(median) else None


def plan_runs(trainer: str, flags: str, seeds: tuple[int, ...], out: Path) -> list[Job]:
    """As in a sweep, every seed gets the same script and inputs. Each takes the whole machine."""
    require(seeds and len(set(seeds)) == len(seeds), "--seeds takes one or more different seeds")
    planner = Planner(out, defaults={"eval-episodes": str(SCORE_TRIALS)})
    point = planner.point(trainer, read_line(flags))
    require("seed" not in point, "give seeds by --seeds, and not in --flags")
    jobs = [planner.job(trainer, point | {"seed": str(seed)}) for seed in seeds]
    require(jobs[0].args.evals >= IN_A_ROW, f"a timed run needs --evals {IN_A_ROW} or more")
    return jobs


def main(
    trainer: Literal["teacher", "student"],
    /,
    target: float = 0.9,
    seeds: tuple[int, ...] = (1, 2, 3),
    flags: str = "--evals 12",
    peer: bool = False,
    json: Path | None = None,
) -> None:
    """Time a trainer to a success rate.

    Args:
        trainer: teacher_sac.py, from the fixed view, or distill_student.py, from random views
        target: the success rate to reach
        seeds: one run each; the result is their median
        flags: for the trainer, as --flags="--task mug --evals 12"
        peer: then run Stable-Baselines3's SAC on the cube, with the same seeds
        json: write the result to this file
    """
    require(0 < target <= 1, "--target must be above 0 and at most 1")
    with tempfile.TemporaryDirectory() as out:
        jobs = plan_runs(trainer, flags, seeds, Path(out))
        if peer:
            args = jobs[0].args
            comparable = trainer == "teacher" and (args.task, args.cams) == ("cube", 3)
            require(comparable, "--peer is for a 3-camera teacher of the cube")
            require(find_spec("stable_baselines3"), "--peer needs `pip install '.[peers]'`")
        json = prepare_result(json)

        runs = {}
        for seed, job in zip(seeds, jobs, strict=True):
            job.prepare()
            runs[seed] = time_to(target, job.command(), job.folder)
            tell(f"seed {seed}: {runs[seed]['seconds']} s to {target:.0%}")
        median = median_seconds(runs)
        tell(f"median: {median} s" if median else "half of the seeds or more never got there")
        result = {
            "trainer": trainer,
            "flags": flags,
            "target": target,
            "median_seconds": median,
            "runs": runs,
        }
        write_result(result, json)

        if peer and median:
            limit = PATIENCE * median
            theirs = {}
            for seed, job in zip(seeds, jobs, strict=True):
                theirs[seed] = time_peer(target, job, limit, Path(out, f"peer-{seed}"))
                seconds = theirs[seed]["seconds"] or f"not within {limit:.0f}"
                tell(f"Stable-Baselines3, seed {seed}: {seconds} s")
                summary = {"limit_seconds": limit, "median_seconds": median_seconds(theirs)}
                write_result(result | {"stable_baselines3": summary | {"runs": theirs}}, json)


if __name__ == "__main__":
    run_command(lambda: tyro.cli(main))
