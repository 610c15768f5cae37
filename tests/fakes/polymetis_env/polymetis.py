"""Polymetis's client, as facebookresearch/fairo has it at 0a01a7f, quirks included. It opens no socket.

The folder that $FAKE_POLYMETIS names links it to a test. Each command is appended to `calls.jsonl` there, and
an empty file there switches on the fault of that name: `no_arm`, `no_hand`, `other_link`, `unreachable`,
`reflex`, `lost_link`, `dead_hand`, `object` (between the fingers) or `slow_planning`.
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
LINKS = [(0, 0.333, 0), (0, 0, -1), (0, 0.316, 1), (0.0825, 0, 1), (-0.0825, 0.384, -1), (0, 0, 1)]
LINKS += [(0.088, 0.107, 1)]  # Craig's a, d and alpha (in right angles), as far as the flange


def fault(name):
    return (FOLDER / name).exists()


def record(call, **arguments):
    with (FOLDER / "calls.jsonl").open("a") as file:
        file.write(json.dumps({"call": call, **arguments}) + "\n")


def checked(tensor, size):
    assert isinstance(tensor, torch.Tensor) and tensor.dtype == torch.float32 and tensor.shape == (size,)
    return tensor.double().numpy()


def timestamp(seconds):
    return SimpleNamespace(seconds=int(seconds), nanos=int(seconds % 1 * 1e9))


def flange(joints):
    """Its position and its quaternion (x, y, z, w), in one array. It must point roughly down."""
    m = np.eye(4)
    for (a, d, alpha), q in zip(LINKS, joints, strict=True):
        ca, sa, c, s = 1 - abs(alpha), alpha, math.cos(q), math.sin(q)
        m = m @ [[c, -s, 0, a], [s * ca, c * ca, -sa, -d * sa], [s * sa, c * sa, ca, d * ca], [0, 0, 0, 1]]
    scaled = [1 + m[0, 0] - m[1, 1] - m[2, 2], m[0, 1] + m[1, 0], m[0, 2] + m[2, 0], m[2, 1] - m[1, 2]]
    return np.concatenate([m[:3, 3], scaled / np.linalg.norm(scaled)])


class RobotInterface:
    """There is no IK here: under impedance control the pose follows its target, and the joints stay put."""

    def __init__(self, time_to_go_default=1.0, *, ip_address="localhost", port=50051, enforce_version=True):
        record("RobotInterface", ip_address=ip_address)
        if fault("no_arm"):
            raise grpc.RpcError
        self.metadata = SimpleNamespace(ee_link_name="panda_hand" if fault("other_link") else "panda_link8")
        self.joints = np.array([0, 0, 0, -2.2, 0, 2.2, math.pi / 4])
        self.pose = self.target = flange(self.joints)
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
            self.pose = self.target + (self.pose - self.target) * math.exp((self.time - now) / LAG_SECONDS)
            self.pose[3:] /= np.linalg.norm(self.pose[3:])
        self.time = now

    def get_robot_state(self):
        self._catch_up()
        joints = {"joint_positions": self.joints.tolist(), "joint_velocities": [0.0] * 7}
        return SimpleNamespace(timestamp=timestamp(self.time), error_code=0, **joints)

    def get_joint_positions(self):
        return torch.Tensor(self.get_robot_state().joint_positions)

    def get_ee_pose(self):
        self._catch_up()
        return torch.Tensor(self.pose[:3]), torch.Tensor(self.pose[3:])

    def move_to_joint_positions(self, positions, time_to_go=None):
        goal, origin = checked(positions, 7), self.joints
        time.sleep(0.5 * fault("slow_planning"))
        record("move_to_joint_positions", positions=goal.tolist(), time_to_go=time_to_go)
        self.controller, began = "joints", time.time()
        while self.controller == "joints":
            progress = min(1, (time.time() - began) / (time_to_go or 1.0))
            self.joints = origin + progress * (goal - origin)
            self.pose = flange(self.joints)
            if progress == 1:
                self.controller = None
            time.sleep(0.02)

    def start_cartesian_impedance(self, Kx=None, Kxd=None):
        self._catch_up()
        record("start_cartesian_impedance")
        self.controller, self.target = "impedance", self.pose

    def update_desired_ee_pose(self, position=None, orientation=None):
        target = np.concatenate([checked(position, 3), checked(orientation, 4)])
        self._catch_up()
        if fault("unreachable") or np.linalg.norm(target[:3] - (0, 0, 0.333)) > 0.855:
            record("ik_failure")
            return -1
        if self.controller != "impedance":
            raise grpc.RpcError
        record("update_desired_ee_pose", position=target[:3].tolist(), orientation=target[3:].tolist())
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
            self.metadata = SimpleNamespace(max_width=0.08)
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
            self.motion = SimpleNamespace(width=0.05 if blocked else self.slot.width, ends=now + seconds)
            self.slot = None
        flags = {"is_moving": bool(self.motion), "is_grasped": self.width < 0.08, "error_code": 0}
        flags["prev_command_successful"] = True
        self.state = SimpleNamespace(timestamp=timestamp(now), width=self.width, **flags)
        return self.state

    def goto(self, width, speed, force, blocking=True):
        record("goto", width=width, overlaps=bool(self.slot or self.motion))
        self.slot = SimpleNamespace(width=width, grasp=False, sent=time.time())

    def grasp(self, speed, force, grasp_width=0.0, epsilon_inner=-1.0, epsilon_outer=-1.0, blocking=True):
        record("grasp", force=force, overlaps=bool(self.slot or self.motion))
        self.slot = SimpleNamespace(width=grasp_width, grasp=True, sent=time.time())
