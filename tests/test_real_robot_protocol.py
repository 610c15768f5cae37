"""real_robot.py from its flags to its table, with a scripted operator."""

import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from fakes import lab
from fakes.checkpoints import save_policy
from fakes.lab import CLOSE, operator, patient_process  # noqa: F401
from matplotlib.backends.backend_agg import FigureCanvasAgg

import real_robot
from real_robot import Args, Fault, InputError

SHOW_FRAMES = real_robot.show_frames
DRY_RUN = {"move": False, "trials": Args.trials, "placements": Args.placements}
SHUTDOWN = ["stop", "close the camera", "close the bridge"]


@pytest.fixture
def arm(monkeypatch):
    clock = lab.Clock()
    arm = lab.Arm(clock)
    arm.camera = lab.Camera(clock, arm.calls)
    arm.table = 0.0  # where the operator finds it

    def connect(args):
        if args.move and not list(args.run_dir.glob("args-*.json")):
            arm.rest_on_table(arm.table)
        return arm

    monkeypatch.setattr(real_robot, "connect_arm", connect)
    monkeypatch.setattr(real_robot, "RealSense", lambda *_: arm.camera)
    monkeypatch.setattr(
        real_robot, "show_frames", lambda policy, rig, path: path.touch()
    )  # drawing is slow
    return arm


@pytest.fixture
def args(tmp_path):
    student = str(save_policy(tmp_path / "student.pt", action=[0, 0, 1, 0, CLOSE]))
    return Args(
        student, host="fake", move=True, trials=2, placements=2, steps=3, run_dir=tmp_path / "run"
    )


def saved(args):
    return [json.loads(path.read_text()) for path in sorted(args.run_dir.glob("trial-*.json"))]


def table(text):
    rows = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("|")]
    return {row[0].strip(): [cell.strip() for cell in row[1:]] for row in rows[2:]}


@pytest.mark.parametrize("joint_state", [False, True])
def test_a_dry_run_is_the_default_and_commands_nothing(
    arm, monkeypatch, tmp_path, capsys, joint_state
):
    student = save_policy(
        tmp_path / "student.pt", joint_state=joint_state, action=[0, 0, 1, 0, CLOSE]
    )
    monkeypatch.chdir(tmp_path)
    operator(monkeypatch)
    real_robot.main(Args(str(student), host="fake", steps=3), arm.clock)

    assert arm.calls == ["close the camera", "close the bridge"]
    out = capsys.readouterr().out
    assert (
        out.count("would move to x 0.500  y +0.000  z 0.250") == 3 and "would close the hand" in out
    )
    (folder,) = (tmp_path / "runs").iterdir()
    assert (
        len(np.load(folder / "trial-001.npz")["action"]) == 3
        and real_robot.read_verdicts(folder) == []
    )


def test_the_protocol_fills_the_table(arm, args, monkeypatch, capsys):
    operator(monkeypatch, ["y", "what?", "", "N", "r", "y", "y"])
    real_robot.main(args, arm.clock)

    assert [(row["placement"], row["lifted"]) for row in saved(args)] == [
        (1, True),
        (1, False),
        (2, None),
        (2, True),
        (2, True),
    ]
    assert table(capsys.readouterr().out) == {
        "1": ["50% (1/2)"],
        "2": ["100% (2/2), 1 not judged"],
        "all": ["75% (3/4), 1 not judged"],
    }
    assert len(list(args.run_dir.glob("placement-*.png"))) == 2
    trial = np.load(args.run_dir / "trial-001.npz")
    shapes = {
        "image": (3, 84, 84, 3),
        "joints": (3, 7),
        "pose": (3, 4),
        "action": (3, 5),
        "target": (3, 4),
    }
    shapes |= dict.fromkeys(("seconds", "latency", "hand_seconds"), (3,))
    assert {name: trial[name].shape for name in trial} == shapes
    assert trial["target"][:, 2] == pytest.approx([0.25, 0.265, 0.28], abs=1e-4)


def test_every_motion_follows_its_own_confirmation(arm, args, monkeypatch):
    operator(monkeypatch, "yyyy", arm.calls)
    real_robot.main(args, arm.clock)
    warnings = {"open": "The hand will open", "home": "The arm will move", "start": "stop button"}
    for command, warning in warnings.items():
        before = [arm.calls[index - 1] for index, call in enumerate(arm.calls) if call == command]
        assert len(before) == 4 + (command == "home")  # the first is from the table
        assert all(warning in prompt for prompt in before)


def test_with_no_operator_nothing_moves(arm, args, monkeypatch):
    def end_of_input(prompt):
        raise EOFError

    monkeypatch.setattr("builtins.input", end_of_input)
    with pytest.raises(Fault, match="run this in a terminal"):
        real_robot.main(args, arm.clock)
    assert arm.calls == []


def test_the_table_is_measured_once_for_a_folder_and_raises_the_floor(
    arm, args, monkeypatch, tmp_path
):
    arm.table = 0.003
    down = str(save_policy(tmp_path / "down.pt", action=[0, 0, -1, 0, CLOSE]))
    for placements, asked in ((1, 1), (2, 0)):
        arm.targets.clear()
        prompts = operator(monkeypatch, "y")
        real_robot.main(
            replace(args, checkpoint=down, trials=1, placements=placements, steps=20), arm.clock
        )
        assert sum("onto the table" in prompt for prompt in prompts) == asked
        assert min(z for _, _, z, _ in arm.targets) == pytest.approx(0.015)
    assert arm.calls[:3] == ["home", "stop", "open"], "the fingers leave the table before they open"

    with pytest.raises(Fault, match="guide the fingers onto the table"):
        real_robot.main(replace(args, host="another robot", placements=3), arm.clock)


@pytest.mark.parametrize(
    ("height", "tilt", "message"),
    [
        (0.005, 0, r"\+5\.0 mm from the level.*take off any mat"),
        (-0.01, 0, r"-10\.0 mm from the level"),
        (0.2, 0, r"\+200\.0 mm.*guide the fingers onto the table"),
        (0, 0.1, r"tilted by 5\.7 degrees"),
    ],
    ids=["a mat", "a low table", "not guided", "tilted"],
)
def test_nothing_moves_without_a_level_table(arm, args, monkeypatch, height, tilt, message):
    arm.table, arm.tilt = height, tilt
    operator(monkeypatch)
    with pytest.raises(Fault, match=message):
        real_robot.main(args, arm.clock)
    assert arm.calls == SHUTDOWN and not args.run_dir.exists()


def stale_frame(arm):
    arm.camera.dies_at = 0


def bug(arm):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("inject", "error", "cause"),
    [
        (stale_frame, Fault, "no new camera frame"),
        (lambda arm: setattr(arm, "frozen", True), Fault, "a reflex"),
        (lambda arm: setattr(arm, "error", Fault("the link is lost")), Fault, "the link is lost"),
        (lambda arm: setattr(arm, "tilt", 0.5), Fault, "has tilted"),
        (lambda arm: setattr(arm, "joints", np.full(7, np.nan)), Fault, "not finite"),
        (lambda arm: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, "SIGINT"),
        (lambda arm: signal.raise_signal(signal.SIGTERM), KeyboardInterrupt, "SIGTERM"),
        (lambda arm: signal.raise_signal(signal.SIGHUP), KeyboardInterrupt, "SIGHUP"),
        (lambda arm: signal.raise_signal(signal.SIGQUIT), KeyboardInterrupt, "SIGQUIT"),
        (lambda arm: signal.raise_signal(signal.SIGTSTP), KeyboardInterrupt, "SIGTSTP"),
        (bug, ZeroDivisionError, "ZeroDivisionError"),
    ],
)
def test_a_fault_stops_the_arm_first_and_loses_no_trial(
    arm, args, monkeypatch, capsys, inject, error, cause
):
    def move(pose):
        if arm.calls.count("start") == 2 and arm.calls[-3:] == ["grasp", "move", "move"]:
            inject(arm)
        return lab.Arm.move(arm, pose)

    arm.move = move
    operator(monkeypatch, "y")
    with pytest.raises(error):
        real_robot.main(replace(args, steps=10), arm.clock)

    finished, cut_short = saved(args)
    assert finished["lifted"] is True and finished["steps"] == 10
    assert cut_short["lifted"] is None and cause in cut_short["stopped"]
    assert len(np.load(args.run_dir / "trial-002.npz")["image"]) == cut_short["steps"] >= 2
    assert arm.calls[-5:] == ["move", "stop", *SHUTDOWN], "no homing, and the hand stays as it is"
    assert table(capsys.readouterr().out)["1"] == ["100% (1/1), 1 not judged"]


def test_a_second_ctrl_c_does_not_cut_the_shutdown_short(arm, args, monkeypatch):
    def stop():
        if saved(args):
            signal.raise_signal(signal.SIGINT)
        lab.Arm.stop(arm)

    arm.stop = stop
    operator(monkeypatch, [lambda: signal.raise_signal(signal.SIGINT)])
    with pytest.raises(KeyboardInterrupt):
        real_robot.main(args, arm.clock)
    assert arm.calls[-3:] == SHUTDOWN


def test_ctrl_c_during_the_save_after_a_fault_leaves_a_whole_trial(arm, args, monkeypatch):
    save = np.savez_compressed

    def interrupted_save(*arguments, **arrays):
        signal.raise_signal(signal.SIGINT)
        save(*arguments, **arrays)

    monkeypatch.setattr(np, "savez_compressed", interrupted_save)
    arm.move = lambda pose: setattr(arm, "frozen", "grasp" in arm.calls)
    operator(monkeypatch)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        real_robot.main(args, arm.clock)
    (trial,) = saved(args)
    assert "no new robot state" in trial["stopped"]
    assert len(np.load(args.run_dir / "trial-001.npz")["image"]) == trial["steps"] == 1
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_trial_is_on_disk_before_the_operator_judges_it(arm, args, monkeypatch):
    seen = []
    operator(monkeypatch, [lambda: seen.extend(saved(args)) or "y"])
    real_robot.main(replace(args, trials=1, placements=1), arm.clock)
    assert [(row["steps"], row["lifted"]) for row in seen] == [(3, None)]


def test_a_run_carries_on_and_overwrites_nothing(arm, args, monkeypatch, tmp_path, capsys):
    operator(monkeypatch, ["y", "y", "n", lambda: signal.raise_signal(signal.SIGINT)])
    with pytest.raises(KeyboardInterrupt):
        real_robot.main(args, arm.clock)
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in args.run_dir.iterdir()}

    prompts = operator(monkeypatch, "y" + "nn")
    real_robot.main(args, arm.clock)
    assert not any("Placement 1" in prompt for prompt in prompts)
    other = save_policy(tmp_path / "other.pt")
    capsys.readouterr()
    real_robot.main(replace(args, checkpoint=str(other), placements=1), arm.clock)

    assert all((path.read_bytes(), path.stat().st_mtime_ns) == before[path] for path in before)
    rows = table(capsys.readouterr().out)
    assert rows["1"] == ["100% (2/2)", "0% (0/2)"] and rows["2"] == ["50% (1/2), 1 not judged", "-"]


def test_a_replaced_checkpoint_gets_a_column_of_its_own(arm, args, monkeypatch, capsys):
    args = replace(args, placements=1)
    operator(monkeypatch, "yy" + "nn")
    real_robot.main(args, arm.clock)
    save_policy(Path(args.checkpoint))
    capsys.readouterr()
    real_robot.main(args, arm.clock)
    out = capsys.readouterr().out
    assert table(out)["1"] == ["100% (2/2)", "0% (0/2)"] and out.count("(weights ") == 2


def test_a_folder_of_version_0_1_0_opens_and_keeps_its_trials(arm, args, monkeypatch, capsys):
    """Its trials do not say which weights they had, and its flags hold no table height."""
    args.run_dir.mkdir()
    old_trial = {
        "checkpoint": args.checkpoint,
        "placement": 1,
        "move": True,
        "lifted": True,
        "steps": 3,
    }
    (args.run_dir / "trial-001.json").write_text(json.dumps(old_trial) + "\n")
    (args.run_dir / "args-1.json").write_text(
        json.dumps({"checkpoint": args.checkpoint, "host": "fake"})
    )
    arm.rest_on_table()
    operator(monkeypatch, "n")
    real_robot.main(replace(args, trials=1, placements=1), arm.clock)
    out = capsys.readouterr().out
    assert table(out)["1"] == ["100% (1/1)", "0% (0/1)"] and "(weights not recorded)" in out
    assert saved(args)[0] == old_trial


def test_cells_stay_text():
    rows = [["a|b", "c$_$"], ["1\n2", "<b>*`\\"], ["run_1", "_[x]_"]]
    assert real_robot.markdown_table(rows).split("\n") == [
        r"| a\|b  | c\$\_\$     |",
        r"| ----- | ----------- |",
        r"| 1\\n2 | \<b\>\*\`\\ |",
        r"| run_1 | \_\[x\]\_   |",
    ]


@pytest.mark.parametrize(
    ("name", "message"), [(".", "holds a training run"), ("policy.pt", "is a file")]
)
def test_a_trainers_folder_is_left_alone(arm, args, tmp_path, name, message):
    weights = save_policy(tmp_path / "policy.pt").read_bytes()
    with pytest.raises(InputError, match=message):
        real_robot.main(replace(args, run_dir=tmp_path / name), arm.clock)
    assert (tmp_path / "policy.pt").read_bytes() == weights and len(list(tmp_path.iterdir())) == 2


def test_a_tilde_is_the_home_folder(arm, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    save_policy(tmp_path / "student.pt")
    (tmp_path / "clip.db3").touch()
    operator(monkeypatch)
    paths = {"run_dir": Path("~/run"), "recording": Path("~/clip.db3")}
    real_robot.main(Args("~/student.pt", host="fake", steps=1, **paths), arm.clock)
    assert (tmp_path / "run/trial-001.npz").exists() and not (tmp_path / "~").exists()


def test_a_damaged_record_is_named_before_anything_moves(arm, args):
    args.run_dir.mkdir()
    (args.run_dir / "trial-001.json").write_text('{"checkpoint": "stu')
    with pytest.raises(InputError, match=r"trial-001\.json is damaged"):
        real_robot.main(args, arm.clock)
    assert arm.calls == []


def test_the_view_is_saved_beside_the_reference_until_the_operator_accepts_it(
    arm, args, monkeypatch
):
    monkeypatch.setattr(real_robot, "show_frames", SHOW_FRAMES)
    arm.camera.frame = lab.red_disc
    answers = iter(["", "n", "y", ""])
    monkeypatch.setattr("builtins.input", lambda prompt: next(answers))
    real_robot.main(Args(args.checkpoint, host="fake", steps=1, run_dir=args.run_dir), arm.clock)

    for take in (1, 2):
        left, right = np.hsplit(
            255 * plt.imread(args.run_dir / f"placement-1-view-{take}.png")[..., :3], 2
        )
        assert left[250, 225] == pytest.approx([255, 0, 0]) and right[250, 225] == pytest.approx(
            [128] * 3
        )


def test_with_a_display_the_view_is_live_until_its_window_closes(arm, args, monkeypatch, tmp_path):
    shown = []

    def pause(seconds):
        shown.append(plt.gcf().axes[0].images[0].get_array()[0, 0, 0])
        if len(shown) == 3:
            plt.close()

    monkeypatch.setattr(FigureCanvasAgg, "required_interactive_framework", "tk")
    monkeypatch.setattr(plt, "pause", pause)
    rig = real_robot.Rig(arm, arm.camera, arm.clock)
    SHOW_FRAMES(real_robot.load_policy(args.checkpoint), rig, tmp_path / "view.png")
    assert shown[0] < shown[1] < shown[2]
    assert 255 * plt.imread(tmp_path / "view.png")[250, 225, 0] == pytest.approx(shown[2])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"host": None}, "--host is required"),
        ({"host": " "}, "--host is required"),
        ({"trials": 0}, "--trials must be"),
        ({"placements": -1}, "--placements must be"),
        ({"steps": 10**6}, "--steps must be"),
        ({"speed": 1.0}, "--speed must be"),
        ({"speed": float("nan")}, "--speed must be"),
        ({"recording": Path(__file__)}, "moving blind"),
        ({"recording": Path("missing.db3")} | DRY_RUN, "no recording at"),
        ({"acceleration": 0.8}, "--acceleration must be"),
        ({"jerk": 0}, "--jerk must be"),
        ({"realtime": False}, "--realtime has no effect with Polymetis"),
        ({"backend": "franky", "bridge_python": "python"}, "--bridge-python has no effect"),
        ({"backend": "franky", "realtime": False}, "--no-realtime is for a simulator"),
        ({"move": False}, "--trials has no effect without --move"),
        ({"speed": 0.3} | DRY_RUN, "--speed has no effect without --move"),
        (
            {"recording": Path(__file__), "camera_serial": "1"} | DRY_RUN,
            "--camera-serial has no effect",
        ),
        ({"checkpoint": "student-teapot"}, "no checkpoint at"),
    ],
)
def test_bad_flags_are_refused_before_the_robot_is_touched(arm, args, flags, message):
    with pytest.raises(InputError, match=message):
        real_robot.main(replace(args, **flags), arm.clock)
    assert arm.calls == [] and not args.run_dir.exists()


def test_a_missing_library_is_named_with_its_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyrealsense2", None)
    monkeypatch.setitem(sys.modules, "franky", None)
    with pytest.raises(InputError, match=r"pip install pyrealsense2.*libusb-1\.0-0"):
        real_robot.RealSense(None, None)
    with pytest.raises(InputError, match=r"cannot import franky.*docs/real_robot\.md"):
        real_robot.FrankyArm("fake", lab.DEFAULT_SHARES, realtime=False, will_move=False)


def test_a_lone_copy_needs_no_pybullet_and_refuses_a_teacher_in_one_line(tmp_path):
    shutil.copy(real_robot.__file__, tmp_path)
    (tmp_path / "pybullet.py").write_text("raise ImportError")
    save_policy(tmp_path / "teacher.pt", role="teacher")
    command = [sys.executable, "real_robot.py", "--checkpoint", "teacher.pt", "--host", "fake"]
    command += ["--bridge-python", "false"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: teacher.pt is a teacher")
