"""Polymetis's client, as facebookresearch/fairo has it at 0a01a7f, quirks included. It opens no socket.

The folder that $FAKE_POLYMETIS names links it to a test. Each command is appended to `calls.jsonl` there, and
an empty file there switches on the fault of that name: `no_arm`, `no_hand`, `other_link`, `reflex`,
`lost_link`, `dead_hand`, `unhomed_hand` or `object` (between the fingers). The arm starts at the
joint angles in `joints.json`, if there is one.
"""

import json
import math
import os
import time
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import torch

print("Polymetis prints when it is imported", flush=True)
os.write(1, b'[0, null, "and so does its C++"]\n')

FOLDER = Path(os.environ["FAKE_POLYMETIS"])
LAG_SECONDS, REFLEX_SECONDS, HAND_DELAY, HAND_SECONDS = 0.08, 1.0, 0.1, 0.9


def fault(name):
    return (FOLDER / name).exists()


def record(call, **arguments):
    with (FOLDER / "calls.jsonl").open("a") as file:
        file.write(json.dumps({"call": call, **arguments}) + "\n")


def checked(tensor, size):
    assert (
        isinstance(tensor, torch.Tensor)
        and tensor.dtype == torch.float32
        and tensor.shape == (size,)
    )
    return tensor.double().numpy()


def timestamp(seconds):
    return SimpleNamespace(seconds=int(seconds), nanos=int(seconds % 1 * 1e9))


class RobotInterface:
    """Under impedance control, the joints lag behind their setpoint."""

    def __init__(
        self, time_to_go_default=1.0, *, ip_address="localhost", port=50051, enforce_version=True
    ):
        record("RobotInterface", ip_address=ip_address)
        if fault("no_arm"):
            raise grpc.RpcError
        self.metadata = SimpleNamespace(
            ee_link_name="panda_hand" if fault("other_link") else "panda_link8"
        )
        self.joints = np.array([0, 0, 0, -2.2, 0, 2.2, math.pi / 4])
        if fault("joints.json"):
            self.joints = np.array(json.loads((FOLDER / "joints.json").read_text()))
        self.target = self.joints
        self.controller, self.time, self.reflex_ends, self.updates = None, time.time(), None, 0

    def _catch_up(self):
        while fault("lost_link"):  # no call has a deadline
            time.sleep(0.05)
        now = time.time()
        if fault("reflex"):
            (FOLDER / "reflex").unlink()
            self.reflex_ends = now + REFLEX_SECONDS
        if self.reflex_ends:
            if now < self.reflex_ends:
                return
            self.controller = self.reflex_ends = None  # the driver clears the error itself
        if self.controller == "impedance":
            self.joints = self.target + (self.joints - self.target) * math.exp(
                (self.time - now) / LAG_SECONDS
            )
        self.time = now

    def get_robot_state(self):
        self._catch_up()
        joints = {"joint_positions": self.joints.tolist(), "joint_velocities": [0.0] * 7}
        return SimpleNamespace(timestamp=timestamp(self.time), error_code=0, **joints)

    def start_joint_impedance(self, Kq=None, Kqd=None, adaptive=True):
        self._catch_up()
        record("start_joint_impedance")
        self.controller, self.target = "impedance", self.joints

    def update_desired_joint_positions(self, positions):
        target = checked(positions, 7)
        self._catch_up()
        if self.controller != "impedance":
            raise grpc.RpcError
        record("update_desired_joint_positions", positions=target.tolist())
        self.target, self.updates = target, self.updates + 1
        return self.updates - 1

    def is_running_policy(self):
        self._catch_up()
        return self.controller is not None

    def terminate_current_policy(self, return_log=True):
        if not self.is_running_policy():
            raise grpc.RpcError
        record("terminate_current_policy", controller=self.controller, return_log=return_log)
        self.controller = None


class GripperInterface:
    """Commands return at once, start late, take a second, and share one slot."""

    def __init__(self, ip_address="localhost", port=50052):
        record("GripperInterface", ip_address=ip_address)
        if fault("no_hand"):
            print("Metadata unavailable from server.")
        else:
            max_width = 0.0 if fault("unhomed_hand") else 0.08
            self.metadata = SimpleNamespace(max_width=max_width)
        self.width, self.slot, self.motion = 0.08, None, None
        self.state = SimpleNamespace(timestamp=timestamp(0), width=0.0, is_moving=False)

    def get_state(self):
        now = time.time()
        if fault("dead_hand"):
            return self.state  # a cache
        if self.motion and now > self.motion.ends:
            self.width, self.motion = self.motion.width, None
        if self.slot and not self.motion and now > self.slot.sent + HAND_DELAY:
            blocked = fault("object") and self.slot.width < 0.05
            seconds = math.inf if blocked and not self.slot.grasp else HAND_SECONDS
            self.motion = SimpleNamespace(
                width=0.05 if blocked else self.slot.width, ends=now + seconds
            )
            self.slot = None
        flags = {"is_moving": bool(self.motion), "is_grasped": self.width < 0.08, "error_code": 0}
        flags["prev_command_successful"] = True
        self.state = SimpleNamespace(timestamp=timestamp(now), width=self.width, **flags)
        return self.state

    def goto(self, width, speed, force, blocking=True):
        record("goto", width=width, overlaps=bool(self.slot or self.motion))
        self.slot = SimpleNamespace(width=width, grasp=False, sent=time.time())

    def grasp(
        self, speed, force, grasp_width=0.0, epsilon_inner=-1.0, epsilon_outer=-1.0, blocking=True
    ):
        record("grasp", force=force, overlaps=bool(self.slot or self.motion))
        self.slot = SimpleNamespace(width=grasp_width, grasp=True, sent=time.time())
