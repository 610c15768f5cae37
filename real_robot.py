"""Run a student on a real Panda, from one RealSense camera that needs no calibration.

    python real_robot.py --backend franky --host ADDRESS          # a dry run, which moves nothing
    python real_robot.py --backend franky --host ADDRESS --move   # 20 trials at 4 placements

This code has not been run on a real arm, and its limits do not replace a hand on the stop button.
Read docs/real_robot.md first.

Contents
    1. The control loop and the protocol   Args, run_trial, run_protocol, main
    2. The safety rules                    Rig, the table, the joints' limits
    3. The arms                            DryRun, FrankyArm, PolymetisArm
    4. The camera                          RealSense
    5. Machinery                           the operator, records, tables, flags' limits, stopping
    6. Blocks copied from evaluate.py      the task, kinematics, networks, checkpoints, errors

A *pose* is the fingertips' (x, y, z, yaw), in metres and radians from the robot's base. A *frame*
is an image, and a *placement* is where the camera stands.
"""

import hashlib
import importlib.util
import io
import itertools
import json
import math
import os
import re
import select
import shlex
import signal
import subprocess
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TextIO

import matplotlib.pyplot as plt
import numpy as np
import torch
import tyro
from PIL import Image
from torch import Tensor, nn

# ==== 1. The control loop and the protocol ========================================================


@dataclass
class Args:
    checkpoint: str = "student-cube-robust"
    """a student: a file, a run folder or a shipped name"""
    backend: Literal["polymetis", "franky"] = "polymetis"
    """Polymetis is what the paper used; franky is maintained"""
    host: str | None = None
    """required: the robot's address for franky, the control PC's for Polymetis"""
    move: bool = False
    """command the arm and the hand; without it, one trial's targets are only printed"""

    # The protocol
    trials: int = 20
    """trials at each camera placement"""
    placements: int = 4
    """camera placements"""
    steps: int = field(default_factory=lambda: EPISODE_STEPS)
    """control steps in a trial"""
    run_dir: Path | None = None
    """where the trials go (a new folder in runs/); name an earlier one to carry on with it"""

    # The camera
    camera_serial: str | None = None
    """which RealSense, if there are several"""
    recording: Path | None = None
    """replay this RealSense recording in place of a camera, in a dry run"""

    # The arm
    speed: float = 0.6
    """the share of a joint's velocity limit that a step may use, from 0.02 to 0.7"""
    acceleration: float = 0.7
    """the share of a joint's acceleration limit that a step may use, from 0.02 to 0.7"""
    jerk: float = 0.1
    """the share of a joint's jerk limit that a step may use, from 0.02 to 0.7"""
    realtime: bool = True
    """franky: insist on a real-time kernel; only a simulator or a dry run can do without"""
    bridge_python: str = "conda run --no-capture-output -n polymetis python"
    """Polymetis: the command that starts Python with its conda environment activated"""


@dataclass(frozen=True)
class Step:
    """What one control step leaves in a trial's record."""

    image: np.ndarray  # the frame as the policy saw it
    joints: np.ndarray
    pose: np.ndarray
    action: np.ndarray
    target: np.ndarray
    seconds: float  # from the start of the trial to the command
    latency: float  # from taking the frame to the policy's answer
    hand_seconds: float  # spent waiting for the hand


def run_trial(
    policy: Policy,
    rig: Rig,
    steps: int,
    log: list[Step],
    until: Callable[[], object] = lambda: False,
) -> None:
    """One episode, from the start pose with the hand open. However it ends, the arm is stopped.

    Steps are appended to the caller's `log`, so that a fault loses none of them.
    """
    clock = rig.clock
    with stopping_afterwards(rig.arm):
        rig.start()
        trial_began = clock.monotonic()
        for _ in range(steps):
            step_began = clock.monotonic()
            frame = rig.frame(policy.spec.image_size)
            state = rig.state()
            action = policy.act(frame[None, None], state.joints[None])[0]  # one env, one camera
            latency = rig.frames.age()
            check_action(action, latency)

            # The simulator's hand moves within one step, but the real one takes a second. The arm
            # and the policy wait for it, so that the policy meets the world it was trained in.
            hand_seconds = 0.0
            close = bool(action[GRIPPER] <= 0)
            if close != bool(rig.hand_closed):
                rig.hold()
                rig.set_hand(close)
                hand_seconds = rig.frames.age() - latency
                step_began = clock.monotonic()

            target = rig.move(action)
            step = Step(
                image=frame,
                joints=state.joints,
                pose=state.pose,
                action=action,
                target=target,
                seconds=clock.monotonic() - trial_began,
                latency=latency,
                hand_seconds=hand_seconds,
            )
            log.append(step)

            # Each step times itself, so the arm never hurries to make up for a late one.
            clock.sleep(max(0, step_began + 1 / CONTROL_HZ - clock.monotonic()))
            if until():
                break
        rig.state()  # This reading reveals a fault in the last step.


def run_protocol(args: Args, student: Student, rig: Rig, folder: Path) -> None:
    """The paper's Tables II and III: trials at each placement, set and judged by an operator."""
    task = student.policy.spec.task
    place_object = f"Put the {task} 40 to 60 cm before the base, within 15 cm of the centre line."
    if not args.move:
        place_camera(student.policy, rig, folder, placement=1)
        ask(f"{place_object} The arm will not move.")
        record_trial(args, student, rig, folder, placement=1)
        return

    for placement in range(1, args.placements + 1):
        camera_placed = False
        while (judged := count_judged(folder, student, placement)) < args.trials:
            return_to_start(rig)
            if not camera_placed:  # The arm now stands as it does in the reference frame.
                place_camera(student.policy, rig, folder, placement)
                camera_placed = True
            tell(f"Placement {placement}, trial {judged + 1} of {args.trials}.")
            ask(f"{place_object} Stand back, with a hand on the stop button.")
            record_trial(args, student, rig, folder, placement)


def return_to_start(rig: Rig) -> None:
    if rig.hand_closed is not False:
        ask("The hand will open. Take hold of anything that is in it.")
        rig.state()  # The robot may have been stopped while the question waited.
        rig.set_hand(close=False)
    ask("The arm will move to its start pose. Clear its way, and stand back.")
    rig.home()


def place_camera(policy: Policy, rig: Rig, folder: Path, placement: int) -> None:
    tell(f"This student knows only cameras at {policy.spec.camera_range}.")
    tell("Azimuth 0 faces the robot, and 90 is on the robot's left.")
    ask(f"Placement {placement}: stand the camera in that range, aimed 50 cm before the base.")
    while True:
        picture = unused_path(folder, f"placement-{placement}-view-{{}}.png")
        show_frames(policy, rig, picture)
        question = f"Are the hand and the table framed like the reference in {picture}?"
        if ask(question, "y", "n") == "y":
            return


def record_trial(args: Args, student: Student, rig: Rig, folder: Path, placement: int) -> None:
    """Run a trial and save it, even if it is cut short. It is saved again with its verdict."""
    path = unused_path(folder, "trial-{:03}.npz")
    log: list[Step] = []
    record: dict[str, Any] = {
        "checkpoint": student.name,
        "weights": student.digest,
        "placement": placement,
        "move": args.move,
        "lifted": None,
    }
    try:
        run_trial(student.policy, rig, args.steps, log)
        save_trial(path, record, log)
        slowest = max(step.latency for step in log)
        tell(f"Saved {path}. The slowest action took {1000 * slowest:.0f} ms.")
        if args.move:
            question = f"Was the {student.policy.spec.task} held 10 cm up? (r repeats the trial)"
            verdict = ask(question, "y", "n", "r")
            record["lifted"] = {"y": True, "n": False, "r": None}[verdict]
            save_trial(path, record, log)
    except BaseException as error:
        record["stopped"] = str(error) or type(error).__name__
        save_trial(path, record, log)
        raise


def main(args: Args, clock: Clock = time) -> None:
    args = checked_flags(args)
    student = load_student(args.checkpoint)
    policy = student.policy
    folder = args.run_dir or Path("runs", f"{policy.spec.task}__real_robot__{int(time.time())}")
    check_folder(folder)

    torch.set_num_threads(1)  # The other cores are left to the arm's 1 kHz loop.
    policy.act(policy.reference_frame[None].numpy(), START_JOINTS[None])  # The first call is slow.

    # Guiding the arm by hand can cut the link to it, so the operator does that before we connect.
    table_height = read_table_height(folder, args.host)
    must_measure_table = args.move and table_height is None
    if must_measure_table:
        ask(
            "Guide the fingers onto the table, pointing straight down, 50 cm before the base. "
            "Then make the robot ready for control."
        )

    # On leaving, this stack runs from last to first, so the arm is stopped before all else.
    with signals_handled_by(interrupt), ExitStack() as shutdown:
        arm = connect_arm(args)
        shutdown.callback(guarded, "disconnect from the arm", arm.close)
        camera = RealSense(args.camera_serial, args.recording)
        shutdown.callback(guarded, "close the camera", camera.close)
        rig = Rig(arm if args.move else DryRun(arm), camera, clock)
        if args.move:
            shutdown.callback(show_results, folder)
        shutdown.callback(guarded, "stop the arm", rig.arm.stop)
        shutdown.callback(set_signal_handlers, signal.SIG_IGN)

        state = rig.state()
        if must_measure_table:
            table_height = measure_table(state)
        rig.table_height = table_height or 0.0
        folder.mkdir(parents=True, exist_ok=True)
        sitting = asdict(args) | {"table_height": table_height}
        save_json(unused_path(folder, "args-{}.json"), sitting)
        if must_measure_table:
            ask(
                "The arm will move from the table to its start pose. Clear its way, and stand back."
            )
            rig.home()
        run_protocol(args, student, rig, folder)


# ==== 2. The safety rules =========================================================================

STALE_SECONDS = 0.3  # the age at which a frame or a robot state is no longer trusted
POLL_SECONDS = 0.005
HAND_SECONDS = 3.0
HOME_SECONDS = 120.0  # enough to cross a joint's range at the lowest --speed
HOME_TOLERANCE = 0.1  # radians, at any joint
MAX_TILT = math.radians(12)  # of the hand from the vertical, in a trial


class Fault(OSError):
    """A device's reason to stop the arm and end the run. Nothing is retried or recovered."""


@dataclass(frozen=True)
class ArmState:
    stamp: float  # changes with every new reading
    pose: np.ndarray
    joints: np.ndarray
    busy: bool  # whether `home`, `grip` or `start` is still under way
    tilt: float = 0.0  # radians between the hand and the vertical


class Arm(Protocol):
    """No command but `stop` waits for its motion, so the caller can keep watch."""

    def read(self) -> ArmState: ...
    def home(self) -> None: ...
    def grip(self, close: bool) -> None: ...
    def start(self) -> None: ...  # gets ready for `move`
    def move(self, pose: np.ndarray) -> None: ...
    def stop(self) -> None: ...


class Webcam(Protocol):
    def poll(self) -> float: ...  # the newest frame's number, without waiting
    def frame(self) -> np.ndarray: ...  # that frame, as uint8 RGB


class Clock(Protocol):
    """The `time` module, or a simulation's stand-in for it."""

    def monotonic(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


class Rig:
    """An arm and a camera behind the safety rules, which are the same for every backend."""

    def __init__(self, arm: Arm, camera: Webcam, clock: Clock) -> None:
        self.arm = arm
        self.camera = camera
        self.clock = clock
        self.frames = Watchdog("camera frame", camera.poll, clock)
        self.states = Watchdog(
            "robot state (a reflex, a user stop or a lost link)", self.poll_arm, clock
        )
        self.hand_closed: bool | None = None  # unknown until the first command
        self.table_height = 0.0

    def frame(self, size: int) -> np.ndarray:
        """A new frame, at the policy's size."""
        self.frames.wait()
        return shrink_frame(self.camera.frame(), size)

    def state(self) -> ArmState:
        """A new reading of the arm."""
        self.states.wait()
        return self.latest

    def poll_arm(self) -> float:
        state = self.arm.read()
        if not np.isfinite([state.stamp, state.tilt, *state.pose, *state.joints]).all():
            raise Fault("the robot's state is not finite")
        self.latest = state
        return state.stamp

    def wait_for(self, what: str, seconds: float) -> None:
        deadline = self.clock.monotonic() + seconds
        while self.state().busy:
            if self.clock.monotonic() > deadline:
                raise Fault(f"{what} did not finish in {seconds:g} s")
            self.clock.sleep(POLL_SECONDS)

    def home(self) -> None:
        check_way_home(self.state().joints, self.table_height)
        with stopping_afterwards(self.arm):
            self.arm.home()
            self.wait_for("the move to the start pose", HOME_SECONDS)
        if abs(self.state().joints - START_JOINTS).max() > HOME_TOLERANCE:
            raise Fault("the arm stopped short of the start pose")

    def set_hand(self, close: bool) -> None:
        """The Franka Hand stalls on a repeated command, and cannot be interrupted."""
        if close != self.hand_closed:
            self.arm.grip(close)
            self.hand_closed = close
            self.wait_for("the hand", HAND_SECONDS)

    def start(self) -> None:
        state = self.state()
        advice = "guide them to about x 0.5, y 0, z 0.22, yaw 0, pointing down"
        if (state.pose < WORKSPACE_LOW).any() or (state.pose > WORKSPACE_HIGH).any():
            raise Fault(
                f"the fingertips are outside the workspace, at {state.pose.round(3)}; {advice}"
            )
        if state.tilt > MAX_TILT:
            raise Fault(
                f"the fingers are tilted by {math.degrees(state.tilt):.0f} degrees; {advice}"
            )
        self.arm.start()
        self.wait_for("the start of control", HOME_SECONDS)

    def move(self, action: np.ndarray) -> np.ndarray:
        """Step from the measured pose, so a blocked arm builds up no force. Return the target."""
        state = self.latest
        target = next_pose(state.pose, action)
        is_one_step = abs(target - state.pose) <= ACTION_SCALE + ROUNDING
        if not is_one_step.all():
            raise Fault(f"the fingertips have left the workspace, at {state.pose.round(3)}")
        if state.tilt > MAX_TILT:
            raise Fault(f"the hand has tilted by {math.degrees(state.tilt):.0f} degrees")
        target = above_table(target, self.table_height, state.tilt)
        target = within_joint_range(target)
        self.arm.move(target)
        return target

    def hold(self) -> None:
        self.move(np.zeros(ACTION_SIZE))


class Watchdog:
    """Waits for a new reading, since cameras and robots hand over their last, however old it is."""

    def __init__(self, what: str, poll: Callable[[], float], clock: Clock) -> None:
        self.what = what
        self.poll = poll
        self.clock = clock
        self.stamp = math.nan
        self.seen_at = -math.inf

    def wait(self) -> None:
        if self.age() > STALE_SECONDS:  # Nobody was watching, so the reading on offer may be old.
            self.note(self.poll())
        while (stamp := self.poll()) == self.stamp:
            if self.age() > STALE_SECONDS:
                raise Fault(f"no new {self.what} for {STALE_SECONDS:g} s")
            self.clock.sleep(POLL_SECONDS)
        self.note(stamp)

    def note(self, stamp: float) -> None:
        self.stamp = stamp
        self.seen_at = self.clock.monotonic()

    def age(self) -> float:
        return self.clock.monotonic() - self.seen_at


def check_action(action: np.ndarray, latency: float) -> None:
    if not np.isfinite(action).all():
        raise Fault(f"the policy's action is not finite: {action}")
    if latency > STALE_SECONDS:
        raise Fault(f"the frame was {latency:.2f} s old when its action came; is the CPU busy?")


# ---- The table -----------------------------------------------------------------------------------

# A pose's point lies between the finger pads. At the workspace's floor of 12 mm, the fingers' ends
# therefore clear a level table by 4.8 mm.
FINGER_OVERHANG = 0.0072  # metres from that point down to the fingers' ends
FINGER_SPREAD = 0.05  # metres from that point out to an open finger's outer edge
TABLE_TOLERANCE = 0.004  # metres by which the table may be off the level of the robot's base
MAX_MEASURING_TILT = math.radians(3)
HOMING_SAG = 0.001  # metres that the fingers may sink on their way to the start pose
HOMING_SAMPLES = 100
ROUNDING = 1e-6


def measure_table(state: ArmState) -> float:
    """The table's height, from fingers that rest on it. A tilt errs on the safe side, upwards."""
    x, y, z, _ = state.pose
    advice = "guide the fingers onto the table, pointing straight down, at about x 0.5, y 0"
    if not np.array_equal((x, y), np.clip((x, y), WORKSPACE_LOW[:2], WORKSPACE_HIGH[:2])):
        raise Fault(f"the fingers are outside the workspace, at x {x:.2f}, y {y:.2f}; {advice}")
    if state.tilt > MAX_MEASURING_TILT:
        raise Fault(f"the fingers are tilted by {math.degrees(state.tilt):.1f} degrees; {advice}")
    height = float(z - FINGER_OVERHANG)
    if abs(height) > TABLE_TOLERANCE:
        raise Fault(
            f"the fingers end {1000 * height:+.1f} mm from the level of the robot's base, and the "
            f"table must be within {1000 * TABLE_TOLERANCE:g} mm of it; take off any mat, and "
            f"{advice}"
        )
    return height


def above_table(pose: np.ndarray, table_height: float, tilt: float) -> np.ndarray:
    """Raise the floor by what a high table and a tilted finger take of the clearance."""
    x, y, z, yaw = pose
    _, _, floor, _ = WORKSPACE_LOW
    floor += max(table_height, 0) + FINGER_SPREAD * math.sin(tilt)
    return np.array([x, y, max(z, floor), yaw])


def finger_height(joints: np.ndarray) -> float:
    """The height of the lowest point of the open fingers."""
    (_, _, z, _), tilt = pose_and_tilt(forward_kinematics(joints))
    return z - FINGER_OVERHANG * math.cos(tilt) - FINGER_SPREAD * math.sin(tilt)


def check_way_home(joints: np.ndarray, table_height: float) -> None:
    """The way home is straight in the joints' angles, so the fingers' path can dip."""
    heights = [
        finger_height(on_the_way)
        for on_the_way in np.linspace(joints, START_JOINTS, HOMING_SAMPLES)
    ]
    lowest_allowed = min(heights[0] - HOMING_SAG, table_height + TABLE_TOLERANCE)
    if min(heights) < lowest_allowed:
        advice = "guide them to about x 0.5, y 0, pointing down, with the elbow up"
        raise Fault(f"the fingers would hit the table on their way to the start pose; {advice}")


# ---- The joints' limits --------------------------------------------------------------------------


class Rates(NamedTuple):
    """Limits on a motion, or shares of such limits."""

    velocity: float
    acceleration: float
    jerk: float


# Each limit is the tightest of the Panda's, the FR3's and Polymetis's franka_hardware.yaml.
JOINT_LOW = np.array([-2.74, -1.66, -2.80, -2.97, -2.80, 0.55, -2.80])
JOINT_HIGH = np.array([2.74, 1.66, 2.80, -0.17, 2.80, 3.65, 2.80])
JOINT_VELOCITY = np.array([2.075, 2.075, 2.075, 2.075, 2.51, 2.51, 2.51])
JOINT_ACCELERATION = np.array([10.0, 7.5, 10.0, 10.0, 10.0, 10.0, 10.0])
JOINT_JERK = np.array([5000.0, 3750.0, 5000.0, 5000.0, 5000.0, 5000.0, 5000.0])
ELBOW = 3  # joint 4
HAND_JOINT = 6  # joint 7, which turns the hand

# A target keeps these radians from the end of a joint's range, since an arm that changes direction
# swings wide of its targets.
ELBOW_MARGIN = 0.07
HAND_JOINT_MARGIN = 0.2

MIN_SHARE = 0.02
MAX_SHARE = 0.7
CURVE_SHARE = 0.2  # of the acceleration limit, for holding a straight line at a steady speed
MAX_HOMING_SPEED = 0.2  # as a share, since the way home can be long and the operator is near
BRAKING_JERK = 0.1  # the share that builds up full braking within a few hundredths of a second
NUDGE = 0.001  # metres
PROBE = 0.05  # steps, for finite differences
HEADINGS = 12  # horizontal directions in which a step is probed


def within_joint_range(pose: np.ndarray) -> np.ndarray:
    """Of the seven joints, only the elbow and the hand's can reach their ends in the workspace."""
    x, y, z, yaw = pose
    while inverse_kinematics(x, y, z, 0)[ELBOW] < JOINT_LOW[ELBOW] + ELBOW_MARGIN:
        x += NUDGE  # The elbow unfolds as the hand leaves the base.
    angle_at_zero_yaw = inverse_kinematics(x, y, z, 0)[HAND_JOINT]  # It turns against the yaw.
    lowest_yaw = angle_at_zero_yaw - (JOINT_HIGH[HAND_JOINT] - HAND_JOINT_MARGIN)
    highest_yaw = angle_at_zero_yaw - (JOINT_LOW[HAND_JOINT] + HAND_JOINT_MARGIN)
    return np.array([x, y, z, np.clip(yaw, lowest_yaw, highest_yaw)])


def step_rates(pose: np.ndarray, shares: Rates) -> Rates:
    """How fast x, y, z and yaw may all change at once near `pose`, with the joints within `shares`.

    The unit is a full step, so a velocity of 5 is half a step in each tenth of a second. The hand
    moves in straight lines, which keeps it off the table. What a line asks of the joints varies
    about twofold over the workspace, so the rates are worked out anew for each step.
    """
    slope, curve = joint_demands(pose)
    velocity = shares.velocity / max(slope / JOINT_VELOCITY)
    velocity_on_a_curve = math.sqrt(CURVE_SHARE / max(curve / JOINT_ACCELERATION))
    return Rates(
        velocity=min(velocity, velocity_on_a_curve),
        acceleration=shares.acceleration / max(slope / JOINT_ACCELERATION),
        jerk=shares.jerk / max(slope / JOINT_JERK),
    )


def joint_demands(pose: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each joint's largest first and second derivative along any full step near `pose`."""
    # franky limits the hand's own axes, so a diagonal step can have any heading.
    headings = np.linspace(0, math.pi, HEADINGS, endpoint=False)
    diagonals = [
        (math.sqrt(2) * math.cos(heading), math.sqrt(2) * math.sin(heading), up, turn)
        for heading, up, turn in itertools.product(headings, (-1, 1), (-1, 1))
    ]
    probes = PROBE * ACTION_SCALE * np.array(diagonals)

    # The arm is at its most stretched and most folded at corners of the box of possible targets.
    x, y, z, _ = pose
    sideways = math.copysign(1, y)
    slopes = []
    curves = []
    for out, up in itertools.product((-1, 1), (-1, 1)):
        corner = next_pose(np.array([x, y, z, 0]), np.array([out, out * sideways, up, 0]))
        here = np.array(inverse_kinematics(*corner))
        ahead = np.array([inverse_kinematics(*probed) for probed in (corner + probes).tolist()])
        behind = np.array([inverse_kinematics(*probed) for probed in (corner - probes).tolist()])
        slopes.append((ahead - behind) / (2 * PROBE))
        curves.append((ahead - 2 * here + behind) / PROBE**2)
    return abs(np.vstack(slopes)).max(axis=0), abs(np.vstack(curves)).max(axis=0)


def homing_rates(distances: np.ndarray, shares: Rates) -> Rates:
    """How fast the joints may cover `distances` together. The unit is the whole way."""
    return Rates(
        velocity=min(shares.velocity, MAX_HOMING_SPEED) / max(distances / JOINT_VELOCITY),
        acceleration=shares.acceleration / max(distances / JOINT_ACCELERATION),
        jerk=shares.jerk / max(distances / JOINT_JERK),
    )


def joint_distances(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """None is quite zero, because rates are divided by them."""
    least_radians = 0.001
    return np.maximum(abs(end - start), least_radians)


def braking(shares: Rates) -> Rates:
    """A stop brakes as hard as is allowed, however gently the arm was asked to move."""
    return Rates(shares.velocity, acceleration=MAX_SHARE, jerk=max(shares.jerk, BRAKING_JERK))


# ---- Where the hand is ---------------------------------------------------------------------------

FLANGE_TO_TCP = 0.1034  # metres to Franka's tool centre point
TCP_TO_FINGERTIPS = 0.0016  # metres from there to the point that the simulator controls


def link_transform(
    a: float = 0.0, d: float = 0.0, alpha: float = 0.0, theta: float = 0.0
) -> np.ndarray:
    """One link, by its Denavit-Hartenberg parameters in Craig's convention."""
    along_x = np.eye(4)
    along_x[0, 3] = a
    along_x[1:3, 1:3] = rotation(alpha)
    along_z = np.eye(4)
    along_z[2, 3] = d
    along_z[:2, :2] = rotation(theta)
    return along_x @ along_z


def rotation(angle: float) -> np.ndarray:
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def forward_kinematics(joints: np.ndarray) -> np.ndarray:
    """The 4x4 transform from the base to the tool centre point."""
    quarter_turn = math.pi / 2
    wrist_to_flange = HAND_LENGTH - TCP_TO_FINGERTIPS - FLANGE_TO_TCP
    links = (  # each joint's a, d and alpha
        (0, SHOULDER_HEIGHT, 0),
        (0, 0, -quarter_turn),
        (0, UPPER_ARM_LENGTH, quarter_turn),
        (ELBOW_OFFSET, 0, quarter_turn),
        (-ELBOW_OFFSET, FOREARM_LENGTH, -quarter_turn),
        (0, 0, quarter_turn),
        (WRIST_OFFSET, wrist_to_flange, quarter_turn),
    )
    transform = np.eye(4)
    for (a, d, alpha), angle in zip(links, joints, strict=True):
        transform = transform @ link_transform(a, d, alpha, angle)
    return transform @ stock_hand_transform()


def stock_hand_transform() -> np.ndarray:
    """From the flange to a Franka Hand's tool centre point."""
    return link_transform(d=FLANGE_TO_TCP, theta=-HAND_MOUNT_ANGLE)


def pose_and_tilt(tcp: np.ndarray) -> tuple[np.ndarray, float]:
    """From the tool centre point's 4x4 transform, whose z axis runs along the fingers."""
    forward, _, along_fingers, origin = tcp[:3].T
    position = origin + TCP_TO_FINGERTIPS * along_fingers
    yaw = math.atan2(forward[1], forward[0])
    tilt = math.acos(np.clip(-along_fingers[2], -1, 1))
    return np.array([*position, yaw]), tilt


# ==== 3. The arms =================================================================================

HAND_SPEED = 0.1  # metres a second
HAND_FORCE = 20.0  # newtons
HAND_WIDTHS = (0.075, 0.083)  # metres that a homed Franka Hand may report, for its nominal 0.08
BRAKE_SECONDS = 2.0


@contextmanager
def faults_of(library: str) -> Iterator[None]:
    """Turn whatever a hardware library raises into a one-line Fault."""
    try:
        yield
    except Fault, InputError:
        raise
    except Exception as error:
        message = " ".join(str(error).split())
        raise Fault(f"{library}: {type(error).__name__}: {message}") from error


def import_hardware(module: str, advice: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"cannot import {module} ({error}); {advice}") from error


def connect_arm(args: Args) -> FrankyArm | PolymetisArm:
    host = str(args.host)
    shares = Rates(args.speed, args.acceleration, args.jerk)
    if args.backend == "franky":
        return FrankyArm(host, shares, realtime=args.realtime, will_move=args.move)
    return PolymetisArm(host, shares, python=args.bridge_python)


def check_hand(open_width: float, how_to_home: str) -> None:
    """A hand that has not been homed reports a width of 0, so "opening" it would shut it."""
    narrowest, widest = HAND_WIDTHS
    require(
        narrowest <= open_width <= widest,
        f"the hand opens to {1000 * open_width:.0f} mm, so it is not a homed Franka Hand, which "
        f"opens to 80 mm; with nothing between its fingers, {how_to_home}",
    )


class DryRun:
    """Reads an arm, and prints the commands in place of sending them."""

    def __init__(self, arm: Arm) -> None:
        self.read = arm.read

    def home(self) -> None:
        tell("would move to the start pose")

    def grip(self, close: bool) -> None:
        tell("would close the hand" if close else "would open the hand")

    def start(self) -> None:
        tell("dry run: nothing is commanded without --move")

    def move(self, pose: np.ndarray) -> None:
        x, y, z, yaw = pose
        tell(f"would move to x {x:.3f}  y {y:+.3f}  z {z:.3f}  yaw {yaw:+.2f}")

    def stop(self) -> None:
        """Nothing was started, and a controller that somebody else runs is not ours to end."""


# ---- franky --------------------------------------------------------------------------------------


class FrankyArm:
    """franky plans each motion from the running one, inside libfranka's 1 kHz loop."""

    # franky takes a motion's limits as fractions of fixed ones. These are ours, in steps. They lie
    # above all that `step_rates` gives, and within what franky accepts for either robot.
    TOP_RATES = Rates(velocity=12.0, acceleration=80.0, jerk=40_000.0)
    TOOL_TOLERANCE = 0.002  # in any entry of the tool's transform

    @faults_of("franky")
    def __init__(self, host: str, shares: Rates, realtime: bool, will_move: bool) -> None:
        self.franky = import_hardware("franky", "install it as docs/real_robot.md says")
        self.shares = shares
        self.will_move = will_move
        self.homing = False
        self.opening = False
        self.hand_command: Any = None  # the future of the one command in flight
        self.connect(host, realtime)

        tool_error = abs(self.robot.state.F_T_EE.matrix - stock_hand_transform()).max()
        is_stock = tool_error < self.TOOL_TOLERANCE
        require(is_stock, "the end effector is not a stock Franka Hand; select that in Desk")
        self.open_width = self.gripper.max_width
        check_hand(self.open_width, f"home it in Desk, or with franky.Gripper({host!r}).homing()")

        metres, _, _, radians = ACTION_SCALE
        for name, rate in self.TOP_RATES._asdict().items():
            getattr(self.robot, f"translation_{name}_limit").set(rate * metres)
            getattr(self.robot, f"rotation_{name}_limit").set(rate * radians)

    def connect(self, host: str, realtime: bool) -> None:
        franky = self.franky
        config = franky.RealtimeConfig.Enforce if realtime else franky.RealtimeConfig.Ignore
        try:
            # libfranka gives the connecting thread real-time priority. Left so, torch and the
            # camera would inherit it and compete with control, so we only remember it.
            with scheduled_as(current_scheduling()):
                self.robot = franky.Robot(host, realtime_config=config)
                self.control_scheduling = current_scheduling()
            self.gripper = franky.Gripper(host)
        except franky.IncompatibleVersionException as error:
            advice = "a Panda needs franky's build for libfranka 0.9.2, as docs/real_robot.md says"
            raise Fault(f"this build of franky does not match the robot; {advice}") from error
        except franky.NetworkException as error:
            advice = "check --host and the cable, then unlock the joints and activate FCI in Desk"
            raise Fault(f"no robot answers at {host}; {advice}") from error
        except franky.RealtimeException as error:
            raise Fault(
                "franky needs a real-time kernel, and permission to use its priorities"
            ) from error

    def send(self, motion: Any) -> None:
        """franky's control thread inherits its priority from the thread that starts a motion."""
        with scheduled_as(self.control_scheduling):
            self.robot.move(motion, asynchronous=True)

    def fractions(self, shares: Rates) -> Any:
        """The limits of a motion from the latest pose, as franky takes them."""
        rates = step_rates(self.pose, shares)
        return self.franky.RelativeDynamicsFactor(*np.divide(rates, self.TOP_RATES))

    @faults_of("franky")
    def read(self) -> ArmState:
        self.robot.poll_motion()  # This raises whatever went wrong in the running motion.
        self.homing = self.homing and self.robot.is_in_control
        state = self.robot.state
        modes = self.franky.RobotMode
        if self.will_move and state.robot_mode not in (modes.Idle, modes.Move):
            raise Fault(
                f"the robot is in mode {state.robot_mode.name}; find the cause, then clear it"
            )
        if self.hand_command is not None and self.hand_command.wait(0):
            succeeded = self.hand_command.get()
            self.hand_command = None
            if self.opening and not succeeded:
                raise Fault("the hand could not open")
        self.pose, tilt = pose_and_tilt(state.O_T_EE.matrix)
        busy = self.homing or self.hand_command is not None
        return ArmState(state.time.to_sec(), self.pose, np.array(state.q), busy, tilt)

    @faults_of("franky")
    def home(self) -> None:
        # Limits in proportion to each joint's distance make the way a straight line, which is the
        # way that `check_way_home` has checked. They are a stop's limits; the move uses less.
        distances = joint_distances(np.array(self.robot.state.q_d), START_JOINTS)
        stop_rates = homing_rates(distances, braking(self.shares))
        for name, rate in stop_rates._asdict().items():
            getattr(self.robot, f"joint_{name}_limit").set(rate * distances)
        fractions = np.divide(homing_rates(distances, self.shares), stop_rates)
        factor = self.franky.RelativeDynamicsFactor(*fractions)
        self.homing = True
        self.send(self.franky.JointMotion(START_JOINTS, relative_dynamics_factor=factor))

    @faults_of("franky")
    def grip(self, close: bool) -> None:
        self.opening = not close
        if close:  # A move that meets an object hangs, but this grasp accepts any width.
            tolerance = {"epsilon_inner": self.open_width, "epsilon_outer": self.open_width}
            self.hand_command = self.gripper.grasp_async(0.0, HAND_SPEED, HAND_FORCE, **tolerance)
        else:
            self.hand_command = self.gripper.move_async(self.open_width, HAND_SPEED)

    def start(self) -> None:
        """The first motion starts franky's controller."""

    @faults_of("franky")
    def move(self, pose: np.ndarray) -> None:
        franky = self.franky
        x, y, z, yaw = pose
        position = np.array([x, y, z + TCP_TO_FINGERTIPS])
        pointing_down = np.array([math.cos(yaw / 2), math.sin(yaw / 2), 0, 0])  # as x, y, z, w
        # With joint 3 held at zero, the robot's joints are those of `inverse_kinematics`, for
        # which the limits were worked out.
        target = franky.RobotPose(franky.Affine(position, pointing_down), franky.ElbowState(0.0))
        self.send(
            franky.CartesianMotion(
                target, franky.ReferenceType.Absolute, self.fractions(self.shares)
            )
        )

    @faults_of("franky")
    def stop(self) -> None:
        if not self.robot.is_in_control:
            return
        try:
            if self.homing:
                self.send(self.franky.JointStopMotion())
            else:
                self.send(self.franky.CartesianStopMotion(self.fractions(braking(self.shares))))
            self.robot.join_motion(BRAKE_SECONDS)
        finally:
            if self.robot.is_in_control:  # The smooth stop failed, so the robot must stop itself.
                self.robot.stop()

    def close(self) -> None:
        """franky disconnects when its objects are freed."""


type Scheduling = tuple[int, Any]  # a thread's policy and priority
THIS_THREAD = 0


def current_scheduling() -> Scheduling:
    return os.sched_getscheduler(THIS_THREAD), os.sched_getparam(THIS_THREAD)


@contextmanager
def scheduled_as(scheduling: Scheduling) -> Iterator[None]:
    """Give this thread a priority, and afterwards the one that it had before."""
    before = current_scheduling()
    try:
        os.sched_setscheduler(THIS_THREAD, *scheduling)
        yield
    finally:
        os.sched_setscheduler(THIS_THREAD, *before)


# ---- Polymetis -----------------------------------------------------------------------------------

SETPOINT_SECONDS = 0.01
SETTLE_SECONDS = 0.3  # for the joints to catch up with a setpoint that has arrived


class PolymetisArm:
    """Polymetis pulls the joints towards a setpoint as springs would, and plans nothing.

    A whole step at once would jolt the arm, so a thread feeds it setpoints along a `Ramp`.
    """

    def __init__(self, host: str, shares: Rates, python: str) -> None:
        self.shares = shares
        self.feeder: threading.Thread | None = None
        self.feeder_fault: Exception | None = None
        self.stepping = False  # whether the ramp follows `move`, and not `home` or `start`
        self.bridge = Bridge(python)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            open_width = self.bridge.call("connect", Bridge.CONNECT_SECONDS, host=host)
            check_hand(
                open_width, "restart `launch_gripper.py gripper=franka_hand`, which homes it"
            )
            on_failure.pop_all()
        self.bridge.advice = "the arm may still be holding its last setpoint"

    def read(self) -> ArmState:
        if self.feeder_fault:
            raise self.feeder_fault
        state = self.bridge.call("state")
        joints = np.array(state["joints"])
        self.pose, tilt = pose_and_tilt(forward_kinematics(joints))
        gliding = self.feeder is not None and not self.stepping and not self.ramp.has_settled()
        return ArmState(state["stamp"], self.pose, joints, gliding or state["hand_busy"], tilt)

    def home(self) -> None:
        self.glide_to(START_JOINTS)

    def grip(self, close: bool) -> None:
        self.bridge.call("gripper", close=close, speed=HAND_SPEED, force=HAND_FORCE)

    def start(self) -> None:
        """Glide from the measured joints to those of their pose, so that no setpoint jumps."""
        self.start_pose = within_joint_range(self.read().pose)
        self.glide_to(np.array(inverse_kinematics(*self.start_pose)))

    def glide_to(self, end: np.ndarray) -> None:
        """Start the controller, and move the joints in a straight line."""
        start = np.array(self.bridge.call("start", Bridge.START_SECONDS))
        distances = joint_distances(start, end)
        self.ramp = Ramp(np.zeros(1), lambda way: start + way * (end - start), self.shares)
        self.ramp.aim(np.ones(1), homing_rates(distances, self.shares))
        self.stop_rates = homing_rates(distances, braking(self.shares))
        self.stepping = False
        self.feeder = threading.Thread(target=self.feed, daemon=True)
        self.feeder.start()

    def move(self, pose: np.ndarray) -> None:
        if not self.stepping:
            self.ramp = step_ramp(self.start_pose, self.shares)
            self.stepping = True
        self.ramp.aim(pose / ACTION_SCALE, step_rates(self.pose, self.shares))
        self.stop_rates = step_rates(self.pose, braking(self.shares))

    def feed(self) -> None:
        try:
            while not self.ramp.has_stopped():
                next_setpoint = time.monotonic() + SETPOINT_SECONDS
                self.bridge.call("setpoint", joints=self.ramp.advance().tolist())
                time.sleep(max(0, next_setpoint - time.monotonic()))
        except Exception as error:
            self.feeder_fault = error

    def stop(self) -> None:
        if self.feeder:
            self.ramp.brake(self.stop_rates)
            self.feeder.join(BRAKE_SECONDS)
            self.feeder = None
        self.bridge.call("stop")

    def close(self) -> None:
        self.bridge.close()


class Ramp:
    """A point that chases a goal, with a limited velocity, acceleration and jerk on each axis."""

    def __init__(
        self, start: np.ndarray, to_joints: Callable[[np.ndarray], Any], shares: Rates
    ) -> None:
        self.to_joints = to_joints
        self.position = start
        self.velocity = np.zeros_like(start)
        self.goal: np.ndarray | None = start  # None once it has been told to brake
        self.rates = Rates(velocity=0.0, acceleration=0.0, jerk=0.0)

        # A moving average limits the jerk, by spreading a reversal of the acceleration over time.
        reversal = 2 * shares.acceleration * JOINT_ACCELERATION
        reversal_seconds = max(reversal / (shares.jerk * JOINT_JERK))
        length = math.ceil(reversal_seconds / SETPOINT_SECONDS)
        self.recent = deque([start] * length, maxlen=length)
        self.still_setpoints = 0

    def aim(self, goal: np.ndarray, rates: Rates) -> None:
        self.rates = rates
        self.goal = goal

    def brake(self, rates: Rates) -> None:
        self.goal = None
        self.rates = rates

    def advance(self) -> np.ndarray:
        """Move on by one setpoint's time, and return the joint angles there."""
        most_change = self.rates.acceleration * SETPOINT_SECONDS
        change = np.clip(self.wanted_velocity() - self.velocity, -most_change, most_change)
        self.velocity = self.velocity + change
        self.position = self.position + self.velocity * SETPOINT_SECONDS
        self.recent.append(self.position)
        is_still = abs(self.velocity).max() < ROUNDING
        self.still_setpoints = self.still_setpoints + 1 if is_still else 0
        return np.array(self.to_joints(np.mean(self.recent, axis=0)))

    def wanted_velocity(self) -> np.ndarray:
        """The fastest from which each axis can still stop at the goal."""
        goal = self.goal  # Another thread may change it.
        if goal is None:
            return np.zeros_like(self.velocity)
        gap = goal - self.position
        half_change = self.rates.acceleration * SETPOINT_SECONDS / 2
        stoppable = np.sqrt(2 * self.rates.acceleration * abs(gap) + half_change**2) - half_change
        arriving = abs(gap) / SETPOINT_SECONDS
        return np.sign(gap) * np.minimum(stoppable, arriving).clip(max=self.rates.velocity)

    def seconds_at_rest(self) -> float:
        """It is negative until the moving average has come to rest too."""
        return (self.still_setpoints - len(self.recent)) * SETPOINT_SECONDS

    def has_settled(self) -> bool:
        return self.seconds_at_rest() > SETTLE_SECONDS

    def has_stopped(self) -> bool:
        return self.goal is None and self.seconds_at_rest() > 0


def step_ramp(pose: np.ndarray, shares: Rates) -> Ramp:
    """A ramp over poses, in units of a full step."""
    return Ramp(
        pose / ACTION_SCALE, lambda steps: inverse_kinematics(*steps * ACTION_SCALE), shares
    )


class Bridge:
    """Polymetis needs Python 3.8, so a child process runs it. The two exchange lines of JSON."""

    CONNECT_SECONDS = 60.0
    START_SECONDS = 10.0
    REPLY_SECONDS = 2.0

    def __init__(self, python: str) -> None:
        scripts = package_files("tools/polymetis_bridge.py")
        require(
            scripts, "copy tools/polymetis_bridge.py beside this script, or install viewdistill"
        )
        self.advice = (
            "check that --bridge-python starts Python with the Polymetis environment activated"
        )
        self.request_numbers = itertools.count()
        self.one_at_a_time = threading.Lock()
        try:
            self.process: Any = subprocess.Popen(
                [*map(os.path.expanduser, shlex.split(python)), str(scripts[0])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                process_group=0,  # Ctrl-C must leave the bridge alive, to stop the arm.
            )
        except (OSError, ValueError) as error:
            raise InputError(f"cannot run `{python}` ({error}); {self.advice}") from error

    def call(self, request: str, seconds: float | None = None, **arguments: Any) -> Any:
        with self.one_at_a_time:
            number = next(self.request_numbers)
            with suppress(BrokenPipeError):  # Reading the answer reports that the bridge has gone.
                self.process.stdin.write(json.dumps([number, request, arguments]).encode() + b"\n")
            line = b""
            while not line.startswith(b"[%d, " % number):  # Skip conda's chatter and late answers.
                line = self.read_line(request, seconds or self.REPLY_SECONDS)
        _, result, error = json.loads(line)
        if error:
            raise Fault(f"Polymetis: {error}")
        return result

    def read_line(self, request: str, seconds: float) -> bytes:
        readable, _, _ = select.select([self.process.stdout], [], [], seconds)
        if not readable:
            raise Fault(
                f"Polymetis did not answer `{request}` in {seconds:g} s; check the link to it"
            )
        line = self.process.stdout.readline()
        if not line:
            raise Fault(f"the Polymetis bridge has exited; {self.advice}")
        return line

    def close(self) -> None:
        self.process.stdin.close()  # At the end of its input, the bridge stops the arm and exits.
        try:
            self.process.wait(self.REPLY_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.process.stdout.close()


# ==== 4. The camera ===============================================================================


def centre_square(frame: np.ndarray, side: int) -> np.ndarray:
    height, width, _ = frame.shape
    top = (height - side) // 2
    left = (width - side) // 2
    return frame[top : top + side, left : left + side]


def shrink_frame(frame: np.ndarray, size: int) -> np.ndarray:
    """The centre square, averaged down to the policy's size. Cropping first keeps shapes true."""
    square = Image.fromarray(centre_square(frame, side=min(frame.shape[:2])))
    return np.asarray(square.resize((size, size), Image.Resampling.BOX))


def side_within_training(height: int, focal_length: float) -> int:
    """The side in pixels of a centre square whose field of view the students were trained for."""
    narrowest, widest = CAMERA_RANGES["fov"]
    fov = math.degrees(2 * math.atan(height / 2 / focal_length))
    require(
        fov >= narrowest,
        f"the camera spans {fov:.1f} degrees from top to bottom, but the students were trained for "
        f"{narrowest:g} to {widest:g}; use one with a wider lens, such as a D435i",
    )
    if fov <= widest:
        return height
    middle = (narrowest + widest) / 2
    tell(f"The camera spans {fov:.1f} degrees, so its frames are cropped to {middle:g}.")
    return round(2 * focal_length * math.tan(math.radians(middle) / 2))


class RealSense:
    WIDTH = 640
    HEIGHT = 480
    FRAME_RATE = 30
    WARM_UP_FRAMES = 30  # discarded while the exposure settles

    @faults_of("RealSense")
    def __init__(self, serial: str | None, recording: Path | None) -> None:
        rs = import_hardware(
            "pyrealsense2", "pip install pyrealsense2, and apt install libusb-1.0-0"
        )
        config = rs.config()
        if recording:
            config.enable_device_from_file(str(recording), repeat_playback=False)
        else:
            config.enable_device(self.choose_camera(rs, serial))
        config.enable_stream(
            rs.stream.color, self.WIDTH, self.HEIGHT, rs.format.rgb8, self.FRAME_RATE
        )
        self.pipeline = rs.pipeline()
        profile = self.pipeline.start(config)
        with ExitStack() as on_failure:
            on_failure.callback(guarded, "close the camera", self.close)
            if not recording:
                self.hold_frame_rate(rs, profile.get_device())
            lens = profile.get_stream(rs.stream.color).as_video_stream_profile().get_intrinsics()
            self.side = side_within_training(lens.height, lens.fy)
            for _ in range(self.WARM_UP_FRAMES):
                self.keep(self.pipeline.wait_for_frames())
            on_failure.pop_all()

    @staticmethod
    def choose_camera(rs: Any, serial: str | None) -> str:
        """Left to itself, the library would search 15 seconds for a camera that is not there."""
        found = [
            device.get_info(rs.camera_info.serial_number) for device in rs.context().query_devices()
        ]
        listed = ", ".join(found)
        require(
            found, "no RealSense camera found; plug it into a USB 3 port, and check its udev rules"
        )
        if serial is None:
            require(len(found) == 1, f"choose a camera with --camera-serial: {listed}")
            return found[0]
        require(serial in found, f"--camera-serial must be one of {listed}")
        return serial

    @staticmethod
    def hold_frame_rate(rs: Any, device: Any) -> None:
        """Some models lower their frame rate in dim light, unless they are told not to."""
        for sensor in device.query_sensors():
            if sensor.supports(rs.option.auto_exposure_priority):
                sensor.set_option(rs.option.auto_exposure_priority, 0)

    def keep(self, frames: Any) -> None:
        colour = frames.get_color_frame()
        self.number = colour.get_frame_number()
        self.pixels = np.array(colour.get_data())  # Without a copy, the library's pool runs dry.

    @faults_of("RealSense")
    def poll(self) -> float:
        # After an unplug, the calls that wait for a frame overrun their timeout by 15 seconds.
        frames = self.pipeline.poll_for_frames()
        if frames:
            self.keep(frames)
        return self.number

    def frame(self) -> np.ndarray:
        return centre_square(self.pixels, self.side)

    def close(self) -> None:
        self.pipeline.stop()


# ==== 5. Machinery ================================================================================

# ---- The operator --------------------------------------------------------------------------------

REDRAW_SECONDS = 0.05


def ask(question: str, *answers: str) -> str:
    """Wait for Enter or one of the answers. Keys pressed before the question confirm nothing."""
    if sys.stdin.isatty():
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    choices = "/".join(answers) or "Enter"
    while True:
        try:
            answer = input(f"{question} [{choices}] ").strip().lower()
        except EOFError:
            raise Fault("the input has ended; run this in a terminal, with an operator") from None
        if answer in (answers or [""]):
            return answer


def show_frames(policy: Policy, rig: Rig, picture: Path) -> None:
    """What the policy sees beside what it expects: live if there is a display, and then saved."""
    size = policy.spec.image_size
    figure, (seen, expected) = plt.subplots(1, 2, figsize=(9, 4.8), layout="constrained")
    live = seen.imshow(rig.frame(size))
    expected.imshow(policy.reference_frame[0].numpy())
    seen.set(title="what the policy sees", xticks=[], yticks=[])
    expected.set(title="its reference frame", xticks=[], yticks=[])
    if figure.canvas.required_interactive_framework:
        tell("Aim the camera, then close the window.")
        while plt.fignum_exists(figure.number):
            live.set_data(rig.frame(size))
            plt.pause(REDRAW_SECONDS)
    figure.savefig(picture)
    plt.close(figure)


# ---- Records -------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Student:
    name: str  # as the user gave it
    digest: str  # of the weights that were loaded, which the file may no longer hold
    policy: Policy


@dataclass(frozen=True)
class Verdict:
    checkpoint: str
    weights: str | None  # a digest, which the folders of version 0.1.0 lack
    placement: str
    lifted: bool | None  # None if the trial was cut short or repeated


def load_student(checkpoint: str) -> Student:
    contents = read_checkpoint(checkpoint)
    policy = contents.load()
    advice = "use a student, such as student-cube-robust, or distil one with distill_student.py"
    require(
        policy.spec.role == "student", f"{checkpoint} is a teacher, tied to its cameras; {advice}"
    )
    return Student(checkpoint, contents.digest, policy)


def check_folder(folder: Path) -> None:
    """Refuse a folder that cannot take the trials, before anything is connected."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    require(existing.is_dir(), f"--run-dir must name a folder, but {existing} is a file")
    require(os.access(existing, os.W_OK), f"cannot write in {existing}")
    is_a_trainers = any((folder / name).exists() for name in RUN_FILES)
    require(not is_a_trainers, f"{folder} holds a training run; give --run-dir a folder of its own")
    read_verdicts(folder)


def unused_path(folder: Path, pattern: str) -> Path:
    """The first numbered name that no file has, with any suffix."""
    taken = {path.stem for path in folder.iterdir()}
    paths = (folder / pattern.format(number) for number in itertools.count(1))
    return next(path for path in paths if path.stem not in taken)


@contextmanager
def written_whole(path: Path) -> Iterator[Any]:
    """A file that takes the place of `path` only once it is complete."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        yield file
    partial.replace(path)


def save_json(path: Path, record: dict[str, Any]) -> None:
    with written_whole(path) as file:
        file.write(json.dumps(record, indent=1, default=str).encode() + b"\n")


def save_trial(path: Path, record: dict[str, Any], log: list[Step]) -> None:
    with signals_postponed():
        names = [column.name for column in fields(Step)]
        arrays: dict[str, Any] = {name: [getattr(step, name) for step in log] for name in names}
        with written_whole(path) as file:
            np.savez_compressed(file, **arrays)
        save_json(path.with_suffix(".json"), record | {"steps": len(log)})


@contextmanager
def reading(path: Path) -> Iterator[dict[str, Any]]:
    """A record. A wrong or missing entry that its reader meets is reported with the file's name."""
    try:
        yield json.loads(path.read_text())
    except (ValueError, KeyError, TypeError) as error:
        reason = f"{type(error).__name__}: {error}"
        raise InputError(f"{path} is damaged ({reason}); mend it or move it away") from None


def read_table_height(folder: Path, host: str | None) -> float | None:
    """The height that an earlier sitting in this folder measured with the same robot."""
    for path in sorted(folder.glob("args-*.json")):
        with reading(path) as sitting:
            if sitting["host"] == host and sitting.get("table_height") is not None:
                height = sitting["table_height"]
                require(abs(height) <= TABLE_TOLERANCE, "`table_height` is out of range")
                return height
    return None


def read_verdicts(folder: Path) -> list[Verdict]:
    """One for each trial in which the arm moved."""
    verdicts = []
    for path in sorted(folder.glob("trial-*.json")):
        with reading(path) as record:
            lifted = record["lifted"]
            require(isinstance(lifted, bool | None), "`lifted` must be true, false or null")
            if record["move"]:
                checkpoint = str(record["checkpoint"])
                verdicts.append(
                    Verdict(checkpoint, record.get("weights"), str(record["placement"]), lifted)
                )
    return verdicts


def count_judged(folder: Path, student: Student, placement: int) -> int:
    return sum(
        verdict.weights == student.digest and verdict.placement == str(placement)
        for verdict in read_verdicts(folder)
        if verdict.lifted is not None
    )


# ---- Tables --------------------------------------------------------------------------------------

SHORT_DIGEST = 8  # characters
# An underscore between two letters or digits starts no emphasis, so names keep theirs.
MARKDOWN_SYNTAX = re.compile(r"[\\`*|$<>\[\]&~]|(?<![^\W_])_|_(?![^\W_])")


def show_results(folder: Path) -> None:
    verdicts = read_verdicts(folder)
    if verdicts:
        tell(f"\nTrials in {folder}:\n{success_table(verdicts)}")


def success_table(verdicts: list[Verdict]) -> str:
    """Tables II and III: a row for each placement, and a column for each set of weights."""
    columns: dict[str, list[Verdict]] = {}
    for verdict in verdicts:
        columns.setdefault(verdict.weights or verdict.checkpoint, []).append(verdict)

    names = [column[0].checkpoint for column in columns.values()]
    header = ["camera placement"]
    for name, column in zip(names, columns.values(), strict=True):
        digest = column[0].weights
        weights = digest[:SHORT_DIGEST] if digest else "not recorded"
        header.append(name if names.count(name) == 1 else f"{name} (weights {weights})")

    rows = [header]
    for placement in dict.fromkeys(verdict.placement for verdict in verdicts):
        cells = [
            [verdict for verdict in column if verdict.placement == placement]
            for column in columns.values()
        ]
        rows.append([placement, *map(success_rate, cells)])
    rows.append(["all", *map(success_rate, columns.values())])
    return markdown_table(rows)


def success_rate(verdicts: list[Verdict]) -> str:
    judged = [verdict.lifted for verdict in verdicts if verdict.lifted is not None]
    lifts = sum(judged)
    rate = f"{lifts / len(judged):.0%} ({lifts}/{len(judged)})" if judged else "-"
    unjudged = len(verdicts) - len(judged)
    return f"{rate}, {unjudged} not judged" if unjudged else rate


def markdown_table(rows: list[list[str]]) -> str:
    """The first row is the header. Columns are padded, and every cell is shown as plain text."""
    cells = [[markdown_text(cell) for cell in row] for row in rows]
    widths = [max(1, *map(len, column)) for column in zip(*cells, strict=True)]
    header, *body = cells
    rule = ["-" * width for width in widths]
    lines = [" | ".join(map(str.ljust, row, widths, strict=True)) for row in (header, rule, *body)]
    return "\n".join(f"| {line} |" for line in lines)


def markdown_text(text: str) -> str:
    """Spell out unprintable characters such as newlines, and escape what Markdown would act on."""
    printable = "".join(
        letter if letter.isprintable() else ascii(letter).strip("'") for letter in text
    )
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable)


# ---- Flags' limits -------------------------------------------------------------------------------


def checked_flags(args: Args) -> Args:
    """Refuse flags that are out of range or would do nothing. Return them with paths expanded."""
    host = (args.host or "").strip()
    require(
        host, "--host is required: the robot's address for franky, the control PC's for Polymetis"
    )
    limits = {
        "trials": (1, 1000),
        "placements": (1, 100),
        "steps": (1, 10 * EPISODE_STEPS),
        "speed": (MIN_SHARE, MAX_SHARE),
        "acceleration": (MIN_SHARE, MAX_SHARE),
        "jerk": (MIN_SHARE, MAX_SHARE),
    }
    check_limits(args, limits)
    in_a_dry_run = (not args.move, "without --move")
    rules: list[tuple[str, object, str]] = [
        ("trials", *in_a_dry_run),
        ("placements", *in_a_dry_run),
        ("speed", *in_a_dry_run),
        ("acceleration", *in_a_dry_run),
        ("jerk", *in_a_dry_run),
        ("realtime", args.backend != "franky", "with Polymetis"),
        ("bridge_python", args.backend != "polymetis", "with franky"),
        ("camera_serial", args.recording, "with --recording"),
    ]
    refuse_idle_flags(args, Args(), rules)
    is_simulator = host == "localhost" or re.fullmatch(r"127(\.\d+){3}", host)
    require(
        args.realtime or is_simulator or not args.move,
        "--no-realtime is for a simulator on this computer: late commands make a real arm jerk",
    )
    recording = args.recording and user_path(args.recording)
    if recording:
        require(not args.move, "--recording is for dry runs: the arm would be moving blind")
        require(recording.is_file(), f"no recording at {recording}")
    run_dir = args.run_dir and user_path(args.run_dir)
    return replace(args, host=host, recording=recording, run_dir=run_dir)


# ---- Stopping ------------------------------------------------------------------------------------

SHUTDOWN_SECONDS = 5.0
STOP_SIGNALS = (
    signal.SIGINT,  # Ctrl-C
    signal.SIGTERM,
    signal.SIGHUP,  # a closed terminal
    signal.SIGQUIT,
    signal.SIGTSTP,  # Ctrl-Z, since a suspended script would set the arm moving when it woke
)


@contextmanager
def stopping_afterwards(arm: Arm) -> Iterator[None]:
    """Stop the arm at the end. After an error, a stop that fails must not hide the first cause."""
    try:
        yield
    except BaseException:
        guarded("stop the arm", arm.stop)
        raise
    arm.stop()


def guarded(what: str, act: Callable[[], None]) -> None:
    """One part of a shutdown. If it fails or hangs, say so and go on to the next."""

    def attempt() -> None:
        try:
            act()
        except Exception as error:
            tell(f"warning: could not {what}: {error}", sys.stderr)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(SHUTDOWN_SECONDS)
    if thread.is_alive():
        tell(f"warning: could not {what} in {SHUTDOWN_SECONDS:g} s", sys.stderr)


def interrupt(number: int, _: object) -> None:
    set_signal_handlers(signal.SIG_IGN)  # A second Ctrl-C must not cut the stop short.
    raise Stopped(number)


def set_signal_handlers(handler: Any) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


@contextmanager
def signals_handled_by(handler: Any) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        set_signal_handlers(handler)
        yield
    finally:
        for number, old_handler in before.items():
            signal.signal(number, old_handler)


@contextmanager
def signals_postponed() -> Iterator[None]:
    received: list[int] = []
    with signals_handled_by(lambda number, _: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])


# ==== 6. Blocks copied from evaluate.py ===========================================================

# >>> task (owner: evaluate.py)
# Lengths are in metres, in the robot's base frame: x forward, z up.
# A pose is the fingertips' (x, y, z, yaw), with the yaw in radians.
SCENE_VERSION = 1  # checkpoints record it; raise it when what a policy sees or does changes
CONTROL_HZ = 10
EPISODE_STEPS = 100
ACTION_SIZE = 5  # dx, dy, dz and dyaw in [-1, 1], then the gripper
ARM_ACTIONS = 4
GRIPPER = 4  # its place in an action; it opens above 0
ACTION_SCALE = np.array([0.03, 0.03, 0.03, 0.2])
WORKSPACE_LOW = np.array([0.3, -0.25, 0.012, -1.9])
WORKSPACE_HIGH = np.array([0.7, 0.25, 0.35, 1.9])
ARM_JOINTS = 7
START_JOINTS = np.array([0, 0.00573, 0, -2.36059, 0, 2.36632, math.pi / 4])  # (0.5, 0, 0.22, 0)

# A random view draws each of these uniformly. Eq. 4 gives one angle from 0 to an unstated limit;
# we take both sides of the front camera, and vary the other parameters as the paper's text does.
CAMERA_RANGES = {
    "azimuth": (-60, 60),  # degrees from +x towards +y, so that 0 faces the robot
    "elevation": (20, 55),
    "distance": (0.75, 1.1),
    "fov": (40, 55),  # the vertical field of view
    "aspect": (0.9, 1.33),
    "roll": (-5, 5),
    "x": (0.45, 0.55),  # the point that it looks at
    "y": (-0.05, 0.05),
    "z": (0.05, 0.15),
}
CAMERA_LIMITS = {"azimuth": (-360, 360), "elevation": (0, 90), "distance": (0.2, 5)}
FULL_TURN = 360


@dataclass(frozen=True)
class CameraRange:
    """Where a random camera may stand. The defaults are those of the task's random view."""

    azimuth: tuple[float, float] = CAMERA_RANGES["azimuth"]
    elevation: tuple[float, float] = CAMERA_RANGES["elevation"]
    distance: tuple[float, float] = CAMERA_RANGES["distance"]

    def __post_init__(self) -> None:
        for name, (lowest, highest) in CAMERA_LIMITS.items():
            low, high = getattr(self, name)
            if not lowest <= low <= high <= highest:
                rule = f"LOW and then HIGH, both from {lowest} to {highest}"
                raise InputError(f"the {name} range must be {rule}")
        low, high = self.azimuth
        if high - low > FULL_TURN:
            raise InputError("the azimuth range spans more than a full turn")

    def __str__(self) -> str:
        units = {"azimuth": "degrees", "elevation": "degrees", "distance": "m"}
        spans = [f"{name} {low:g} to {high:g} {units[name]}" for name, (low, high) in self.items()]
        return ", ".join(spans)

    def items(self) -> Iterable[tuple[str, tuple[float, float]]]:
        return vars(self).items()

    def includes(self, other: CameraRange) -> bool:
        for name, (low, high) in self.items():
            other_low, other_high = getattr(other, name)
            start = other_low - low
            if name == "azimuth":
                if high - low == FULL_TURN:
                    continue
                start %= FULL_TURN
            if start < 0 or start + (other_high - other_low) > high - low:
                return False
        return True


RANDOM_RANGE = CameraRange()


def next_pose(pose: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Where an action sends the fingertips from their measured pose."""
    step = ACTION_SCALE * np.clip(action[:ARM_ACTIONS], -1, 1)
    return np.clip(pose + step, WORKSPACE_LOW, WORKSPACE_HIGH)


# <<< task 35b0649a

# >>> kinematics (owner: evaluate.py)
# ---- Kinematics ----------------------------------------------------------------------------------

# The Panda's dimensions, from its Denavit-Hartenberg parameters.
SHOULDER_HEIGHT = 0.333
UPPER_ARM_LENGTH = 0.316
FOREARM_LENGTH = 0.384
ELBOW_OFFSET = 0.0825  # of the elbow from the axes of both the upper arm and the forearm
WRIST_OFFSET = 0.088  # from the wrist out to the hand's axis
HAND_LENGTH = 0.212  # from the wrist down to the fingertips
HAND_MOUNT_ANGLE = math.pi / 4
SIMULATED_JOINT_7_LIMIT = 2.96


def inverse_kinematics(x: float, y: float, z: float, yaw: float) -> list[float]:
    """Joint angles with the hand pointing down.

    With joints 3 and 5 at zero, the shoulder, elbow and wrist are a triangle in a vertical plane.
    PyBullet's solver stops once the position fits, so a pure turn would throw it centimetres aside.
    """
    wrist_out = math.hypot(x, y) - WRIST_OFFSET  # from the shoulder
    wrist_up = z + HAND_LENGTH - SHOULDER_HEIGHT
    reach = math.hypot(wrist_out, wrist_up)

    upper_arm = math.hypot(UPPER_ARM_LENGTH, ELBOW_OFFSET)
    forearm = math.hypot(FOREARM_LENGTH, ELBOW_OFFSET)
    upper_arm_kink = math.atan2(ELBOW_OFFSET, UPPER_ARM_LENGTH)
    forearm_kink = math.atan2(ELBOW_OFFSET, FOREARM_LENGTH)

    # The triangle's angles, by the law of cosines.
    at_shoulder = math.acos((upper_arm**2 + reach**2 - forearm**2) / (2 * upper_arm * reach))
    at_elbow = math.acos((upper_arm**2 + forearm**2 - reach**2) / (2 * upper_arm * forearm))

    base = math.atan2(y, x)
    shoulder = math.atan2(wrist_out, wrist_up) - at_shoulder - upper_arm_kink
    elbow = at_elbow - math.pi - upper_arm_kink - forearm_kink
    wrist = shoulder - elbow
    hand = min(HAND_MOUNT_ANGLE + base - yaw, SIMULATED_JOINT_7_LIMIT)
    return [base, shoulder, 0, elbow, 0, wrist, hand]


# <<< kinematics 15050727

# >>> networks (owner: evaluate.py)
FEATURES = 64  # the size of o in Eq. 2
FIRST_STRIDE = 4
HEAD_WIDTH = 128  # of the hidden layers of the actor and the critics
GREY = (128, 128, 128)
TAN = (171, 138, 100)  # the table, which fills most of a frame
PIXEL_SCALE = 64
JOINT_SCALE = 4  # per radian, which gives the joints' movements about the pixels' size


@dataclass(frozen=True)
class PolicySpec:
    """Everything needed to rebuild a policy around its weights."""

    role: str  # "teacher" or "student"
    task: str
    cams: int
    width: int
    image_size: int = 84
    joint_state: bool = False
    fusion: str = "concat"
    layout: str = "standard"  # or "compact"
    camera_range: CameraRange | None = None  # of the front camera in training; None if it was fixed
    object_digest: str | None = None  # of the object that it was trained on


class Layout(NamedTuple):
    """The parts of an encoder that differ between the teacher's and the compact one."""

    convolutions: nn.Sequential
    halvings: int  # of a frame's side, after the first convolution
    token_features: int  # what is kept of each token before the tokens are flattened
    projection_width: int
    zero_colour: tuple[int, ...]  # the pixel that the first convolution sees as zero


def standard_layout(width: int) -> Layout:
    """The teacher's. Shrinking early is what makes a CPU enough."""
    half = width // 2
    convolutions = nn.Sequential(
        nn.Conv2d(3, half, 6, stride=FIRST_STRIDE, padding=1),  # 84 pixels a side become 21
        nn.ReLU(inplace=True),
        nn.Conv2d(half, half, 3, stride=2, padding=1),  # then 11
        nn.ReLU(inplace=True),
        Residual(half),
        nn.Conv2d(half, width, 3, stride=2, padding=1),  # then 6
        nn.ReLU(inplace=True),
        Residual(width),
        Residual(width),
        Residual(width),
        nn.Conv2d(width, width, 1),
    )
    return Layout(
        convolutions, halvings=2, token_features=16, projection_width=256, zero_colour=GREY
    )


def compact_layout(width: int) -> Layout:
    """As wide in the first layers, which must find a small object, and far cheaper after them."""
    half = width // 2
    middle = 3 * width // 4
    convolutions = nn.Sequential(
        nn.Conv2d(3, half, FIRST_STRIDE, stride=FIRST_STRIDE),  # 84 pixels a side become 21
        nn.ReLU(inplace=True),
        nn.Conv2d(half, half, 3, stride=2, padding=1),  # then 11
        nn.ReLU(inplace=True),
        Residual(half, second_kernel=1),
        nn.Conv2d(half, middle, 3, stride=2, padding=1),  # then 6
        nn.ReLU(inplace=True),
        Residual(middle, second_kernel=1),
        nn.Conv2d(middle, width, 3, stride=2, padding=1),  # then 3
        nn.ReLU(inplace=True),
        Residual(width, second_kernel=1),
        nn.Conv2d(width, width, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(width, width, 1),
    )
    return Layout(
        convolutions, halvings=3, token_features=32, projection_width=128, zero_colour=TAN
    )


LAYOUTS = {"standard": standard_layout, "compact": compact_layout}


class Encoder(nn.Module):
    """f in Eq. 2: twelve convolutions and one self-attention layer, which the cameras share.

    Every shipped checkpoint needs these layers as they are. To change the student's alone, use
    `StudentEncoder` in distill_student.py.
    """

    start_joints: Tensor
    zero_colour: Tensor

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.spec = spec
        width = spec.width
        layout = LAYOUTS[spec.layout](width)
        self.convolutions = layout.convolutions
        tokens = math.ceil(spec.image_size // FIRST_STRIDE / 2**layout.halvings) ** 2
        self.position = nn.Parameter(0.1 * torch.randn(tokens, width))
        self.self_attention = Attention(width)
        self.cross_attention = Attention(width) if spec.fusion == "cross-view" else None
        self.squeeze = nn.Linear(width, layout.token_features)

        inputs = spec.cams * tokens * layout.token_features
        if spec.joint_state:
            inputs += ARM_JOINTS
        self.project = nn.Sequential(
            mlp(inputs, layout.projection_width, FEATURES),
            nn.LayerNorm(FEATURES),
            nn.Tanh(),
        )
        self.register_buffer("start_joints", torch.tensor(START_JOINTS).float(), persistent=False)
        zero_colour = torch.tensor(layout.zero_colour).repeat(spec.image_size)  # a row of pixels
        self.register_buffer("zero_colour", zero_colour.view(-1, 3).float(), persistent=False)

    def forward(self, images: Tensor, joints: Tensor | None = None) -> Tensor:
        """uint8 (B, cameras, H, W, 3) images and (B, 7) joint angles -> (B, FEATURES)."""
        self.check_input(images, joints)
        dtype = fastest_float(images.device) if self.training else torch.float32
        with torch.autocast(images.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            pixels = images.flatten(0, 1).to(dtype)
            pixels.sub_(self.zero_colour.to(dtype)).div_(PIXEL_SCALE)
            pixels = pixels.permute(0, 3, 1, 2)  # (B * cameras, 3, H, W)
            tokens = self.convolutions(pixels).flatten(2).mT  # (B * cameras, tokens, width)
            tokens = self.self_attention(tokens + self.position.to(dtype))
            tokens = tokens.unflatten(0, images.shape[:2])  # (B, cameras, tokens, width)
            if self.cross_attention:  # Jangir et al.: each of two cameras reads from the other
                tokens = self.cross_attention(tokens, context=tokens.flip(1))
            flat = self.squeeze(tokens).flatten(1).float()
        if self.spec.joint_state and joints is not None:
            movement = joints.float() - self.start_joints
            flat = torch.cat([flat, JOINT_SCALE * movement], dim=1)
        return self.project(flat)

    def check_input(self, images: Tensor, joints: Tensor | None) -> None:
        cams, size = self.spec.cams, self.spec.image_size
        require(
            images.dtype == torch.uint8 and images.shape[1:] == (cams, size, size, 3),
            f"images must be uint8 (N, {cams}, {size}, {size}, 3), "
            f"not {images.dtype} {tuple(images.shape)}",
        )
        if self.spec.joint_state:
            fits = joints is not None and joints.shape == (len(images), ARM_JOINTS)
            require(fits, f"this policy needs joint angles too, as (N, {ARM_JOINTS})")


class Policy(nn.Module):
    """An encoder, and an actor that gives the mean and the width of a tanh-squashed Gaussian."""

    encoder_class = Encoder

    def __init__(self, spec: PolicySpec, reference_frame: Tensor) -> None:
        super().__init__()
        self.spec = spec
        self.reference_frame = reference_frame  # (cameras, H, W, 3): what it expects to see
        self.encoder = self.encoder_class(spec)
        self.encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.actor = mlp(FEATURES, HEAD_WIDTH, HEAD_WIDTH, 2 * ACTION_SIZE)

    def forward(self, images: Tensor, joints: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The deterministic action, (B, 5), and the features that it came from, (B, FEATURES)."""
        features = self.encoder(images, joints)
        mean = self.actor(features)[:, :ACTION_SIZE]
        return mean.tanh(), features

    @torch.no_grad()
    def act(self, images: np.ndarray, joints: np.ndarray | None = None) -> np.ndarray:
        """uint8 (N, cameras, H, W, 3), and (N, 7) joint angles if it needs them -> (N, 5)."""
        device = self.encoder.position.device
        frames = torch.tensor(np.ascontiguousarray(images), device=device)
        angles = None
        if joints is not None and self.spec.joint_state:
            angles = torch.tensor(np.ascontiguousarray(joints, np.float32), device=device)
            require(angles.isfinite().all(), "joint angles must be finite")
        action, _ = self(frames, angles)
        return action.cpu().numpy()


class Residual(nn.Module):
    """Two convolutions, whose output is added to their input."""

    def __init__(self, channels: int, second_kernel: int = 3) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, second_kernel, padding=second_kernel // 2)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x).relu_()
        return (self.second(hidden) + x).relu_()


class Attention(nn.Module):
    """One residual attention head, in which `tokens` read from `context`, or from each other."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.query = nn.Linear(channels, channels)
        self.key = nn.Linear(channels, channels)
        self.value = nn.Linear(channels, channels)

    def forward(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        """Both inputs, and the output, are (..., tokens, channels)."""
        x = self.norm(tokens)
        context = x if context is None else self.norm(context)
        # The backward pass of torch's fused attention is five times slower than this on a CPU.
        scores = self.query(x) @ self.key(context).mT / math.sqrt(x.shape[-1])
        return tokens + scores.softmax(-1) @ self.value(context)


def mlp(*sizes: int) -> nn.Sequential:
    """Linear layers of these sizes, with LayerNorm and ReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        if layers:
            layers += [nn.LayerNorm(inputs), nn.ReLU()]
        layers.append(nn.Linear(inputs, outputs))
    return nn.Sequential(*layers)


def fastest_float(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Where torch has to emulate it, it is far slower."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        in_hardware = torch.cpu._is_avx512_bf16_supported()
        native = in_hardware and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native else torch.float32


# <<< networks fa71ee5c

# >>> checkpoints (owner: evaluate.py)
# ---- Checkpoints ---------------------------------------------------------------------------------

CHECKPOINT_VERSION = 2
MAX_CHECKPOINT_MB = 500  # the widest policy that can be trained takes under a tenth of this
SPEC_LIMITS = {"cams": (1, 3), "width": (2, 512), "image_size": (32, 256)}
OUTPUT_TOLERANCE = 1e-3  # far above the rounding that differs between machines
VERSION_1_ACTION = [0.70054, -0.08089, -0.48091, -0.33181, 0.18693]  # see `matches_version_1`
OTHER_NETWORK = "open it with the script that trained it, as evaluate.py --script FILE does"
RUN_FILES = (  # what a trainer writes into its run folder
    "args.json",
    "metrics.jsonl",
    "policy.pt",
    "state.pt",
    "teacher-copy.pt",
    "demos-copy.jsonl",
    "result.json",
    "curve.png",
    "rollout.gif",
)


def load_policy(checkpoint: str | Path, network: type[Policy] = Policy) -> Policy:
    """Open a checkpoint file, a run folder, or a shipped checkpoint by its name, on the CPU."""
    return read_checkpoint(checkpoint).load(network)


def read_checkpoint(name: str | Path) -> Checkpoint:
    """Read a file or a run folder's policy, and failing those the shipped policy of that name."""
    require(name != "", "a checkpoint's name is empty")
    path = user_path(name)
    for file in (path, path / "policy.pt"):
        if file.is_file():
            megabytes = file.stat().st_size / 1e6
            require(megabytes <= MAX_CHECKPOINT_MB, f"{file} is too large to be a policy")
            return Checkpoint(str(file), file.read_bytes())
    return read_shipped_checkpoint(str(name))


def read_shipped_checkpoint(name: str) -> Checkpoint:
    files = package_files("checkpoints/*.pt")
    for file in files:
        if file.stem == name:
            return Checkpoint(f"the shipped {name}", file.read_bytes())
    names = ", ".join(sorted({file.stem for file in files}))
    raise InputError(f"no checkpoint at {name}; the shipped ones are {names}")


def package_files(pattern: str) -> list[Path]:
    """Data files beside this script, then those in the installed package."""
    homes = [Path(__file__).parent]
    package = importlib.util.find_spec("viewdistill")
    if package and package.submodule_search_locations:
        homes += map(Path, package.submodule_search_locations)
    return [file for home in homes for file in sorted(home.glob(pattern))]


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's bytes as they were read, whatever happens to its file afterwards."""

    source: str
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.source

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def load(self, network: type[Policy] = Policy) -> Policy:
        """A frozen policy. It is refused unless this code computes what the saving code did."""
        spec, saved = self.unpack()
        policy = network(spec, saved["reference_frame"]).eval().requires_grad_(False)
        check_fit(policy, saved["weights"], self.source)
        policy.load_state_dict(saved["weights"])
        check_behaviour(policy, saved, self.source)
        return policy

    def unpack(self) -> tuple[PolicySpec, dict[str, Any]]:
        try:
            saved = torch.load(io.BytesIO(self.content), map_location="cpu", weights_only=True)
            version = saved["format_version"]
            require(
                version in range(1, CHECKPOINT_VERSION + 1),
                f"{self} has format_version {version}; this code reads 1 to {CHECKPOINT_VERSION}",
            )
            require(
                saved["scene_version"] == SCENE_VERSION,
                f"{self} has scene_version {saved['scene_version']}, not {SCENE_VERSION}",
            )
            spec = PolicySpec(**saved["spec"] | {"camera_range": saved_camera_range(saved)})
            for name, (low, high) in SPEC_LIMITS.items():
                usable = getattr(spec, name) in range(low, high + 1)
                require(usable, f"the {name} of {self} is not from {low} to {high}")
            require(spec.layout in LAYOUTS, f"{self} has an encoder that this code does not know")
            finite = all(weight.isfinite().all() for weight in saved["weights"].values())
            require(finite, f"{self} has non-finite weights")
            require(saved["reference_frame"].dtype == torch.uint8, f"{self} has a damaged frame")
            if version > 1:
                saved["reference_output"] = saved["reference_output"].float()
        except InputError:
            raise
        except Exception as error:  # a damaged file can fail anywhere in zip, pickle or torch
            cause = type(error).__name__
            raise InputError(
                f"{self} is cut off, or is not a viewdistill policy ({cause})"
            ) from error
        return spec, saved


def saved_camera_range(saved: dict[str, Any]) -> CameraRange | None:
    if "camera_range" not in saved["spec"]:  # format 1, when there was only the task's range
        moved = saved["spec"]["role"] == "student" or saved["args"].get("random_view")
        return RANDOM_RANGE if moved else None
    ranges = saved["spec"]["camera_range"]
    return CameraRange(**ranges) if ranges else None


def check_fit(network: nn.Module, weights: dict[str, Tensor], source: str) -> None:
    """Name the weights that only one side has, or that have another shape."""
    ours = {name: weight.shape for name, weight in network.state_dict().items()}
    theirs = {name: weight.shape for name, weight in weights.items()}
    misfits = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    difference = f"{source} and this code's network differ in {', '.join(misfits)}"
    require(not misfits, f"{difference}; {OTHER_NETWORK}")


def check_behaviour(policy: Policy, saved: dict[str, Any], source: str) -> None:
    """Weights can fit a network that has changed, such as by a layer that has none."""
    if saved["format_version"] == 1:
        unchanged = matches_version_1(type(policy))
    else:
        unchanged = is_close(reference_output(policy), saved["reference_output"])
    change = f"this code's network no longer gives the stored action for {source}"
    require(unchanged, f"{change}; {OTHER_NETWORK}")


@torch.no_grad()
def reference_output(policy: Policy) -> Tensor:
    """The action and the features for a policy's reference frame, with the joints at zero."""
    joints = torch.zeros(1, ARM_JOINTS)
    action, features = policy(policy.reference_frame[None], joints)
    return torch.cat([action[0], features[0]])


def matches_version_1(network: type[Policy]) -> bool:
    """Whether a network computes what the one of format 1 did, whose files store no action.

    It is given made-up weights and frames, for which that network gave VERSION_1_ACTION.
    """
    rng = np.random.RandomState(0)  # NumPy never changes this generator's numbers
    spec = PolicySpec("teacher", "cube", 2, 8, image_size=32, joint_state=True, fusion="cross-view")
    frames = rng.randint(256, size=(spec.cams, spec.image_size, spec.image_size, 3), dtype=np.uint8)
    with torch.random.fork_rng(devices=[]):
        policy = network(spec, torch.from_numpy(frames)).eval()
    for name, weight in policy.state_dict().items():
        inputs = weight[0].numel()
        deviation = 0.1 if name.endswith("bias") else inputs**-0.5  # so that every layer counts
        weight.copy_(torch.from_numpy(rng.normal(0, deviation, weight.shape)))
    return is_close(reference_output(policy)[:ACTION_SIZE], torch.tensor(VERSION_1_ACTION))


def is_close(ours: Tensor, stored: Tensor) -> bool:
    return ours.shape == stored.shape and torch.allclose(ours, stored, atol=OUTPUT_TOLERANCE)


# <<< checkpoints b7b7092b

# >>> errors (owner: evaluate.py)
# ---- Errors and printing -------------------------------------------------------------------------


class InputError(ValueError):
    """A flag, a file or an argument that cannot be used. A script prints its message alone."""


class Stopped(KeyboardInterrupt):
    """A signal has asked the script to stop."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_limits(args: Any, limits: Mapping[str, tuple[float, float]]) -> None:
    for name, (low, high) in limits.items():
        value = getattr(args, name)
        require(value is None or low <= value <= high, f"{flag(name)} must be from {low} to {high}")


def refuse_idle_flags(args: Any, defaults: Any, rules: list[tuple[str, object, str]]) -> None:
    """Refuse a changed flag that others make useless. A rule is (name, whether it is, why)."""
    for name, idle, reason in rules:
        changed = getattr(args, name) != getattr(defaults, name)
        require(not (changed and idle), f"{flag(name)} has no effect {reason}")


def user_path(path: str | Path) -> Path:
    """A shell leaves the ~ in --flag=~/file as it is."""
    return Path(os.path.expanduser(path))


@contextmanager
def printing_to(stream: TextIO) -> Iterator[None]:
    """If nobody reads this stream any more, drop what is printed to it and carry on."""
    try:
        yield
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def tell(text: str, stream: TextIO | None = None) -> None:
    """Print a line that must never stand between a script and its saving or stopping."""
    stream = stream or sys.stdout
    with printing_to(stream):
        print(text, file=stream, flush=True)


def run_script(main: Callable[[], None]) -> None:
    """End with one line for what a user can mend, and with a shell's status for a signal."""
    try:
        main()
    except (InputError, FloatingPointError, MemoryError, OSError) as error:
        sys.exit(f"error: {str(error) or type(error).__name__}")
    except Stopped as stop:
        sys.exit(128 + stop.number)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


# <<< errors b3ab030c


if __name__ == "__main__":
    run_script(lambda: main(tyro.cli(Args, description=__doc__.splitlines()[0])))
