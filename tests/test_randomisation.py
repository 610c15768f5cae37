"""What --domain-rand varies, and what it leaves alone."""

import numpy as np
import pytest

import distill_student
from distill_student import Camera, RandomisedEnv, StudentEnv

SIZE = 84
SIDEWAYS = np.array([0, 1, 0, 0, 1])


def student_env(kind, **flags):
    teacher = distill_student.PolicySpec("teacher", "cube", cams=3, width=32)
    return kind(distill_student.Args(**flags), teacher, distill_student.Progress(1, spread=1.0))


def share_covered(env, action=SIDEWAYS):
    before = env.hand_pose()[1]
    env.step(action)
    return (env.hand_pose()[1] - before) / 0.03


def test_the_students_frames_change_and_the_teachers_do_not():
    plain = student_env(StudentEnv).reset(seed=0)[0]
    varied = student_env(RandomisedEnv).reset(seed=0)[0]
    assert np.array_equal(plain["images"], varied["images"])
    views = [obs["views"][obs["rendered"].astype(bool)] for obs in (plain, varied)]
    table_colours = [np.median(frames[:, 0, 60:], axis=(1, 2)) for frames in views]
    assert table_colours[0].std(0).max() == 0 and table_colours[1].std(0).min() > 10


def test_the_acting_view_keeps_its_look_for_an_episode_and_the_others_do_not():
    env = student_env(RandomisedEnv)
    first_looks = []
    for seed in range(4):
        before = env.reset(seed=seed)[0]["views"][:2, 0]
        after = env.step(SIDEWAYS)[0]["views"][:2, 0]
        acting, other = (before == after).all(axis=-1).mean(axis=(1, 2))
        assert acting > 0.6 > other
        first_looks.append(np.median(before[0], axis=(0, 1)))
    assert np.std(first_looks, axis=0).min() > 5


def test_gaps_open_in_the_arm_but_never_in_the_hand_or_the_object(monkeypatch):
    env = student_env(RandomisedEnv)
    env.reset(seed=0)
    monkeypatch.setattr(distill_student, "PLAIN_SHARE", 0)
    monkeypatch.setattr(distill_student, "SHADOW_SHARE", 0)
    monkeypatch.setattr(distill_student, "random_room", lambda *_: np.full((3, SIZE * SIZE), -9.0))
    monkeypatch.setattr(distill_student, "blur_and_noise", lambda _, image: image[0].ravel())
    far = Camera(azimuth=60, distance=1.3)
    *_, segment = env.render_parts(far.matrices(), np.array([0, 0, 1]))
    shows_room = np.mean([env.student_frame(far) == -9 for _ in range(100)], axis=0)

    link = (segment >> 24) - 1  # as PyBullet documents its mask
    on_robot = (segment >= 0) & (segment != env.object)
    assert 0.02 < shows_room[on_robot & (link < 6)].mean() < 0.3
    assert shows_room[on_robot & (link >= 6)].max() == 0
    assert shows_room[segment == env.object].max() == 0


def test_the_object_is_sometimes_black_grey_or_white_and_the_scene_sometimes_plain():
    env = student_env(RandomisedEnv)
    env.reset(seed=0)
    plain = env.photograph(Camera().matrices(), SIZE)
    on_cube = plain[..., 0] > 3 * plain[..., 1].astype(int)
    row, column = np.argwhere(on_cube).mean(0).round().astype(int)
    frames = np.array([env.student_frame(Camera()) for _ in range(300)])

    assert (frames == plain).all(axis=(1, 2, 3)).mean() == pytest.approx(0.1, abs=0.05)
    colours = frames[:, row, column].astype(int)
    greys = colours[np.ptp(colours, axis=1) < 12].mean(1)
    assert len(greys) / len(frames) == pytest.approx(0.1, abs=0.06)
    assert greys.min() < 40 and greys.max() > 180


def test_half_of_the_objects_have_a_shade_of_their_own_colour():
    rng, blue = np.random.default_rng(0), (0.1, 0.1, 0.9)
    colours = np.array([distill_student.random_object_colour(rng, blue) for _ in range(2000)])
    brightest = np.bincount(colours[np.ptp(colours, axis=1) > 0].argmax(1)) / len(colours)
    assert brightest == pytest.approx([0.4 / 3, 0.4 / 3, 0.5 + 0.4 / 3], abs=0.03)


def test_the_teacher_drives_most_at_first_unless_a_flag_says_otherwise():
    def share(flags):
        return distill_student.parse_flags(flags.split()).teacher_share

    assert share("--domain-rand") == share("--domain-rand --task mug") == 0.9
    assert share("--domain-rand --teacher-share 0.2") == share("") == 0.2
    assert share("--domain-rand --paper") == 0


def test_clutter_lies_anywhere_but_in_the_workspace(monkeypatch):
    blank = np.full((3, SIZE * SIZE), -1, np.float32)
    monkeypatch.setattr(distill_student, "random_surface", lambda *_: blank)
    overhead = Camera(elevation=90, distance=1, fov=2 * np.degrees(np.arctan(0.5)), z=0)
    rng = np.random.default_rng(0)
    rooms = [distill_student.random_room(rng, overhead.matrices(), SIZE) for _ in range(600)]
    ever_cluttered = (np.array(rooms) >= 0).any(axis=(0, 1)).reshape(SIZE, SIZE)

    # The frame spans a metre, so the workspace's 40 by 50 cm are 34 rows by 42 columns.
    assert not ever_cluttered[26:58, 22:62].any()
    assert (~ever_cluttered).mean() == pytest.approx(0.4 * 0.5, abs=0.02)


def test_the_lag_spans_a_real_arms_and_none():
    env, runs = student_env(RandomisedEnv, views=1), []
    for seed in range(80):
        env.reset(seed=seed)
        runs.append([share_covered(env) for _ in range(6)])
    first, *_, sixth = np.transpose(runs)
    # A real Panda covers a tenth of its first step and half of its sixth; robosuite's, 27% or more.
    assert ((first < 0.12) & (abs(sixth - 0.5) < 0.15)).any()
    assert 0.2 < sixth.min() < 0.3
    assert 0.1 < (first > 0.95).mean() < 0.5


def test_a_lagging_arm_starts_from_rest_after_the_fingers_move():
    env = student_env(RandomisedEnv, views=1)
    env.reset(seed=0)
    env.lags, env.step_covered, env.most_change = True, 0.5, 0.1 * distill_student.ACTION_SCALE
    shares = [share_covered(env) for _ in range(6)]
    shares.append(share_covered(env, SIDEWAYS * (1, 1, 1, 1, -1)))
    assert shares == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.5, 0.1], abs=0.03)
