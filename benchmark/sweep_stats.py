"""What a sweep measures of each run, and how two rows of runs are compared seed by seed."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import optimize, stats

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from sweep_plan import Curve, Job

LEVELS = (50, 80, 90)  # success, in %
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Measures:
    """Of one finished run. Success is in %, from the cameras that the run trained on."""

    budget: int
    last_success: float
    curve_mean: float | None  # None without a curve
    steps_to: dict[int, float | None]  # by level; None if it never got there


def measure(job: Job) -> Measures:
    curve = job.curve()
    return Measures(
        budget=job.args.total_timesteps,
        last_success=100 * job.scores()[job.trained_view]["success_rate"],
        curve_mean=curve_mean(curve) if len(curve) > 1 else None,
        steps_to={level: steps_to(level, curve) for level in LEVELS} if curve else {},
    )


def curve_mean(curve: Curve) -> float:
    """The area under the curve, over its length."""
    steps, rates = np.transpose(curve)
    return float(100 * np.average((rates[1:] + rates[:-1]) / 2, weights=np.diff(steps)))


def steps_to(level: float, curve: Curve) -> float | None:
    """Where the closest curve that never falls reaches a level. One lucky evaluation counts less."""
    steps, rates = np.transpose(curve)
    rising = optimize.isotonic_regression(100 * rates).x.round(6)
    if rising[-1] < level:
        return None
    after = int(np.argmax(rising >= level))
    if after == 0:
        return float(steps[0])
    around = slice(after - 1, after + 1)
    return float(np.interp(level, rising[around], steps[around]))


@dataclass(frozen=True)
class Difference:
    """A row less its baseline, averaged over the seeds that both have."""

    mean: float
    interval: tuple[float, float] | None  # None if the seeds show no spread

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]


def paired_difference(ours: list[float], baseline: list[float]) -> Difference:
    differences = np.subtract(ours, baseline)
    mean = float(differences.mean())
    if np.allclose(differences, mean):
        return Difference(mean, None)
    low, high = stats.ttest_rel(ours, baseline).confidence_interval(CONFIDENCE)
    return Difference(mean, (float(low), float(high)))
