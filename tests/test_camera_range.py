"""A student's own camera range, from its flags to its scores."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fakes.training import parse, spy_on, train_tiny

import distill_student
import evaluate
from evaluate import Camera, CameraRange

LAB = CameraRange(azimuth=(90, 110), elevation=(30, 50), distance=(0.5, 0.7))
LAB_FLAGS = [
    "--azimuth-range",
    "90",
    "110",
    "--elevation-range",
    "30",
    "50",
    "--distance-range",
    "0.5",
    "0.7",
]


@pytest.mark.parametrize("spread", [0, 0.3, 1])
def test_the_curriculum_grows_from_inside_the_range(spread):
    rng = np.random.default_rng(0)
    cameras = [Camera.random(rng, spread, LAB) for _ in range(300)]
    for name, (low, high) in LAB.items():
        values = [getattr(camera, name) for camera in cameras]
        assert low <= min(values) and max(values) <= high
        assert np.ptp(values) == pytest.approx(spread * (high - low), rel=0.05)


@pytest.mark.parametrize(
    ("outer", "inner", "included"),
    [
        ((-60, 60), (60, 60), True),
        ((-60, 60), (50, 61), False),
        ((-60, 60), (330, 350), True),
        ((150, 210), (-170, -160), True),
        ((0, 360), (-20, 20), True),
        ((150, 210), (0, 0), False),
    ],
)
def test_azimuths_a_turn_apart_are_one_place(outer, inner, included):
    assert CameraRange(outer).includes(CameraRange(inner)) == included


@pytest.mark.parametrize(
    "flags",
    [
        "--azimuth-range 10 -10",
        "--azimuth-range -300 300",
        "--elevation-range 20 95",
        "--distance-range nan 1",
    ],
)
def test_a_range_that_cannot_be_is_refused(flags):
    with pytest.raises(distill_student.InputError, match=flags[2:9]):
        parse(distill_student, *flags.split())


def test_a_run_and_its_checkpoint_use_the_range_and_say_so(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    views = []
    spy_on(
        monkeypatch,
        distill_student,
        "run_trials",
        lambda _, trials, *a, **k: views.append(trials[0].view),
    )
    distill_student.train(parse(distill_student, *LAB_FLAGS, "--run-dir", "lab"))
    assert len(views) == 4 and all(vars(view) == vars(LAB) for view in views)  # with the film's
    assert f"trained view ({LAB})" in capsys.readouterr().out
    as_json = json.loads(json.dumps(vars(LAB)))
    (result,) = json.loads(Path("lab/result.json").read_text()).values()
    assert result["camera_range"] == as_json

    args = evaluate.Args(("lab",), episodes=1, json=Path("score.json"))
    evaluate.main(replace(args, view="trained"))
    score = json.loads(args.json.read_text())
    assert score["camera_range"] == as_json and not score["outside_training"]
    assert score["mean_return"] == result["mean_return"]
    evaluate.main(args)
    assert json.loads(args.json.read_text())["camera_range"]["azimuth"] == [-60, 60]
    assert f"outside the range that it was trained on: {LAB}" in capsys.readouterr().out
    with pytest.raises(evaluate.InputError, match="trained on the same range"):
        evaluate.main(evaluate.Args(("lab", "student-cube"), view="trained"))

    assert vars(train_tiny(distill_student, "--init", "lab").spec.camera_range) == vars(LAB)


def test_training_frames_come_from_the_range():
    args = parse(distill_student, *LAB_FLAGS)
    cameras = distill_student.place_cameras(np.random.default_rng(0), args, 1, 50, None)
    assert all(90 <= camera.azimuth <= 110 and camera.distance <= 0.7 for camera in cameras)


def test_a_view_map_reaches_past_the_range_of_its_policy():
    assert evaluate.map_grid([CameraRange()]) == (list(range(-90, 91, 20)), list(range(5, 76, 10)))
    azimuths, elevations = evaluate.map_grid([CameraRange((-135, 135), (10, 75))])
    assert (azimuths[0], azimuths[-1], elevations[0], elevations[-1]) == (-165, 165, 0, 90)


def test_released_checkpoints_know_their_cameras():
    assert evaluate.trained_view(evaluate.load_policy("student-cube").spec) == "random"
    assert evaluate.trained_view(evaluate.load_policy("teacher-cube-1cam").spec) == "fixed"
