"""Serve real_robot.py from inside the Polymetis environment, which is tied to Python 3.8.

real_robot.py starts it. Each line of input is `[number, request, arguments]` in JSON, and the
answer is `[number, result, error]`. No port is opened. The bridge only passes joint angles on:
limits are real_robot.py's business. At the end of its input, it stops the arm and exits.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

POLL_SECONDS = 0.01
HAND_START_SECONDS = 1.5
HAND_MOVE_SECONDS = 5.0
HAND_SETTLE_SECONDS = 0.5
OPEN_TOLERANCE = 0.01  # metres short of the full width that still count as open
STDOUT = 1
STDERR = 2


class Refusal(Exception):
    """A problem whose message says all that the user needs."""


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


class Job(threading.Thread):
    """A call that blocks, perhaps for good, run aside so that `stop` is always heard."""

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self.work = work
        self.error: Exception | None = None
        self.start()

    def run(self) -> None:
        try:
            self.work()
        except Exception as error:
            self.error = error

    def is_busy(self) -> bool:
        busy = self.is_alive()
        if self.error:
            raise self.error
        return busy


class Bridge:
    REQUESTS = ("connect", "state", "start", "setpoint", "gripper", "stop")

    def __init__(self) -> None:
        self.gripping: Job | None = None
        self.commanding = False  # A controller that somebody else started is not ours to end.

    def connect(self, host: str) -> float:
        """Return the width to which the hand opens."""
        try:
            import grpc
            import polymetis
            import torch
        except (ImportError, KeyError) as error:  # Polymetis reads CONDA_PREFIX as it is imported.
            advice = "--bridge-python must start Python with the Polymetis environment activated"
            raise Refusal(f"cannot import it in {sys.executable} ({error!r}); {advice}") from error
        self.torch = torch
        self.RpcError = grpc.RpcError

        try:
            # Given by position, the address would be taken for another argument.
            self.robot = polymetis.RobotInterface(ip_address=host)
        except grpc.RpcError as error:
            advice = "--host is the control PC, where launch_robot.py must be running"
            raise Refusal(f"no arm server answers at {host}; {advice}") from error
        last_link = self.robot.metadata.ee_link_name
        if last_link != "panda_link8":
            raise Refusal(f"the arm ends in {last_link}; use a stock Panda model")

        self.hand = polymetis.GripperInterface(ip_address=host)  # It only warns if nothing answers.
        if not hasattr(self.hand, "metadata") or not self.hand.get_state().timestamp.seconds:
            advice = "run `launch_gripper.py gripper=franka_hand` there"
            raise Refusal(f"no hand answers at {host}; {advice}")
        self.open_width = self.hand.metadata.max_width
        return self.open_width

    def state(self) -> dict[str, Any]:
        hand_busy = self.hand_is_busy()
        state = self.robot.get_robot_state()
        return {
            "stamp": state.timestamp.seconds + 1e-9 * state.timestamp.nanos,
            "joints": list(state.joint_positions),
            "hand_busy": hand_busy,
        }

    def start(self) -> list[float]:
        """Start a controller that holds the joints where they are, and return their angles."""
        self.commanding = True
        self.robot.start_joint_impedance()
        return list(self.robot.get_robot_state().joint_positions)

    def setpoint(self, joints: list[float]) -> None:
        angles = self.torch.tensor(joints, dtype=self.torch.float32)
        try:
            self.robot.update_desired_joint_positions(angles)
        except self.RpcError as error:
            causes = "a reflex, a user stop or a lost link"
            raise Refusal(f"the controller has ended, after {causes}") from error

    def gripper(self, close: bool, speed: float, force: float) -> None:
        if self.hand_is_busy():  # The server would queue the command, or overwrite a waiting one.
            raise Refusal("the hand is still busy with its last command")
        work = self.close_hand if close else self.open_hand
        self.gripping = Job(lambda: work(speed, force))

    def hand_is_busy(self) -> bool:
        return self.gripping is not None and self.gripping.is_busy()

    def close_hand(self, speed: float, force: float) -> None:
        """Grasp, because a `goto` that meets an object hangs for minutes."""
        self.hand.grasp(speed=speed, force=force, blocking=True)
        if not self.wait_for_fingers():
            raise Refusal("the hand did not close; check that its server is still running")

    def open_hand(self, speed: float, force: float) -> None:
        self.hand.goto(width=self.open_width, speed=speed, force=force, blocking=True)
        self.wait_for_fingers()
        nearly_open = self.open_width - OPEN_TOLERANCE
        if not wait_until(lambda: self.hand.get_state().width > nearly_open, HAND_SETTLE_SECONDS):
            raise Refusal("the hand did not open; check that it is free, and its server running")

    def wait_for_fingers(self) -> bool:
        """Return whether they moved. Even a blocking command returns before they start."""
        moved = wait_until(lambda: self.hand.get_state().is_moving, HAND_START_SECONDS)
        if not wait_until(lambda: not self.hand.get_state().is_moving, HAND_MOVE_SECONDS):
            raise Refusal("the hand is stuck")
        return moved

    def stop(self) -> None:
        """End our controller, which leaves the arm holding its joints. The hand stays as it is."""
        while self.commanding:
            with suppress(self.RpcError):  # Polymetis raises it if no controller runs.
                self.robot.terminate_current_policy(return_log=False)
            self.commanding = self.robot.is_running_policy()
            time.sleep(POLL_SECONDS)


def answer(bridge: Bridge, line: str) -> str:
    number, request, arguments = json.loads(line)
    try:
        if request not in bridge.REQUESTS:
            advice = "it must match real_robot.py's version"
            raise Refusal(f"the bridge has no request `{request}`; {advice}")
        result = getattr(bridge, request)(**arguments)
        return json.dumps([number, result, None])
    except Refusal as error:
        return json.dumps([number, None, str(error)])
    except Exception as error:
        text = " ".join(str(error).split()) or "the link may be lost"
        return json.dumps([number, None, f"`{request}` failed with {type(error).__name__}: {text}"])


def main() -> None:
    replies = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)  # Polymetis prints, from C++ too, and that must not pass for an answer.
    os.write(replies, b"\n")  # This ends any line that the environment's activation began.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    bridge = Bridge()
    try:
        with suppress(BrokenPipeError):
            for line in sys.stdin:
                os.write(replies, answer(bridge, line).encode() + b"\n")
    finally:
        bridge.stop()


if __name__ == "__main__":
    main()
