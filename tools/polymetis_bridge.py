"""Serve real_robot.py from inside the Polymetis environment, which is why this file keeps to Python 3.8.

real_robot.py starts it. Each line of input is `[number, request, arguments]` in JSON, and the answer is
`[number, result, error]`. No port is opened. Poses are the flange's, with quaternions as x, y, z, w; frames
and limits are real_robot.py's business. At the end of its input, the bridge stops the arm and exits.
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

HAND_SPEED, HAND_FORCE = 0.1, 20.0  # m/s and N
HOME_SPEED, MIN_HOME_SECONDS = 0.4, 2.0  # rad/s, on average, of the joint that has farthest to go


class Refusal(Exception):
    """A problem whose message says all that the user needs."""


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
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
    REQUESTS = ("connect", "state", "home", "start", "target", "gripper", "stop")

    def __init__(self) -> None:
        self.homing: Job | None = None
        self.gripping: Job | None = None
        self.commanding = False  # a controller that somebody else started is not ours to end

    def connect(self, host: str) -> None:
        try:
            import grpc
            import polymetis
            import torch
        except (ImportError, KeyError) as error:  # KeyError: it reads CONDA_PREFIX
            advice = "--bridge-python must start Python with the Polymetis environment activated"
            raise Refusal(f"cannot import it in {sys.executable} ({error!r}); {advice}") from error
        self.RpcError = grpc.RpcError
        self.tensor = lambda values: torch.tensor(values, dtype=torch.float32)
        try:
            self.robot = polymetis.RobotInterface(ip_address=host)  # a positional address would be ignored
        except grpc.RpcError as error:
            advice = "--host is the control PC, where launch_robot.py must be running"
            raise Refusal(f"no arm server answers at {host}; {advice}") from error
        if self.robot.metadata.ee_link_name != "panda_link8":
            raise Refusal(f"the arm ends in {self.robot.metadata.ee_link_name}; use a stock Panda model")
        self.hand = polymetis.GripperInterface(ip_address=host)  # it only warns if nothing answers
        if not hasattr(self.hand, "metadata") or not self.hand.get_state().timestamp.seconds:
            raise Refusal(f"no hand answers at {host}; run `launch_gripper.py gripper=franka_hand` there")

    def state(self) -> dict[str, Any]:
        busy = [job.is_busy() for job in (self.homing, self.gripping) if job]
        state = self.robot.get_robot_state()
        position, quaternion = self.robot.get_ee_pose()
        return {
            "stamp": state.timestamp.seconds + 1e-9 * state.timestamp.nanos,
            "joints": list(state.joint_positions),
            "position": position.tolist(),
            "quaternion": quaternion.tolist(),
            "busy": any(busy),
        }

    def home(self, joints: list[float]) -> None:
        goal = self.tensor(joints)
        farthest = float((goal - self.robot.get_joint_positions()).abs().max())
        seconds = max(MIN_HOME_SECONDS, farthest / HOME_SPEED)
        self.commanding = True
        self.homing = Job(lambda: self.robot.move_to_joint_positions(goal, time_to_go=seconds))

    def start(self) -> None:
        self.commanding = True
        self.robot.start_cartesian_impedance()

    def target(self, position: list[float], quaternion: list[float]) -> bool:
        """False if IK failed, in which case the arm keeps its old target."""
        try:
            pose = {"position": self.tensor(position), "orientation": self.tensor(quaternion)}
            return bool(self.robot.update_desired_ee_pose(**pose) >= 0)
        except self.RpcError as error:
            raise Refusal("the controller has ended, after a reflex, a user stop or a lost link") from error

    def gripper(self, close: bool) -> None:
        if self.gripping and self.gripping.is_busy():  # the server would queue it, or overwrite the first
            raise Refusal("the hand is still busy with its last command")
        self.gripping = Job(lambda: self.work_hand(close))

    def work_hand(self, close: bool) -> None:
        open_width = self.hand.metadata.max_width
        if close:  # a `goto` that meets an object hangs for minutes
            self.hand.grasp(speed=HAND_SPEED, force=HAND_FORCE, blocking=True)
        else:
            self.hand.goto(width=open_width, speed=HAND_SPEED, force=HAND_FORCE, blocking=True)
        # Those calls return once the server has stored the command, before the fingers start.
        started = wait_until(lambda: self.hand.get_state().is_moving, 1.5)
        if not wait_until(lambda: not self.hand.get_state().is_moving, 5.0):
            raise Refusal("the hand is stuck")
        if close and not started:
            raise Refusal("the hand did not close; check that its server is still running")
        if not close and not wait_until(lambda: self.hand.get_state().width > open_width - 0.01, 0.5):
            raise Refusal("the hand did not open; check that it is free, and its server still running")

    def stop(self) -> None:
        """End our controller, which leaves the arm holding its joints. The hand stays as it is."""
        while self.commanding:
            homing = self.homing and self.homing.is_alive()  # it may not have sent its controller yet
            with suppress(self.RpcError):  # raised if none runs
                self.robot.terminate_current_policy(return_log=False)
            self.commanding = bool(homing) or self.robot.is_running_policy()
            time.sleep(0.01)


def answer(bridge: Bridge, line: str) -> str:
    number, request, arguments = json.loads(line)
    try:
        if request not in bridge.REQUESTS:
            raise Refusal(f"the bridge has no request `{request}`; it must match real_robot.py's version")
        return json.dumps([number, getattr(bridge, request)(**arguments), None])
    except Refusal as error:
        return json.dumps([number, None, str(error)])
    except Exception as error:
        text = " ".join(str(error).split()) or "the link may be lost"
        return json.dumps([number, None, f"`{request}` failed with {type(error).__name__}: {text}"])


def main() -> None:
    replies = os.dup(1)
    os.dup2(2, 1)  # Polymetis prints, from C++ too
    os.write(replies, b"\n")  # end any line that the environment's activation began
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
