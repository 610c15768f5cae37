"""The second simulator. Its trials need robosuite, which has an environment of its own."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import robosuite_film
import robosuite_lift
from fakes.checkpoints import save_policy
from PIL import Image

import evaluate
import real_robot

needs_robosuite = pytest.mark.skipif(
    not find_spec("robosuite"), reason="robosuite is not installed"
)


def in_new_process(function):
    """An OpenGL context in pytest's own process would break the tests that fork."""
    call = f"import sys; sys.path[:0] = {sys.path!r}; import test_robosuite; test_robosuite.{function.__name__}()"
    done = subprocess.run([sys.executable, "-c", call], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def centre_of_red(frame):
    red, green, _ = frame.astype(int).transpose(2, 0, 1)
    return np.argwhere((red > 2 * green) & (red > 60)).mean(axis=0)


def compare_the_two_simulators():
    scene = robosuite_lift.open_scene()
    for index in range(4):
        scene.reset(seed=evaluate.Trial(0, index, "random").env_seed)
        assert scene.hand_pose() == pytest.approx(scene.ours.hand_pose(), abs=1e-4)
        assert scene.object_pose() == pytest.approx(scene.ours.object_pose(), abs=1e-6)
        gap = centre_of_red(scene.frame()) - centre_of_red(scene.ours.render())
        assert abs(gap).max() < 2  # of 168 pixels, which is one of the policy's

    start = scene.object_pose()
    step = np.array([0.03, -0.03, 0.03, 0.2])
    for _ in range(3):
        before = scene.hand_pose()
        scene.move(before + step, open_fingers=True)
        assert (scene.hand_pose() - before) / step == pytest.approx([0.33] * 4, abs=0.16)
        by_joints, _ = real_robot.pose_and_tilt(real_robot.forward_kinematics(scene.joints()))
        assert scene.hand_pose() == pytest.approx(by_joints, abs=2e-3)
    assert scene.object_pose() == pytest.approx(start, abs=1e-3), "the cube rests on the table"
    assert not scene.is_held()


@needs_robosuite
def test_the_hand_the_cube_and_the_camera_are_where_our_env_has_them():
    in_new_process(compare_the_two_simulators)


def run(tmp_path, *flags):
    command = [sys.executable, robosuite_lift.__file__, "--json", tmp_path / "result.json", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "simulation" in done.stdout
    (result,) = json.loads((tmp_path / "result.json").read_text())["checkpoints"].values()
    return result


@needs_robosuite
def test_the_demonstrator_lifts_with_any_number_of_workers(tmp_path):
    result = run(tmp_path, "--scripted", "--trials=2", "--seed=0", "--workers=1")
    assert result["success_rate"] == 1
    assert run(tmp_path, "--scripted", "--trials=2", "--seed=0", "--workers=2") == result


@needs_robosuite
def test_an_untrained_student_does_not_lift(tmp_path):
    student = save_policy(tmp_path / "student.pt", joint_state=True)
    result = run(tmp_path, "--checkpoint", student, "--trials=1", "--steps=2")
    assert result["trials"] == [{"index": 0, "lifted": False, "steps": 2}]


@needs_robosuite
def test_the_film_shows_a_lift_in_real_time(tmp_path):
    out = tmp_path / "lift.gif"
    command = [sys.executable, robosuite_film.__file__, "--trials=1", "--size=128", "--out", out]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "1 of 1 trials lift, in simulation" in done.stdout, done.stderr
    assert Image.open(out).n_frames > 20  # the hand alone takes ten


def test_a_film_of_a_mug_student_is_refused():
    with pytest.raises(real_robot.InputError, match="Lift has a cube"):
        robosuite_film.main(robosuite_film.Args("student-mug"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"checkpoint": ("student-mug",)}, "Lift has a cube"),
        ({"checkpoint": ("student-cube",), "scripted": True}, "--checkpoint has no effect"),
        ({"trials": 0}, "--trials"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(real_robot.InputError, match=message):
        robosuite_lift.main(robosuite_lift.Args(**flags))


def test_the_missing_library_is_named(monkeypatch):
    monkeypatch.setattr(robosuite_lift, "find_spec", lambda _: None)
    with pytest.raises(real_robot.InputError, match="robosuite is not installed"):
        robosuite_lift.main(robosuite_lift.Args())
