"""A simulator behind real_robot.py's devices, so that its own control loop can run trials."""

import functools
import itertools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import tyro
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import evaluate
import real_robot
from evaluate import CONTROL_HZ
from real_robot import Policy, Student, require

HAND_TICKS = CONTROL_HZ  # the hand takes a second
MAX_DEFAULT_WORKERS = 16
LIMITS = {"steps": (1, 1000), "seed": (0, 2**32), "workers": (1, 256)}

type Outcome = dict[str, Any]
students: list[Student] = []  # in a worker process


class SimulatedLab(ABC):
    """An arm, a camera and a clock in one. Time passes only in `sleep`, so rendering takes none."""

    def __init__(self, scene: Any) -> None:
        """The scene has `reset`, `hand_pose` and `is_lifted`, as `evaluate.LiftEnv` does."""
        self.scene = scene
        self.readings = itertools.count()
        self.seconds = 0.0
        self.ticks = 0
        self.goal = scene.hand_pose()
        self.opening = HAND_TICKS  # of the fingers, in ticks of their travel
        self.opening_goal = HAND_TICKS

    @abstractmethod
    def frame(self) -> np.ndarray: ...

    @abstractmethod
    def joints(self) -> np.ndarray: ...

    @abstractmethod
    def tick(self) -> None:
        """Drive the arm towards `goal`, and the fingers, for one control step."""

    def monotonic(self) -> float:
        return self.seconds

    def sleep(self, seconds: float) -> None:
        self.seconds += seconds
        while self.ticks < math.floor(self.seconds * CONTROL_HZ + real_robot.ROUNDING):
            self.ticks += 1
            self.opening += int(np.sign(self.opening_goal - self.opening))
            self.tick()

    def poll(self) -> float:
        return next(self.readings)

    def read(self) -> real_robot.ArmState:
        joints = self.joints()
        _, tilt = real_robot.pose_and_tilt(real_robot.forward_kinematics(joints))
        busy = self.opening != self.opening_goal
        return real_robot.ArmState(self.poll(), self.scene.hand_pose(), joints, busy, tilt)

    def home(self) -> None:
        self.scene.reset()
        self.stop()

    def grip(self, close: bool) -> None:
        self.opening_goal = 0 if close else HAND_TICKS

    def start(self) -> None:
        self.stop()

    def move(self, pose: np.ndarray) -> None:
        self.goal = pose

    def stop(self) -> None:
        self.goal = self.scene.hand_pose()


def play_trial(policy: Policy, lab: SimulatedLab, steps: int) -> Outcome:
    """The trial ends at a lift. One that a safety rule stops has failed."""
    rig = real_robot.Rig(arm=lab, camera=lab, clock=lab)
    log: list[real_robot.Step] = []
    try:
        real_robot.run_trial(policy, rig, steps, log, until=lab.scene.is_lifted)
    except real_robot.Fault as fault:
        return {"lifted": False, "steps": len(log), "stopped": str(fault)}
    return {"lifted": lab.scene.is_lifted(), "steps": len(log)}


def load_students(checkpoints: tuple[str, ...]) -> list[Student]:
    require(checkpoints, "name at least one --checkpoint")
    loaded = [real_robot.load_student(checkpoint) for checkpoint in checkpoints]
    for student in loaded:
        evaluate.trained_object(cast(Any, student.policy.spec))
    distinct = len({student.digest for student in loaded}) == len(loaded)
    require(distinct, "--checkpoint names the same weights twice")
    return loaded


def default_workers() -> int:
    return min(evaluate.usable_cores(), MAX_DEFAULT_WORKERS)


def play_all(
    play: Callable[[Policy, int], Outcome], loaded: list[Student], count: int, workers: int
) -> list[list[Outcome]]:
    """Each student's trials. `play` takes a policy and a trial's index."""
    trials = []
    with evaluate.worker_pool(min(workers, count), start_worker, loaded) as pool:
        for number, student in enumerate(loaded):
            played = pool.map(functools.partial(play_in_worker, play, number), range(count))
            trials.append(list(tqdm(played, student.name, count, leave=False, disable=None)))
    return trials


def start_worker(loaded: list[Student]) -> None:
    """Workers are handed the weights, since a checkpoint's file may be replaced meanwhile."""
    evaluate.become_worker()
    students.extend(loaded)


def play_in_worker(play: Callable[[Policy, int], Outcome], number: int, index: int) -> Outcome:
    return {"index": index} | play(students[number].policy, index)


def run_benchmark(main: Callable[[Any], None], flags: type, docstring: str) -> None:
    def run() -> None:
        try:
            main(tyro.cli(flags, description=docstring.splitlines()[0]))
        except evaluate.InputError as error:  # Each script has a class of its own.
            raise real_robot.InputError(error) from None

    real_robot.run_script(run)
