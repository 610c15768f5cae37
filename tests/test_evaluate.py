"""evaluate.py through its command line, and the shipped checkpoints."""

import json
import os

import numpy as np
import pytest
import torch
from fakes.checkpoints import save_policy
from fakes.commands import ROOT, refusal, succeed
from PIL import Image

import evaluate

SHIPPED = sorted(ROOT.glob("checkpoints/*.pt"))


def score(folder, *flags):
    succeed("evaluate.py", *flags, "--json", "new/score.json", cwd=folder)
    return json.loads((folder / "new/score.json").read_text())


def test_the_result_does_not_depend_on_the_workers(tmp_path):
    one, three = (
        score(tmp_path, "--checkpoint", "student-mug", "--episodes", 5, "--seed", 0, "--num-envs", workers)
        for workers in (1, 3)
    )
    assert one == three and one["episodes"] == 5 and one["success_rate"] > 0


def test_a_trial_is_set_by_its_seed_and_index():
    trials = [evaluate.Trial(seed, index, "random", True, True) for seed, index in ((0, 0), (0, 1), (1, 0), (0, 0))]
    films = [np.array(evaluate.play("student-cube", trial)[1]).tobytes() for trial in trials]
    assert len(set(films)) == 3 and films[0] == films[3]


def test_the_video_is_a_grid_of_cameras(tmp_path):
    score(tmp_path, "--episodes", 5, "--seed", 0, "--capture-video")
    video = Image.open(tmp_path / "videos/student-cube.gif")
    assert video.size == (4 * 168, 2 * 168) and video.n_frames > 10


def test_failed_trials_are_filmed_alone_from_a_named_camera(tmp_path):
    idle = save_policy(tmp_path / "idle.pt", action=[0, 0.2, 0, 0, 1])
    result = score(tmp_path, "--checkpoint", idle, "--episodes", 2, "--camera", -30, 40, 1.0, "--failed-only")
    assert (result["success_rate"], result["mean_return"], result["failed_trials"]) == (0, 0, [0, 1])
    assert Image.open(tmp_path / "videos/idle-failed.gif").size == (2 * 168, 168)


def test_view_maps_show_the_student_working_where_a_one_camera_teacher_does_not(tmp_path):
    result = score(tmp_path, "--view-map", "--episodes", 1, "--checkpoint", "teacher-cube-1cam", "student-cube")
    teacher, student = map(np.array, result["maps"].values())
    assert student.shape == (len(result["elevations"]), len(result["azimuths"])) and max(result["azimuths"]) > 60
    assert student.mean() > teacher.mean() + 0.2
    assert Image.open(tmp_path / "videos/view_map.png").width > 800


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--episodes 0", "--episodes"),
        ("--camera 0 nan 1", "--camera"),
        ("--checkpoint student-cube student-mug", "one --checkpoint"),
        ("--checkpoint student-cub", "student-cube"),
        ("--json .", "folder"),
    ],
)
def test_bad_input_gets_one_line(flags, cause):
    assert cause in refusal("evaluate.py", *flags.split())


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_bad_checkpoint_is_named_and_runs_no_code(tmp_path):
    path = save_policy(tmp_path / "policy.pt")
    whole, good = path.read_bytes(), torch.load(path, weights_only=True)
    for content in (b"", b"some text", whole[: len(whole) // 2]):
        path.write_bytes(content)
        with pytest.raises(evaluate.InputError, match="cut off"):
            evaluate.load_policy(path)
    for change, cause in (
        ({"scene_version": 0}, "scene_version"),
        ({"format_version": 99}, "format_version"),
        ({"spec": good["spec"] | {"cams": 2}}, "not a viewdistill policy"),
        ({"weights": {name: weight * torch.nan for name, weight in good["weights"].items()}}, "non-finite"),
        ({"args": RunsCode(tmp_path / "ran")}, "not a viewdistill policy"),
    ):
        torch.save(good | change, path)
        with pytest.raises(evaluate.InputError, match=cause):
            evaluate.load_policy(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_a_shipped_checkpoint_lifts(path):
    policy = evaluate.load_policy(path.stem)
    assert path.stem.startswith(f"{policy.spec.role}-{policy.spec.task}")
    trials = [evaluate.Trial(evaluate.TUNING_SEED, index, "fixed", stop_at_lift=True) for index in range(6)]
    assert sum(evaluate.play(path.stem, trial)[0] > 0 for trial in trials) >= 3


def test_the_checkpoints_stay_small():
    assert 0 < sum(path.stat().st_size for path in SHIPPED) < 40e6
