"""tools/diagram.py, tools/film.py and tools/look_inside.py."""

import diagram
import film
import imageio_ffmpeg
import look_inside
import numpy as np
import pytest
from fakes.commands import succeed
from PIL import Image

import evaluate
from evaluate import InputError, Trial


def test_a_film_replays_the_scored_trial_and_insets_the_true_input():
    policy = evaluate.load_policy("student-cube")
    trial = Trial(0, 1, "random")
    take = film.play(policy, trial)
    first_lift = [moment.lifted for moment in take.moments].index(True)
    assert evaluate.play(policy, trial).total_reward == 100 * (101 - first_lift)

    moment = take.moments[5]
    tile = np.asarray(film.tile("cube", 256, take.camera, moment))
    np.testing.assert_array_equal(tile[-88:-4, 4:88], moment.seen[0])


def test_a_teachers_tile_shows_all_its_cameras():
    take = film.play(evaluate.load_policy("teacher-cube-3cam"), Trial(0, 0, "fixed", True))
    tile = np.asarray(film.tile("cube", 128, take.camera, take.moments[3]))
    for index, frame in enumerate(take.moments[3].seen):
        np.testing.assert_array_equal(tile[-84:, 88 * index : 88 * index + 84], frame)


def test_a_film_is_a_gif_or_an_mp4_and_replaces_only_an_earlier_film(tmp_path):
    succeed("tools/film.py", "--trials", 1, "--size", 128, cwd=tmp_path)
    with Image.open(tmp_path / "videos/student-cube-film.gif") as gif:
        sheets = [gif.convert("RGB")] * 3
        assert gif.n_frames > 10

    movie = tmp_path / "-a film.mp4"
    film.save_mp4(sheets, movie)
    assert imageio_ffmpeg.count_frames_and_secs(movie)[0] == 3
    assert film.prepare_film(movie) == movie
    movie.write_bytes(b"a holiday")
    with pytest.raises(InputError, match="not an earlier result"):
        film.main(film.Args(out=movie))


def test_saliency_finds_the_only_pixels_that_a_policy_reads():
    class CornerReader:
        def act(self, images, joints):
            return images[:, 1, :6, :6].reshape(len(images), -1)[:, :5].astype(float)

    images = np.random.default_rng(0).integers(256, size=(2, 84, 84, 3), dtype=np.uint8)
    heat = look_inside.saliency(CornerReader(), {"images": images, "joints": np.zeros(7)})
    assert heat[1, 0, 0] > 0 and not heat[0].any() and not heat[1, 12:].any()


def test_distances_in_feature_space_are_shares_of_the_spread_between_states():
    teacher = np.array([[-2.0, 0], [2, 0]])
    views = teacher[:, None] + [[0, 1], [0, -1]]
    assert look_inside.scatter(views, teacher) == pytest.approx((0.5, 0.5))
    assert look_inside.scatter(views + np.array([0, 3]), teacher) == pytest.approx(
        (0.5, 10**0.5 / 2)
    )


def test_looking_inside_uses_a_runs_own_teacher(tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    for name, shipped in (("policy", "student-cube"), ("teacher-copy", "teacher-cube-1cam")):
        (run / f"{name}.pt").write_bytes(evaluate.read_checkpoint(shipped).content)
    output = succeed("tools/look_inside.py", "--checkpoint", run, "--views", 2, cwd=tmp_path)
    assert "teacher-copy.pt" in output
    assert len(list(tmp_path.glob("videos/*.p[nd][gf]"))) == 6
    for file in tmp_path.glob("videos/*"):
        evaluate.check_output(file)  # so that the command can be repeated

    with pytest.raises(InputError, match="different teachers"):
        look_inside.main(look_inside.Args((str(run), "student-cube")))


def test_the_diagram_is_drawn_for_a_teacher_and_a_student(tmp_path):
    out = tmp_path / "method.png"
    with pytest.raises(InputError, match="student-cube is not a teacher"):
        diagram.main(diagram.Args(teacher="student-cube", out=out))
    assert not out.exists()

    diagram.main(diagram.Args(out=out))
    with Image.open(out) as picture:
        assert picture.size == (1100, 290)
    shapes = diagram.stages(evaluate.load_policy("teacher-cube-3cam"))
    assert (shapes["frames"], shapes["action"]) == ((3, 84, 84, 3), (5,))
