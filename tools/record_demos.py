"""Record demonstrations for the teacher, with the keyboard or a SpaceMouse, in a live view.

    python tools/record_demos.py --out demos/cube.jsonl --spacemouse
    python teacher_sac.py --demos demos/cube.jsonl

Each take that you keep goes to the disk at once. Repeat the command to add more.
"""

import contextlib
import fcntl
import json
import os
import stat
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import matplotlib.pyplot as plt
import numpy as np
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import teacher_sac
from teacher_sac import (
    CONTROL_HZ,
    InputError,
    LiftEnv,
    Observation,
    Take,
    lifts,
    record_take,
    require,
    tell,
)


@dataclass
class Args:
    out: Path
    """the recording; one that exists is continued"""
    task: str = "cube"
    """the object to lift: cube, mug, or one of your own in objects/"""
    takes: int = 50
    """stop when the recording holds this many"""
    spacemouse: bool = False
    """drive with a SpaceMouse; the keys still work"""
    speed: float = 0.5
    """the share of the arm's full step, 3 cm or 0.2 rad, that a key or a full push gives"""
    max_steps: int = 200
    """drop a take that has not lifted the object in this many steps"""
    seed: int = 1
    """for the object's starting poses"""


LIMITS = {"takes": (1, 10**5), "max_steps": (1, 10**5), "seed": teacher_sac.RUN_LIMITS["seed"]}
WINDOW_IMAGE_SIZE = 150


# ---- The recording -------------------------------------------------------------------------------


def check_out(path: Path) -> Path:
    """The copies that runs and sweeps keep of a recording must stay as they are."""
    path = teacher_sac.user_path(path)
    target = path.resolve()
    in_run_folder = (target.parent / "args.json").exists()
    belongs_to_run = in_run_folder and target.name in teacher_sac.RUN_FILES
    require(not belongs_to_run, f"{path} belongs to a run; name another file")
    if path.exists():
        require(path.is_file(), f"{path} is not a file")
        require(path.stat().st_mode & stat.S_IWUSR, f"{path} is read-only; name another file")
    return path


def continue_recording(file: BinaryIO, task: str) -> int:
    """Check what the file holds, leave it ready for a new line, and count its takes."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another recorder is writing to {file.name}") from None
    whole, cut = split_off_cut_take(teacher_sac.recording_bytes(file.name))
    count = len(teacher_sac.parse_takes(whole, file.name, task)) if as_text(whole) else 0
    if cut:
        keep_cut_take(cut, Path(f"{file.name}.cut"))
        file.truncate(len(whole))
    if whole and not whole.endswith(b"\n"):
        append(file, b"\n")
    return count


def split_off_cut_take(recording: bytes) -> tuple[bytes, bytes]:
    """The whole takes, and any that a crash cut short. After `cat`, they may share a line."""
    end = max(recording.rfind(b"}"), recording.rfind(b"\n")) + 1
    if teacher_sac.is_cut_take(as_text(recording[end:])):
        return recording[:end], recording[end:]
    return recording, b""


def as_text(content: bytes) -> str:
    return content.decode("utf-8-sig", errors="replace").strip()


def keep_cut_take(cut: bytes, path: Path) -> None:
    with path.open("a+b") as file:
        file.seek(0)
        only_cut_takes = all(teacher_sac.is_cut_take(as_text(line)) for line in file)
        require(only_cut_takes, f"{path} is needed for a take that was cut short; move it away")
        append(file, cut + b"\n")
    tell(f"moved a take that was cut short to {path}")


def append(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())


# ---- Controls ------------------------------------------------------------------------------------
# Each gives a push (x, y, z, yaw) in the robot's frame, and the commands since it was last read.
# The operator looks through the front camera, which faces the robot: away is -x, and left is -y.
type Reading = tuple[np.ndarray, set[str]]
AXIS_KEYS = (("down", "up"), ("right", "left"), ("w", "s"), ("a", "d"))  # towards +, towards -
COMMAND_KEYS = {" ": "grip", "enter": "keep", "backspace": "drop", "escape": "quit"}
LEGEND = (
    "arrows: move    W, S: up, down    A, D: turn    Space: grip    Backspace: drop    Esc: quit"
)
KEEP_OR_DROP = "Enter or left button keeps it; Backspace or right button drops it."
BUTTONS = ({"grip", "keep"}, {"drop"})  # left and right
DEAD_ZONE = 0.1
MAX_REPORTS = 1000  # read from the SpaceMouse in one step


class Keyboard:
    """A release counts only after the next read, so no tap is lost and auto-repeat is one press."""

    def __init__(self, canvas: Any) -> None:
        self.down: set[str] = set()
        self.released: set[str] = set()
        self.commands: set[str] = set()
        canvas.mpl_disconnect(canvas.manager.key_press_handler_id)  # where S would save the figure
        canvas.mpl_connect("key_press_event", self.on_key)
        canvas.mpl_connect("key_release_event", self.on_key)

    def on_key(self, event: Any) -> None:
        key = (event.key or "").lower().split("+")[-1]  # whatever the modifiers
        if event.name == "key_release_event":
            self.released.add(key)
            return
        if key in COMMAND_KEYS and key not in self.down:
            self.commands.add(COMMAND_KEYS[key])
        self.down.add(key)
        self.released.discard(key)

    def read(self) -> Reading:
        push = np.array([(plus in self.down) - (minus in self.down) for plus, minus in AXIS_KEYS])
        self.down -= self.released
        commands = self.commands
        self.commands = set()
        return push, commands


class SpaceMouse:
    def __init__(self) -> None:
        try:
            import pyspacemouse

            self.device = pyspacemouse.open(axis_convention=pyspacemouse.AxisConvention.ROS)
        except ImportError:
            raise InputError("--spacemouse needs `pip install pyspacemouse`") from None
        except RuntimeError as error:
            reason = " ".join(str(error).split())
            raise InputError(
                f"cannot open the SpaceMouse ({reason}); see docs/demonstrations.md"
            ) from None
        self.stamp = -1.0
        self.buttons = [0, 0]

    def read(self) -> Reading:
        """Many reports queue up in a step. The last has the push, but a click can be in any."""
        commands: set[str] = set()
        for _ in range(MAX_REPORTS):
            try:
                state = self.device.read()
            except Exception as error:  # easyhid's errors have no narrower base
                raise InputError(
                    f"lost the SpaceMouse ({error}); the kept takes are safe"
                ) from None
            if state.t == self.stamp:
                break
            for meaning, before, now in zip(BUTTONS, self.buttons, state.buttons, strict=False):
                if now and not before:
                    commands |= meaning
            self.stamp = state.t
            self.buttons = list(state.buttons)
        push = np.clip([-state.x, -state.y, state.z, state.yaw], -1, 1)
        return np.sign(push) * np.maximum(abs(push) - DEAD_ZONE, 0) / (1 - DEAD_ZONE), commands

    def close(self) -> None:
        self.device.close()


class Window:
    """The three cameras side by side, and the clock that paces the recorder."""

    def __init__(self, mouse: SpaceMouse | None = None) -> None:
        with plt.rc_context({"toolbar": "none"}):
            self.figure = plt.figure("record_demos", figsize=(9, 3.8))
        axes = self.figure.add_axes((0, 0.1, 1, 0.79))
        axes.set_axis_off()
        self.picture = axes.imshow(np.zeros((1, 3)), interpolation="nearest")
        self.status = self.figure.text(0.5, 0.93, "", ha="center", size="large")
        self.figure.text(0.5, 0.035, LEGEND, ha="center")
        self.controls: list[Keyboard | SpaceMouse] = [Keyboard(self.figure.canvas)]
        if mouse:
            self.controls.append(mouse)
        self.next_tick = 0.0

    def tick(self, frames: np.ndarray, status: str) -> Reading:
        """Draw, wait for the next control step, and read the controls."""
        self.picture.set_data(np.hstack(list(frames)))
        self.status.set_text(status)
        self.figure.canvas.draw_idle()
        self.wait()
        pushes, commands = zip(*(control.read() for control in self.controls), strict=True)
        given = set().union(*commands)
        if "quit" in given or not plt.fignum_exists(self.figure.number):
            raise Quit
        return np.clip(np.sum(pushes, axis=0), -1, 1), given

    def wait(self) -> None:
        self.figure.canvas.flush_events()  # draws
        time.sleep(max(self.next_tick - time.monotonic(), 0))
        self.next_tick = time.monotonic() + 1 / CONTROL_HZ
        if plt.fignum_exists(self.figure.number):
            self.figure.canvas.flush_events()  # the keys pressed meanwhile


# ---- Takes ---------------------------------------------------------------------------------------


class Quit(Exception):
    """The operator has had enough."""


class Drop(Exception):
    """The operator gives up on this take."""


class LiveEnv(LiftEnv):
    """Keeps its latest frames for the window."""

    def observe(self) -> Observation:
        obs = super().observe()
        self.frames = obs["images"]
        return obs


def perform_take(env: LiveEnv, window: Window, speed: float, seed: int, title: str) -> Take | None:
    """One take, if it lifts the object and the operator keeps it."""
    gripper = 1.0  # open

    def choose_action() -> np.ndarray:
        """Time stands still until there is something to do, so hesitation is not demonstrated."""
        nonlocal gripper
        while True:
            status = f"{title}, step {env.steps} of {env.max_steps}"
            push, commands = window.tick(env.frames, status)
            if "drop" in commands:
                raise Drop
            if "grip" in commands:
                gripper = -gripper
            if push.any() or "grip" in commands or env.is_lifted():
                return np.append(speed * push, gripper)

    with contextlib.suppress(Drop):
        take = record_take(env, choose_action, seed)
        question = f"{title}: lifted. {KEEP_OR_DROP}"
        while lifts(take):
            _, commands = window.tick(env.frames, question)
            if commands & {"keep", "drop"}:
                return None if "drop" in commands else take
    return None


def record(args: Args, window: Window) -> None:
    out = check_out(args.out)
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        out.open("a+b") as file,
        LiveEnv(
            args.task,
            cams=3,
            image_size=WINDOW_IMAGE_SIZE,
            max_steps=args.max_steps,
            max_lifted_steps=teacher_sac.Args.lifted_steps,
        ) as env,
    ):
        count = continue_recording(file, args.task)
        rng = np.random.default_rng([args.seed, count])  # a continued recording meets new poses
        with contextlib.suppress(Quit, KeyboardInterrupt):
            while count < args.takes:
                title = f"take {count + 1} of {args.takes}"
                seed = int(rng.integers(teacher_sac.MAX_TRAINING_SEED))
                take = perform_take(env, window, args.speed, seed, title)
                if take:
                    append(file, json.dumps(take).encode() + b"\n")
                    count += 1
                tell(f"{title}: {'kept' if take else 'dropped'}")
    tell(f"takes in {out}: {count}")


def main(args: Args) -> None:
    teacher_sac.check_limits(args, LIMITS)
    require(0 < args.speed <= 1, "--speed must be above 0 and at most 1")
    teacher_sac.read_object(args.task)
    check_out(args.out)
    with contextlib.closing(SpaceMouse()) if args.spacemouse else contextlib.nullcontext() as mouse:
        window = Window(mouse)
        require(
            window.figure.canvas.required_interactive_framework,
            "cannot open a window: the recorder needs a display, and Tk or Qt for matplotlib",
        )
        plt.show(block=False)
        record(args, window)


if __name__ == "__main__":
    teacher_sac.run_script(lambda: main(tyro.cli(Args, description=__doc__)))
