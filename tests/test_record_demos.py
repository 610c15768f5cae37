"""The recorder, driven by matplotlib's own key events and by pyspacemouse over a stand-in HID device."""

import json
import os
import struct
import subprocess
import sys
from collections import deque
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import record_demos
from matplotlib.backend_bases import KeyEvent
from record_demos import Args, Window, continue_recording, record

import teacher_sac
from teacher_sac import InputError, read_takes, scripted_action


@pytest.fixture(autouse=True)
def no_screen():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture
def envs(monkeypatch):
    """The recorder's envs, with tiny frames."""
    made, live_env = [], record_demos.LiveEnv

    def make(*args, **options):
        made.append(live_env(*args, **options | {"image_size": 4}))
        return made[-1]

    monkeypatch.setattr(record_demos, "LiveEnv", make)
    return made


class StandInHid:
    vendor_id, product_id, release_number = 0x256F, 0xC635, 1
    product_string = manufacturer_string = serial_number = "stand-in"

    def __init__(self):
        self.reports = deque()
        self.open = self.close = self.set_nonblocking = lambda *_: None

    def read(self, size):
        return self.reports.popleft() if self.reports else b""

    def push(self, right=0.0, towards=0.0, down=0.0, clockwise=0.0):
        self.reports.append(struct.pack("<B3h", 1, *(int(350 * x) for x in (right, towards, down))))
        self.reports.append(struct.pack("<B3h", 2, 0, 0, int(350 * clockwise)))

    def click(self, mask):
        self.reports.extend([bytes([3, mask, 0]), bytes([3, 0, 0])])


@pytest.fixture
def hid(monkeypatch):
    api, device = pytest.importorskip("pyspacemouse.api"), StandInHid()
    monkeypatch.setattr(
        api, "Enumeration", type("Enumeration", (), {"find": lambda *_, **__: [device]})
    )
    return device


def send(window, name, key):
    canvas = window.figure.canvas
    canvas.callbacks.process(name, KeyEvent(name, canvas, key))


def tap(window, *keys):
    for key in keys:
        send(window, "key_press_event", key)
        send(window, "key_release_event", key)


def operated(operator, mouse=None):
    """A window in which a generator acts between ticks, in place of a person and of the wait."""
    window = Window(mouse)
    moves = operator(window)
    window.wait = lambda: next(moves)
    window.figure.canvas.draw_idle = lambda: None
    return window


def lift_by_keys(window, env):
    opened = True
    while "lifted" not in window.status.get_text():
        action = scripted_action(env)
        for (plus, minus), value in zip(record_demos.AXIS_KEYS, action, strict=False):
            if abs(value) > 0.16:
                tap(window, plus if value > 0 else minus)
        if opened != (action[4] > 0):
            opened = not opened
            tap(window, " ")
        yield


def test_keys_record_takes_that_can_be_dropped_continued_and_trained_from(tmp_path, envs):
    out = tmp_path / "demos" / "cube.jsonl"

    def first_sitting(window):
        for key in ("s", "backspace"):  # gives up half-way
            yield tap(window, key)
        for verdict in ("backspace", "enter"):
            yield from lift_by_keys(window, envs[-1])
            yield tap(window, verdict)
        yield tap(window, "s")
        assert len(read_takes(out, "cube")) == 1, "a kept take is on the disk at once"
        raise RuntimeError("a crash")

    def second_sitting(window):
        yield from [None] * 5
        assert envs[-1].steps == 0, "time stands still without input"
        yield from lift_by_keys(window, envs[-1])
        yield tap(window, "enter")
        yield tap(window, "escape")

    with pytest.raises(RuntimeError, match="a crash"):
        record(Args(out, speed=0.3), operated(first_sitting))
    record(Args(out, speed=0.3), operated(second_sitting))
    first, second = read_takes(out, "cube")
    assert first["rewards"][-1] == second["rewards"][-1] == 100
    assert first["states"][0] != second["states"][0]

    flags = "--cams 2 --total-timesteps 4 --num-envs 1 --eval-episodes 1 --evals 0 --width 8 --batch-size 4"
    flags += " --buffer-size 200 --warmup-updates 1 --no-cuda --threads 1"
    train = [
        sys.executable,
        teacher_sac.__file__,
        *flags.split(),
        "--demos",
        out,
        "--run-dir",
        tmp_path / "run",
    ]
    assert (
        "2 demonstrations"
        in subprocess.run(train, capture_output=True, text=True, check=True).stdout
    )


def test_a_take_that_lifts_nothing_is_dropped(tmp_path, envs, capsys):
    def operator(window):
        for key in ("w", "w", "enter", "escape"):
            yield tap(window, key)

    record(Args(tmp_path / "demos", max_steps=2), operated(operator))
    assert "dropped" in capsys.readouterr().out
    assert (tmp_path / "demos").read_bytes() == b""


def test_a_held_key_pushes_until_released_and_its_repeats_are_one_press():
    window = Window()
    (keyboard,) = window.controls
    for key in ("up", "A", " "):
        send(window, "key_press_event", key)
    push, commands = keyboard.read()
    assert push.tolist() == [-1, 0, 0, 1] and commands == {"grip"}
    for name, key in (("release", " "), ("press", " "), ("release", "shift+up")):
        send(window, f"key_{name}_event", key)
    assert keyboard.read()[1] == set()
    assert keyboard.read()[0].tolist() == [0, 0, 0, 1]


def test_the_spacemouse_is_drained_clipped_and_turned_to_face_the_robot(hid):
    mouse = record_demos.SpaceMouse()
    hid.push(right=-1)
    hid.click(1)
    hid.push(right=1.5, towards=0.55, down=0.05, clockwise=1)
    push, commands = mouse.read()
    assert push == pytest.approx([0.5, 1, 0, -1], abs=0.01)
    assert commands == {"grip", "keep"} and not hid.reports
    hid.click(2)
    assert mouse.read()[1] == {"drop"}
    assert mouse.read()[1] == set()


def test_the_spacemouse_records_a_lift_of_the_mug(hid, envs, tmp_path):
    def operator(window):
        opened = True
        while "lifted" not in window.status.get_text():
            action = scripted_action(envs[-1])
            x, y, z, yaw = 0.1 * np.sign(action[:4]) + 0.9 * action[:4]
            hid.push(right=y, towards=x, down=-z, clockwise=-yaw)
            if opened != (action[4] > 0):
                opened = not opened
                hid.click(1)
            yield
        yield hid.click(1)

    record(Args(tmp_path / "demos", "mug", takes=1), operated(operator, record_demos.SpaceMouse()))
    (take,) = read_takes(tmp_path / "demos", "mug")
    assert take["rewards"][-1] == 100


def test_an_absent_or_lost_spacemouse_is_an_error(hid):
    mouse = record_demos.SpaceMouse()
    hid.read = lambda size: 1 / 0
    with pytest.raises(InputError, match="lost the SpaceMouse"):
        mouse.read()
    hid.vendor_id = 0
    with pytest.raises(InputError, match="cannot open the SpaceMouse"):
        record_demos.SpaceMouse()


VERSIONS = {
    "format_version": teacher_sac.RECORDING_VERSION,
    "scene_version": teacher_sac.SCENE_VERSION,
}
STEP = {"states": [[0] * 15 + [1]] * 2, "actions": [[0] * 5], "rewards": [100]}
TAKE = json.dumps(VERSIONS | {"task": "cube"} | STEP).encode() + b"\n"


@pytest.mark.parametrize(
    ("content", "count", "cut"),
    [
        (b"", 0, b""),
        (TAKE * 2, 2, b""),
        (TAKE[:-1], 1, b""),
        (TAKE + TAKE[:70], 1, TAKE[:70]),
        (b'{"f', 0, b'{"f'),
    ],
    ids=["empty", "whole", "no newline", "cut", "only a cut"],
)
def test_a_recording_is_continued_and_no_byte_is_lost(content, count, cut, tmp_path):
    out, scraps = tmp_path / "demos", tmp_path / "demos.cut"
    out.write_bytes(content)
    with out.open("a+b") as file:
        assert continue_recording(file, "cube") == count
        record_demos.append(file, TAKE)
    assert out.read_bytes() == TAKE * (count + 1)
    assert (scraps.read_bytes().strip() if scraps.exists() else b"") == cut


@pytest.mark.parametrize(
    "content",
    [
        b"my notes",
        b"my notes\n",
        b"\x80\x00\n" + TAKE[:70],
        TAKE + b"{notes}",
        TAKE.replace(b"cube", b"mug"),
    ],
    ids=["text", "a line of text", "binary", "text after a take", "another task"],
)
def test_any_other_file_is_refused_and_left_alone(content, tmp_path):
    out = tmp_path / "demos"
    out.write_bytes(content)
    with out.open("a+b") as file, pytest.raises(InputError):
        continue_recording(file, "cube")
    assert out.read_bytes() == content and list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("ending", "cut"), [(b"", b""), (b"\r\n", b""), (TAKE[:70], TAKE[:70])], ids=["", "crlf", "cut"]
)
def test_recordings_joined_without_newlines_are_continued(ending, cut, tmp_path):
    out = tmp_path / "demos"
    joined = TAKE + TAKE.strip() * 3
    out.write_bytes(joined + ending)
    with out.open("a+b") as file:
        assert continue_recording(file, "cube") == 4
        record_demos.append(file, TAKE)
    assert out.read_bytes().startswith(joined) and out.read_bytes().endswith(b"\n" + TAKE)
    assert len(read_takes(out, "cube")) == 5
    assert [file.read_bytes() for file in tmp_path.glob("*.cut")] == [cut + b"\n"] * bool(cut)


def test_a_cut_take_is_not_added_to_some_other_file(tmp_path):
    out = tmp_path / "demos"
    out.write_bytes(TAKE + TAKE[:70])
    (tmp_path / "demos.cut").write_bytes(TAKE)
    with out.open("a+b") as file, pytest.raises(InputError, match="move it away"):
        continue_recording(file, "cube")
    assert out.read_bytes() == TAKE + TAKE[:70] and (tmp_path / "demos.cut").read_bytes() == TAKE


def test_the_copies_of_runs_and_sweeps_are_not_continued(tmp_path):
    (tmp_path / "args.json").write_text("{}")
    for name, mode, message in (("demos-copy.jsonl", 0o644, "a run"), ("kept", 0o444, "read-only")):
        (tmp_path / name).write_bytes(TAKE[:-1])
        (tmp_path / name).chmod(mode)
        with pytest.raises(InputError, match=message):
            record(Args(tmp_path / name, takes=1), Window())
        assert (tmp_path / name).read_bytes() == TAKE[:-1]


def test_out_may_be_under_the_home_folder(tmp_path, envs, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demos").write_bytes(TAKE)
    record(Args(Path("~/demos"), takes=1), operated(lambda window: iter([])))
    assert capsys.readouterr().out == f"takes in {tmp_path / 'demos'}: 1\n"


def test_two_recorders_cannot_share_a_file(tmp_path):
    with (tmp_path / "demos").open("a+b") as first, (tmp_path / "demos").open("a+b") as second:
        continue_recording(first, "cube")
        with pytest.raises(InputError, match="another recorder"):
            continue_recording(second, "cube")


def test_without_a_display_the_command_says_so(tmp_path):
    command = [sys.executable, record_demos.__file__, "--out", tmp_path / "demos"]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"MPLBACKEND": "agg"}
    )
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith(
        "error: cannot open a window"
    )
    assert not list(tmp_path.iterdir())
