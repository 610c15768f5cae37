"""Measure how much of a step the arm covers, and how near its joints come to their limits.

    python benchmark/arm_motion.py --franky-sim --json arm_motion.json

No real arm is involved. real_robot.py's own rules command models of each backend's planning, and
with --franky-sim also franky itself, against its simulator on this computer.
"""

import importlib.util
import itertools
import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from measure import ROOT, write_result

import evaluate
import real_robot
from real_robot import (
    ACTION_SCALE,
    CONTROL_HZ,
    SETPOINT_SECONDS,
    WORKSPACE_HIGH,
    WORKSPACE_LOW,
    ArmState,
    Rates,
    Rig,
    inverse_kinematics,
    step_rates,
)


@dataclass
class Args:
    speed: float = real_robot.Args.speed
    """as in real_robot.py"""
    acceleration: float = real_robot.Args.acceleration
    """as in real_robot.py"""
    jerk: float = real_robot.Args.jerk
    """as in real_robot.py"""
    walks: int = 200
    """random walks of full steps through the workspace, in which the joints' peaks are sought"""
    franky_sim: bool = False
    """also measure franky against franky-sim, which takes a few minutes"""
    json: Path | None = None
    """write the result to this file"""


LAG_SECONDS = 0.1  # about the damping over the stiffness of Polymetis's joint springs
# Runs pass through these poses, above the middle and two corners of where the object stands.
MIDDLES = ((0.5, 0.0, 0.12, 0.0), (0.42, -0.1, 0.12, 0.0), (0.58, 0.1, 0.12, 0.0))
DIRECTIONS = (*np.eye(4), np.ones(4))  # along x, y, z and yaw, and along all at once
RUN_STEPS = 6
WALK_STEPS = 30
TURN_CHANCE = 0.3  # that a walk changes its direction at a step

# An FR3 also lowers a joint's velocity limit near the ends of its range. These are from its URDF.
FR3_LOW = np.array([-2.9007, -1.8361, -2.9007, -3.077, -2.8763, 0.4398, -3.0508])
FR3_HIGH = np.array([2.9007, 1.8361, 2.9007, -0.1169, 2.8763, 4.6216, 3.0508])
FR3_DECELERATION = np.array([6.0, 2.585, 3.5, 4.0, 17.0, 5.5, 17.0])
FR3_VELOCITY_OFFSET = np.array([0.652, 0.25, 0.2005, 0.3542, 0.5738, 0.4885, 0.4592])


def main(args: Args) -> None:
    share_limits = (real_robot.MIN_SHARE, real_robot.MAX_SHARE)
    limits = dict.fromkeys(("speed", "acceleration", "jerk"), share_limits)
    evaluate.check_limits(args, limits | {"walks": (1, 10**5)})
    evaluate.require(
        importlib.util.find_spec("ruckig"), "needs Ruckig: pip install '.[robot-test]'"
    )
    json_file = evaluate.prepare_output(args.json) if args.json else None
    shares = Rates(args.speed, args.acceleration, args.jerk)

    covered = {
        "franky's plan": coverage(model_rigs(FrankyModel, shares, lag=0)),
        "Polymetis's setpoints": coverage(model_rigs(PolymetisModel, shares, lag=0)),
        "Polymetis with a lag": coverage(model_rigs(PolymetisModel, shares, LAG_SECONDS)),
    }
    peaks = {
        "franky": joint_peaks(FrankyModel, shares, args.walks),
        "Polymetis": joint_peaks(PolymetisModel, shares, args.walks),
    }
    if args.franky_sim:
        with franky_sim_rigs(shares) as rig_at:
            covered["franky with franky-sim"] = coverage(rig_at)

    rows = [["share of a full step", "first step from rest", "under way", "median under way"]]
    for name, result in covered.items():
        first = "{:.0%} to {:.0%}".format(*result["first_step"])
        under_way = "{:.0%} to {:.0%}".format(*result["under_way"])
        rows.append([name, first, under_way, f"{result['median']:.0%}"])
    print(real_robot.markdown_table(rows), end="\n\n")

    rows = [["peak share of a limit", *Rates._fields, "least joint margin", "lowest fingertips"]]
    for name, peak in peaks.items():
        rates = [f"{peak[rate]:.0%}" for rate in Rates._fields]
        margin = f"{peak['joint_margin']:.3f} rad"
        rows.append([name, *rates, margin, f"{1000 * peak['lowest_z']:.1f} mm"])
    print(real_robot.markdown_table(rows))
    settings = {"simulation": True, "shares": shares._asdict(), "walks": args.walks}
    write_result(settings | {"covered": covered, "peaks": peaks}, json_file)


def take_step(rig: Rig, direction: np.ndarray) -> np.ndarray:
    """Command one step, and return how far the fingertips went in its time, in full steps."""
    before = rig.state().pose
    step_ends = rig.clock.monotonic() + 1 / CONTROL_HZ
    rig.move(direction)
    rig.clock.sleep(step_ends - rig.clock.monotonic())
    return (rig.state().pose - before) / ACTION_SCALE


def coverage(rig_at: Callable[[np.ndarray], Rig]) -> dict[str, Any]:
    """The least and the most that is covered of the first and the last step of straight runs."""
    first_steps = []
    last_steps = []
    for middle, axes, sign in itertools.product(MIDDLES, DIRECTIONS, (1, -1)):
        direction = sign * axes
        rig = rig_at(np.array(middle) - 2 * ACTION_SCALE * direction)
        travel = [take_step(rig, direction) for _ in range(RUN_STEPS)]
        rig.arm.stop()
        shares = np.array(travel) @ direction / axes.sum()
        first_steps.append(shares[0])
        last_steps.append(shares[-1])
    return {
        "first_step": [min(first_steps), max(first_steps)],
        "under_way": [min(last_steps), max(last_steps)],
        "median": float(np.median(last_steps)),
    }


def joint_peaks(model: type[ArmModel], shares: Rates, walks: int) -> dict[str, float]:
    """The worst of the planned motion over random walks, each of which ends in a stop."""
    rng = np.random.default_rng(0)
    corners = list(itertools.product(*zip(WORKSPACE_LOW, WORKSPACE_HIGH, strict=True)))
    rig_at = model_rigs(model, shares, lag=0)
    paths = []
    for corner in itertools.islice(itertools.cycle(corners), walks):
        # The joints are nearest to their limits at the corners, so each walk starts near one.
        start = corner + rng.uniform(-4, 4, size=4) * ACTION_SCALE
        rig = rig_at(real_robot.within_joint_range(start.clip(WORKSPACE_LOW, WORKSPACE_HIGH)))
        for step in range(WALK_STEPS):
            if step == 0 or rng.random() < TURN_CHANCE:
                direction = rng.choice((-1.0, 1.0), size=4)
            take_step(rig, direction)
        rig.arm.stop()
        paths.append(np.array(cast(ArmModel, rig.arm).path))

    peaks = {}
    limits = (real_robot.JOINT_VELOCITY, real_robot.JOINT_ACCELERATION, real_robot.JOINT_JERK)
    for order, (name, limit) in enumerate(zip(Rates._fields, limits, strict=True), start=1):
        differences = np.vstack([np.diff(path, order, axis=0) for path in paths])
        peaks[name] = float((abs(differences) / model.TICK_SECONDS**order / limit).max())
    near_ends = max(fr3_velocity_share(path, model.TICK_SECONDS) for path in paths)
    peaks["velocity"] = max(peaks["velocity"], near_ends)

    joints = np.vstack(paths)
    margins = np.minimum(joints - real_robot.JOINT_LOW, real_robot.JOINT_HIGH - joints)
    peaks["joint_margin"] = float(margins.min())
    every_setpoint = round(SETPOINT_SECONDS / model.TICK_SECONDS)
    peaks["lowest_z"] = min(float(pose_of(angles)[2]) for angles in joints[::every_setpoint])
    return peaks


def fr3_velocity_share(path: np.ndarray, tick_seconds: float) -> float:
    velocities = np.diff(path, axis=0) / tick_seconds
    room_ahead = np.where(velocities > 0, FR3_HIGH - path[1:], path[1:] - FR3_LOW)
    limits = np.sqrt(2 * FR3_DECELERATION * room_ahead) - FR3_VELOCITY_OFFSET
    return float((abs(velocities) / limits).max())


def pose_of(joints: np.ndarray) -> np.ndarray:
    pose, _ = real_robot.pose_and_tilt(real_robot.forward_kinematics(joints))
    return pose


# ---- Models of the backends ----------------------------------------------------------------------


class ArmModel:
    """An arm and its clock. Its joints follow a plan, exactly or with a first-order lag."""

    TICK_SECONDS: float

    def __init__(self, pose: np.ndarray, shares: Rates, lag: float) -> None:
        self.shares = shares
        self.catching_up = 1 - math.exp(-self.TICK_SECONDS / lag) if lag else 1.0
        self.joints = np.array(inverse_kinematics(*pose))
        self.path = [self.joints]  # the planned joint angles at every tick
        self.readings = itertools.count()

    def advance(self) -> np.ndarray:
        """The planned joint angles, one tick on."""
        raise NotImplementedError

    def read(self) -> ArmState:
        self.pose = pose_of(self.joints)
        return ArmState(next(self.readings), self.pose, self.joints, busy=False)

    def monotonic(self) -> float:
        return len(self.path) * self.TICK_SECONDS

    def sleep(self, seconds: float) -> None:
        for _ in range(round(seconds / self.TICK_SECONDS)):
            self.path.append(self.advance())
            self.joints = self.joints + self.catching_up * (self.path[-1] - self.joints)


class PolymetisModel(ArmModel):
    """The setpoints that real_robot.py's PolymetisArm sends."""

    TICK_SECONDS = SETPOINT_SECONDS

    def __init__(self, pose: np.ndarray, shares: Rates, lag: float) -> None:
        super().__init__(pose, shares, lag)
        self.ramp = real_robot.step_ramp(pose, shares)

    def advance(self) -> np.ndarray:
        return self.ramp.advance()

    def move(self, pose: np.ndarray) -> None:
        self.ramp.aim(pose / ACTION_SCALE, step_rates(self.pose, self.shares))

    def stop(self) -> None:
        self.ramp.brake(step_rates(self.pose, real_robot.braking(self.shares)))
        while not self.ramp.has_stopped():
            self.sleep(self.TICK_SECONDS)


class FrankyModel(ArmModel):
    """Plans as franky does: with Ruckig, along the axes that the hand has as a motion begins."""

    TICK_SECONDS = 0.001

    def __init__(self, pose: np.ndarray, shares: Rates, lag: float) -> None:
        super().__init__(pose, shares, lag)
        self.ruckig = importlib.import_module("ruckig")
        self.motion = np.zeros((3, 4))  # the position, velocity and acceleration, in steps
        self.motion[0] = pose / ACTION_SCALE

    def plan(self, goal: np.ndarray, rates: Rates) -> None:
        _, _, _, yaw = self.motion[0] * ACTION_SCALE
        self.hand_axes = np.eye(4)
        self.hand_axes[:2, :2] = real_robot.rotation(yaw)
        position, velocity, acceleration = self.motion @ self.hand_axes
        problem = self.ruckig.InputParameter(4)
        problem.current_position = position
        problem.current_velocity = velocity
        problem.current_acceleration = acceleration
        problem.target_position = goal @ self.hand_axes
        for name, rate in rates._asdict().items():
            setattr(problem, f"max_{name}", [rate] * 4)
        self.trajectory = self.ruckig.Trajectory(4)
        self.ruckig.Ruckig(4).calculate(problem, self.trajectory)
        self.seconds_in = 0.0

    def advance(self) -> np.ndarray:
        self.seconds_in += self.TICK_SECONDS
        self.motion = self.trajectory.at_time(self.seconds_in) @ self.hand_axes.T
        return np.array(inverse_kinematics(*self.motion[0] * ACTION_SCALE))

    def move(self, pose: np.ndarray) -> None:
        self.plan(pose / ACTION_SCALE, step_rates(self.pose, self.shares))

    def stop(self) -> None:
        """franky's stop is a motion to the place at which it was asked for."""
        self.plan(self.motion[0], step_rates(self.pose, real_robot.braking(self.shares)))
        self.sleep(self.trajectory.duration)


class NoCamera:
    def poll(self) -> float:
        raise NotImplementedError

    def frame(self) -> np.ndarray:
        raise NotImplementedError


def model_rigs(model: type[ArmModel], shares: Rates, lag: float) -> Callable[[np.ndarray], Rig]:
    def rig_at(pose: np.ndarray) -> Rig:
        arm = model(pose, shares, lag)
        return Rig(cast(real_robot.Arm, arm), NoCamera(), clock=arm)

    return rig_at


# ---- franky itself -------------------------------------------------------------------------------

SETTLE_SECONDS = 0.5


class SimulatorClock:
    """The simulated robot's own time, which a busy computer does not distort."""

    def __init__(self, arm: real_robot.FrankyArm) -> None:
        self.robot = arm.robot

    def monotonic(self) -> float:
        return self.robot.state.time.to_sec()

    def sleep(self, seconds: float) -> None:
        until = self.monotonic() + seconds
        while self.monotonic() < until:
            time.sleep(FrankyModel.TICK_SECONDS)


@contextmanager
def franky_sim_rigs(shares: Rates) -> Iterator[Callable[[np.ndarray], Rig]]:
    command = [sys.executable, str(ROOT / "tests/fakes/franky_server.py")]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as server:
        greeting = next((line for line in server.stdout or () if "listening on" in line), "")
        evaluate.require(greeting, "franky-sim did not start; pip install '.[robot-test]'")
        arm = real_robot.FrankyArm(greeting.split()[-1], shares, realtime=False, will_move=True)
        rig = Rig(arm, NoCamera(), SimulatorClock(arm))

        def rig_at(pose: np.ndarray) -> Rig:
            rig.state()
            arm.move(pose)
            arm.robot.join_motion()
            rig.clock.sleep(SETTLE_SECONDS)
            return rig

        yield rig_at


if __name__ == "__main__":
    description = __doc__.splitlines()[0]
    evaluate.run_script(lambda: main(tyro.cli(Args, description=description)))
