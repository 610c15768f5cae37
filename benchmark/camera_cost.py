"""What each teacher camera adds to the time of training a teacher and then its student.

The paper's figures, 9% and 16%, are smaller than the drift in a machine's speed over a long sweep,
so the sweep's own runs cannot test them. Here the three camera counts train at the same moment,
and so meet the same machine.
"""

import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from sweep_flags import Point
from sweep_plan import Job, Planner, read_metrics
from sweep_run import Local, run_all

from evaluate import require

SHORTER = 30  # a timed run takes this many times fewer steps than a whole one
MIN_ROUNDS = 4  # of the envs, so that the log has several rows
CAMERA_FLAG = {"teacher": "cams", "student": "teacher-cams"}


class Timing:
    """Short runs of one trainer with 1, 2 and 3 cameras. Students have the shipped teachers."""

    def __init__(self, planner: Planner, role: str, flags: Point) -> None:
        whole = planner.parse(role, flags)
        self.whole_steps = whole.total_timesteps
        steps = max(
            whole.total_timesteps // SHORTER,
            MIN_ROUNDS * whole.num_envs,
            2 * whole.train_frequency,
        )
        short = flags | {"total-timesteps": str(steps), "evals": "0", "eval-episodes": "1"}
        if "teacher-steps" in flags:
            short["teacher-steps"] = str(min(whole.teacher_steps, steps // 2))
        self.jobs = []
        for cams in "123":
            job = planner.job(role, short | {CAMERA_FLAG[role]: cams})
            self.jobs.append(replace(job, label=f"{role}, {CAMERA_FLAG[role]} {cams}"))

    def whole_run_seconds(self) -> list[float]:
        """The CPU seconds that a whole run would take, for each number of cameras."""
        with tempfile.TemporaryDirectory() as out:  # never resumed, as the three must run together
            jobs = [replace(job, out=Path(out)) for job in self.jobs]
            run_all(jobs, Local(cores=sum(job.cores for job in jobs), gigabytes=math.inf))
            finished = all(job.finished for job in jobs)
            require(finished, f"a timed {jobs[0].role} failed; repeat the command to retry")
            return [self.whole_steps * seconds_a_step(job) for job in jobs]


def seconds_a_step(job: Job) -> float:
    """CPU time of the trainer and its simulators, after the start-up that the first row holds."""
    first, *_, last = read_metrics(job.folder)
    return (last["cpu_seconds"] - first["cpu_seconds"]) / (last["step"] - first["step"])
