"""Run a student on a real Panda, from one RealSense camera that needs no calibration.

    python real_robot.py --backend franky --host ADDRESS           # a dry run: nothing is commanded
    python real_robot.py --backend franky --host ADDRESS --move    # 20 trials at each of 4 camera placements

This code has not been run on a real arm, and its limits do not replace a hand on the stop button.
Read docs/real_robot.md first.
"""

import importlib
import itertools
import json
import math
import os
import select
import shlex
import signal
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Protocol

import matplotlib.pyplot as plt
import numpy as np
import torch
import tyro
from PIL import Image
from torch import Tensor, nn

# >>> task (owner: evaluate.py) ------------------------------------------------------------------------------
# Metres and radians in the robot's base frame: x forward, z up. A pose is the fingertips' (x, y, z, yaw).
SCENE_VERSION = 1  # checkpoints record it; raise it when what a policy sees or does changes
CONTROL_HZ = 10
EPISODE_STEPS = 100
ACTION_SIZE = 5  # dx, dy, dz, dyaw in [-1, 1], and the gripper: above 0 opens
ACTION_SCALE = np.array([0.03, 0.03, 0.03, 0.2])
WORKSPACE_LOW = np.array([0.3, -0.25, 0.012, -1.9])
WORKSPACE_HIGH = np.array([0.7, 0.25, 0.35, 1.9])
START_JOINTS = np.array([0, 0.00573, 0, -2.36059, 0, 2.36632, math.pi / 4])  # the pose (0.5, 0, 0.22, 0)


def next_pose(pose: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Where an action sends the fingertips from their measured pose."""
    return np.clip(pose + ACTION_SCALE * np.clip(action[:4], -1, 1), WORKSPACE_LOW, WORKSPACE_HIGH)


class InputError(ValueError):
    """A flag or a file that cannot be used. The scripts print its message alone."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


# <<< task

# >>> policy (owner: evaluate.py) ----------------------------------------------------------------------------
FORMAT_VERSION = 1
FEATURES = 64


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


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu_()) + x).relu_()


class Attention(nn.Module):
    """One residual attention head, in which `tokens` read from `context`. Both are (..., tokens, channels)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.query, self.key, self.value = (nn.Linear(channels, channels) for _ in range(3))

    def forward(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        x = self.norm(tokens)
        context = x if context is None else self.norm(context)
        # Written out, since the backward pass of torch's fused attention is five times slower on a CPU.
        weights = (self.query(x) @ self.key(context).mT / math.sqrt(x.shape[-1])).softmax(-1)
        return tokens + weights @ self.value(context)


class Encoder(nn.Module):
    """f in Eq. 2: twelve convolutions and one self-attention layer, which the cameras share."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.spec, width = spec, spec.width
        self.convolutions = nn.Sequential(  # shrinking early is what makes a CPU enough
            nn.Conv2d(3, width // 2, 6, stride=4, padding=1),  # 84 pixels -> 21
            nn.ReLU(inplace=True),
            nn.Conv2d(width // 2, width // 2, 3, stride=2, padding=1),  # -> 11
            nn.ReLU(inplace=True),
            Residual(width // 2),
            nn.Conv2d(width // 2, width, 3, stride=2, padding=1),  # -> 6
            nn.ReLU(inplace=True),
            *(Residual(width) for _ in range(3)),
            nn.Conv2d(width, width, 1),
        )
        tokens = math.ceil(spec.image_size // 4 / 4) ** 2
        self.position = nn.Parameter(0.1 * torch.randn(tokens, width))
        self.self_attention = Attention(width)
        self.cross_attention = Attention(width) if spec.fusion == "cross-view" else None
        self.squeeze = nn.Linear(width, 16)
        inputs = spec.cams * tokens * 16 + 7 * spec.joint_state
        self.project = nn.Sequential(mlp(inputs, 256, FEATURES), nn.LayerNorm(FEATURES), nn.Tanh())
        self.start_joints: Tensor
        self.register_buffer("start_joints", torch.tensor(START_JOINTS).float(), persistent=False)

    def forward(self, images: Tensor, joints: Tensor | None) -> Tensor:
        """uint8 (B, cameras, H, W, 3) and (B, 7) -> (B, FEATURES)."""
        dtype = fastest_float(images.device) if self.training else torch.float32
        with torch.autocast(images.device.type, enabled=dtype == torch.bfloat16, dtype=torch.bfloat16):
            pixels = images.flatten(0, 1).permute(0, 3, 1, 2).to(dtype).sub_(128).div_(64)  # channels last
            tokens = self.convolutions(pixels).flatten(2).mT + self.position.to(dtype)
            tokens = self.self_attention(tokens).unflatten(0, images.shape[:2])  # (B, cameras, tokens, width)
            if self.cross_attention:  # Jangir et al.: each of two views reads from the other
                tokens = self.cross_attention(tokens, context=tokens.flip(1))
            x = self.squeeze(tokens).flatten(1).float()
        if self.spec.joint_state and joints is not None:
            x = torch.cat([x, 4 * (joints - self.start_joints)], 1)
        return self.project(x)


def fastest_float(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Where torch has to emulate it, it is many times slower."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-2])


class Policy(nn.Module):
    """An encoder, and an actor that gives the mean and the log deviation of a tanh-squashed Gaussian."""

    def __init__(self, spec: PolicySpec, reference_frame: Tensor) -> None:
        super().__init__()
        self.spec = spec
        self.reference_frame = reference_frame  # (cameras, H, W, 3): what it expects to see
        self.encoder = Encoder(spec).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.actor = mlp(FEATURES, 128, 128, 2 * ACTION_SIZE)

    def forward(self, images: Tensor, joints: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The deterministic action, and the features that it came from."""
        features = self.encoder(images, joints)
        return self.actor(features)[:, :ACTION_SIZE].tanh(), features

    @torch.no_grad()
    def act(self, images: np.ndarray, joints: np.ndarray | None = None) -> np.ndarray:
        """uint8 (N, cameras, H, W, 3), and (N, 7) joint angles if it needs them -> float32 (N, 5)."""
        shape = (self.spec.cams, self.spec.image_size, self.spec.image_size, 3)
        fits = images.dtype == np.uint8 and images.shape[1:] == shape
        require(fits, f"images must be uint8 (N, {str(shape)[1:]}, not {images.dtype} {images.shape}")
        has_joints = joints is not None and joints.shape == (len(images), 7)
        require(has_joints or not self.spec.joint_state, "this policy needs joint angles too, as (N, 7)")
        device = self.encoder.position.device
        angles = None if joints is None else torch.tensor(joints, dtype=torch.float32, device=device)
        return self(torch.from_numpy(images.copy()).to(device), angles)[0].cpu().numpy()


def load_policy(checkpoint: str | Path) -> Policy:
    """Open a checkpoint file, a run folder, or a shipped checkpoint by its name, on the CPU."""
    package = find_spec("viewdistill")
    homes = [Path(__file__).parent, *getattr(package, "submodule_search_locations", [])]
    shipped = {file.stem: file for home in reversed(homes) for file in Path(home).glob("checkpoints/*.pt")}
    candidates = [Path(checkpoint), Path(checkpoint, "policy.pt"), shipped.get(str(checkpoint))]
    files = [file for file in candidates if file and file.is_file()]
    require(files, f"no checkpoint at {checkpoint}; the shipped ones are {', '.join(sorted(shipped))}")
    try:
        saved = torch.load(files[0], map_location="cpu", weights_only=True)
        for name, ours in (("format_version", FORMAT_VERSION), ("scene_version", SCENE_VERSION)):
            require(saved[name] == ours, f"{files[0]} has {name} {saved[name]}, but this code has {ours}")
        policy = Policy(PolicySpec(**saved["spec"]), saved["reference_frame"])
        policy.load_state_dict(saved["weights"])
    except InputError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in zip, pickle or torch
        raise InputError(f"{files[0]} is cut off, or is not a viewdistill policy ({type(error).__name__})") from error
    require(all(weight.isfinite().all() for weight in policy.parameters()), f"{files[0]} has non-finite weights")
    return policy.eval().requires_grad_(False)


# <<< policy

# ---- Flags -------------------------------------------------------------------------------------------------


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
    trials: int = 20
    """trials at each camera placement"""
    placements: int = 4
    """camera placements"""
    steps: int = EPISODE_STEPS
    """control steps in a trial"""
    run_dir: Path | None = None
    """where the trials go (a new folder in runs/); name an earlier one to carry on with it"""
    camera_serial: str | None = None
    """which RealSense, if there are several"""
    recording: Path | None = None
    """replay this RealSense recording in place of a camera, in a dry run"""
    speed: float = 0.2
    """franky: the fraction of the arm's top speed and acceleration, at most 0.5"""
    realtime: bool = True
    """franky: insist on a real-time kernel; only a simulator can do without"""
    bridge_python: str = "conda run --no-capture-output -n polymetis python"
    """Polymetis: the command that starts Python with its conda environment activated"""


# ---- What the control loop needs of an arm, a camera and a clock -------------------------------------------


class Fault(RuntimeError):
    """A reason to stop the arm and end the run. Nothing is retried or recovered."""


@dataclass(frozen=True)
class ArmState:
    stamp: float  # changes with every new reading
    pose: np.ndarray
    joints: np.ndarray
    busy: bool  # with `home` or `grip`


class Arm(Protocol):
    """No command waits for its motion, so the caller can keep watch, and stop it."""

    def read(self) -> ArmState: ...
    def home(self) -> None: ...
    def grip(self, close: bool) -> None: ...
    def start(self) -> None: ...  # get ready for `move`
    def move(self, pose: np.ndarray) -> bool: ...  # False if the pose has no IK solution
    def stop(self) -> None: ...


class Webcam(Protocol):
    def poll(self) -> float: ...  # the newest frame's number, without waiting
    def frame(self) -> np.ndarray: ...  # that frame, as uint8 RGB


class Clock(Protocol):  # the time module is one
    def monotonic(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


@contextmanager
def faults_of(library: str) -> Iterator[None]:
    """Turn whatever a hardware library raises into a one-line Fault."""
    try:
        yield
    except (Fault, InputError):
        raise
    except Exception as error:
        raise Fault(f"{library}: {type(error).__name__}: {' '.join(str(error).split())}") from error


def import_hardware(module: str, advice: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"cannot import {module} ({error}); {advice}") from error


def guarded(what: str, step: Callable[[], None]) -> None:
    """One step of a shutdown. If it fails or hangs, say so and go on to the next."""

    def attempt() -> None:
        try:
            step()
        except Exception as error:
            print(f"warning: could not {what}: {error}", file=sys.stderr)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(SHUTDOWN_SECONDS)
    if thread.is_alive():
        print(f"warning: could not {what} in {SHUTDOWN_SECONDS:g} s", file=sys.stderr)


# ---- The control loop --------------------------------------------------------------------------------------
STALE_SECONDS = 0.3  # for a frame or a robot state
HAND_SECONDS = 3.0
HOME_SECONDS = 30.0
SHUTDOWN_SECONDS = 5.0
MAX_IK_FAILURES = 3  # in a row


def policy_view(frame: np.ndarray, size: int) -> np.ndarray:
    """The frame's centre square, averaged down to the policy's size. Cropping first keeps shapes true."""
    side = min(frame.shape[:2])
    top, left = (frame.shape[0] - side) // 2, (frame.shape[1] - side) // 2
    square = Image.fromarray(frame[top : top + side, left : left + side])
    return np.asarray(square.resize((size, size), Image.Resampling.BOX))


class Watchdog:
    """Cameras and robots both hand over their last reading however old it is. This waits for a new one."""

    def __init__(self, what: str, poll: Callable[[], float], clock: Clock) -> None:
        self.what, self.poll, self.clock = what, poll, clock
        self.stamp, self.seen = math.nan, -math.inf

    def wait(self) -> None:
        if self.age() > STALE_SECONDS:  # nobody was watching, so the reading on offer may be as old
            self.stamp, self.seen = self.poll(), self.clock.monotonic()
        while (stamp := self.poll()) == self.stamp:
            if self.age() > STALE_SECONDS:
                raise Fault(f"no new {self.what} for {STALE_SECONDS:g} s")
            self.clock.sleep(0.005)
        self.stamp, self.seen = stamp, self.clock.monotonic()

    def age(self) -> float:
        return self.clock.monotonic() - self.seen


class Rig:
    """An arm and a camera behind the safety rules, which are the same for every backend."""

    def __init__(self, arm: Arm, camera: Webcam, clock: Clock) -> None:
        self.arm, self.camera, self.clock = arm, camera, clock
        self.frames = Watchdog("camera frame", camera.poll, clock)
        self.states = Watchdog("robot state (a reflex, a user stop or a lost link)", self.poll_arm, clock)
        self.hand_closed: bool | None = None  # unknown until the first command
        self.ik_failures = 0

    def poll_arm(self) -> float:
        self.latest = state = self.arm.read()
        if not np.isfinite([state.stamp, *state.pose, *state.joints]).all():
            raise Fault("the robot's state is not finite")
        return state.stamp

    def state(self) -> ArmState:
        self.states.wait()
        return self.latest

    def image(self, size: int) -> np.ndarray:
        self.frames.wait()
        return policy_view(self.camera.frame(), size)

    def finish(self, what: str, seconds: float) -> None:
        deadline = self.clock.monotonic() + seconds
        while self.state().busy:
            if self.clock.monotonic() > deadline:
                raise Fault(f"{what} did not finish in {seconds:g} s")
            self.clock.sleep(0.02)

    def home(self) -> None:
        self.state()
        self.arm.home()
        self.finish("the move to the start pose", HOME_SECONDS)
        if abs(self.latest.joints - START_JOINTS).max() > 0.1:
            raise Fault("the arm stopped short of the start pose")

    def set_hand(self, close: bool) -> None:
        """The Franka Hand stalls on a repeated command, and cannot be interrupted."""
        if close != self.hand_closed:
            self.arm.grip(close)
            self.hand_closed = close
            self.finish("the hand", HAND_SECONDS)

    def start(self) -> None:
        pose = self.state().pose
        if (pose < WORKSPACE_LOW).any() or (pose > WORKSPACE_HIGH).any():
            advice = "guide them to about x 0.5, y 0, z 0.22, yaw 0, pointing down"
            raise Fault(f"the fingertips are outside the workspace, at {pose.round(3)}; {advice}")
        self.ik_failures = 0
        self.arm.start()

    def move(self, action: np.ndarray) -> np.ndarray:
        """Step from the measured pose, not from the last target, so that a blocked arm builds up no force."""
        target = next_pose(self.latest.pose, action)
        if (abs(target - self.latest.pose) > ACTION_SCALE + 1e-6).any():
            raise Fault(f"the fingertips have left the workspace, at {self.latest.pose.round(3)}")
        self.ik_failures = 0 if self.arm.move(target) else self.ik_failures + 1
        if self.ik_failures >= MAX_IK_FAILURES:
            raise Fault(f"inverse kinematics failed {MAX_IK_FAILURES} times in a row")
        return target


@dataclass(frozen=True)
class Step:
    image: np.ndarray
    joints: np.ndarray
    pose: np.ndarray
    action: np.ndarray
    target: np.ndarray
    seconds: float  # from the start of the trial to the command
    latency: float  # from taking the frame to the policy's answer
    hand_seconds: float  # spent waiting for the hand


def run_trial(policy: Policy, rig: Rig, steps: int, log: list[Step], until: Callable = lambda: False) -> None:
    """One episode, from the start pose with the hand open. However it ends, the arm is stopped."""
    clock = rig.clock
    try:
        rig.start()
        began = clock.monotonic()
        for _ in range(steps):
            tick = clock.monotonic()  # each step times itself, so a late one is never made up for
            image, state = rig.image(policy.spec.image_size), rig.state()
            action = policy.act(image[None, None], state.joints[None])[0]
            latency, hand_seconds = rig.frames.age(), 0.0
            if not np.isfinite(action).all():
                raise Fault(f"the policy's action is not finite: {action}")
            if latency > STALE_SECONDS:
                raise Fault(f"the frame was {latency:.2f} s old when its action came; is the CPU busy?")

            # The simulator's hand moves within one step and the real one takes a second, so the world waits.
            close = bool(action[4] <= 0)
            if close != bool(rig.hand_closed):
                rig.move(np.zeros(ACTION_SIZE))
                rig.set_hand(close)
                hand_seconds, tick = rig.frames.age() - latency, clock.monotonic()

            target = rig.move(action)
            seconds = clock.monotonic() - began
            log.append(Step(image, state.joints, state.pose, action, target, seconds, latency, hand_seconds))
            clock.sleep(max(0, tick + 1 / CONTROL_HZ - clock.monotonic()))
            if until():
                break
        rig.state()  # a fault in the last step must not go unseen
    except BaseException:
        guarded("stop the arm", rig.arm.stop)
        raise
    rig.arm.stop()


# ---- Arms --------------------------------------------------------------------------------------------------
# Each library controls its own frame: (metres from it to the simulator's fingertips, radians from its yaw to
# theirs). Those fingertips lie 1.6 mm beyond Franka's tool centre point. Quaternions are x, y, z, w.
FLANGE, TCP = (0.105, math.pi / 4), (0.0016, 0.0)


def fingertip_pose(position: Any, quaternion: Any, frame: tuple[float, float]) -> np.ndarray:
    (x, y, z, w), (reach, turn) = quaternion, frame
    pointing = np.array([2 * (x * z + y * w), 2 * (y * z - x * w), 1 - 2 * (x * x + y * y)])
    yaw = math.atan2(2 * (x * y + z * w), 1 - 2 * (y * y + z * z)) + turn
    return np.array([*(position + reach * pointing), math.remainder(yaw, math.tau)])


def pointing_down(pose: np.ndarray, frame: tuple[float, float]) -> tuple[list[float], list[float]]:
    """The position and quaternion that put the fingertips at `pose`, and the TCP in the workspace too."""
    (x, y, z, yaw), (reach, turn) = pose.tolist(), frame
    height = min(z, float(WORKSPACE_HIGH[2]) - TCP[0]) + reach
    return [x, y, height], [math.cos((yaw - turn) / 2), math.sin((yaw - turn) / 2), 0.0, 0.0]


class DryRun:
    """Reads an arm, and prints the commands in place of sending them."""

    def __init__(self, arm: Arm) -> None:
        self.read = arm.read

    def home(self) -> None:
        print("would move to the start pose")

    def grip(self, close: bool) -> None:
        print(f"would {'close' if close else 'open'} the hand")

    def start(self) -> None:
        print("dry run: nothing is commanded without --move")

    def move(self, pose: np.ndarray) -> bool:
        print("would move to x {:.3f}  y {:+.3f}  z {:.3f}  yaw {:+.2f}".format(*pose))
        return True

    def stop(self) -> None:
        """Nothing was started, and a controller that somebody else runs is not ours to end."""


class PolymetisArm:
    """Polymetis needs Python 3.8, so it runs in a child process that answers one JSON line with another."""

    CONNECT_SECONDS, START_SECONDS, REPLY_SECONDS = 60.0, 10.0, 2.0

    def __init__(self, host: str, python: str) -> None:
        package = find_spec("viewdistill")
        homes = [str(Path(__file__).parent), *((package and package.submodule_search_locations) or [])]
        bridges = [file for home in homes for file in Path(home).glob("tools/polymetis_bridge.py")]
        require(bridges, "copy tools/polymetis_bridge.py beside this script, or install viewdistill")
        self.advice = "check that --bridge-python starts Python with the Polymetis environment activated"
        try:  # in a process group of its own, so that Ctrl-C leaves it alive to stop the arm
            command, pipe = [*shlex.split(python), str(bridges[0])], subprocess.PIPE
            self.bridge: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0, process_group=0)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot run `{python}` ({error}); {self.advice}") from error
        self.numbers = itertools.count()
        try:
            self.call("connect", self.CONNECT_SECONDS, host=host)
        except BaseException:
            self.close()
            raise
        self.advice = "the arm may still be holding its last target"

    def call(self, request: str, seconds: float | None = None, **arguments: Any) -> Any:
        number, seconds, line = next(self.numbers), seconds or self.REPLY_SECONDS, b""
        with suppress(BrokenPipeError):  # reading reports it
            self.bridge.stdin.write(json.dumps([number, request, arguments]).encode() + b"\n")
        while not line.startswith(b"[%d, " % number):  # skip conda's chatter, and answers that came too late
            if not select.select([self.bridge.stdout], [], [], seconds)[0]:
                raise Fault(f"Polymetis did not answer `{request}` in {seconds:g} s; check the link to it")
            if not (line := self.bridge.stdout.readline()):
                raise Fault(f"the Polymetis bridge has exited; {self.advice}")
        _, result, error = json.loads(line)
        if error:
            raise Fault(f"Polymetis: {error}")
        return result

    def read(self) -> ArmState:
        state = self.call("state")
        pose = fingertip_pose(state["position"], state["quaternion"], FLANGE)
        return ArmState(state["stamp"], pose, np.array(state["joints"]), state["busy"])

    def home(self) -> None:
        self.call("home", joints=START_JOINTS.tolist())

    def grip(self, close: bool) -> None:
        self.call("gripper", close=close)

    def start(self) -> None:
        self.call("start", self.START_SECONDS)

    def move(self, pose: np.ndarray) -> bool:
        position, quaternion = pointing_down(pose, FLANGE)
        return self.call("target", position=position, quaternion=quaternion)

    def stop(self) -> None:
        self.call("stop")

    def close(self) -> None:
        self.bridge.stdin.close()  # at the end of its input, the bridge stops the arm and exits
        try:
            self.bridge.wait(self.REPLY_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self.bridge.pid, signal.SIGKILL)
            self.bridge.wait()
        self.bridge.stdout.close()


class FrankyArm:
    """franky plans each motion from the running one, inside libfranka's 1 kHz loop."""

    @faults_of("franky")
    def __init__(self, host: str, speed: float, realtime: bool, will_move: bool) -> None:
        self.franky = franky = import_hardware("franky", "install it as docs/real_robot.md says")
        config = franky.RealtimeConfig.Enforce if realtime else franky.RealtimeConfig.Ignore
        try:
            self.robot, self.gripper = franky.Robot(host, realtime_config=config), franky.Gripper(host)
        except franky.IncompatibleVersionException as error:
            advice = "a Panda needs franky's build for libfranka 0.9.2, as docs/real_robot.md says"
            raise Fault(f"this build of franky does not match the robot; {advice}") from error
        except franky.NetworkException as error:
            advice = "check --host and the cable, then unlock the joints and activate FCI in Desk"
            raise Fault(f"no robot answers at {host}; {advice}") from error
        except franky.RealtimeException as error:
            raise Fault("franky needs a real-time kernel, and permission to use its priorities") from error
        self.robot.relative_dynamics_factor = speed  # the default is full speed
        tool = self.robot.state.F_T_EE
        offset = fingertip_pose(tool.translation, tool.quaternion, TCP) - (0, 0, FLANGE[0], -FLANGE[1])
        require(abs(offset).max() < 0.002, "the end effector is not a stock Franka Hand; select that in Desk")
        self.will_move, self.homing, self.opening = will_move, False, False
        self.open_width = self.gripper.max_width
        self.hand: Any = None  # the future of the one command in flight

    @faults_of("franky")
    def read(self) -> ArmState:
        self.robot.poll_motion()  # raises what went wrong in the running motion
        self.homing = self.homing and self.robot.is_in_control
        state, modes = self.robot.state, self.franky.RobotMode
        if self.will_move and state.robot_mode not in (modes.Idle, modes.Move):
            raise Fault(f"the robot is in mode {state.robot_mode.name}; find the cause, then clear it")
        if self.hand and self.hand.wait(0):
            succeeded, self.hand = self.hand.get(), None
            if self.opening and not succeeded:
                raise Fault("the hand could not open")
        pose = fingertip_pose(state.O_T_EE.translation, state.O_T_EE.quaternion, TCP)
        return ArmState(state.time.to_sec(), pose, np.array(state.q), self.homing or self.hand is not None)

    @faults_of("franky")
    def home(self) -> None:
        self.robot.move(self.franky.JointMotion(START_JOINTS), asynchronous=True)
        self.homing = True

    @faults_of("franky")
    def grip(self, close: bool) -> None:
        self.opening = not close
        if close:  # a move that meets an object hangs; these tolerances accept an object of any width
            self.hand = self.gripper.grasp_async(0.0, 0.1, 20.0, epsilon_inner=0.08, epsilon_outer=0.08)
        else:
            self.hand = self.gripper.move_async(self.open_width, 0.1)

    def start(self) -> None:
        """The first motion starts franky's controller."""

    @faults_of("franky")
    def move(self, pose: np.ndarray) -> bool:
        target = self.franky.Affine(*map(np.array, pointing_down(pose, TCP)))
        motion = self.franky.CartesianMotion(target, self.franky.ReferenceType.Absolute)
        self.robot.move(motion, asynchronous=True)
        return True  # the robot does its own IK, and a pose out of reach ends in a reflex

    @faults_of("franky")
    def stop(self) -> None:
        if self.robot.is_in_control:
            try:
                brake = self.franky.JointStopMotion if self.homing else self.franky.CartesianStopMotion
                self.robot.move(brake(), asynchronous=True)
                self.robot.join_motion(2.0)
            finally:
                if self.robot.is_in_control:  # the smooth stop failed
                    self.robot.stop()


# ---- The camera --------------------------------------------------------------------------------------------


class RealSense:
    WARM_UP_FRAMES = 30  # while the exposure settles
    TRAINED_FOV = (40, 55)  # degrees, from top to bottom

    @faults_of("RealSense")
    def __init__(self, serial: str | None, recording: Path | None) -> None:
        rs = import_hardware("pyrealsense2", "pip install pyrealsense2, and apt install libusb-1.0-0")
        config = rs.config()
        if recording:
            config.enable_device_from_file(str(recording), repeat_playback=False)
        else:  # `start` would search for 15 s
            found = [device.get_info(rs.camera_info.serial_number) for device in rs.context().query_devices()]
            require(found, "no RealSense camera found; plug it into a USB 3 port, and check its udev rules")
            require(serial in found or not serial, f"--camera-serial must be one of {', '.join(found)}")
            require(serial or len(found) == 1, f"choose a camera with --camera-serial: {', '.join(found)}")
            config.enable_device(serial or found[0])
        config.enable_stream(rs.stream.color, 640, 480, rs.format.rgb8, 30)  # already the policy's order
        self.pipeline = rs.pipeline()
        profile = self.pipeline.start(config)
        with ExitStack() as on_failure:
            on_failure.callback(guarded, "close the camera", self.close)
            if not recording:  # or dim light lowers the frame rate
                profile.get_device().first_color_sensor().set_option(rs.option.auto_exposure_priority, 0)
            lens = profile.get_stream(rs.stream.color).as_video_stream_profile().get_intrinsics()
            self.fov = math.degrees(2 * math.atan(lens.height / 2 / lens.fy))
            for _ in range(self.WARM_UP_FRAMES):
                self.keep(self.pipeline.wait_for_frames())
            on_failure.pop_all()
        low, high = self.TRAINED_FOV
        if not low <= self.fov <= high:
            print(f"warning: the camera spans {self.fov:.1f} degrees, not {low} to {high}", file=sys.stderr)

    def keep(self, frames: Any) -> None:
        colour = frames.get_color_frame()
        self.number = colour.get_frame_number()
        self.pixels = np.array(colour.get_data())  # a copy, since frames kept alive starve the library's pool

    @faults_of("RealSense")
    def poll(self) -> float:
        if frames := self.pipeline.poll_for_frames():  # after an unplug, the calls that wait overrun by 15 s
            self.keep(frames)
        return self.number

    def frame(self) -> np.ndarray:
        return self.pixels

    def close(self) -> None:
        self.pipeline.stop()


# ---- The paper's protocol ----------------------------------------------------------------------------------
Outcomes = dict[str, dict[str, list[bool | None]]]  # by checkpoint and placement: lifted, or None if unjudged


def ask(prompt: str, *answers: str) -> str:
    """Wait for Enter, or for one of the answers. Keys pressed before the question confirm nothing."""
    if sys.stdin.isatty():
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    while True:
        try:
            answer = input(f"{prompt} [{'/'.join(answers) or 'Enter'}] ").strip().lower()
        except EOFError:
            raise Fault("the input has ended; run this in a terminal, with an operator") from None
        if answer in (answers or [""]):
            return answer


def unused(folder: Path, pattern: str) -> Path:
    return next(path for n in itertools.count(1) if not (path := folder / pattern.format(n)).exists())


def show_view(policy: Policy, rig: Rig, path: Path) -> None:
    """What the policy sees beside what it expects: live where there is a display, and then as a picture."""
    image = rig.image(policy.spec.image_size)
    figure, (seen, expected) = plt.subplots(1, 2, figsize=(9, 4.8), layout="constrained")
    live = seen.imshow(image)
    expected.imshow(policy.reference_frame[0].numpy())
    seen.set(title="what the policy sees", xticks=[], yticks=[])
    expected.set(title="its reference frame", xticks=[], yticks=[])
    if figure.canvas.required_interactive_framework:
        print("Aim the camera, then close the window.")
        while plt.fignum_exists(figure.number):
            live.set_data(rig.image(policy.spec.image_size))
            plt.pause(0.05)
    figure.savefig(path)
    plt.close(figure)


def place_camera(policy: Policy, rig: Rig, folder: Path, placement: int) -> None:
    ask(f"Placement {placement}: stand the camera about 0.9 m from the object, facing the robot.")
    while True:
        path = unused(folder, f"placement-{placement}-view-{{}}.png")
        show_view(policy, rig, path)
        if ask(f"Are the hand and the table framed like the reference in {path}?", "y", "n") == "y":
            return


def return_to_start(rig: Rig) -> None:
    if rig.hand_closed is not False:
        ask("The hand will open. Take hold of anything that is in it.")
        rig.state()
        rig.set_hand(close=False)
    ask("The arm will move to its start pose. Clear its way, and stand back.")
    rig.home()


def record_trial(args: Args, policy: Policy, rig: Rig, folder: Path, placement: int) -> None:
    """Run a trial and save it, even if it is cut short. `lifted` stays null until the operator judges it."""
    log: list[Step] = []
    path = unused(folder, "trial-{:03}.npz")
    row = {"checkpoint": args.checkpoint, "placement": placement, "move": args.move, "lifted": None}

    def save() -> None:
        arrays: dict[str, Any] = {key: [vars(step)[key] for step in log] for key in Step.__annotations__}
        np.savez_compressed(path, **arrays)
        path.with_suffix(".json").write_text(json.dumps(row | {"steps": len(log)}) + "\n")

    try:
        run_trial(policy, rig, args.steps, log)
        save()
        print(f"Saved {path}. The slowest action took {1000 * max(step.latency for step in log):.0f} ms.")
        if args.move:
            answer = ask(f"Was the {policy.spec.task} held 10 cm up? (r repeats the trial)", "y", "n", "r")
            row["lifted"] = {"y": True, "n": False, "r": None}[answer]
            save()
    except BaseException as error:
        row["stopped"] = str(error) or type(error).__name__
        save()
        raise


def read_outcomes(folder: Path) -> Outcomes:
    outcomes: Outcomes = {}
    for path in sorted(folder.glob("trial-*.json")):
        try:
            row = json.loads(path.read_text())
            if row["move"]:
                column = outcomes.setdefault(row["checkpoint"], {})
                column.setdefault(str(row["placement"]), []).append(row["lifted"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged; mend it or move it away") from None
    return outcomes


def success_table(outcomes: Outcomes) -> str:
    """Tables II and III: a row for each camera placement, and a column for each policy."""

    def cell(trials: list[bool | None]) -> str:
        lifts, unjudged = trials.count(True), trials.count(None)
        judged = len(trials) - unjudged
        score = f"{lifts / judged:.0%} ({lifts}/{judged})" if judged else "-"
        return score + (f", {unjudged} not judged" if unjudged else "")

    rows = [["camera placement", *outcomes]]
    for placement in dict.fromkeys(itertools.chain(*outcomes.values())):
        rows.append([placement, *(cell(column.get(placement, [])) for column in outcomes.values())])
    rows.append(["all", *(cell([*itertools.chain(*column.values())]) for column in outcomes.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def run_protocol(args: Args, policy: Policy, rig: Rig, folder: Path) -> None:
    def judged(placement: int) -> int:
        trials = read_outcomes(folder).get(args.checkpoint, {}).get(str(placement), [])
        return len(trials) - trials.count(None)

    where = f"Put the {policy.spec.task} 40 to 60 cm before the base, within 15 cm of the centre line"
    if not args.move:
        place_camera(policy, rig, folder, 1)
        ask(f"{where}. The arm will not move.")
        record_trial(args, policy, rig, folder, 1)
        return
    for placement in range(1, args.placements + 1):
        camera_placed = False
        while (done := judged(placement)) < args.trials:
            return_to_start(rig)
            if not camera_placed:  # now that the arm stands as it does in the reference frame
                place_camera(policy, rig, folder, placement)
                camera_placed = True
            print(f"Placement {placement}, trial {done + 1} of {args.trials}.")
            ask(f"{where}. Stand back, with a hand on the stop button.")
            record_trial(args, policy, rig, folder, placement)


def load_student(checkpoint: str) -> Policy:
    policy = load_policy(checkpoint)
    advice = "use a student, such as student-cube-robust, or distil one with distill_student.py"
    require(policy.spec.role == "student", f"{checkpoint} is a teacher, tied to its cameras; {advice}")
    return policy


def handle_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, handler)


def interrupt(number: int, _: object) -> None:
    handle_signals(signal.SIG_IGN)  # a second Ctrl-C must not cut the stop short
    raise KeyboardInterrupt(signal.Signals(number).name)


def main(args: Args, clock: Clock = time) -> None:
    host = (args.host or "").strip()
    require(host, "--host is required: the robot's address for franky, the control PC's for Polymetis")
    for name, high in (("trials", 1000), ("placements", 100), ("steps", 10 * EPISODE_STEPS)):
        require(1 <= getattr(args, name) <= high, f"--{name} must be from 1 to {high}")
    require(0 < args.speed <= 0.5, "--speed must be above 0 and at most 0.5")
    require(not (args.recording and args.move), "--recording is for dry runs: the arm would be moving blind")
    require(not args.recording or args.recording.is_file(), f"no recording at {args.recording}")
    policy = load_student(args.checkpoint)
    torch.set_num_threads(1)  # leave the other cores to the arm's 1 kHz loop
    policy.act(policy.reference_frame[None].numpy(), START_JOINTS[None])  # the first call is the slow one
    folder = args.run_dir or Path("runs", f"{policy.spec.task}__real_robot__{int(time.time())}")

    handle_signals(interrupt)
    with ExitStack() as shutdown:  # runs last to first: stop the arm, close the camera, close the bridge
        arm: Arm
        if args.backend == "polymetis":
            arm = PolymetisArm(host, args.bridge_python)
            shutdown.callback(guarded, "close the bridge", arm.close)
        else:
            arm = FrankyArm(host, args.speed, args.realtime, args.move)
        camera = RealSense(args.camera_serial, args.recording)
        shutdown.callback(guarded, "close the camera", camera.close)
        rig = Rig(arm if args.move else DryRun(arm), camera, clock)
        rig.state()
        read_outcomes(folder)  # refuse a damaged folder before anything moves
        folder.mkdir(parents=True, exist_ok=True)
        unused(folder, "args-{}.json").write_text(json.dumps(asdict(args), indent=1, default=str) + "\n")
        if args.move:
            shutdown.callback(lambda: print(f"\nTrials in {folder}:\n{success_table(read_outcomes(folder))}"))
        shutdown.callback(guarded, "stop the arm", rig.arm.stop)
        shutdown.callback(handle_signals, signal.SIG_IGN)
        run_protocol(args, policy, rig, folder)


if __name__ == "__main__":
    try:
        main(tyro.cli(Args, description=__doc__.splitlines()[0]))
    except (InputError, Fault, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
