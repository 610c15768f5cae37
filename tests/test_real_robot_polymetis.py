"""The real bridge, as a child process, over the fake `polymetis` module."""

import ast
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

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


class Polymetis:
    """A test's side of the fake: it switches faults on, and reads which commands arrived."""

    def __init__(self, folder):
        self.folder, self.arms = folder, []
        variables = [f"PYTHONPATH={TESTS / 'fakes/polymetis_env'}", f"FAKE_POLYMETIS={folder}"]
        activate = ["sh", "-c", 'printf "activating"; exec "$@"', "sh"]
        self.python = shlex.join([*activate, "env", *variables, sys.executable])

    def connect(self):
        self.arms.append(PolymetisArm(HOST, self.python))
        clock = lab.Clock(real=True)
        return real_robot.Rig(self.arms[-1], lab.Camera(clock), clock)

    def inject(self, fault):
        (self.folder / fault).touch()

    def calls(self, name=None):
        log = self.folder / "calls.jsonl"
        calls = [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []
        return [call for call in calls if call["call"] == name] if name else [call["call"] for call in calls]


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


def test_a_whole_trial(polymetis, monkeypatch):
    monkeypatch.setattr(real_robot, "HAND_SECONDS", 30.0)
    polymetis.inject("object")
    rig = polymetis.connect()
    assert rig.state().pose == pytest.approx([0.5295, 0, 0.2793 - 0.0016, 0], abs=1e-4)
    rig.home()
    assert rig.state().pose == pytest.approx(lab.START_POSE, abs=1e-4), "the simulator's start pose"
    log = run(rig, [1, -1, -1, 1, OPEN], [0, 0, 1, 0, CLOSE], [0, 0, 0, 0, CLOSE], FORWARD, steps=4)

    update = "update_desired_ee_pose"
    assert polymetis.calls() == [
        *["RobotInterface", "GripperInterface", "move_to_joint_positions", "start_cartesian_impedance"],
        *[update, update, "grasp", update, update, update, "goto", update, "terminate_current_policy"],
    ]
    assert {polymetis.calls(name)[0]["ip_address"] for name in polymetis.calls()[:2]} == {HOST}
    first, half_angle = polymetis.calls(update)[0], 0.2 / 2 - math.pi / 8
    assert first["position"] == pytest.approx([0.53, -0.03, 0.19 + 0.105], abs=1e-4)
    assert first["orientation"] == pytest.approx([math.cos(half_angle), math.sin(half_angle), 0, 0], abs=1e-4)
    covered = (log[1].pose - log[0].pose) / (log[0].target - log[0].pose)
    assert ((covered > 0) & (covered < 1.01)).all()
    assert not polymetis.calls("goto")[0]["overlaps"], "it waited for the grasp to end"
    assert not polymetis.calls("terminate_current_policy")[0]["return_log"]


def test_faults_that_polymetis_outlives(polymetis, monkeypatch):
    """They share one bridge, since starting it imports torch."""
    monkeypatch.setattr(real_robot, "HAND_SECONDS", 30.0)
    rig = polymetis.connect()

    polymetis.inject("unreachable")
    with pytest.raises(Fault, match="inverse kinematics"):
        run(rig, FORWARD)
    assert polymetis.calls()[-4:] == ["ik_failure"] * 3 + ["terminate_current_policy"]
    (polymetis.folder / "unreachable").unlink()

    def reflex_that_has_cleared():
        polymetis.inject("reflex")
        rig.arm.read()
        time.sleep(1.1)

    with pytest.raises(Fault, match="the controller has ended, after a reflex"):
        run(rig, FORWARD, until=reflex_that_has_cleared)
    assert polymetis.calls()[-2:] == ["start_cartesian_impedance", "update_desired_ee_pose"], "no restart"

    polymetis.inject("dead_hand")
    with pytest.raises(Fault, match="the hand did not close"):
        run(rig, [0, 0, 0, 0, CLOSE])
    assert polymetis.calls()[-2:] == ["grasp", "terminate_current_policy"]


def test_a_reflex(polymetis):
    rig = polymetis.connect()
    with pytest.raises(Fault, match="a reflex"):
        run(rig, FORWARD, until=lambda: polymetis.inject("reflex"))
    assert len(polymetis.calls("update_desired_ee_pose")) <= 2, "the state that froze was new once"
    assert len(polymetis.calls("start_cartesian_impedance")) == 1


def test_a_lost_link(polymetis, capsys):
    rig = polymetis.connect()

    def cut():
        polymetis.inject("lost_link")
        rig.arm.REPLY_SECONDS = 0.2

    with pytest.raises(Fault, match="did not answer `state`"):
        run(rig, FORWARD, until=cut)
    assert "could not stop the arm" in capsys.readouterr().err
    rig.arm.close()
    assert rig.arm.bridge.returncode == -signal.SIGKILL


def test_stop_overtakes_a_move_to_the_start_and_the_end_of_input_stops_the_arm(polymetis):
    polymetis.inject("slow_planning")
    arm = polymetis.connect().arm
    arm.call("home", joints=[2, 0, 0, -2.2, 0, 2.2, 0.8])
    arm.stop()
    assert polymetis.calls("move_to_joint_positions")[0]["time_to_go"] == pytest.approx(5)
    assert not arm.read().busy and arm.read().joints[0] < 1.9

    arm.start()
    arm.close()
    stopped = [call["controller"] for call in polymetis.calls("terminate_current_policy")]
    assert stopped == ["joints", "impedance"] and arm.bridge.returncode == 0


def test_a_dry_run_sends_no_command(polymetis):
    rig = polymetis.connect()
    log = run(real_robot.Rig(real_robot.DryRun(rig.arm), rig.camera, rig.clock), [1, 0, 0, 0, CLOSE], steps=2)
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
            arm.call("connect", host=HOST)
        (polymetis.folder / fault).unlink()


def test_a_bridge_that_cannot_start():
    with pytest.raises(Fault, match=r"cannot import it.*--bridge-python"):
        PolymetisArm(HOST, shlex.join([sys.executable, "-I", "-S"]))  # no site-packages
    with pytest.raises(Fault, match=r"has exited.*--bridge-python"):
        PolymetisArm(HOST, "false")
    with pytest.raises(InputError, match=r"cannot run.*--bridge-python"):
        PolymetisArm(HOST, "no-such-conda run python")


def test_the_bridge_is_found_in_the_package_if_it_is_not_beside_the_script(monkeypatch, tmp_path):
    package = SimpleNamespace(submodule_search_locations=[str(tmp_path / "package")])
    monkeypatch.setattr(real_robot, "__file__", str(tmp_path / "real_robot.py"))
    monkeypatch.setattr(real_robot, "find_spec", lambda name: package)
    python = shlex.join([sys.executable, "-I", "-S"])
    with pytest.raises(InputError, match=r"copy tools/polymetis_bridge\.py"):
        PolymetisArm(HOST, python)
    (tmp_path / "package/tools").mkdir(parents=True)
    shutil.copy(polymetis_bridge.__file__, tmp_path / "package/tools")
    with pytest.raises(Fault, match="cannot import it"):
        PolymetisArm(HOST, python)


def test_the_bridge_keeps_to_python_3_8_and_its_environment():
    tree = ast.parse(Path(polymetis_bridge.__file__).read_text(), feature_version=(3, 8))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports}
    assert modules - sys.stdlib_module_names == {"grpc", "polymetis", "torch"}


WITH_A_FAKE_CAMERA = """
import sys, time, real_robot, tyro
from fakes import lab
clock = lab.Clock(real=True)
real_robot.RealSense = lambda *_: lab.Camera(clock)
real_robot.HAND_SECONDS = real_robot.SHUTDOWN_SECONDS = real_robot.PolymetisArm.REPLY_SECONDS = 30
real_robot.main(tyro.cli(real_robot.Args), clock)
"""


def test_ctrl_c_in_a_terminal_leaves_the_bridge_alive_to_stop_the_arm(polymetis, tmp_path):
    flags = ["--checkpoint", save_policy(tmp_path / "student.pt", action=FORWARD), "--steps", "1000"]
    flags += ["--host", HOST, "--bridge-python", polymetis.python, "--move", "--run-dir", tmp_path / "run"]
    env = os.environ | {"PYTHONPATH": f"{TESTS}:{TESTS.parent}", "MPLBACKEND": "agg"}
    command = [sys.executable, "-c", WITH_A_FAKE_CAMERA, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=env, start_new_session=True) as script:
        script.stdin.write(b"\n\n\ny\n\n")  # open, home, place the camera, accept it, start
        script.stdin.close()
        while len(polymetis.calls("update_desired_ee_pose")) < 3:
            assert script.poll() is None
            time.sleep(0.05)
        os.killpg(script.pid, signal.SIGINT)  # a terminal signals the whole foreground group

    assert script.returncode != 0
    assert polymetis.calls()[-2:] == ["update_desired_ee_pose", "terminate_current_policy"]
    trial = json.loads((tmp_path / "run/trial-001.json").read_text())
    assert trial["stopped"] == "SIGINT" and trial["steps"] >= 2
