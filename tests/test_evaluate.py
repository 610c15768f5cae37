"""evaluate.py through its command line, and the shipped checkpoints."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import tyro
from fakes.checkpoints import save_policy
from fakes.commands import ROOT, refusal, succeed
from PIL import Image

import evaluate

SHIPPED = sorted(ROOT.glob("checkpoints/*.pt"))
# Of 20 trials. The rest succeed in over 97%, and must lift 18 times.
LEAST_LIFTS = {"teacher-mug-1cam": 9, "student-cube-robust": 13, "student-mug-robust": 13}


def score(folder, *flags):
    succeed("evaluate.py", *flags, "--json", "new/score.json", cwd=folder)
    return json.loads((folder / "new/score.json").read_text())


def test_the_result_does_not_depend_on_the_workers(tmp_path):
    one, three = (
        score(
            tmp_path,
            "--checkpoint",
            "student-mug",
            "--episodes",
            3,
            "--seed",
            0,
            "--num-envs",
            workers,
        )
        for workers in (1, 3)
    )
    assert one == three and one["episodes"] == 3 and one["success_rate"] > 0


def test_a_trial_is_set_by_its_seed_and_index():
    trials = [
        evaluate.Trial(seed, index, "random", True, True)
        for seed, index in ((0, 0), (0, 1), (1, 0), (0, 0))
    ]
    films = [np.array(evaluate.play("student-cube", trial)[1]).tobytes() for trial in trials]
    assert len(set(films)) == 3 and films[0] == films[3]


@pytest.mark.slow
def test_the_video_is_a_grid_of_cameras(tmp_path):
    score(tmp_path, "--episodes", 5, "--seed", 0, "--capture-video")
    video = Image.open(tmp_path / "videos/student-cube.gif")
    assert video.size == (4 * 168, 2 * 168) and video.n_frames > 10


def test_failed_trials_are_filmed_alone_from_a_named_camera(tmp_path):
    idle = save_policy(tmp_path / "idle.pt", action=[0, 0.2, 0, 0, 1])
    result = score(
        tmp_path, "--checkpoint", idle, "--episodes", 2, "--camera", -30, 40, 1.0, "--failed-only"
    )
    assert (result["success_rate"], result["mean_return"], result["failed_trials"]) == (
        0,
        0,
        [0, 1],
    )
    assert Image.open(tmp_path / "videos/idle-failed.gif").size == (2 * 168, 168)


@pytest.mark.slow
def test_view_maps_show_the_student_working_where_a_one_camera_teacher_does_not(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluate, "MAP_COLUMNS", 5)  # the whole grid takes minutes
    monkeypatch.setattr(evaluate, "MAP_ROWS", 3)
    flags = "--view-map --episodes 1 --checkpoint teacher-cube-1cam student-cube --json map.json"
    evaluate.main(tyro.cli(evaluate.Args, args=flags.split()))
    result = json.loads((tmp_path / "map.json").read_text())
    teacher, student = map(np.array, result["maps"].values())
    assert (
        student.shape == (len(result["elevations"]), len(result["azimuths"]))
        and max(result["azimuths"]) > 60
    )
    assert student.mean() > teacher.mean() + 0.1
    assert Image.open(tmp_path / "videos/view_map.png").width > 800


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--episodes 0", "--episodes"),
        ("--camera 0 nan 1", "--camera"),
        ("--checkpoint student-cube student-mug", "cannot share trials"),
        ("--checkpoint student-cub", "student-cube"),
        ("--json .", "folder"),
        ("--view fixed --camera 0 30 1", "--view has no effect"),
        ("--video-trials 2", "--video-trials has no effect"),
        ("--script missing.py", "not a Python script"),
    ],
)
def test_bad_input_gets_one_line(flags, cause):
    assert cause in refusal("evaluate.py", *flags.split())


def test_no_output_replaces_a_checkpoint_a_recording_a_run_or_a_script(tmp_path):
    one_take = (ROOT / "tests/released/recording.jsonl").read_text().splitlines()[0]
    (tmp_path / "take.json").write_text(one_take)
    (tmp_path / "mine.py").write_text("print('an edit')")
    (tmp_path / "link.json").symlink_to(save_policy(tmp_path / "weights.json"))
    (tmp_path / "run").mkdir()
    (tmp_path / "run/args.json").write_text("{}")
    for name in (
        "take.json",
        "mine.py",
        "weights.json",
        "link.json",
        "run/args.json",
        "run/result.json",
    ):
        with pytest.raises(evaluate.InputError, match="name another file"):
            evaluate.check_output(tmp_path / name)

    policy = save_policy(tmp_path / "rollout.pt")
    filming = ("--checkpoint", policy, "--capture-video", "--out-dir", tmp_path / "run")
    assert "belongs to a run" in refusal("evaluate.py", *filming)
    assert "exists" in refusal("evaluate.py", "--checkpoint", policy, "--json", policy)
    evaluate.load_policy(policy)


def test_a_score_and_its_film_share_weights_when_the_file_is_replaced(tmp_path, monkeypatch):
    path = shutil.copy(ROOT / "checkpoints/student-cube.pt", tmp_path / "mine.pt")
    digest, score = evaluate.read_checkpoint(path).digest, evaluate.score
    trial = evaluate.Trial(0, 0, "random", stop_at_lift=True)
    assert evaluate.play(path, trial).total_reward > 0

    def replace_then_score(*inputs):
        save_policy(path, action=[0, 0.2, 0, 0, 1])
        return score(*inputs)

    monkeypatch.setattr(evaluate, "score", replace_then_score)
    outputs = {"json": tmp_path / "score.json", "out_dir": tmp_path, "capture_video": True}
    evaluate.main(evaluate.Args((str(path),), episodes=1, seed=0, **outputs))
    result = json.loads((tmp_path / "score.json").read_text())
    assert result["success_rate"] == 1 and result["sha256"] == {str(path): digest}
    assert Image.open(tmp_path / "mine.gif").n_frames < 40
    assert evaluate.play(path, trial).total_reward == 0  # a later call has the new weights

    evaluate.main(
        evaluate.Args((str(path),), episodes=1, seed=0, **outputs)
    )  # over its own results
    assert json.loads((tmp_path / "score.json").read_text())["success_rate"] == 0


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (torch.nn.ReLU, "no longer gives the stored action"),
        (torch.nn.PReLU, r"differ in encoder\.convolutions\.\d+\.weight;"),
    ],
)
def test_a_changed_network_refuses_an_intact_checkpoint(version, layer, cause, tmp_path):
    class LongerEncoder(evaluate.Encoder):
        def __init__(self, spec):
            super().__init__(spec)
            self.convolutions.append(layer())

    class LongerPolicy(evaluate.Policy):
        encoder_class = LongerEncoder

    path = ROOT / "tests/released/checkpoint.pt" if version == 1 else save_policy(tmp_path / "a.pt")
    with pytest.raises(evaluate.InputError, match=cause):
        evaluate.load_policy(path, LongerPolicy)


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
        ({"spec": good["spec"] | {"cams": 2}}, "differ in encoder.project.0.0.weight;"),
        ({"spec": good["spec"] | {"width": 10**6}}, "width"),
        ({"reference_output": good["reference_output"] + 0.01}, "stored action"),
        (
            {"weights": {name: weight * torch.nan for name, weight in good["weights"].items()}},
            "non-finite",
        ),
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
    view = "fixed" if policy.spec.role == "teacher" else "random"
    trials = [evaluate.Trial(evaluate.TUNING_SEED, i, view, stop_at_lift=True) for i in range(20)]
    lifts = sum(outcome.total_reward > 0 for outcome in evaluate.run_trials(policy, trials, 1))
    assert lifts >= LEAST_LIFTS.get(path.stem, 18)


def test_the_checkpoints_stay_small():
    assert 0 < sum(path.stat().st_size for path in SHIPPED) < 40e6
