"""A clock, an arm, a camera, a policy and an operator for real_robot.py, with faults to switch on."""

import time
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import real_robot

START_POSE = np.array([0.5, 0, 0.22, 0])
OPEN, CLOSE = 1.0, -1.0
DEFAULT_SHARES = real_robot.Rates(
    real_robot.Args.speed, real_robot.Args.acceleration, real_robot.Args.jerk
)


class Clock:
    """Only sleeping takes time, so a busy machine trips no deadline. `real` lets a simulator keep up."""

    def __init__(self, real=False):
        self.seconds, self.real = 0.0, real

    def monotonic(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds
        if self.real:
            time.sleep(seconds)


class Arm:
    """It covers `gain` of each step, and takes a second to home or to grip. `calls` lists its commands."""

    def __init__(self, clock):
        self.clock, self.calls, self.targets, self.times = clock, [], [], []
        self.pose, self.joints = START_POSE.copy(), real_robot.START_JOINTS.copy()
        self.gain, self.delay, self.busy_until, self.stamp = 0.5, 1.0, 0.0, 0
        self.frozen, self.homes, self.error, self.tilt = False, True, None, 0.0

    def rest_on_table(self, height=0.0):
        self.pose = np.array([0.5, 0, height + 0.0072, 0])
        self.joints = np.array(real_robot.inverse_kinematics(*self.pose))

    def read(self):
        if self.error:
            raise self.error
        self.stamp += not self.frozen
        busy = self.clock.seconds < self.busy_until
        return real_robot.ArmState(self.stamp, self.pose, self.joints, busy, self.tilt)

    def home(self):
        self.calls.append("home")
        self.busy_until = self.clock.seconds + self.delay
        if self.homes:
            self.pose, self.joints = START_POSE.copy(), real_robot.START_JOINTS.copy()

    def grip(self, close):
        self.calls.append("grasp" if close else "open")
        self.busy_until = self.clock.seconds + self.delay

    def start(self):
        self.calls.append("start")

    def move(self, pose):
        self.calls.append("move")
        self.targets.append(pose)
        self.times.append(self.clock.seconds)
        self.pose = self.pose + self.gain * (pose - self.pose)

    def stop(self):
        self.calls.append("stop")

    def close(self):
        self.calls.append("close the bridge")


class Camera:
    """30 frames a second, each as bright as its number. Once dead, it keeps offering its last frame."""

    def __init__(self, clock, calls=None):
        self.clock, self.calls = clock, [] if calls is None else calls
        self.dies_at = float("inf")

    def poll(self):
        self.number = int(30 * min(self.clock.monotonic(), self.dies_at))
        return self.number

    def frame(self):
        return np.full((48, 64, 3), self.number % 256, np.uint8)

    def close(self):
        self.calls.append("close the camera")


def scripted(*actions):
    """A policy that gives these actions in turn and then repeats the last. A function is called for one."""
    waiting = list(actions)

    def act(images, joints):
        action = waiting.pop(0) if len(waiting) > 1 else waiting[0]
        return np.array([action() if callable(action) else action], np.float32)

    return SimpleNamespace(spec=SimpleNamespace(image_size=84), act=act)


def red_disc():
    """A 640x480 frame: a red disc on grey, with blue bands where the centre square ends."""
    rows, columns = np.indices((480, 640))
    frame = np.full((480, 640, 3), 100, np.uint8)
    frame[np.hypot(rows - 239.5, columns - 319.5) < 120] = (255, 0, 0)
    frame[:, :80] = frame[:, 560:] = (0, 0, 255)
    return frame


def assert_red_and_round(image):
    assert image.shape == (84, 84, 3) and image.dtype == np.uint8
    assert image[42, 42].tolist() == [255, 0, 0]
    assert image[..., 2].max() == 100, "the sides of the frame are cropped away"
    disc = image[..., 0] > 177
    assert disc.any(0).sum() == disc.any(1).sum() == 42
    assert disc.sum() == pytest.approx(np.pi * 21**2, rel=0.02)


def operator(monkeypatch, verdicts=(), calls=None):
    """Agree to everything, and judge the trials as listed. A function is called for its verdict."""
    verdicts, prompts = iter(verdicts), [] if calls is None else calls

    def answer(prompt):
        prompts.append(prompt)
        if "[y/n/r]" in prompt:
            verdict = next(verdicts)
            return verdict() if callable(verdict) else verdict
        return "y" if "[y/n]" in prompt else ""

    monkeypatch.setattr("builtins.input", answer)
    return prompts


@pytest.fixture(autouse=True)
def patient_process(monkeypatch):
    """Lengthen the deadlines that run on wall time, and undo `main`'s limit on threads."""
    monkeypatch.setattr(real_robot, "SHUTDOWN_SECONDS", 60.0)
    monkeypatch.setattr(real_robot.Bridge, "REPLY_SECONDS", 30.0)
    monkeypatch.setattr(real_robot, "BRAKE_SECONDS", 30.0)
    plt.switch_backend("agg")
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
