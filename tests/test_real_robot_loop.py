"""The control loop and its safety rules, each with its fault injected, on a clock that only sleep moves."""

import math
import threading

import numpy as np
import pytest
from fakes import lab
from fakes.lab import CLOSE, OPEN, START_POSE, patient_process, scripted  # noqa: F401

import real_robot
from real_robot import WORKSPACE_HIGH, WORKSPACE_LOW, Fault

FORWARD = [1, 0, 0, 0, OPEN]


@pytest.fixture
def rig():
    clock = lab.Clock()
    return real_robot.Rig(lab.Arm(clock), lab.Camera(clock), clock)


def run(rig, *actions, steps=10):
    log = []
    real_robot.run_trial(scripted(*actions), rig, steps, log)
    return log


def then(inject, action=FORWARD):
    """An action that sets off a fault."""
    return lambda: (inject(), action)[1]


def test_it_runs_at_ten_hertz_and_stops_at_the_step_limit(rig):
    log = run(rig, FORWARD, steps=6)
    assert rig.arm.calls == ["start", *["move"] * 6, "stop"]
    assert np.diff(rig.arm.times[1:]) == pytest.approx([0.1] * 4)
    assert len({step.image[0, 0, 0] for step in log}) == 6, "each step has a new frame"


def test_a_late_step_is_not_made_up_for(rig):
    run(rig, FORWARD, FORWARD, then(lambda: rig.clock.sleep(0.25)), FORWARD, steps=6)
    assert np.diff(rig.arm.times[3:]) == pytest.approx([0.1, 0.1])


def test_actions_are_clipped_and_a_blocked_arm_builds_up_no_error(rig):
    rig.arm.gain = 0
    run(rig, [50, -50, 0.5, 50, OPEN])
    assert np.array(rig.arm.targets) == pytest.approx(np.tile([0.53, -0.03, 0.235, 0.2], (10, 1)))


@pytest.mark.parametrize(("sign", "corner"), [(1, WORKSPACE_HIGH), (-1, WORKSPACE_LOW)])
def test_targets_stay_in_the_workspace(rig, sign, corner):
    run(rig, [sign] * 4 + [OPEN], steps=40)
    assert (np.array(rig.arm.targets) * sign <= corner * sign).all()
    assert rig.arm.targets[-1] == pytest.approx(corner, abs=1e-6)


@pytest.mark.parametrize(
    "offset", [(0.21, 0, 0, 0), (0, -0.26, 0, 0), (0, 0, 0.27, 0), (0, 0, 0, 2)]
)
def test_it_refuses_to_start_outside_the_workspace(rig, offset):
    rig.arm.pose = START_POSE + offset
    with pytest.raises(Fault, match="outside the workspace"):
        run(rig, FORWARD)
    assert rig.arm.calls == ["stop"]


def test_an_arm_pushed_out_of_the_workspace_is_not_pulled_back(rig):
    log = []

    def push():
        rig.arm.pose = np.array([0.5, 0.35, 0.22, 0])

    with pytest.raises(Fault, match="left the workspace"):
        real_robot.run_trial(scripted(FORWARD), rig, 10, log, until=push)
    assert rig.arm.calls == ["start", "move", "stop"] and len(log) == 1


def test_the_arm_holds_and_the_policy_waits_while_the_hand_moves(rig):
    log = run(rig, FORWARD, [0, 0, 1, 0, CLOSE], [0, 0, 1, 0, 0], FORWARD, steps=5)
    calls = [
        "start",
        "move",
        "move",
        "grasp",
        "move",
        "move",
        "move",
        "open",
        "move",
        "move",
        "stop",
    ]
    assert rig.arm.calls == calls, "one command for each change, and 0 closes"
    assert rig.arm.targets[1] == pytest.approx(log[1].pose), "held where it was"
    assert rig.arm.times[2] - rig.arm.times[1] >= 1
    assert [step.hand_seconds for step in log] == pytest.approx([0, 1, 0, 1, 0], abs=0.03)


def test_a_hand_that_never_finishes(rig):
    rig.arm.delay = math.inf
    with pytest.raises(Fault, match="the hand did not finish in 3 s"):
        run(rig, [1, 0, 0, 0, CLOSE])
    assert rig.arm.calls == ["start", "move", "grasp", "stop"]


def test_a_stale_frame(rig):
    with pytest.raises(Fault, match="no new camera frame"):
        run(rig, FORWARD, then(lambda: setattr(rig.camera, "dies_at", rig.clock.seconds)), FORWARD)
    assert rig.arm.calls == ["start", "move", "move", "stop"]
    assert rig.clock.seconds - rig.camera.dies_at == pytest.approx(0.3, abs=0.01)


def test_the_last_frame_of_a_camera_that_died_during_a_pause_is_not_used(rig):
    rig.camera.dies_at = 0.5
    log = []
    with pytest.raises(Fault, match="no new camera frame"):
        real_robot.run_trial(scripted([0, 0, 1, 0, CLOSE]), rig, 10, log)
    assert len(log) == 1 and rig.arm.calls[-1] == "stop"


def test_an_action_that_comes_too_late_is_not_sent(rig):
    with pytest.raises(Fault, match=r"0\.40 s old"):
        run(rig, FORWARD, then(lambda: rig.clock.sleep(0.4)))
    assert rig.arm.calls == ["start", "move", "stop"]


@pytest.mark.parametrize(
    "action", [[math.nan, 0, 0, 0, 1], [0, 0, math.inf, 0, 1], [0, 0, 0, 0, math.nan]]
)
def test_a_non_finite_action(rig, action):
    with pytest.raises(Fault, match="action is not finite"):
        run(rig, FORWARD, action)
    assert rig.arm.calls == ["start", "move", "stop"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("frozen", True, "no new robot state"),
        ("joints", np.full(7, math.nan), "state is not finite"),
        ("error", Fault("the link is lost"), "the link is lost"),
    ],
)
@pytest.mark.parametrize("steps", [2, 10], ids=["in the last step", "part way"])
def test_a_fault_of_the_robot(rig, name, value, message, steps):
    with pytest.raises(Fault, match=message):
        run(rig, FORWARD, then(lambda: setattr(rig.arm, name, value)), steps=steps)
    assert rig.arm.calls == ["start", "move", "move", "stop"]


def test_a_reflex_while_the_hand_moves(rig):
    with pytest.raises(Fault, match="no new robot state"):
        run(rig, then(lambda: setattr(rig.arm, "frozen", True), [0, 0, 1, 0, CLOSE]))
    assert rig.arm.calls == ["start", "move", "grasp", "stop"]


def test_homing_that_ends_short_or_never_ends(rig):
    rig.arm.homes, rig.arm.joints = False, real_robot.START_JOINTS + 0.2
    with pytest.raises(Fault, match="short of the start pose"):
        rig.home()
    rig.arm.delay = math.inf
    with pytest.raises(Fault, match="did not finish in 120 s"):
        rig.home()
    assert rig.arm.calls == ["home", "stop", "home", "stop"]


def test_a_stop_that_fails_does_not_hide_the_cause(rig, capsys):
    rig.arm.stop = lambda: 1 / 0
    with pytest.raises(Fault, match="not finite"):
        run(rig, [math.nan] * 5)
    assert "could not stop the arm: division by zero" in capsys.readouterr().err


def test_a_shutdown_step_that_hangs_is_left_behind(monkeypatch, capsys):
    monkeypatch.setattr(real_robot, "SHUTDOWN_SECONDS", 0.01)
    released = threading.Event()
    real_robot.guarded("close the camera", released.wait)
    released.set()
    assert "could not close the camera in 0.01 s" in capsys.readouterr().err


def test_a_red_disc_stays_red_and_round():
    lab.assert_red_and_round(real_robot.shrink_frame(lab.red_disc(), 84))


def test_frames_are_averaged_not_sampled():
    stripes = np.zeros((480, 640, 3), np.uint8)
    stripes[:, ::2] = 200
    assert real_robot.shrink_frame(stripes, 84) == pytest.approx(np.full((84, 84, 3), 100), abs=21)


def test_a_tilted_hand_neither_starts_nor_goes_on(rig):
    with pytest.raises(Fault, match="the hand has tilted by 17 degrees"):
        real_robot.run_trial(
            scripted(FORWARD), rig, 10, [], until=lambda: setattr(rig.arm, "tilt", 0.3)
        )
    with pytest.raises(Fault, match="tilted by 17 degrees; guide them"):
        run(rig, FORWARD)
    assert rig.arm.calls == ["start", "move", "stop", "stop"]


@pytest.mark.parametrize(
    ("table", "tilt", "floor"), [(0, 0, 12), (3, 0, 15), (-3, 0, 12), (0, 0.1, 17)]
)
def test_the_floor_rises_with_the_table_and_with_a_tilt(rig, table, tilt, floor):
    rig.table_height, rig.arm.tilt = table / 1000, tilt
    run(rig, [0, 0, -1, 0, OPEN], steps=20)
    assert 1000 * min(z for _, _, z, _ in rig.arm.targets) == pytest.approx(floor, abs=0.1)


@pytest.mark.parametrize(
    ("start", "action"),
    [((0.5, 0.15, 0.2, -1.2), [0, 0, 0, -1, OPEN]), ((0.4, 0, 0.1, 0), [-1, 0, 0, 0, OPEN])],
    ids=["joint 7", "joint 4"],
)
def test_targets_stop_short_of_polymetis_joint_limits(rig, start, action):
    rig.arm.pose = np.array(start)
    run(rig, action, steps=20)
    joints = np.array([real_robot.inverse_kinematics(*target) for target in rig.arm.targets])
    nearest = min(2.80 - joints[:, 6].max(), joints[:, 3].min() + 2.97)
    assert 0.05 < nearest < 0.21


def test_homing_that_would_sweep_the_fingers_through_the_table_is_refused(rig):
    rig.arm.joints = np.array([0, 1.4, -0.8, -1.8, -0.7, 1.7, 0.8])  # 2 cm up, with the elbow aside
    with pytest.raises(Fault, match="would hit the table"):
        rig.home()
    assert rig.arm.calls == []
