"""Zero-shot transfer to a second simulator: real_robot.py's control loop in robosuite's Lift.

python benchmark/robosuite_lift.py --checkpoint student-cube-robust
python benchmark/robosuite_lift.py --scripted --trials 40
"""

import functools
import json
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from simulated_lab import (
    LIMITS,
    Outcome,
    SimulatedLab,
    default_workers,
    load_students,
    play_all,
    play_trial,
    run_benchmark,
)

import evaluate
import real_robot
from evaluate import EPISODE_STEPS, Trial
from real_robot import Student, require
from teacher_sac import scripted_action


@dataclass
class Args:
    checkpoint: tuple[str, ...] = ("student-cube-robust",)
    """cube students to compare: files, run folders or shipped names"""
    scripted: bool = False
    """check the harness: the demonstrator, which reads the cube's pose, drives in their place"""
    trials: int = 200
    """trials, each with the cube and the random camera of that evaluation trial"""
    steps: int = EPISODE_STEPS
    """control steps in a trial, which ends sooner at a lift"""
    seed: int = evaluate.REPORTING_SEED
    """which trials; 1000 is for reported scores and 0 for tuning"""
    workers: int = field(default_factory=default_workers)
    """worker processes; the result does not depend on it"""
    json: Path | None = None
    """write the result to this file"""


class RobosuiteLab(SimulatedLab):
    """The arm lags as robosuite's controller makes it. Its fingers are quick, and then it waits."""

    def frame(self) -> np.ndarray:
        return self.scene.frame()

    def joints(self) -> np.ndarray:
        return self.scene.joints()

    def tick(self) -> None:
        self.scene.move(self.goal, open_fingers=self.opening_goal > 0)


class Demonstrator:
    """Stands in for a policy, and ignores the frame."""

    spec = real_robot.PolicySpec("student", "cube", cams=1, width=1)

    def act(self, images: np.ndarray, joints: np.ndarray) -> np.ndarray:
        return scripted_action(open_scene())[None]


@functools.cache
def open_scene() -> Any:
    """Only the workers import robosuite, since an OpenGL context does not survive a fork."""
    from robosuite_scene import RobosuiteScene

    return RobosuiteScene()


def set_scene(seed: int, index: int) -> Any:
    scene = open_scene()
    scene.reset(seed=Trial(seed, index, "random").env_seed)
    return scene


def play(args: Args, policy: real_robot.Policy, index: int) -> Outcome:
    return play_trial(policy, RobosuiteLab(set_scene(args.seed, index)), args.steps)


def check_can_play(loaded: list[Student]) -> None:
    for student in loaded:
        task = student.policy.spec.task
        require(task == "cube", f"{student.name} lifts the {task}, and robosuite's Lift has a cube")
    require(find_spec("robosuite"), "robosuite is not installed; docs/robosuite.md says how")


def summarise(trials: list[Outcome]) -> dict[str, Any]:
    score = evaluate.summarise([trial["lifted"] for trial in trials])
    del score["mean_return"]  # a trial ends at its lift
    return score


def main(args: Args) -> None:
    real_robot.check_limits(args, LIMITS | {"trials": (1, 10**4)})
    real_robot.refuse_idle_flags(args, Args(), [("checkpoint", args.scripted, "with --scripted")])
    if args.scripted:
        loaded = [Student(name="the demonstrator", digest="", policy=cast(Any, Demonstrator()))]
    else:
        loaded = load_students(args.checkpoint)
    check_can_play(loaded)
    json_file = evaluate.prepare_output(args.json) if args.json else None

    played = play_all(functools.partial(play, args), loaded, args.trials, args.workers)
    real_robot.tell("Lifts in robosuite, which is a simulation, from random cameras")
    results = {}
    for student, trials in zip(loaded, played, strict=True):
        score = summarise(trials)
        real_robot.tell(f"{student.name}: {evaluate.describe(score)}")
        results[student.name] = {"sha256": student.digest, **score, "trials": trials}
    if json_file:
        flags = {"simulation": True, "seed": args.seed, "trials": args.trials, "steps": args.steps}
        json_file.write_text(json.dumps(flags | {"checkpoints": results}, indent=1) + "\n")


if __name__ == "__main__":
    run_benchmark(main, Args, __doc__)
