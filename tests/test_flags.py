"""A flag that is accepted changes the run, alone and beside the flags that it interacts with."""

import functools
import hashlib
import os
import pathlib
import sys

import pytest
import torch
from fakes.checkpoints import save_policy
from fakes.commands import ROOT
from fakes.training import parse, train_tiny

import distill_student
import teacher_sac

RECORDING = ROOT / "tests/released/recording.jsonl"
NOT_THE_METHOD = {
    *("run_dir", "resume", "threads", "cuda", "evals", "eval_episodes", "tensorboard", "track")
}
# Each base is tiny, yet long enough to lift, to end episodes and to wrap the smallest buffer.
BASE = {
    teacher_sac: "--cams 1 --total-timesteps 40 --episode-steps 20",
    distill_student: "--teacher-cams 1 --total-timesteps 50 --teacher-steps 36 --image-size 32",
}
# A second value for each flag. The first is the one that the base, or the default, gives it.
TEACHER_CHANGES = {
    "task": "--task mug",
    "seed": "--seed 2",
    "paper": "--paper",
    "joint_state": "--joint-state",
    "num_envs": "--num-envs 3",
    "cams": "--cams 2",
    "fusion": "--fusion cross-view",
    "random_view": "--random-view",
    "num_demos": "--num-demos 3",
    "demos": f"--demos {RECORDING}",
    "total_timesteps": "--total-timesteps 50",
    "buffer_size": "--buffer-size 100",
    "warmup_updates": "--warmup-updates 3",
    "train_frequency": "--train-frequency 3",
    "batch_size": "--batch-size 6",
    "learning_rate": "--learning-rate 1e-3",
    "width": "--width 6",
    "gamma": "--gamma 0.5",
    "episode_steps": "--episode-steps 18",
    "lifted_steps": "--lifted-steps 1",
    "n_step": "--n-step 2",
    "demo_share": "--demo-share 0.25",
    "twin_q": "--twin-q min",
    "soft_target": "--soft-target",
    "target_encoder": "--target-encoder",
    "bc_weight": "--bc-weight 100",
    "action_cost": "--action-cost 1",
    "random_actions": "--random-actions 0.9",
    "margin_weight": "--margin-weight 100",
    "imitation_until": "--imitation-until 0.3",
    "init": f"--init {ROOT / 'checkpoints/teacher-cube-1cam.pt'}",
    "wobble": "--wobble 0.3",
    "weight_decay": "--weight-decay 1",
}
STUDENT_CHANGES = {
    "task": "--task mug",
    "seed": "--seed 2",
    "paper": "--paper",
    "joint_state": "--joint-state",
    "num_envs": "--num-envs 3",
    "teacher_cams": "--teacher-cams 2",
    "teacher": "--teacher teacher-cube-2cam --teacher-cams None",
    "feat_loss": "--feat-loss sim",
    "feat_weight": "--feat-weight 5",
    "curriculum": "--curriculum none",
    "image_size": "--image-size 36",
    "domain_rand": "--domain-rand",
    "init": f"--init {ROOT / 'tests/released/checkpoint.pt'}",
    "total_timesteps": "--total-timesteps 60",
    "teacher_steps": "--teacher-steps 4",
    "buffer_size": "--buffer-size 100",
    "train_frequency": "--train-frequency 3",
    "batch_size": "--batch-size 6",
    "views_together": "--views-together 2",
    "learning_rate": "--learning-rate 1e-3",
    "width": "--width 6",
    "episode_steps": "--episode-steps 8",
    "lifted_steps": "--lifted-steps 1",
    "views": "--views 3",
    "carry_share": "--carry-share 0.5",
    "teacher_share": "--teacher-share 0.9",
    "azimuth_range": "--azimuth-range 90 100",
    "elevation_range": "--elevation-range 60 70",
    "distance_range": "--distance-range 0.5 0.6",
    "decay_from": "--decay-from 0.5",
    "handover": "--no-handover",
    "weight_decay": "--weight-decay 1",
    "layout": "--layout standard",
    "hold_share": "--hold-share 0.99",
    "approach_share": "--approach-share 0.25",
    "action_loss": "--action-loss mse",
    "augmentation": "--augmentation 1 0.1",
    "early_updates": "--no-early-updates",
}
CHANGES = {teacher_sac: TEACHER_CHANGES, distill_student: STUDENT_CHANGES}
UNDER_PAPER = {  # where the second value above is the paper's own
    "twin_q": "--twin-q mean",
    "soft_target": "--no-soft-target",
    "target_encoder": "--no-target-encoder",
    "early_updates": "--early-updates",
    "handover": "--handover",
    "layout": "--layout compact",
    "action_loss": "--action-loss smooth-l1",
}
NEEDS = {  # what a tiny run needs before a flag has anything to act on
    (teacher_sac, "fusion"): "--cams 2",
    (teacher_sac, "buffer_size"): "--total-timesteps 130 --train-frequency 12",
    (distill_student, "buffer_size"): "--total-timesteps 130 --train-frequency 12",
    (teacher_sac, "init"): "--width 32",
    (distill_student, "handover"): "--teacher-steps 4 --teacher-share 0.8",
    (distill_student, "init"): "--width 4",
}
REFUSED_UNDER_PAPER = {
    "imitation_until",
    "approach_share",
    "carry_share",
    "views_together",
    "hold_share",
}


@functools.cache
def fingerprint(trainer, flags):
    policy = train_tiny(trainer, *BASE[trainer].split(), *flags)
    weights = b"".join(weight.numpy().tobytes() for weight in policy.state_dict().values())
    return hashlib.sha256(weights).hexdigest()


def changes_the_weights(trainer, beside, change):
    beside = tuple(beside.split())
    return fingerprint(trainer, beside) != fingerprint(trainer, (*beside, *change.split()))


@pytest.mark.parametrize("trainer", CHANGES)
def test_every_method_flag_has_a_second_value_here(trainer):
    assert CHANGES[trainer].keys() == vars(trainer.Args()).keys() - NOT_THE_METHOD


@pytest.mark.parametrize(
    ("trainer", "paper", "name"),
    [
        pytest.param(trainer, paper, name, marks=[pytest.mark.slow] if paper else [])
        for trainer, changes in CHANGES.items()
        for paper in ("", "--paper")
        for name in changes
        if not (paper and name == "paper")
    ],
)
def test_a_flag_changes_the_weights(trainer, paper, name):
    beside = f"{paper} {NEEDS.get((trainer, name), '')}"
    change = CHANGES[trainer][name]
    if paper and name in REFUSED_UNDER_PAPER:
        with pytest.raises(trainer.InputError, match="has no effect"):
            parse(trainer, *beside.split(), *change.split())
    else:
        assert changes_the_weights(
            trainer, beside, UNDER_PAPER.get(name, change) if paper else change
        )


@pytest.mark.parametrize("one_buffer", ["--demo-share 0", "--paper"])
@pytest.mark.parametrize("change", ["--bc-weight 100", "--margin-weight 100"])
def test_imitation_acts_after_the_warm_up_when_demonstrations_share_the_buffer(one_buffer, change):
    assert changes_the_weights(teacher_sac, f"{one_buffer} --warmup-updates 0", change)


def test_num_demos_takes_the_first_of_a_recording():
    assert changes_the_weights(teacher_sac, f"--demos {RECORDING}", "--num-demos 1")
    with pytest.raises(teacher_sac.InputError, match=r"--num-demos is 3, but .* has 2"):
        train_tiny(teacher_sac, "--demos", RECORDING, "--num-demos", 3)


@pytest.mark.parametrize("paper", ["", "--paper"])
def test_the_three_curricula_differ_on_a_short_run(paper):
    short = (*paper.split(), "--episode-steps", "4", "--lifted-steps", "100", "--curriculum")
    kinds = ("linear", "adaptive", "none")
    assert len({fingerprint(distill_student, (*short, kind)) for kind in kinds}) == 3


@pytest.mark.parametrize(
    ("trainer", "flags", "cause"),
    [
        (teacher_sac, "--gamma 0 --n-step 2", "--n-step has no effect"),
        (teacher_sac, "--n-step 40", "--n-step has no effect"),
        (teacher_sac, "--lifted-steps 40", "--lifted-steps has no effect"),
        (teacher_sac, "--train-frequency 100", "--train-frequency has no effect"),
        (distill_student, "--feat-loss none --feat-weight 2", "--feat-weight has no effect"),
        (distill_student, "--feat-loss sim --feat-weight 0", "--feat-loss has no effect"),
        (distill_student, "--views 1 --carry-share 0.5", "--carry-share has no effect"),
        (distill_student, "--teacher-steps 60 --teacher-share 0.5", "--teacher-share has no"),
        (distill_student, "--teacher-steps 70", "--teacher-steps has no effect"),
        (distill_student, "--teacher-share 1 --no-handover", "--teacher-steps has no effect"),
        (distill_student, "--teacher-steps 0 --no-early-updates", "--early-updates has no"),
        (distill_student, "--paper --teacher-steps 58", "no update"),
        (distill_student, "--train-frequency 100", "no update"),
    ],
)
def test_a_flag_that_others_make_useless_is_refused(trainer, flags, cause):
    with pytest.raises(trainer.InputError, match=cause):
        parse(trainer, *flags.split())


@pytest.mark.parametrize(
    ("trainer", "flag"),
    [
        (teacher_sac, "--demos"),
        (teacher_sac, "--run-dir"),
        (distill_student, "--teacher"),
        (distill_student, "--init"),
    ],
)
def test_an_unset_shell_variable_is_not_taken_for_the_default(trainer, flag):
    with pytest.raises(trainer.InputError, match=f"{flag} is empty"):
        parse(trainer, flag, "")


@pytest.mark.parametrize("trainer", CHANGES)
def test_paper_turns_off_every_departure(trainer):
    lines = (ROOT / f"{trainer.__name__}.py").read_text().splitlines()
    described = [index for index, line in enumerate(lines) if '"""departure' in line]
    assert {lines[index - 1].split(":")[0].strip() for index in described} == trainer.PAPER.keys()
    ours, papers = trainer.parse_flags([]), trainer.parse_flags(["--paper"])
    for name, value in trainer.PAPER.items():
        assert getattr(papers, name) == value
        assert value != getattr(ours, name)


@pytest.mark.parametrize("trainer", CHANGES)
def test_flags_from_python_are_checked_too(trainer):
    with pytest.raises(trainer.InputError, match="--batch-size"):
        trainer.train(trainer.Args(batch_size=0))
    with pytest.raises(trainer.InputError, match="--paper has no effect"):
        trainer.train(trainer.Args(paper=True))


@pytest.mark.parametrize("trainer", CHANGES)
def test_parsing_has_no_side_effects(trainer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["script", "--not-a-flag"])
    random_state, threads = torch.get_rng_state(), torch.get_num_threads()
    assert trainer.parse_flags(["--seed", "7", "--threads", "5", "--run-dir", "x"]).seed == 7
    assert torch.equal(torch.get_rng_state(), random_state) and torch.get_num_threads() == threads
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("trainer", "flags", "steps"),
    [
        (teacher_sac, "", 8_000),
        (teacher_sac, "--cams 1", 28_000),
        (teacher_sac, "--task mug --total-timesteps 15000", 15_000),
        (distill_student, "", 30_000),
        (distill_student, "--paper", 66_000),
        (distill_student, "--task mug", 42_000),
    ],
)
def test_the_default_budget_follows_the_other_flags_unless_one_is_given(trainer, flags, steps):
    assert trainer.parse_flags(flags.split()).total_timesteps == steps


def test_paper_takes_nothing_from_the_mugs_recipe():
    cube, mug = (teacher_sac.parse_flags(["--paper", "--task", task]) for task in ("cube", "mug"))
    assert vars(mug) == vars(cube) | {"task": "mug"}


def test_demonstrations_that_overfill_the_shared_buffer_are_refused(tmp_path):
    flags = "--demo-share 0 --buffer-size 100 --num-demos 12 --episode-steps 30"
    with pytest.raises(teacher_sac.InputError, match="states; raise --buffer-size"):
        train_tiny(teacher_sac, *flags.split(), "--run-dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_announced_teacher_is_the_one_that_is_used(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "teacher-cube-1cam").mkdir()
    local = save_policy(tmp_path / "teacher-cube-1cam/policy.pt", role="teacher")
    for flags, announced, file in (
        ("--teacher-cams 1", "the shipped", ROOT / "checkpoints/teacher-cube-1cam.pt"),
        ("--teacher teacher-cube-1cam", "teacher-cube-1cam/policy.pt", local),
    ):
        folder = tmp_path / flags.split()[0].strip("-")
        train_tiny(distill_student, *flags.split(), "--run-dir", folder)
        assert capsys.readouterr().out.startswith(f"student of {announced}")
        assert (folder / "teacher-copy.pt").read_bytes() == file.read_bytes()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/takes.jsonl").write_bytes(RECORDING.read_bytes())
    save_policy(tmp_path / "home/teacher.pt", role="teacher")
    train_tiny(teacher_sac, "--run-dir=~/a", "--demos=~/takes.jsonl")
    train_tiny(distill_student, "--run-dir=~/b", "--teacher=~/teacher.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert len(list(tmp_path.glob("home/[ab]/args.json"))) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups")
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "200000 100000\n"}, (4, 1)),
        ({"cpu.cfs_quota_us": "150000\n", "cpu.cfs_period_us": "100000\n"}, (4, 1)),
        ({"cpu.max": "max 100000\n"}, (16, 8)),
        ({"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, (16, 8)),
    ],
)
def test_a_containers_quota_sets_the_workers_on_a_large_host(files, expected, monkeypatch):
    def read_text(path):
        if path.name not in files:
            raise FileNotFoundError(path)
        return files[path.name]

    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(pathlib.Path, "read_text", read_text)
    args = teacher_sac.Args()
    assert (args.num_envs, args.threads) == expected
