"""What each teacher camera adds to the time of training a teacher and then its student.

The paper's figures, 9% and 16%, are smaller than the drift in a machine's speed over a long sweep, so the sweep's own
runs cannot test them. Here the three camera counts train at the same moment, and so meet the same machine.
"""

import math
import tempfile
from pathlib import Path

import sweep
from sweep_plan import Job, Point, make_job, parse

from teacher_sac import require

SHORTER = 30  # a timed run takes this many times fewer steps than a whole one


def seconds_a_step(job: Job) -> float:
    """CPU time of the trainer and its simulators. Start-up is before the first row, and so left out."""
    first, *_, last = job.metrics()
    return (last["cpu_seconds"] - first["cpu_seconds"]) / (last["step"] - first["step"])


def whole_run_seconds(role: str, flags: Point) -> list[float]:
    """The CPU seconds of a whole run with 1, 2 and 3 cameras. Students learn from the shipped teachers."""
    whole = parse(role, flags)
    steps = max(whole.total_timesteps // SHORTER, 4 * whole.num_envs)
    short = flags | {"total-timesteps": str(steps), "evals": "0", "eval-episodes": "1"}
    cameras = "cams" if role == "teacher" else "teacher-cams"
    with tempfile.TemporaryDirectory() as out:  # never resumed, as the three must run together
        jobs = [make_job(role, short | {cameras: cams}, Path(out)) for cams in "123"]
        sweep.run_all(jobs, sweep.Local(cores=sum(job.cores for job in jobs), gigabytes=math.inf))
        require(all(job.finished for job in jobs), f"a timed {role} failed; repeat the command to retry")
        return [whole.total_timesteps * seconds_a_step(job) for job in jobs]
