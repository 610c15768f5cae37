"""Rehearse for a real arm: real_robot.py's control loop, in a scene that training never shows.

python benchmark/rehearsal.py --checkpoint student-cube student-cube-robust
"""

import functools
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))

from simulated_lab import (
    HAND_TICKS,
    LIMITS,
    Outcome,
    SimulatedLab,
    default_workers,
    load_students,
    play_all,
    play_trial,
    run_benchmark,
)
from stock_scene import StockScene

import evaluate
import real_robot
from evaluate import ARM, EPISODE_STEPS, Camera, Trial
from real_robot import Student, Verdict, require

WIDTH = 640
HEIGHT = 480
PLACEMENTS = [
    Camera(azimuth, elevation, distance=0.9, fov=42.5, aspect=WIDTH / HEIGHT)
    for azimuth, elevation in ((-45, 30), (-15, 50), (20, 25), (50, 40))
]
PICTURE_SUFFIXES = (".png", ".jpg", ".pdf")
STEP_COVERED = 0.5  # of each commanded step


@dataclass
class Args:
    checkpoint: tuple[str, ...] = ("student-cube-robust",)
    """students to compare: files, run folders or shipped names"""
    trials: int = 20
    """trials at each of the four placements"""
    steps: int = EPISODE_STEPS
    """control steps in a trial, which ends sooner at a lift"""
    seed: int = evaluate.REPORTING_SEED
    """which object poses; 1000 is for reported scores and 0 for tuning"""
    workers: int = field(default_factory=default_workers)
    """worker processes; the result does not depend on it"""
    json: Path | None = None
    """write the result to this file"""
    picture: Path | None = None
    """save the four placements as the first student sees them; with --trials 0, do only that"""


class StockLab(SimulatedLab):
    """PyBullet's stock scene, with an arm that lags and fingers that travel slowly."""

    def frame(self) -> np.ndarray:
        return self.scene.frame(self.scene.camera, WIDTH, HEIGHT)

    def joints(self) -> np.ndarray:
        return np.array(evaluate.joint_positions(self.scene.sim, self.scene.robot, ARM))

    def tick(self) -> None:
        self.scene.move(self.goal, open_fingers=self.opening / HAND_TICKS)

    def move(self, pose: np.ndarray) -> None:
        measured = self.scene.hand_pose()
        self.goal = measured + STEP_COVERED * (pose - measured)


open_scene = functools.cache(StockScene)


def set_scene(task: str, seed: int, index: int) -> StockScene:
    """Trial `index` has the object pose of that evaluation trial, and the placements take turns."""
    trial = Trial(seed, index, view=PLACEMENTS[index % len(PLACEMENTS)])
    scene = open_scene(task)
    scene.view = trial.view
    scene.reset(seed=trial.env_seed)
    return scene


def rehearse(args: Args, policy: real_robot.Policy, index: int) -> Outcome:
    scene = set_scene(policy.spec.task, args.seed, index)
    return play_trial(policy, StockLab(scene), args.steps)


def placement_name(index: int) -> str:
    placement = PLACEMENTS[index % len(PLACEMENTS)]
    return f"azimuth {placement.azimuth}, elevation {placement.elevation}"


def summarise(student: Student, trials: list[Outcome]) -> dict[str, Any]:
    lifted = [trial["lifted"] for trial in trials]
    places = len(PLACEMENTS)
    rates = {placement_name(first): np.mean(lifted[first::places]) for first in range(places)}
    return {
        "sha256": student.digest,
        "success_rate": np.mean(lifted),
        "placements": rates,
        "trials": trials,
    }


def save_picture(spec: real_robot.PolicySpec, seed: int, path: Path) -> None:
    figure = Figure(figsize=(10, 4.7), layout="constrained")
    no_ticks: dict[str, Any] = {"xticks": [], "yticks": []}
    whole, shrunk = figure.subplots(2, len(PLACEMENTS), height_ratios=(3, 4), subplot_kw=no_ticks)
    for index in range(len(PLACEMENTS)):
        frame = StockLab(set_scene(spec.task, seed, index)).frame()
        whole[index].imshow(frame)
        whole[index].set_title(placement_name(index), size=10)
        shrunk[index].imshow(real_robot.shrink_frame(frame, spec.image_size))
    whole[0].set_ylabel("the camera's frame")
    shrunk[0].set_ylabel("what the policy sees")
    figure.savefig(path, dpi=100)
    open_scene.cache_clear()  # Each worker builds a scene of its own.


def check_flags(args: Args) -> None:
    limits = LIMITS | {"trials": (0 if args.picture else 1, 10**4)}
    real_robot.check_limits(args, limits)
    only_a_picture = (args.trials == 0, "with --trials 0")
    rules: list[tuple[str, object, str]] = [
        (name, *only_a_picture) for name in ("json", "steps", "workers")
    ]
    real_robot.refuse_idle_flags(args, Args(), rules)
    require(args.trials or len(args.checkpoint) <= 1, "--trials 0 takes one --checkpoint")
    if args.picture:
        require(args.picture.suffix in PICTURE_SUFFIXES, "--picture must end in .png, .jpg or .pdf")
        require(args.picture != args.json, "--json and --picture name the same file")


def main(args: Args) -> None:
    check_flags(args)
    loaded = load_students(args.checkpoint)
    json_file = evaluate.prepare_output(args.json) if args.json else None
    if args.picture:
        picture = evaluate.prepare_output(args.picture)
        save_picture(loaded[0].policy.spec, args.seed, picture)
        real_robot.tell(str(picture))
    if args.trials == 0:
        return

    count = args.trials * len(PLACEMENTS)
    played = play_all(functools.partial(rehearse, args), loaded, count, args.workers)
    results = {}
    verdicts = []
    for student, trials in zip(loaded, played, strict=True):
        results[student.name] = summarise(student, trials)
        for trial in trials:
            placement = placement_name(trial["index"])
            verdicts.append(Verdict(student.name, student.digest, placement, trial["lifted"]))
    if json_file:
        flags = {"simulation": True, "seed": args.seed, "trials": args.trials, "steps": args.steps}
        json_file.write_text(json.dumps(flags | {"checkpoints": results}, indent=1) + "\n")
    real_robot.tell(f"Lifts in simulation, not on a real arm, in {args.trials} trials a placement")
    real_robot.tell(real_robot.success_table(verdicts))


if __name__ == "__main__":
    run_benchmark(main, Args, __doc__)
