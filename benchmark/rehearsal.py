"""Rehearse for a real arm: real_robot.py's control loop, in a simulated scene that training never shows.

python benchmark/rehearsal.py --checkpoint student-cube student-cube-robust
"""

import functools
import itertools
import json
import math
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import pybullet
import tyro
from matplotlib.figure import Figure
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import evaluate
import real_robot
from evaluate import ARM, CONTROL_HZ, DATA, EPISODE_STEPS, Camera, require

WIDTH, HEIGHT = 640, 480
PLACEMENTS = [
    Camera(azimuth, elevation, distance=0.9, fov=42.5, aspect=WIDTH / HEIGHT)
    for azimuth, elevation in ((-45, 30), (-15, 50), (20, 25), (50, 40))
]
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
    workers: int = min(evaluate.CORES, 16)
    """worker processes; the result does not depend on it"""
    json: Path | None = None
    """write the result to this file"""
    picture: Path | None = None
    """save the four placements as the first student sees them; with --trials 0, do only that"""


class StockScene(evaluate.LiftEnv):
    """The task's physics, with PyBullet's own Panda meshes and wooden table, and with shadows."""

    def __init__(self, task: str) -> None:
        super().__init__(task, cams=1)
        table = self.sim.loadURDF(str(DATA / "table/table.urdf"), (0.35, 0, -0.625), useFixedBase=True)
        self.sim.resetBasePositionAndOrientation(self.table, (0, 0, -100), (0, 0, 0, 1))
        self.sim.changeDynamics(table, -1, lateralFriction=self.sim.getDynamicsInfo(self.table, -1)[1])
        self.table, self.start_state = table, self.sim.saveState()

    def load_robot(self) -> int:
        return self.sim.loadURDF(str(DATA / "franka_panda/panda.urdf"), useFixedBase=True)

    def observe(self) -> evaluate.Observation:
        return {}  # the control loop asks for the frames that it uses

    def frame(self) -> np.ndarray:
        options = {"shadow": 1, "flags": pybullet.ER_NO_SEGMENTATION_MASK}
        rgba = self.sim.getCameraImage(WIDTH, HEIGHT, *self.camera.matrices(), **options)[2]
        return np.asarray(rgba, np.uint8).reshape(HEIGHT, WIDTH, 4)[..., :3]


class SimulatedLab:
    """real_robot's arm, camera and clock in one. Time passes only in `sleep`, so rendering takes none."""

    def __init__(self, scene: StockScene) -> None:
        self.scene, self.frame = scene, scene.frame
        self.readings = itertools.count()
        self.seconds, self.ticks = 0.0, 0
        self.goal = scene.hand_pose()
        self.opening = self.opening_goal = HAND_TICKS

    def monotonic(self) -> float:
        return self.seconds

    def sleep(self, seconds: float) -> None:
        self.seconds += seconds
        while self.ticks < math.floor(self.seconds * CONTROL_HZ + 1e-6):
            self.ticks += 1
            self.opening += int(np.sign(self.opening_goal - self.opening))
            self.scene.move(self.goal, cast(Any, self.opening / HAND_TICKS))  # a fraction opens them part way

    def poll(self) -> float:
        return next(self.readings)

    def read(self) -> real_robot.ArmState:
        joints = np.array([state[0] for state in self.scene.sim.getJointStates(self.scene.robot, ARM)])
        busy = self.opening != self.opening_goal
        return real_robot.ArmState(self.poll(), self.scene.hand_pose(), joints, busy)

    def home(self) -> None:
        self.scene.reset()
        self.stop()

    def grip(self, close: bool) -> None:
        self.opening_goal = 0 if close else HAND_TICKS

    def start(self) -> None:
        self.stop()

    def move(self, pose: np.ndarray) -> bool:
        measured = self.scene.hand_pose()
        self.goal = measured + STEP_COVERED * (pose - measured)
        return True

    def stop(self) -> None:
        self.goal = self.scene.hand_pose()


open_scene = functools.cache(StockScene)
open_student = functools.cache(real_robot.load_student)


def set_scene(task: str, seed: int, index: int) -> StockScene:
    """Trial `index` has the object pose of that evaluation trial, and the placements take turns."""
    scene = open_scene(task)
    scene.view = PLACEMENTS[index % len(PLACEMENTS)]
    scene.reset(seed=evaluate.FIRST_TRIAL_SEED * (1 + seed) + index)
    return scene


def rehearse(args: Args, checkpoint: str, index: int) -> dict[str, Any]:
    policy = open_student(checkpoint)
    scene = set_scene(policy.spec.task, args.seed, index)
    lab = SimulatedLab(scene)
    log: list[real_robot.Step] = []
    try:
        real_robot.run_trial(policy, real_robot.Rig(lab, lab, lab), args.steps, log, until=scene.is_lifted)
    except real_robot.Fault as fault:
        return {"index": index, "lifted": False, "steps": len(log), "stopped": str(fault)}
    return {"index": index, "lifted": scene.is_lifted(), "steps": len(log)}


def name(placement: Camera) -> str:
    return f"azimuth {placement.azimuth}, elevation {placement.elevation}"


def save_picture(spec: real_robot.PolicySpec, seed: int, path: Path) -> None:
    figure = Figure(figsize=(10, 4.7), layout="constrained")
    no_ticks: dict[str, Any] = {"xticks": [], "yticks": []}
    panels = figure.subplots(2, len(PLACEMENTS), height_ratios=(3, 4), subplot_kw=no_ticks)
    for index, placement in enumerate(PLACEMENTS):
        frame = set_scene(spec.task, seed, index).frame()
        panels[0, index].imshow(frame)
        panels[0, index].set_title(name(placement), size=10)
        panels[1, index].imshow(real_robot.policy_view(frame, spec.image_size))
    panels[0, 0].set_ylabel("the camera's frame")
    panels[1, 0].set_ylabel("what the policy sees")
    figure.savefig(path, dpi=100)


def main(args: Args) -> None:
    require(args.checkpoint, "name at least one --checkpoint")
    limits = {"trials": (0 if args.picture else 1, 10**4), "steps": (1, 1000), "seed": (0, 2**32)}
    for flag, (low, high) in (limits | {"workers": (1, 256)}).items():
        require(low <= getattr(args, flag) <= high, f"--{flag} must be from {low} to {high}")
    specs = [real_robot.load_student(checkpoint).spec for checkpoint in args.checkpoint]
    for path in filter(None, (args.json, args.picture)):
        require(not path.is_dir(), f"{path} is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
    if args.picture:
        require(args.picture.suffix in (".png", ".jpg", ".pdf"), "--picture must end in .png, .jpg or .pdf")
        save_picture(specs[0], args.seed, args.picture)
        open_scene.cache_clear()  # a worker builds its own
        print(args.picture)
    if args.trials == 0:
        return

    count, places = args.trials * len(PLACEMENTS), len(PLACEMENTS)
    results, outcomes = {}, {}
    pool = ProcessPoolExecutor(min(args.workers, count), initializer=evaluate.become_worker)
    try:
        for checkpoint in args.checkpoint:
            played = pool.map(functools.partial(rehearse, args, checkpoint), range(count))
            trials = list(tqdm(played, checkpoint, count, leave=False, disable=None))
            lifted = [trial["lifted"] for trial in trials]
            outcomes[checkpoint] = {name(camera): lifted[i::places] for i, camera in enumerate(PLACEMENTS)}
            rates = {placement: float(np.mean(lifts)) for placement, lifts in outcomes[checkpoint].items()}
            overall = float(np.mean(lifted))
            results[checkpoint] = {"success_rate": overall, "placements": rates, "trials": trials}
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"Rehearsal in simulation, not on a real arm: lifts in {args.trials} trials at each placement")
    print(real_robot.success_table(outcomes))
    if args.json:
        settings = {"simulation": True, "seed": args.seed, "trials": args.trials, "steps": args.steps}
        args.json.write_text(json.dumps(settings | {"checkpoints": results}, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args, description=__doc__.splitlines()[0]))
    except (evaluate.InputError, real_robot.InputError, OSError, BrokenExecutor) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
