"""Rehearse for a real arm: real_robot.py's control loop, in a scene that training never shows.

python benchmark/rehearsal.py --checkpoint student-cube student-cube-robust
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import multiprocessing
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
import tyro
from matplotlib.figure import Figure
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))

from stock_scene import StockScene

import evaluate
import real_robot
from evaluate import ARM, CONTROL_HZ, EPISODE_STEPS, Camera, Trial
from real_robot import Student, Verdict, require

WIDTH = 640
HEIGHT = 480
PLACEMENTS = [
    Camera(azimuth, elevation, distance=0.9, fov=42.5, aspect=WIDTH / HEIGHT)
    for azimuth, elevation in ((-45, 30), (-15, 50), (20, 25), (50, 40))
]
PICTURE_SUFFIXES = (".png", ".jpg", ".pdf")
STEP_COVERED = 0.5  # of each commanded step
HAND_TICKS = CONTROL_HZ  # the hand takes a second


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
    workers: int = field(default_factory=lambda: min(evaluate.usable_cores(), 16))
    """worker processes; the result does not depend on it"""
    json: Path | None = None
    """write the result to this file"""
    picture: Path | None = None
    """save the four placements as the first student sees them; with --trials 0, do only that"""


class SimulatedLab:
    """An arm, a camera and a clock in one. Time passes only in `sleep`, so rendering takes none."""

    def __init__(self, scene: StockScene) -> None:
        self.scene = scene
        self.readings = itertools.count()
        self.seconds = 0.0
        self.ticks = 0
        self.goal = scene.hand_pose()
        self.opening = HAND_TICKS  # of the fingers, in ticks of their travel
        self.opening_goal = HAND_TICKS

    def frame(self) -> np.ndarray:
        return self.scene.frame(self.scene.camera, WIDTH, HEIGHT)

    def monotonic(self) -> float:
        return self.seconds

    def sleep(self, seconds: float) -> None:
        self.seconds += seconds
        while self.ticks < math.floor(self.seconds * CONTROL_HZ + real_robot.ROUNDING):
            self.ticks += 1
            self.opening += int(np.sign(self.opening_goal - self.opening))
            part_way_open = cast(Any, self.opening / HAND_TICKS)
            self.scene.move(self.goal, open_fingers=part_way_open)

    def poll(self) -> float:
        return next(self.readings)

    def read(self) -> real_robot.ArmState:
        joints = np.array(evaluate.joint_positions(self.scene.sim, self.scene.robot, ARM))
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
        measured = self.scene.hand_pose()
        self.goal = measured + STEP_COVERED * (pose - measured)

    def stop(self) -> None:
        self.goal = self.scene.hand_pose()


open_scene = functools.cache(StockScene)
students: list[Student] = []  # in a worker process


def set_scene(task: str, seed: int, index: int) -> StockScene:
    """Trial `index` has the object pose of that evaluation trial, and the placements take turns."""
    trial = Trial(seed, index, view=PLACEMENTS[index % len(PLACEMENTS)])
    scene = open_scene(task)
    scene.view = trial.view
    scene.reset(seed=trial.env_seed)
    return scene


def start_worker(loaded: list[Student]) -> None:
    """Workers are handed the weights, since a checkpoint's file may be replaced meanwhile."""
    evaluate.become_worker()
    students.extend(loaded)


def rehearse(args: Args, student_number: int, index: int) -> dict[str, Any]:
    policy = students[student_number].policy
    scene = set_scene(policy.spec.task, args.seed, index)
    lab = SimulatedLab(scene)
    rig = real_robot.Rig(arm=lab, camera=lab, clock=lab)
    log: list[real_robot.Step] = []
    try:
        real_robot.run_trial(policy, rig, args.steps, log, until=scene.is_lifted)
    except real_robot.Fault as fault:
        return {"index": index, "lifted": False, "steps": len(log), "stopped": str(fault)}
    return {"index": index, "lifted": scene.is_lifted(), "steps": len(log)}


def rehearse_all(args: Args, loaded: list[Student]) -> list[list[dict[str, Any]]]:
    """Each student's trials."""
    count = args.trials * len(PLACEMENTS)
    pool = ProcessPoolExecutor(
        max_workers=min(args.workers, count),
        mp_context=multiprocessing.get_context(evaluate.PROCESS_START),
        initializer=start_worker,
        initargs=(loaded,),
    )
    trials = []
    try:
        for number, student in enumerate(loaded):
            played = pool.map(functools.partial(rehearse, args, number), range(count))
            trials.append(list(tqdm(played, student.name, count, leave=False, disable=None)))
    except BrokenExecutor:
        raise ChildProcessError(evaluate.WORKER_DIED) from None
    finally:
        pool.shutdown(cancel_futures=True)
    return trials


def placement_name(index: int) -> str:
    placement = PLACEMENTS[index % len(PLACEMENTS)]
    return f"azimuth {placement.azimuth}, elevation {placement.elevation}"


def summarise(student: Student, trials: list[dict[str, Any]]) -> dict[str, Any]:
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
        frame = SimulatedLab(set_scene(spec.task, seed, index)).frame()
        whole[index].imshow(frame)
        whole[index].set_title(placement_name(index), size=10)
        shrunk[index].imshow(real_robot.shrink_frame(frame, spec.image_size))
    whole[0].set_ylabel("the camera's frame")
    shrunk[0].set_ylabel("what the policy sees")
    figure.savefig(path, dpi=100)
    open_scene.cache_clear()  # Each worker builds a scene of its own.


def check_flags(args: Args) -> None:
    require(args.checkpoint, "name at least one --checkpoint")
    limits = {
        "trials": (0 if args.picture else 1, 10**4),
        "steps": (1, 1000),
        "seed": (0, 2**32),
        "workers": (1, 256),
    }
    real_robot.check_limits(args, limits)
    only_a_picture = (args.trials == 0, "with --trials 0")
    rules: list[tuple[str, object, str]] = [
        (name, *only_a_picture) for name in ("json", "steps", "workers")
    ]
    real_robot.refuse_idle_flags(args, Args(), rules)
    require(args.trials or len(args.checkpoint) == 1, "--trials 0 takes one --checkpoint")
    if args.picture:
        require(args.picture.suffix in PICTURE_SUFFIXES, "--picture must end in .png, .jpg or .pdf")
        require(args.picture != args.json, "--json and --picture name the same file")


def main(args: Args) -> None:
    check_flags(args)
    loaded = [real_robot.load_student(checkpoint) for checkpoint in args.checkpoint]
    for student in loaded:
        evaluate.trained_object(cast(Any, student.policy.spec))
    distinct = len({student.digest for student in loaded}) == len(loaded)
    require(distinct, "--checkpoint names the same weights twice")
    json_file = evaluate.prepare_output(args.json) if args.json else None
    if args.picture:
        picture = evaluate.prepare_output(args.picture)
        save_picture(loaded[0].policy.spec, args.seed, picture)
        real_robot.tell(str(picture))
    if args.trials == 0:
        return

    results = {}
    verdicts = []
    for student, trials in zip(loaded, rehearse_all(args, loaded), strict=True):
        results[student.name] = summarise(student, trials)
        for trial in trials:
            placement = placement_name(trial["index"])
            verdicts.append(Verdict(student.name, student.digest, placement, trial["lifted"]))
    if json_file:
        flags = {"simulation": True, "seed": args.seed, "trials": args.trials, "steps": args.steps}
        json_file.write_text(json.dumps(flags | {"checkpoints": results}, indent=1) + "\n")
    real_robot.tell(f"Lifts in simulation, not on a real arm, in {args.trials} trials a placement")
    real_robot.tell(real_robot.success_table(verdicts))


def run() -> None:
    try:
        main(tyro.cli(Args, description=__doc__.splitlines()[0]))
    except evaluate.InputError as error:  # Each script has a class of its own.
        raise real_robot.InputError(error) from None


if __name__ == "__main__":
    real_robot.run_script(run)
