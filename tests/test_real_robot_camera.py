"""pyrealsense2 itself, replaying a clip that its software device records."""

import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from fakes import lab
from fakes.checkpoints import save_policy
from fakes.lab import OPEN, operator, patient_process, scripted  # noqa: F401

import real_robot
from real_robot import Fault, InputError, RealSense

MISSING = "needs pyrealsense2 and libusb-1.0-0: pip install '.[robot-test]'"
rs = pytest.importorskip("pyrealsense2", reason=MISSING, exc_type=ImportError)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A second and a half of a red disc, through a lens that spans 42.5 degrees."""
    path, pixels = tmp_path_factory.mktemp("camera") / "clip.db3", lab.red_disc()
    lens, stream = rs.intrinsics(), rs.video_stream()
    lens.width, lens.height, lens.fx, lens.fy, lens.ppx, lens.ppy = 640, 480, 617, 617, 320, 240
    lens.model, lens.coeffs = rs.distortion.none, [0] * 5
    stream.type, stream.index, stream.uid, stream.intrinsics = rs.stream.color, 0, 0, lens
    stream.width, stream.height, stream.fps, stream.bpp, stream.fmt = 640, 480, 30, 3, rs.format.rgb8
    device = rs.software_device()
    sensor = device.add_sensor("Color")
    profile = sensor.add_video_stream(stream).as_video_stream_profile()
    recorder = rs.recorder(str(path), device)
    sensor.open(profile)
    sensor.start(lambda frame: None)
    for number in range(45):
        frame = rs.software_video_frame()
        frame.pixels, frame.stride, frame.bpp, frame.profile = pixels, 1920, 3, profile
        frame.timestamp, frame.frame_number = number * 1000 / 30, number
        frame.domain = rs.timestamp_domain.hardware_clock
        sensor.on_video_frame(frame)
        time.sleep(1 / 30)
    sensor.stop()
    sensor.close()
    del recorder  # which finishes the file
    return path


@pytest.fixture(autouse=True)
def no_dropped_frames(monkeypatch):
    """Replay waits for each frame to be taken, so a busy machine cannot run out of clip."""
    start = rs.pipeline.start

    def start_in_lockstep(pipeline, config):
        profile = start(pipeline, config)
        profile.get_device().as_playback().set_real_time(False)
        return profile

    monkeypatch.setattr(rs.pipeline, "start", start_in_lockstep)
    monkeypatch.setattr(real_robot, "STALE_SECONDS", 1.0)


def test_a_dry_run_on_a_recording_sees_a_red_round_disc(clip, monkeypatch, tmp_path, capsys):
    clock = lab.Clock(real=True)
    monkeypatch.setattr(real_robot, "PolymetisArm", lambda *_: lab.Arm(clock))
    operator(monkeypatch)
    student = str(save_policy(tmp_path / "student.pt"))
    real_robot.main(real_robot.Args(student, host="fake", steps=2, recording=clip, run_dir=tmp_path), clock)

    images = np.load(tmp_path / "trial-001.npz")["image"]
    assert len(images) == 2 and "warning" not in capsys.readouterr().err
    lab.assert_red_and_round(images[0])


def test_the_end_of_the_stream_stops_the_arm(clip, monkeypatch, capsys):
    monkeypatch.setattr(RealSense, "TRAINED_FOV", (60, 70))
    camera, clock, log = RealSense(None, clip), lab.Clock(real=True), []
    assert "spans 42.5 degrees" in capsys.readouterr().err
    assert camera.number >= 29, "the exposure has settled"
    arm = lab.Arm(clock)
    with pytest.raises(Fault, match="no new camera frame"):
        real_robot.run_trial(scripted([0, 0, 0, 0, OPEN]), real_robot.Rig(arm, camera, clock), 100, log)
    camera.close()
    assert 1 <= len(log) <= 15 and arm.calls[-2:] == ["move", "stop"]


def test_a_file_that_is_no_recording(tmp_path):
    (tmp_path / "clip.db3").write_text("not a recording")
    with pytest.raises(Fault, match="RealSense: RuntimeError"):
        RealSense(None, tmp_path / "clip.db3")


def plug_in(monkeypatch, *serials):
    devices = [SimpleNamespace(get_info={rs.camera_info.serial_number: serial}.get) for serial in serials]
    monkeypatch.setattr(rs, "context", lambda: SimpleNamespace(query_devices=lambda: devices))


@pytest.mark.parametrize(
    ("plugged_in", "serial", "message"),
    [
        ((), None, "no RealSense camera found; plug it into a USB 3 port"),
        (("11", "22"), None, "choose a camera with --camera-serial: 11, 22"),
        (("11",), "33", "--camera-serial must be one of 11"),
    ],
)
def test_no_camera_or_several(monkeypatch, plugged_in, serial, message):
    plug_in(monkeypatch, *plugged_in)
    with pytest.raises(InputError, match=message):
        RealSense(serial, None)


def test_a_live_camera_keeps_its_frame_rate_and_is_released_if_it_sends_nothing(monkeypatch):
    plug_in(monkeypatch, "11", "22")
    pipeline, config = mock.create_autospec(rs.pipeline)(), mock.create_autospec(rs.config)()
    profile = pipeline.start.return_value
    profile.get_device.return_value = device = mock.Mock(spec=rs.device)
    profile.get_stream().as_video_stream_profile().get_intrinsics.return_value = mock.Mock(height=480, fy=617)
    pipeline.wait_for_frames.side_effect = RuntimeError("Frame didn't arrive within 5000")
    monkeypatch.setattr(rs, "pipeline", lambda: pipeline)
    monkeypatch.setattr(rs, "config", lambda: config)

    with pytest.raises(Fault, match="didn't arrive"):
        RealSense("22", None)
    config.enable_device.assert_called_once_with("22")
    device.first_color_sensor().set_option.assert_called_once_with(rs.option.auto_exposure_priority, 0)
    pipeline.stop.assert_called_once()
