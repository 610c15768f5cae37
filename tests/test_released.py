"""Files that commit 2730640 wrote, in tests/released/, open whole. Never write them again."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from fakes.commands import ROOT, rows
from fakes.training import train_unscored

import distill_student
import evaluate
import teacher_sac

RELEASED = ROOT / "tests/released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())  # as that commit computed it
TRAINERS = {"teacher": teacher_sac, "student": distill_student}


def unpack(role, folder):
    with zipfile.ZipFile(RELEASED / f"{role}-run.zip") as archive:
        archive.extractall(folder)
    return folder


def resume(role, folder):
    trainer = TRAINERS[role]
    return train_unscored(trainer, trainer.parse_flags(["--resume", "--run-dir", str(folder)]))


def change(folder, flags=(), state=()):
    saved_flags = json.loads((folder / "args.json").read_text())
    (folder / "args.json").write_text(json.dumps(saved_flags | dict(flags)))
    torch.save(torch.load(folder / "state.pt") | dict(state), folder / "state.pt")


def test_a_checkpoint_acts_as_it_did():
    policy = evaluate.load_policy(RELEASED / "checkpoint.pt")
    action = policy.act(policy.reference_frame[None].numpy())
    np.testing.assert_allclose(action[0], EXPECTED["checkpoint_action"], atol=1e-4)


def test_a_recording_is_read_whole():
    lines = (RELEASED / "recording.jsonl").read_text().splitlines()
    takes = teacher_sac.read_takes(RELEASED / "recording.jsonl", "cube")
    assert takes == [json.loads(line) for line in lines] and len(takes) == 2


@pytest.mark.parametrize("role", TRAINERS)
def test_an_interrupted_run_is_restored_whole_and_finishes(role, tmp_path, monkeypatch):
    old = torch.load(unpack(role, tmp_path) / "state.pt")
    old_rows, restored = rows(tmp_path), {}
    restore = TRAINERS[role].Snapshot.restore

    def restore_and_keep(state, folder):
        restore(state, folder)
        torch.save(state.as_dict(), tmp_path / "restored")
        restored.update(torch.load(tmp_path / "restored"))

    monkeypatch.setattr(TRAINERS[role].Snapshot, "restore", restore_and_keep)
    resume(role, tmp_path)

    exactly = {"rtol": 0, "atol": 0}
    model = {name.removeprefix("student."): weight for name, weight in restored["model"].items()}
    torch.testing.assert_close(model, old["model"], **exactly)
    torch.testing.assert_close(restored["optimizer"], old["optimizer"], **exactly)
    torch.testing.assert_close(
        {k: restored["replay"][k] for k in old["replay"]}, old["replay"], **exactly
    )
    assert restored["progress"].items() >= old["counters"].items()
    recent = restored["progress"]["recent_returns"]
    assert np.mean(recent) == pytest.approx(old_rows[-1]["charts/episodic_return"])
    if role == "student":
        states = len(old["replay"]["fields.teacher_features"].unique(dim=0))
        assert len(restored["replay"]["fields.state_id"].unique()) in (states, states + 1)

    assert rows(tmp_path)[: len(old_rows)] == old_rows and rows(tmp_path)[-1]["step"] >= 240


@pytest.mark.parametrize(("name", "weight_sum"), EXPECTED["teacher_weight_sums"].items())
def test_every_teacher_that_was_shipped_is_still_there_for_its_students(name, weight_sum, tmp_path):
    args = distill_student.Args(run_dir=str(tmp_path))
    folder = distill_student.RunFolder(args, "student")
    spec = distill_student.find_version_1_teacher(args, folder, weight_sum).load().spec
    assert name == f"teacher-{spec.task}-{spec.cams}cam"


def test_a_student_finds_a_relative_teacher_from_another_folder(tmp_path):
    folder = unpack("student", tmp_path / "runs/student")
    teacher = torch.load(ROOT / "checkpoints/teacher-cube-1cam.pt")
    teacher["weights"]["actor.0.bias"] += 1
    torch.save(teacher, tmp_path / "mine.pt")
    weight_sum = sum(weight.double().sum().item() for weight in teacher["weights"].values())
    change(folder, {"teacher": "mine.pt"}, {"teacher_checksum": weight_sum})

    shutil.move(tmp_path / "mine.pt", tmp_path / "away.pt")
    with pytest.raises(ValueError, match="teacher's weights have changed"):
        resume("student", folder)
    shutil.move(tmp_path / "away.pt", tmp_path / "mine.pt")
    resume("student", folder)
    assert (folder / "teacher-copy.pt").read_bytes() == (tmp_path / "mine.pt").read_bytes()


def test_a_student_keeps_the_recipe_that_it_began_with(tmp_path):
    args = distill_student.parse_flags(["--resume", "--run-dir", str(unpack("student", tmp_path))])
    assert (args.layout, args.decay_from, args.action_loss) == ("standard", 0.5, "mse")
    assert (args.augmentation, args.handover, args.azimuth_range) == ((2, 0.1), False, (-60, 60))
    assert (args.weight_decay, args.approach_share, args.hold_share) == (0, 1, 0.15)


def test_a_teacher_keeps_all_of_its_recording(tmp_path):
    change(unpack("teacher", tmp_path), {"demos": "takes.jsonl", "num_demos": 1})
    assert teacher_sac.parse_flags(["--resume", "--run-dir", str(tmp_path)]).num_demos is None


def test_a_paper_run_keeps_the_recipe_that_it_began_with(tmp_path):
    change(unpack("teacher", tmp_path), {"paper": True, "n_step": 1})
    args = teacher_sac.parse_flags(["--resume", "--run-dir", str(tmp_path)])
    assert (args.twin_q, args.target_encoder) == ("mean", False)


@pytest.mark.parametrize("role", TRAINERS)
def test_a_save_from_a_later_version_is_refused(role, tmp_path):
    change(unpack(role, tmp_path), state={"format_version": 99})
    with pytest.raises(ValueError, match="format_version 99"):
        resume(role, tmp_path)
