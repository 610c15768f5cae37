"""Both trainers through their command lines: every experiment's flags, the run folder, and bad input."""

import itertools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from fakes.commands import ROOT, SMALLEST, checkpoint, refusal, rows, run, same_weights, succeed
from fakes.training import spy_on, train_tiny
from PIL import Image

import distill_student
import teacher_sac
from evaluate import load_policy

TEACHER, STUDENT = "teacher_sac.py", "distill_student.py"
TRAINERS = {TEACHER: teacher_sac, STUDENT: distill_student}
both_trainers = pytest.mark.parametrize("script", [TEACHER, STUDENT])


@both_trainers
def test_a_default_run_fills_its_folder_and_a_copy_of_the_script_repeats_it(script, tmp_path):
    output = succeed(script, cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    files = {"args.json", "metrics.jsonl", "policy.pt", "curve.png", "rollout.gif", "result.json"}
    files |= {"teacher-copy.pt"} if script == STUDENT else set()
    assert {file.name for file in folder.iterdir()} == files
    assert all(word in output for word in ("on cpu", "GB", "the paper", "curve.png", "rollout.gif"))
    assert script == TEACHER or "the shipped teacher-cube-3cam" in output
    result = json.loads((folder / "result.json").read_text())
    assert all(
        {"success_rate", "mean_return", "episodes"} <= result[view].keys()
        for view in ("fixed", "random")
    )
    last = rows(folder)[-1]
    assert (
        last["step"] >= 60
        and {"seconds", "cpu_seconds", "eval/success_rate", "charts/SPS"} <= last.keys()
    )
    assert Image.open(folder / "rollout.gif").n_frames > 1
    assert "finished run" in refusal(script, "--run-dir", folder)

    alone = shutil.copy(
        ROOT / script, tmp_path
    )  # it finds the checkpoints in the installed package
    subprocess.run(
        [sys.executable, alone, *SMALLEST[script], "--run-dir", "again"], cwd=tmp_path, check=True
    )
    assert same_weights(folder, tmp_path / "again")
    frozen = train_tiny(TRAINERS[script], "--learning-rate", 0)
    assert not torch.equal(frozen.actor[0].weight, load_policy(folder).actor[0].weight)


@pytest.mark.parametrize(
    ("script", "flags", "spec"),
    [
        (
            TEACHER,
            "--task mug --cams 2 --fusion cross-view",
            {"task": "mug", "cams": 2, "fusion": "cross-view"},
        ),
        (TEACHER, "--cams 1 --random-view --paper", {"cams": 1}),
        (TEACHER, "--cams 1 --wobble 0.3 --margin-weight 1", {"cams": 1}),
        (
            STUDENT,
            "--task mug --teacher-cams 2 --feat-loss sim --curriculum none",
            {"task": "mug", "cams": 1},
        ),
        (
            STUDENT,
            "--teacher-cams 1 --feat-loss none --curriculum adaptive --image-size 128",
            {"image_size": 128},
        ),
        (STUDENT, "--domain-rand --joint-state --image-size 64", {"joint_state": True}),
    ],
)
def test_each_experiment_trains(script, flags, spec, tmp_path):
    succeed(script, *flags.split(), "--evals", 0, "--run-dir", tmp_path)
    assert checkpoint(tmp_path)["spec"].items() >= spec.items()
    tag = "losses/qf_loss" if script == TEACHER else "losses/distill_loss"
    losses = [row[tag] for row in rows(tmp_path) if tag in row]
    assert (
        len(set(losses)) > 5 and min(losses) > 0
    )  # each update met a new batch and had work to do


def test_a_student_without_joints_learns_from_a_teacher_with_them_as_in_the_paper(tmp_path):
    teacher = ("--cams", 2, "--joint-state", "--width", 12, "--evals", 0)
    succeed(TEACHER, *teacher, "--run-dir", tmp_path / "teacher")
    succeed(
        STUDENT,
        "--teacher",
        tmp_path / "teacher",
        "--paper",
        "--width",
        "None",
        "--run-dir",
        tmp_path / "student",
    )
    saved = checkpoint(tmp_path / "student")
    assert saved["args"].items() >= (distill_student.PAPER | {"augmentation": [4, 0.2]}).items()
    assert (saved["spec"]["width"], saved["spec"]["joint_state"]) == (12, False)


def test_init_starts_from_an_earlier_student_and_takes_its_shape(tmp_path):
    assert "width 64" in refusal(STUDENT, "--init", "student-cube", cwd=tmp_path)
    args = distill_student.parse_flags(["--init", "student-cube-robust"])
    assert (args.layout, args.width) == ("standard", 96)
    succeed(
        STUDENT,
        "--init",
        "student-cube",
        "--width",
        64,
        "--learning-rate",
        0,
        "--run-dir",
        tmp_path,
    )
    assert all(
        map(
            torch.equal,
            load_policy(tmp_path).parameters(),
            load_policy("student-cube").parameters(),
            strict=False,
        )
    )


def test_a_teacher_from_init_stays_as_it_is_until_its_new_critics_have_caught_up(monkeypatch):
    earlier = load_policy("teacher-mug-1cam").actor[0].weight
    unchanged = []
    spy_on(
        monkeypatch,
        teacher_sac.SAC,
        "update",
        lambda sac, *_: unchanged.append(torch.equal(sac.policy.actor[0].weight, earlier)),
    )
    policy = train_tiny(teacher_sac, "--init", "teacher-mug-1cam", "--width", 32)
    assert (policy.spec.task, policy.spec.cams) == ("mug", 1)
    assert unchanged[:4] == [True] * 4 and not unchanged[-1]
    with pytest.raises(teacher_sac.InputError, match="--init has role student"):
        train_tiny(teacher_sac, "--init", "student-cube", "--width", 64)


@pytest.mark.parametrize(
    ("script", "flags", "cause"),
    [
        (TEACHER, "--fusion cross-view", "--cams 2"),
        (TEACHER, "--gamma nan", "--gamma"),
        (TEACHER, "--buffer-size 90000000", "GB"),
        (TEACHER, "--demos missing.jsonl", "missing.jsonl"),
        (TEACHER, "--resume", "--run-dir"),
        (TEACHER, "--episode-steps 7", "none of the 2 scripted demonstrations lifts"),
        (STUDENT, "--total-timesteps 0", "--total-timesteps"),
        (STUDENT, "--views 64 --buffer-size 100", "--buffer-size"),
        (STUDENT, "--teacher missing.pt", "missing.pt"),
        (STUDENT, "--teacher student-cube", "not a teacher"),
        (STUDENT, "--teacher teacher-mug-3cam", "--task is cube"),
        (STUDENT, "--teacher teacher-cube-2cam --teacher-cams 3", "2 cameras"),
    ],
)
def test_bad_input_gets_one_line_and_no_run_folder(script, flags, cause, tmp_path):
    assert cause in refusal(script, *flags.split(), cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_unknown_choice_is_named():
    result = run(STUDENT, "--feat-loss", "l1")
    assert (
        result.returncode == 2
        and "--feat-loss" in result.stderr
        and "Traceback" not in result.stderr
    )


def test_track_logs_cleanrls_tags_and_mirrors_them(tmp_path):
    pytest.importorskip("wandb")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    succeed(TEACHER, "--track", "--cams", 1, "--evals", 0, "--run-dir", "run", cwd=tmp_path)
    events = EventAccumulator(str(tmp_path / "run")).Reload()
    assert {"charts/SPS", "charts/episodic_return", "losses/qf1_loss", "losses/alpha"} <= set(
        events.Tags()["scalars"]
    )
    (mirror,) = tmp_path.glob("**/offline-run-*/*.wandb")
    assert b"losses/qf1_loss" in mirror.read_bytes()


@pytest.mark.parametrize("wobble", [0, 0.3])
def test_wobble_is_the_spread_of_a_move_in_steps(wobble):
    env, moves = teacher_sac.TeacherEnv(teacher_sac.Args(cams=1, wobble=wobble)), []
    for seed in range(60):
        env.reset(seed=seed)
        start = env.hand_pose()
        env.step(np.array([0, 0, 0, 0, 1]))
        moves.append((env.hand_pose() - start) / teacher_sac.ACTION_SCALE)
    assert np.sqrt(np.square(moves).mean(0)) == pytest.approx([wobble] * 3 + [0], abs=0.06)


@pytest.mark.slow
def test_a_teachers_own_lifts_train_the_next_teacher(tmp_path):
    record = (
        "tools/record_policy.py",
        "--takes",
        2,
        "--out",
        tmp_path / "lifts.jsonl",
        "--checkpoint",
    )
    assert "not a teacher" in refusal(*record, "student-mug")
    succeed(*record, "teacher-mug-2cam")
    assert [
        max(take["rewards"]) for take in teacher_sac.read_takes(tmp_path / "lifts.jsonl", "mug")
    ] == [100, 100]
    assert "exists" in refusal(*record, "teacher-mug-2cam")
    output = succeed(
        TEACHER,
        "--task",
        "mug",
        "--demos",
        tmp_path / "lifts.jsonl",
        "--run-dir",
        tmp_path / "run",
    )
    assert "from 2 demonstrations" in output


def student_env(kind, **flags):
    return kind(
        distill_student.Args(**flags),
        load_policy("teacher-cube-3cam").spec,
        distill_student.Progress(1, spread=1.0),
    )


def test_the_student_acts_from_one_camera_an_episode():
    env = student_env(distill_student.StudentEnv)
    env.reset(seed=0)
    camera = env.student_camera
    env.step(np.zeros(5))
    assert env.student_camera == camera
    env.reset()
    assert env.student_camera != camera


def test_fewer_views_are_drawn_on_the_way_down_and_once_the_object_is_off_the_table():
    env = student_env(distill_student.StudentEnv, views=6, approach_share=0.5)
    obs, drawn, reward = env.reset(seed=0)[0], [], 0
    while not reward:
        drawn.append(int(obs["rendered"].sum()))
        assert obs["views"].any(axis=(1, 2, 3, 4)).tolist() == obs["rendered"].tolist()
        obs, reward, *_ = env.step(teacher_sac.scripted_action(env))
    assert [count for count, _ in itertools.groupby(drawn)] == [3, 6, 2]


@pytest.mark.parametrize("has_numpy", [True, False])
def test_a_trainer_says_when_pybullet_is_the_slow_build(has_numpy, monkeypatch, capsys):
    monkeypatch.setattr(teacher_sac.pybullet, "isNumpyEnabled", lambda: has_numpy)
    train_tiny(teacher_sac, "--cams", "1", "--total-timesteps", "8")
    assert ("compiled without NumPy" in capsys.readouterr().out) != has_numpy
