"""franky itself, against franky-sim on loopback. It models an FR3 with no reflexes, so we inject those."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from fakes import lab
from fakes.lab import CLOSE, OPEN, patient_process, scripted  # noqa: F401

import real_robot
from real_robot import Fault, FrankyArm, InputError

MISSING = "needs franky-control and franky-sim: pip install '.[robot-test]'"
franky = pytest.importorskip("franky", reason=MISSING, exc_type=ImportError)
pytestmark = pytest.mark.skipif(not find_spec("franky_sim"), reason=MISSING)
FORWARD = [1, 0, 0, 0, OPEN]


class Spy:
    """A franky.Robot with some attributes replaced, which lists the motions that it is given."""

    def __init__(self, robot):
        self.robot, self.motions, self.recoveries = robot, [], 0

    def __getattr__(self, name):
        return getattr(self.robot, name)

    def move(self, motion, **options):
        self.motions.append(type(motion).__name__)
        self.robot.move(motion, **options)

    def recover_from_errors(self):
        self.recoveries += 1


@pytest.fixture
def server():
    command = [sys.executable, Path(__file__).parent / "fakes/franky_server.py"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            process.host = next(
                line for line in process.stdout if line.startswith("listening")
            ).split()[-1]
            assert process.host.startswith("127.")
            yield process
        finally:
            process.kill()


@pytest.fixture
def rig(server, monkeypatch):
    for deadline in (
        "STALE_SECONDS",
        "HAND_SECONDS",
        "HOME_SECONDS",
    ):  # a busy machine slows the simulator
        monkeypatch.setattr(real_robot, deadline, 120.0)
    arm, clock = (
        FrankyArm(server.host, lab.DEFAULT_SHARES, realtime=False, will_move=True),
        lab.Clock(real=True),
    )
    arm.robot = Spy(arm.robot)
    return real_robot.Rig(arm, lab.Camera(clock), clock)


def run(rig, *actions, steps=1000, until=lambda: False):
    log = []
    real_robot.run_trial(scripted(*actions), rig, steps, log, until)
    return log


def test_a_dry_run_and_then_a_whole_trial(rig):
    robot = rig.arm.robot
    assert os.sched_getscheduler(0) == os.SCHED_OTHER, "even with the right to a higher priority"
    dry = real_robot.Rig(real_robot.DryRun(rig.arm), rig.camera, rig.clock)
    log = run(dry, [1, 0, 0, 0, CLOSE], steps=2)
    assert log[-1].pose == pytest.approx([0.5295, 0, 0.2793 - 0.0016, 0], abs=2e-3)
    assert robot.motions == [] and rig.arm.gripper.width > 0.075

    rig.home()
    assert rig.state().pose == pytest.approx(lab.START_POSE, abs=5e-3), "the simulator's start pose"
    log = run(rig, [1, -1, -1, 1, CLOSE], until=lambda: rig.state().pose[0] > 0.53)
    assert np.sign(rig.state().pose - log[0].pose).tolist() == [1, -1, -1, 1]
    assert robot.motions[-1] == "CartesianStopMotion" and not robot.is_in_control
    assert rig.arm.gripper.width < 0.01 and log[0].hand_seconds > 0
    rig.set_hand(close=False)
    assert rig.arm.gripper.width > 0.075


def test_each_fault_stops_the_arm(rig, server):
    """They share one simulator, which the last of them ends."""
    robot = rig.arm.robot
    rig.state()
    rig.arm.home()
    rig.arm.stop()
    assert robot.motions == ["JointMotion", "JointStopMotion"] and not robot.is_in_control

    def ctrl_c():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(rig, FORWARD, FORWARD, ctrl_c)
    assert not robot.is_in_control

    def reflex():
        raise franky.ControlException("motion aborted by reflex!\n[cartesian_reflex]")

    with pytest.raises(
        Fault, match=r"ControlException: motion aborted by reflex! \[cartesian_reflex\]"
    ):
        run(rig, FORWARD, until=lambda: setattr(robot, "poll_motion", reflex))
    assert not robot.is_in_control
    del robot.poll_motion

    real = robot.state
    stopped = SimpleNamespace(robot_mode=franky.RobotMode.UserStopped, O_T_EE=real.O_T_EE, q=real.q)
    stopped.time = real.time
    with pytest.raises(Fault, match="mode UserStopped"):
        run(rig, FORWARD, until=lambda: setattr(robot, "state", stopped))
    assert not robot.is_in_control and robot.recoveries == 0
    rig.arm.will_move = False
    assert rig.arm.read().joints == pytest.approx(real.q), (
        "a dry run can go ahead with the stop pressed"
    )
    del robot.state

    with pytest.raises(Fault, match="franky"):
        run(rig, FORWARD, until=server.kill)


@pytest.mark.parametrize(
    ("exception", "advice"),
    [
        ("IncompatibleVersionException", r"libfranka 0\.9\.2"),
        ("NetworkException", "no robot answers at fake.*activate FCI"),
        ("RealtimeException", "real-time kernel"),
    ],
)
def test_a_failure_to_connect_says_what_to_do(monkeypatch, exception, advice):
    def refuse(host, realtime_config):
        assert realtime_config == franky.RealtimeConfig.Enforce
        raise getattr(franky, exception)("libfranka")

    monkeypatch.setattr(franky, "Robot", refuse)
    with pytest.raises(Fault, match=advice):
        FrankyArm("fake", lab.DEFAULT_SHARES, realtime=True, will_move=True)


@pytest.fixture
def mocked(monkeypatch):
    """A robot at the start pose and a homed hand, which only note what they are told."""
    robot, gripper = mock.Mock(), mock.Mock(max_width=0.0805)
    robot.state.F_T_EE = franky.Affine(
        np.array([0, 0, 0.1034]), np.array([0, 0, -0.38268, 0.92388])
    )
    robot.state.O_T_EE = franky.Affine(np.array([0.5, 0, 0.2216]), np.array([1.0, 0, 0, 0]))
    robot.state.robot_mode, robot.state.q = franky.RobotMode.Idle, real_robot.START_JOINTS
    monkeypatch.setattr(franky, "Robot", lambda *_, **__: robot)
    monkeypatch.setattr(franky, "Gripper", lambda host: gripper)
    return SimpleNamespace(robot=robot, gripper=gripper)


def connect(shares=lab.DEFAULT_SHARES):
    arm = FrankyArm("fake", shares, realtime=True, will_move=True)
    arm.read()
    return arm


def test_another_end_effector_is_refused(mocked):
    mocked.robot.state.F_T_EE = franky.Affine()
    with pytest.raises(InputError, match="not a stock Franka Hand"):
        connect()


@pytest.mark.parametrize("max_width", [0.0, 0.05, 0.085, float("nan")])
def test_a_hand_that_is_not_homed_is_refused_on_connecting(mocked, max_width):
    mocked.gripper.max_width = max_width
    with pytest.raises(InputError, match=r"not a homed Franka Hand.*Gripper\('fake'\)\.homing\(\)"):
        connect()
    assert mocked.gripper.method_calls == []


def limit(robot, name):
    return getattr(robot, f"{name}_limit").set.call_args.args[0]


def test_a_step_is_sent_with_the_rates_that_keep_the_joints_within_their_shares(
    mocked, monkeypatch
):
    monkeypatch.setattr(franky, "CartesianMotion", lambda *arguments: arguments)
    shares = real_robot.Rates(0.3, 0.5, 0.05)
    connect(shares).move(np.array([0.53, 0, 0.22, 0.2]))

    target, _, factor = mocked.robot.move.call_args.args[0]
    assert target.elbow_state.joint_3_pos == 0
    assert real_robot.pose_and_tilt(target.end_effector_pose.matrix)[0] == pytest.approx(
        [0.53, 0, 0.22, 0.2]
    )
    for name, rate in real_robot.step_rates(lab.START_POSE, shares)._asdict().items():
        fraction = getattr(factor, name)
        assert fraction * limit(mocked.robot, f"translation_{name}") == pytest.approx(0.03 * rate)
        assert fraction * limit(mocked.robot, f"rotation_{name}") == pytest.approx(0.2 * rate)


def test_homing_is_straight_and_slow_at_the_highest_speed(mocked):
    distances = np.array([2, 0.5, 0.1, 0.2, 0.3, 0.4, 1])
    mocked.robot.state.q_d = real_robot.START_JOINTS + distances
    connect(real_robot.Rates(0.7, 0.7, 0.7)).home()
    assert limit(mocked.robot, "joint_velocity") == pytest.approx(0.2 * 2.075 * distances / 2)
    assert limit(mocked.robot, "joint_acceleration") == pytest.approx(0.7 * 10 * distances / 2)


def test_only_the_start_of_a_motion_has_real_time_priority(mocked, monkeypatch):
    ordinary, real_time = (os.SCHED_OTHER, os.sched_param(0)), (os.SCHED_FIFO, os.sched_param(99))
    thread, seen = SimpleNamespace(scheduling=ordinary), {}
    monkeypatch.setattr(real_robot, "current_scheduling", lambda: thread.scheduling)
    monkeypatch.setattr(
        os, "sched_setscheduler", lambda _, *new: setattr(thread, "scheduling", new)
    )

    def connect_as_libfranka_does(*_, **__):
        thread.scheduling = real_time
        return mocked.robot

    monkeypatch.setattr(franky, "Robot", connect_as_libfranka_does)
    mocked.robot.move = lambda *_, **__: seen.update(move=thread.scheduling)
    mocked.gripper.grasp_async = lambda *_, **__: seen.update(grasp=thread.scheduling)
    arm = connect()
    assert thread.scheduling == ordinary
    arm.move(lab.START_POSE)
    arm.grip(close=True)
    assert seen == {"move": real_time, "grasp": ordinary}
