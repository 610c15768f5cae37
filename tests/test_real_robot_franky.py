"""franky itself, against franky-sim on loopback. It models an FR3 with no reflexes, so we inject those."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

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
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.host = next(line for line in process.stdout if line.startswith("listening")).split()[-1]
            assert process.host.startswith("127.")
            yield process
        finally:
            process.kill()


@pytest.fixture
def rig(server, monkeypatch):
    for deadline in ("STALE_SECONDS", "HAND_SECONDS", "HOME_SECONDS"):  # a busy machine slows the simulator
        monkeypatch.setattr(real_robot, deadline, 120.0)
    arm, clock = FrankyArm(server.host, 0.2, realtime=False, will_move=True), lab.Clock(real=True)
    arm.robot = Spy(arm.robot)
    return real_robot.Rig(arm, lab.Camera(clock), clock)


def run(rig, *actions, steps=1000, until=lambda: False):
    log = []
    real_robot.run_trial(scripted(*actions), rig, steps, log, until)
    return log


def test_a_dry_run_and_then_a_whole_trial(rig):
    robot = rig.arm.robot
    assert robot.relative_dynamics_factor.velocity == pytest.approx(0.2)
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

    with pytest.raises(Fault, match=r"ControlException: motion aborted by reflex! \[cartesian_reflex\]"):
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
    assert rig.arm.read().joints == pytest.approx(real.q), "a dry run can go ahead with the stop pressed"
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
        FrankyArm("fake", 0.2, realtime=True, will_move=True)


def test_another_end_effector_is_refused(monkeypatch):
    bare_flange = SimpleNamespace(state=SimpleNamespace(F_T_EE=franky.Affine()))
    monkeypatch.setattr(franky, "Robot", lambda *_, **__: bare_flange)
    monkeypatch.setattr(franky, "Gripper", lambda host: None)
    with pytest.raises(InputError, match="not a stock Franka Hand"):
        FrankyArm("fake", 0.2, realtime=True, will_move=True)
