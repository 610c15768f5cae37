"""No allowed flag takes a joint past a limit, or the fingers into the table, on either backend."""

import itertools
import json
import math
from importlib.util import find_spec

import arm_motion
import numpy as np
import pytest

import real_robot
from real_robot import MAX_SHARE, MIN_SHARE, WORKSPACE_HIGH, WORKSPACE_LOW, Rates

needs_ruckig = pytest.mark.skipif(not find_spec("ruckig"), reason="pip install '.[robot-test]'")
MODELS = [pytest.param(arm_motion.FrankyModel, marks=needs_ruckig), arm_motion.PolymetisModel]
FASTEST = Rates(MAX_SHARE, MAX_SHARE, MAX_SHARE)
GRID = np.array(list(itertools.product(*np.linspace(WORKSPACE_LOW, WORKSPACE_HIGH, 5).T)))


def joints_at(pose):
    return np.array(real_robot.inverse_kinematics(*real_robot.within_joint_range(pose)))


def test_forward_kinematics_gives_a_known_pose_and_undoes_the_inverse():
    tcp = real_robot.forward_kinematics([0, 0, 0, -2.2, 0, 2.2, math.pi / 4])
    assert tcp[:3, 3] == pytest.approx([0.5295, 0, 0.2793], abs=1e-4)
    for pose in GRID[::7]:
        assert arm_motion.pose_of(joints_at(pose)) == pytest.approx(
            real_robot.within_joint_range(pose)
        )
    tipped = real_robot.forward_kinematics([0, 0, 0, -2.2, 0, 2.5, 0])
    assert real_robot.pose_and_tilt(tipped)[1] == pytest.approx(0.3)


def test_every_target_is_within_every_joints_range():
    joints = np.array([joints_at(pose) for pose in GRID])
    assert (joints > real_robot.JOINT_LOW).all() and (joints < real_robot.JOINT_HIGH).all()


def test_the_way_home_is_open_from_the_whole_table():
    for x, y, _, yaw in GRID[GRID[:, 2] == WORKSPACE_LOW[2]][::3]:
        on_the_table = joints_at(np.array([x, y, real_robot.FINGER_OVERHANG, yaw]))
        assert real_robot.finger_height(on_the_table) == pytest.approx(0, abs=1e-6)
        real_robot.check_way_home(on_the_table, table_height=0)


def test_franky_is_never_asked_for_more_than_its_top_rates():
    rates = [real_robot.step_rates(pose, FASTEST) for pose in GRID[::5]]
    assert (np.array(rates) < real_robot.FrankyArm.TOP_RATES).all()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "shares",
    [FASTEST, FASTEST._replace(acceleration=MIN_SHARE), FASTEST._replace(jerk=MIN_SHARE)],
    ids=["fastest", "least acceleration", "least jerk"],
)
def test_full_steps_reversals_and_stops_keep_within_the_limits(model, shares):
    peaks = arm_motion.joint_peaks(model, shares, walks=16)  # one from each corner
    assert 0.05 < peaks["velocity"] <= MAX_SHARE
    assert peaks["acceleration"] < 0.9 and peaks["jerk"] < 0.9
    assert peaks["joint_margin"] > 0
    assert peaks["lowest_z"] > real_robot.FINGER_OVERHANG + 0.002


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", Rates._fields)
def test_each_share_limits_its_own_rate(model, name):
    def peak(shares):
        rig = arm_motion.model_rigs(model, shares, lag=0)(np.array([0.5, 0, 0.1, 0]))
        for sign in (1, 1, 1, -1, -1, -1):
            arm_motion.take_step(rig, sign * np.ones(4))
        order = 1 + Rates._fields.index(name)
        limit = getattr(real_robot, f"JOINT_{name.upper()}")
        return (abs(np.diff(rig.arm.path, order, axis=0)) / model.TICK_SECONDS**order / limit).max()

    assert peak(FASTEST._replace(**{name: 0.03})) <= 0.03 < peak(FASTEST)


@needs_ruckig
def test_the_benchmark_reports_both_backends(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(arm_motion, "MIDDLES", arm_motion.MIDDLES[:1])
    arm_motion.main(arm_motion.Args(speed=0.2, walks=1, json=tmp_path / "result.json"))
    result = json.loads((tmp_path / "result.json").read_text())
    steps_a_second = real_robot.step_rates(
        np.array(arm_motion.MIDDLES[0]), Rates(0.2, 0.7, 0.1)
    ).velocity
    for covered in result["covered"].values():
        assert covered["median"] == pytest.approx(steps_a_second / 10, rel=0.1)
    assert (
        set(result["peaks"]) == {"franky", "Polymetis"} and "under way" in capsys.readouterr().out
    )
