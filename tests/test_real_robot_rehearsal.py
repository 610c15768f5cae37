"""The rehearsal: real_robot.py's control loop over an arm, a camera and a clock that PyBullet backs."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import rehearsal
from fakes.checkpoints import save_policy

import evaluate
import real_robot
from teacher_sac import scripted_action


@pytest.mark.parametrize("task", ["cube", "mug"])
def test_the_demonstrator_lifts_through_the_control_loop(task):
    scene = rehearsal.set_scene(task, seed=0, index=0)
    lab, frames, log = rehearsal.StockLab(scene), [], []
    lab.frame = lambda: frames.append(lab.ticks) or np.zeros((48, 64, 3), np.uint8)
    spec = SimpleNamespace(image_size=8)
    demonstrator = SimpleNamespace(spec=spec, act=lambda *_: [scripted_action(scene)])
    real_robot.run_trial(
        demonstrator, real_robot.Rig(lab, lab, lab), 100, log, until=scene.is_lifted
    )

    assert scene.is_lifted()
    pauses = [step.hand_seconds for step in log if step.hand_seconds]
    assert pauses and pauses == pytest.approx([1.0] * len(pauses), abs=0.021)
    assert len(frames) == len(log), "no frame is rendered while the hand moves"
    assert lab.ticks == len(log) + 10 * len(pauses)


def test_the_arm_covers_half_of_a_step():
    scene = rehearsal.set_scene("cube", seed=0, index=0)
    lab, before, step = (
        rehearsal.StockLab(scene),
        scene.hand_pose(),
        np.array([0.03, -0.03, 0.03, 0.2]),
    )
    lab.move(before + step)
    lab.sleep(0.1)
    assert lab.goal == pytest.approx(before + step / 2)
    assert (scene.hand_pose() - before) / step == pytest.approx(
        [0.45] * 4, abs=0.1
    )  # the motors lag too
    real_robot.Rig(lab, lab, lab).home()
    assert scene.hand_pose() == pytest.approx(before)


def test_the_object_rests_where_the_evaluation_trial_puts_it():
    scene = rehearsal.set_scene("cube", seed=1000, index=7)
    rehearsal.StockLab(scene).sleep(0.5)
    with evaluate.LiftEnv("cube", cams=1) as env:
        env.reset(seed=evaluate.Trial(1000, 7, "fixed").env_seed)
        assert scene.object_pose() == pytest.approx(env.object_pose(), abs=1e-3)


def test_every_trial_has_the_weights_that_were_read_at_the_start(tmp_path, monkeypatch):
    student = save_policy(tmp_path / "student.pt")
    digest = evaluate.read_checkpoint(student).digest
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(rehearsal, "save_picture", lambda *_: student.write_text("replaced"))
    outputs = {"json": Path("~/result.json"), "picture": tmp_path / "frames.png"}
    rehearsal.main(rehearsal.Args((str(student),), trials=1, steps=1, workers=1, **outputs))
    result = json.loads((tmp_path / "result.json").read_text())["checkpoints"][str(student)]
    assert result["sha256"] == digest and len(result["trials"]) == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"json": Path("student.pt")}, "is not an earlier result"),
        ({"picture": Path("placement-1-view-1.png")}, "belongs to a run"),
        ({"json": Path("a.png"), "picture": Path("a.png")}, "the same file"),
        ({"trials": 0, "picture": Path("a.png"), "json": Path("a.json")}, "--json has no effect"),
        ({"checkpoint": ("student.pt", "./student.pt")}, "the same weights twice"),
    ],
)
def test_flags_that_would_destroy_work_or_do_nothing(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    save_policy(tmp_path / "student.pt")
    (tmp_path / "placement-1-view-1.png").write_text("a real run's picture")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises((evaluate.InputError, real_robot.InputError), match=message):
        rehearsal.main(rehearsal.Args(**{"checkpoint": ("student.pt",)} | flags))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_command_line(tmp_path):
    student = str(save_policy(tmp_path / "student.pt", joint_state=True))
    flags = ["--checkpoint", student, "--trials", "1", "--steps", "1", "--workers", "2"]
    flags += ["--json", tmp_path / "result.json", "--picture", tmp_path / "views.png"]
    done = subprocess.run(
        [sys.executable, rehearsal.__file__, *flags], capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert "in simulation" in done.stdout and done.stdout.count("0% (0/1)") == 4
    result = json.loads((tmp_path / "result.json").read_text())["checkpoints"][student]
    assert result["trials"] == [{"index": index, "lifted": False, "steps": 1} for index in range(4)]
    assert len(result["placements"]) == 4 and result["success_rate"] == 0
    assert (tmp_path / "views.png").read_bytes().startswith(b"\x89PNG")
