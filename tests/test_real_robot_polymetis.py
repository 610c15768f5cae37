"""The real bridge, as a child process, over the fake `polymetis` module."""

import ast
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polymetis_bridge
import pytest
from fakes import lab
from fakes.checkpoints import save_policy
from fakes.lab import CLOSE, OPEN, patient_process, scripted  # noqa: F401

import real_robot
from real_robot import Fault, InputError, PolymetisArm

TESTS = Path(__file__).parent
HOST = "the-control-pc"  # the fake only writes it down
FORWARD = [1, 0, 0, 0, OPEN]
START, SETPOINT, END = (
    "start_joint_impedance",
    "update_desired_joint_positions",
    "terminate_current_policy",
)


class Polymetis:
    """A test's side of the fake: it switches faults on, and reads which commands arrived."""

    def __init__(self, folder):
        self.folder, self.arms = folder, []
        variables = [f"PYTHONPATH={TESTS / 'fakes/polymetis_env'}", f"FAKE_POLYMETIS={folder}"]
        activate = ["sh", "-c", 'printf "activating"; exec "$@"', "sh"]
        self.python = shlex.join([*activate, "env", *variables, sys.executable])

    def connect(self):
        self.arms.append(PolymetisArm(HOST, lab.DEFAULT_SHARES, self.python))
        clock = lab.Clock(real=True)
        return real_robot.Rig(self.arms[-1], lab.Camera(clock), clock)

    def inject(self, fault):
        (self.folder / fault).touch()

    def calls(self, name=None):
        log = self.folder / "calls.jsonl"
        calls = (
            [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []
        )
        return (
            [call for call in calls if call["call"] == name]
            if name
            else [call["call"] for call in calls]
        )

    def phases(self):
        """The commands' names, with each run of setpoints as one."""
        return [name for name, _ in itertools.groupby(self.calls())]

    def setpoints(self):
        return np.array([call["positions"] for call in self.calls(SETPOINT)])


@pytest.fixture
def polymetis(tmp_path):
    fake = Polymetis(tmp_path)
    yield fake
    for arm in fake.arms:
        arm.close()


def run(rig, *actions, steps=10, until=lambda: False):
    log = []
    real_robot.run_trial(scripted(*actions), rig, steps, log, until)
    return log


def assert_smooth(setpoints):
    """They are 10 ms apart, start from rest and end at rest."""
    padded = np.pad(setpoints, [(1, 1), (0, 0)], mode="edge")
    assert (abs(np.diff(padded, 1, axis=0)) / 0.01 < 0.7 * real_robot.JOINT_VELOCITY).all()
    assert (abs(np.diff(padded, 2, axis=0)) / 0.01**2 < 0.8 * real_robot.JOINT_ACCELERATION).all()


def test_a_whole_trial(polymetis, monkeypatch):
    monkeypatch.setattr(real_robot, "HAND_SECONDS", 30.0)
    polymetis.inject("object")
    rig = polymetis.connect()
    assert rig.state().pose == pytest.approx([0.5295, 0, 0.2793 - 0.0016, 0], abs=1e-4)
    rig.home()
    assert rig.state().pose == pytest.approx(lab.START_POSE, abs=1e-3), "the simulator's start pose"
    log = run(rig, [1, -1, -1, 1, OPEN], [0, 0, 1, 0, CLOSE], [0, 0, 0, 0, CLOSE], FORWARD, steps=4)

    homing = [START, SETPOINT, END]
    trial = [START, SETPOINT, "grasp", SETPOINT, "goto", SETPOINT, END]
    assert polymetis.phases() == ["RobotInterface", "GripperInterface", *homing, *trial]
    assert {polymetis.calls(name)[0]["ip_address"] for name in polymetis.calls()[:2]} == {HOST}
    covered = (log[1].pose - log[0].pose) / (log[0].target - log[0].pose)
    assert ((covered > 0) & (covered < 1)).all()
    trial_began = polymetis.calls()[3:].index(START) - 1
    for setpoints in np.split(polymetis.setpoints(), [trial_began]):
        assert_smooth(setpoints)
    assert not polymetis.calls("goto")[0]["overlaps"], "it waited for the grasp to end"
    assert not polymetis.calls("terminate_current_policy")[0]["return_log"]


def test_faults_that_polymetis_outlives(polymetis, monkeypatch):
    """They share one bridge, since starting it imports torch."""
    monkeypatch.setattr(real_robot, "HAND_SECONDS", 30.0)
    rig = polymetis.connect()

    def reflex_that_has_cleared():
        polymetis.inject("reflex")
        rig.arm.read()
        time.sleep(1.1)

    with pytest.raises(Fault, match="the controller has ended, after a reflex"):
        run(rig, FORWARD, until=reflex_that_has_cleared)
    assert polymetis.phases()[-2:] == [START, SETPOINT], "no restart"
    rig.arm.feeder_fault = None

    polymetis.inject("dead_hand")
    with pytest.raises(Fault, match="the hand did not close"):
        run(rig, [0, 0, 0, 0, CLOSE])
    assert polymetis.phases()[-3:] == ["grasp", SETPOINT, END]


def test_a_reflex(polymetis):
    rig = polymetis.connect()
    with pytest.raises(Fault, match="a reflex"):
        run(rig, FORWARD, until=lambda: polymetis.inject("reflex"))
    assert len(polymetis.calls(START)) == 1


def test_a_lost_link(polymetis, capsys):
    rig = polymetis.connect()

    def cut():
        rig.arm.bridge.REPLY_SECONDS = 0.2
        rig.arm.read()  # which waits for any call that has the old deadline
        polymetis.inject("lost_link")

    with pytest.raises(Fault, match="did not answer"):
        run(rig, FORWARD, until=cut)
    assert "could not stop the arm" in capsys.readouterr().err
    rig.arm.close()
    assert rig.arm.bridge.process.returncode == -signal.SIGKILL


def test_a_stop_brakes_a_move_to_the_start_and_the_end_of_input_stops_the_arm(polymetis):
    far_round = real_robot.START_JOINTS + np.array([2, 0, 0, 0, 0, 0, 0])
    (polymetis.folder / "joints.json").write_text(json.dumps(far_round.tolist()))
    arm = polymetis.connect().arm
    arm.home()
    while arm.read().joints[0] > 1.9:
        time.sleep(0.01)
    arm.stop()
    setpoints = polymetis.setpoints()
    assert_smooth(setpoints)
    assert abs(np.diff(setpoints[:, 0])).max() / 0.01 == pytest.approx(0.2 * 2.075, rel=0.01)
    assert not arm.read().busy and arm.read().joints[0] > 1

    arm.bridge.call("start")
    arm.close()
    stopped = [call["controller"] for call in polymetis.calls("terminate_current_policy")]
    assert stopped == ["impedance"] * 2 and arm.bridge.process.returncode == 0


def test_a_dry_run_sends_no_command(polymetis):
    rig = polymetis.connect()
    log = run(
        real_robot.Rig(real_robot.DryRun(rig.arm), rig.camera, rig.clock),
        [1, 0, 0, 0, CLOSE],
        steps=2,
    )
    rig.arm.close()
    assert np.array([step.target[0] for step in log]) == pytest.approx([0.5595] * 2, abs=1e-4)
    assert polymetis.calls() == ["RobotInterface", "GripperInterface"]


def test_what_is_missing_is_named(polymetis):
    arm = polymetis.connect().arm
    for fault, advice in [
        ("dead_hand", "gripper=franka_hand"),
        ("no_hand", "gripper=franka_hand"),
        ("other_link", "stock Panda model"),
        ("no_arm", f"no arm server answers at {HOST}"),
    ]:
        polymetis.inject(fault)
        with pytest.raises(Fault, match=advice):
            arm.bridge.call("connect", host=HOST)
        (polymetis.folder / fault).unlink()


def test_a_hand_that_is_not_a_homed_franka_hand_is_refused(polymetis):
    polymetis.inject("unhomed_hand")
    with pytest.raises(InputError, match=r"opens to 0 mm.*gripper=franka_hand"):
        polymetis.connect()
    assert polymetis.calls() == ["RobotInterface", "GripperInterface"]


def test_a_bridge_that_cannot_start():
    with pytest.raises(Fault, match=r"cannot import it.*--bridge-python"):
        PolymetisArm(
            HOST, lab.DEFAULT_SHARES, shlex.join([sys.executable, "-I", "-S"])
        )  # no site-packages
    with pytest.raises(Fault, match=r"has exited.*--bridge-python"):
        PolymetisArm(HOST, lab.DEFAULT_SHARES, "false")
    with pytest.raises(InputError, match=r"cannot run.*--bridge-python"):
        PolymetisArm(HOST, lab.DEFAULT_SHARES, "no-such-conda run python")


def test_a_missing_bridge_is_named(monkeypatch):
    monkeypatch.setattr(real_robot, "package_files", lambda pattern: [])
    with pytest.raises(InputError, match=r"copy tools/polymetis_bridge\.py"):
        PolymetisArm(HOST, lab.DEFAULT_SHARES, sys.executable)


def test_the_bridge_keeps_to_python_3_8_and_its_environment():
    tree = ast.parse(Path(polymetis_bridge.__file__).read_text(), feature_version=(3, 8))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {
        (getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports
    }
    assert modules - sys.stdlib_module_names == {"grpc", "polymetis", "torch"}


WITH_A_FAKE_CAMERA = """
import sys, time, real_robot, tyro
from fakes import lab
clock = lab.Clock(real=True)
real_robot.RealSense = lambda *_: lab.Camera(clock)
real_robot.HAND_SECONDS = real_robot.SHUTDOWN_SECONDS = real_robot.Bridge.REPLY_SECONDS = 30
real_robot.BRAKE_SECONDS = 30
real_robot.run_script(lambda: real_robot.main(tyro.cli(real_robot.Args), clock))
"""


def test_ctrl_c_with_nobody_reading_the_output_stops_the_arm_and_saves_the_trial(
    polymetis, tmp_path
):
    """As with `| tee log`, where Ctrl-C ends the reader first."""
    (tmp_path / "run").mkdir()
    (tmp_path / "run/args-1.json").write_text(json.dumps({"host": HOST, "table_height": 0}))
    (tmp_path / "joints.json").write_text(json.dumps(real_robot.START_JOINTS.tolist()))
    flags = [
        "--checkpoint",
        save_policy(tmp_path / "student.pt", action=FORWARD),
        "--steps",
        "1000",
    ]
    flags += [
        "--host",
        HOST,
        "--bridge-python",
        polymetis.python,
        "--move",
        "--run-dir",
        tmp_path / "run",
    ]
    env = os.environ | {"PYTHONPATH": f"{TESTS}:{TESTS.parent}", "MPLBACKEND": "agg"}
    command = [sys.executable, "-c", WITH_A_FAKE_CAMERA, *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as script:
        script.stdin.write(b"\n\n\ny\n\n")  # open, home, place the camera, accept it, start
        script.stdin.close()
        while (
            not polymetis.calls(SETPOINT) or polymetis.setpoints()[-1, 1] < 0.1
        ):  # the arm leans out
            assert script.poll() is None
            time.sleep(0.05)
        script.stdout.close()
        os.killpg(script.pid, signal.SIGINT)  # a terminal signals the whole foreground group

    assert script.returncode == 130
    assert polymetis.phases()[-2:] == [SETPOINT, END]
    trial = json.loads((tmp_path / "run/trial-001.json").read_text())
    assert trial["stopped"] == "SIGINT" and trial["steps"] >= 2
