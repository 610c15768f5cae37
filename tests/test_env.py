"""The scene: its contract with gymnasium, its physics, its cameras, and the scripted demonstrator."""

import copy
import math
import pickle
from pathlib import Path

import numpy as np
import pybullet
import pytest
from gymnasium.utils.env_checker import check_env
from PIL import Image

from evaluate import START_JOINTS, Camera, LiftEnv, inverse_kinematics
from teacher_sac import record_take, scripted_action

both_objects = pytest.mark.parametrize("task", ["cube", "mug"])
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (20, 5)) - [0, 0, 0.6, 0, 0]


def history(env, between_steps=lambda: None):
    env.reset(seed=7)
    steps = []
    for action in ACTIONS:
        between_steps()
        steps.append(
            (env.step(action)[0]["images"].tobytes(), *env.hand_pose(), *env.object_pose())
        )
    return steps


@both_objects
def test_passes_gymnasiums_checker(task):
    check_env(LiftEnv(task, view="random", render_mode="rgb_array"), skip_render_check=True)


@both_objects
def test_the_scene_matches_its_reference_frame(task):
    """Every checkpoint depends on this look. If it has to change, raise SCENE_VERSION and train them again."""
    frame = np.hstack(LiftEnv(task).reset(seed=0)[0]["images"]).astype(int)
    reference = np.array(Image.open(Path(__file__).parent / f"reference/{task}.png"))
    assert (
        abs(frame - reference) > 2
    ).mean() < 0.001  # another CPU may round an edge pixel the other way


@both_objects
def test_the_demonstrator_lifts(task):
    env = LiftEnv(task, 1, 1, max_lifted_steps=1)
    lifts = [
        record_take(env, lambda: scripted_action(env), seed)["rewards"][-1] for seed in range(100)
    ]
    assert lifts.count(100) >= 98


def test_the_demonstrator_takes_the_mug_by_its_handle():
    env = LiftEnv("mug", 1, 1, max_lifted_steps=1)
    record_take(env, lambda: scripted_action(env), seed=0)
    assert math.dist(env.hand_pose()[:2], env.object_pose()[:2]) > 0.055  # the wall is at 0.041


def test_the_mug_is_hollow():
    env = LiftEnv("mug", 1, 1)
    env.reset(seed=0)
    x, y = env.object_pose()[:2]
    body, _, _, hit, _ = env.sim.rayTest((x, y, 0.15), (x, y, -0.1))[0]
    assert body == env.object and hit[2] < 0.012


@both_objects
def test_reset_forgets_a_grasp(task):
    used = LiftEnv(task, max_lifted_steps=3)
    assert record_take(used, lambda: scripted_action(used), seed=1)["rewards"][-1] == 100
    assert history(used) == history(LiftEnv(task))


@both_objects
def test_an_episode_does_not_depend_on_those_before_it(task):
    def clumsy_take(env, seed):
        rng = np.random.default_rng(seed)
        return record_take(
            env, lambda: scripted_action(env) + rng.normal([0, 0, -0.4, 0, 0], 0.8), seed
        )

    used = LiftEnv(task, 1, 1, max_steps=20)
    for seed in range(15):
        assert clumsy_take(used, seed) == clumsy_take(LiftEnv(task, 1, 1, max_steps=20), seed)


def test_two_envs_share_a_process():
    def disturb():
        other = LiftEnv("mug", 1, 8)
        other.reset()
        other.step(ACTIONS[0])
        other.close()

    closed = LiftEnv()
    closed.close()
    env = LiftEnv()
    closed.close()  # its world's number now belongs to `env`
    assert history(env, disturb) == history(LiftEnv())


def test_zero_actions_neither_drift_nor_succeed_and_time_runs_out():
    env = LiftEnv(cams=1, image_size=1)
    env.reset(seed=0)
    start = env.hand_pose()
    assert start == pytest.approx([0.5, 0, 0.22, 0], abs=1e-4)
    steps = [env.step(np.zeros(5))[1:4] for _ in range(100)]
    assert steps == [(0, False, False)] * 99 + [(0, False, True)]
    assert math.dist(env.hand_pose()[:3], start[:3]) < 0.001


@pytest.mark.parametrize(("axis", "length"), [(0, 0.03), (1, 0.03), (2, 0.03), (3, 0.2)])
def test_an_action_has_its_stated_size(axis, length):
    env = LiftEnv(cams=1, image_size=1)
    env.reset(seed=0)
    start = env.hand_pose()
    env.step(5 * np.eye(5)[axis])  # clipped to 1
    assert env.hand_pose() - start == pytest.approx(length * np.eye(4)[axis], abs=0.06 * length)


def test_the_start_joints_are_the_start_pose():
    assert inverse_kinematics(0.5, 0, 0.22, 0) == pytest.approx(START_JOINTS, abs=1e-5)


def test_the_hand_stays_in_the_workspace():
    env = LiftEnv(cams=1, image_size=1)
    env.reset(seed=0)
    for _ in range(20):
        env.step(np.ones(5))
    assert env.hand_pose() == pytest.approx([0.7, 0.25, 0.35, 1.9], abs=0.005)


def test_an_object_in_flight_is_not_lifted():
    env = LiftEnv(cams=1, image_size=1)
    env.reset(seed=0)
    env.sim.resetBaseVelocity(env.object, (0, -1, 2.5))
    assert env.step(np.zeros(5))[1] == 0
    assert env.object_pose()[2] > 0.025 + 0.1


def test_frames_are_the_same_from_a_pybullet_without_numpy(monkeypatch):
    env = LiftEnv()
    expected = env.reset(seed=0)[0]["images"]
    render = pybullet.getCameraImage
    monkeypatch.setattr(
        pybullet,
        "getCameraImage",
        lambda *a, **k: [tuple(np.ravel(part).tolist()) for part in render(*a, **k)],
    )
    assert np.array_equal(env.observe()["images"], expected)


def test_the_painted_table_is_the_one_that_pybullet_would_draw():
    env = LiftEnv()
    env.reset(seed=0)
    cameras = [Camera.random(env.np_random).matrices() for _ in range(10)]
    painted = np.array([env.photograph(camera, 84) for camera in cameras])
    top = env.sim.createVisualShape(
        pybullet.GEOM_BOX, halfExtents=(0.6, 0.55, 1e-5), rgbaColor=(0.72, 0.58, 0.42, 1)
    )
    env.sim.createMultiBody(0, -1, top, (0.35, 0, 0))
    drawn = np.array(
        [np.reshape(env.sim.getCameraImage(84, 84, *camera)[2], (84, 84, 4)) for camera in cameras]
    )
    assert (painted != drawn[..., :3]).any(-1).mean() < 0.001


def test_a_camera_stands_where_its_angles_say():
    view = np.reshape(Camera(azimuth=90, elevation=30, distance=2).matrices()[0], (4, 4)).T
    assert np.linalg.inv(view)[:3, 3] == pytest.approx([0.5, math.sqrt(3), 1.1], abs=1e-5)


@pytest.mark.parametrize("spread", [0, 0.5, 1])
def test_random_cameras_fill_their_ranges(spread):
    rng = np.random.default_rng(0)
    draws = np.array([list(vars(Camera.random(rng, spread)).values()) for _ in range(3000)])
    front = np.array([0, 35, 0.9, 45, 1, 0, 0.5, 0, 0.1])
    low = np.array([-60, 20, 0.75, 40, 0.9, -5, 0.45, -0.05, 0.05])
    high = np.array([60, 55, 1.1, 55, 1.33, 5, 0.55, 0.05, 0.15])
    for drawn, limit in ((draws.min(0), low), (draws.max(0), high)):
        assert (abs(drawn - front - spread * (limit - front)) <= 0.01 * (high - low)).all()


def test_a_random_view_moves_only_the_front_camera_and_only_between_episodes():
    fixed, random = LiftEnv(), LiftEnv(view="random")
    ours, theirs = fixed.reset(seed=3)[0]["images"], random.reset(seed=3)[0]["images"]
    assert [np.array_equal(a, b) for a, b in zip(ours, theirs, strict=True)] == [False, True, True]
    camera = random.camera
    random.step(ACTIONS[0])
    assert random.camera == camera


@pytest.mark.parametrize(
    "action", [[0, np.nan, 0, 0, 1], [0, 0, 0, 0, np.inf], [0] * 7, [0] * 4, [[0] * 5], 0, None]
)
def test_a_bad_action_is_refused_and_leaves_the_env_unharmed(action):
    def offend():
        with pytest.raises(ValueError, match="5 finite numbers"):
            env.step(action)

    env = LiftEnv(cams=1, image_size=8)
    assert history(env, offend) == history(LiftEnv(cams=1, image_size=8))


@pytest.mark.parametrize(
    "options",
    [
        {"task": "can"},
        {"cams": 4},
        {"image_size": 0},
        {"image_size": 10**6},
        {"view": "side"},
        {"view": (0, 35, 0.9)},
        {"max_steps": 0},
        {"render_mode": "human"},
    ],
)
def test_an_env_that_cannot_be_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options)).removeprefix("max_").rstrip("s")):
        LiftEnv(**options)


@pytest.mark.parametrize("options", [{"azimuth": np.nan}, {"distance": 0}, {"fov": 180}])
def test_a_camera_that_cannot_be_is_refused(options):
    with pytest.raises(ValueError, match="cannot be rendered"):
        Camera(**options)


def test_an_env_says_when_it_has_not_begun_or_is_closed():
    env = LiftEnv(cams=1, image_size=1)
    for too_soon in (env.render, lambda: env.step(np.zeros(5))):
        with pytest.raises(ValueError, match="call reset"):
            too_soon()
    with pytest.raises(ValueError, match="no options"):
        env.reset(options={"view": "random"})
    env.close()
    with pytest.raises(ValueError, match="closed"):
        env.reset()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_an_env_is_not_copied_into_a_twin_that_shares_its_world(duplicate):
    with pytest.raises(TypeError, match="cannot be copied"):
        duplicate(LiftEnv(cams=1, image_size=1))


def test_an_env_that_is_dropped_frees_its_world():
    client = LiftEnv(cams=1, image_size=1).sim.client
    assert not pybullet.isConnected(client)


def test_an_env_shares_no_array_with_its_caller():
    env, action = LiftEnv(cams=1, image_size=8), np.full(5, 3.0)
    first = env.reset(seed=0)[0]
    kept = copy.deepcopy(first)
    env.step(action)
    assert all(np.array_equal(first[key], kept[key]) for key in kept) and (action == 3).all()
