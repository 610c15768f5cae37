"""What the two loops really do: their batches, who drives, the curriculum, and that they learn."""

import itertools
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from fakes.commands import rows
from fakes.training import parse, spy_on, train_tiny, train_unscored

import distill_student
import teacher_sac
from evaluate import TUNING_SEED, Trial, load_policy, run_trials


def lifts(policy, view, trials):
    trials = [Trial(TUNING_SEED, index, view, stop_at_lift=True) for index in range(trials)]
    return sum(outcome.total_reward > 0 for outcome in run_trials(policy, trials, workers=2))


@pytest.mark.slow
def test_a_short_run_teaches_the_teacher_to_lift(tmp_path):
    flags = "--cams 2 --width 16 --total-timesteps 1600 --train-frequency 4 --num-demos 50"
    machine = f"--num-envs 4 --threads 1 --evals 0 --no-cuda --run-dir {tmp_path}"
    policy = train_unscored(teacher_sac, teacher_sac.parse_flags(f"{flags} {machine}".split()))
    assert lifts(policy, "fixed", 20) >= 8  # an untrained one never does


def test_a_short_run_teaches_the_student_to_lift(tmp_path, monkeypatch):
    """Its camera stays near the front one, since the full range takes minutes to learn."""
    monkeypatch.setattr(distill_student, "next_spread", lambda *_, **__: 0.1)
    flags = (
        "--total-timesteps 2400 --episode-steps 20 --train-frequency 2 --batch-size 24 --views 2"
    )
    machine = f"--teacher-cams 1 --num-envs 4 --threads 1 --evals 0 --no-cuda --run-dir {tmp_path}"
    args = distill_student.parse_flags(f"{flags} {machine}".split())
    assert lifts(train_unscored(distill_student, args), "fixed", 20) >= 8


@pytest.mark.parametrize(("share", "demonstrated"), [(0.25, 2), (0.5, 4)])
def test_demonstrations_fill_their_share_of_a_batch_and_their_imitation_fades(
    share, demonstrated, monkeypatch
):
    batches, takes = [], []
    spy_on(monkeypatch, teacher_sac.SAC, "update", lambda _, __, batch: batches.append(batch))
    spy_on(monkeypatch, teacher_sac, "store_takes", lambda stored, *_: takes.extend(stored))
    flags = "--cams 1 --total-timesteps 80 --train-frequency 8 --imitation-until 0.5"
    train_tiny(teacher_sac, *flags.split(), "--demo-share", share)

    shown = {tuple(np.float32(action)) for take in takes for action in take["actions"]}
    from_takes = [[tuple(row) in shown for row in batch["action"].numpy()] for batch in batches]
    assert list(map(sum, from_takes)) == [8] * 2 + [demonstrated] * 9  # the warm-up, then the rest
    fades = [1, 1, 0.8, 0.6, 0.4, 0.2, 0, 0, 0, 0, 0]
    for batch, marks, fade in zip(batches, from_takes, fades, strict=True):
        assert batch["imitation"].tolist() == pytest.approx(fade * np.array(marks), abs=0.03)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_stored_demonstration_shows_what_playing_it_shows(workers):
    args = parse(teacher_sac, "--cams", 2, "--random-view", "--num-demos", 4, "--num-envs", workers)
    takes = teacher_sac.scripted_takes(args)
    buffer = mock.Mock()
    teacher_sac.store_takes(takes, args, buffer)

    cameras = teacher_sac.front_cameras(args, len(takes))
    assert len({camera.azimuth for camera in cameras}) == len(takes)
    played = []
    for take, camera in zip(takes, cameras, strict=True):
        with teacher_sac.LiftEnv(cams=2, view=camera) as env:
            played.append(env.reset(seed=take["seed"])[0]["images"])
            played += [env.step(action)[0]["images"] for action in take["actions"]]
    stored = np.concatenate([call.args[0] for call in buffer.add.call_args_list])
    assert np.array_equal(stored, np.stack(played))


@pytest.mark.parametrize(
    ("trainer", "flags"), [(teacher_sac, []), (distill_student, ["--decay-from=0.5"])]
)
def test_the_learning_rate_holds_for_half_the_run_then_falls_to_zero(trainer, flags, monkeypatch):
    rates = []
    spy_on(monkeypatch, trainer.Muon, "step", lambda muon: rates.append(muon.learning_rate.item()))
    train_tiny(
        trainer, "--total-timesteps", 80, "--train-frequency", 10, "--learning-rate", 0.01, *flags
    )
    assert rates[-7:] == pytest.approx([0.01] * 4 + [0.0075, 0.005, 0.0025], abs=3e-4)


def test_the_students_rate_rises_quickly_and_then_falls_steadily(monkeypatch):
    rates, muon = [], distill_student.Muon
    spy_on(monkeypatch, muon, "step", lambda muon: rates.append(muon.learning_rate.item()))
    flags = (
        "--total-timesteps 100 --train-frequency 2 --learning-rate 0.01 --views 1 --decay-from 0.03"
    )
    train_tiny(distill_student, *flags.split())
    assert rates[0] == pytest.approx(0.01 * 2 / 3)
    assert rates[1:] == pytest.approx([0.01 * left / 97 for left in range(96, 0, -2)], abs=2e-4)


@pytest.mark.parametrize(
    ("flags", "first_half", "second_half"),
    [
        ("--teacher-share 0", 0, 0),
        ("--teacher-share 0.3 --no-handover", 0.3, 0.3),
        ("--teacher-share 1", 0.72, 0.24),
    ],
)
def test_the_teacher_drives_at_first_and_then_for_its_share(
    flags, first_half, second_half, monkeypatch
):
    sent, wanted = [], {"teacher": [], "student": []}
    forward = distill_student.Policy.forward

    def noting_forward(policy, *inputs):
        action, features = forward(policy, *inputs)
        if not torch.is_grad_enabled():
            wanted[policy.spec.role].append(action.numpy())
        return action, features

    def note_sent(envs, actions):
        sent.append([(actions == wanted[role][-1]).all(axis=1) for role in wanted])

    monkeypatch.setattr(distill_student.Policy, "forward", noting_forward)
    spy_on(monkeypatch, gym.vector.AsyncVectorEnv, "step_async", note_sent)
    flags += " --total-timesteps 420 --teacher-steps 20 --views 1 --train-frequency 50"
    train_tiny(distill_student, *flags.split(), "--teacher-cams", 1)

    by_teacher, by_student = np.moveaxis(sent, 1, 0)  # each (rounds, envs)
    assert (by_teacher != by_student).all() and by_teacher[:10].all()
    for half, share in zip(
        np.array_split(by_teacher[10:], 2), (first_half, second_half), strict=True
    ):
        assert half.mean() == pytest.approx(share, abs=share / 3)


@pytest.mark.parametrize(("handover", "lengths"), [(True, [24, 42, 60]), (False, [60, 60, 60])])
def test_episodes_grow_to_their_full_length(handover, lengths):
    args = distill_student.Args(handover=handover)
    teacher = load_policy("teacher-cube-1cam").spec
    with distill_student.StudentEnv(args, teacher, distill_student.Progress(100)) as env:
        for fraction, length in zip((0, 0.5, 1), lengths, strict=True):
            env.enter_stage(1, fraction)
            assert env.max_steps == length


@pytest.mark.parametrize(("flag", "first"), [("--early-updates", 6), ("--no-early-updates", 26)])
def test_updates_wait_for_the_end_of_line_9_only_in_the_papers_order(flag, first, tmp_path):
    train_tiny(
        distill_student, "--teacher-steps", 20, "--train-frequency", 5, flag, "--run-dir", tmp_path
    )
    assert next(row["step"] for row in rows(tmp_path) if "losses/loss" in row) == first + 2


@pytest.mark.parametrize(
    ("curriculum", "stages"),
    [("linear", [1 / 3, 2 / 3, 1]), ("adaptive", [1 / 3]), ("none", [1])],
)
def test_the_curriculum_reaches_the_envs(curriculum, stages, tmp_path, monkeypatch):
    """These episodes are too short to lift, so the adaptive curriculum never widens."""
    log = tmp_path / "cameras.txt"

    def note(env, camera):  # this runs in the workers
        with log.open("a") as file:
            print(env.spread, camera.azimuth, file=file)

    spy_on(monkeypatch, distill_student.StudentEnv, "student_frame", note)
    flags = "--total-timesteps 180 --episode-steps 3 --no-handover --image-size 32 --teacher-cams 1"
    train_tiny(distill_student, *flags.split(), "--curriculum", curriculum)

    spreads, azimuths = np.loadtxt(log).T
    assert np.unique(spreads) == pytest.approx(stages)
    assert (spreads[len(spreads) // 3 :] == spreads.max()).all()
    for spread in np.unique(spreads):
        assert 0.85 * 60 * spread < abs(azimuths[spreads == spread]).max() <= 60 * spread


def test_stored_views_carry_the_teachers_labels_for_their_own_state(monkeypatch):
    """With the camera's range at zero, a view is the frame that a one-camera teacher labelled."""
    stored = []

    class Recording(distill_student.ReplayBuffer):
        def add(self, images, **labels):
            stored.append({"images": images, **labels})
            super().add(images, **labels)

    monkeypatch.setattr(distill_student, "next_spread", lambda *_, **__: 0.0)
    monkeypatch.setattr(distill_student, "ReplayBuffer", Recording)
    flags = "--teacher-cams 1 --teacher-steps 40 --episode-steps 16 --no-handover --views 3"
    train_tiny(distill_student, *flags.split())

    added = {name: np.concatenate([row[name] for row in stored]) for name in stored[0]}
    action, features = load_policy("teacher-cube-1cam")(torch.from_numpy(added["images"]))
    assert len(np.unique(added["teacher_features"], axis=0)) > 50
    assert len({len(row["images"]) for row in stored}) > 1  # a carried state has fewer views
    np.testing.assert_allclose(added["teacher_action"], action, atol=1e-3)
    np.testing.assert_allclose(added["teacher_features"], features, atol=1e-3)


def test_a_batch_says_which_of_its_rows_show_the_same_state(monkeypatch):
    batches = []
    spy_on(monkeypatch, distill_student.Distillation, "forward", lambda _, b: batches.append(b))
    train_tiny(distill_student, "--views-together", 2)

    paired = []
    for batch in batches:
        state_id, features = batch["state_id"][:, 0], batch["teacher_features"]
        for first, second in itertools.combinations(range(len(state_id)), 2):
            same_labels = torch.equal(features[first], features[second])
            assert (state_id[first] == state_id[second]) == same_labels
        paired += (state_id[::2] == state_id[1::2]).tolist()
    assert np.mean(paired) > 0.6
