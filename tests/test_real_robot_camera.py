"""pyrealsense2 itself, replaying a clip that its software device records."""

import math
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
    stream.width, stream.height, stream.fps, stream.bpp, stream.fmt = (
        640,
        480,
        30,
        3,
        rs.format.rgb8,
    )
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
    monkeypatch.setattr(real_robot, "connect_arm", lambda _: lab.Arm(clock))
    operator(monkeypatch)
    student = str(save_policy(tmp_path / "student.pt"))
    real_robot.main(
        real_robot.Args(student, host="fake", steps=2, recording=clip, run_dir=tmp_path), clock
    )

    images = np.load(tmp_path / "trial-001.npz")["image"]
    assert len(images) == 2 and "warning" not in capsys.readouterr().err
    lab.assert_red_and_round(images[0])


def test_the_end_of_the_stream_stops_the_arm(clip):
    camera, clock, log = RealSense(None, clip), lab.Clock(real=True), []
    assert camera.number >= 29, "the exposure has settled"
    arm = lab.Arm(clock)
    with pytest.raises(Fault, match="no new camera frame"):
        real_robot.run_trial(
            scripted([0, 0, 0, 0, OPEN]), real_robot.Rig(arm, camera, clock), 100, log
        )
    camera.close()
    assert 1 <= len(log) <= 15 and arm.calls[-2:] == ["move", "stop"]


def test_a_file_that_is_no_recording(tmp_path):
    (tmp_path / "clip.db3").write_text("not a recording")
    with pytest.raises(Fault, match="RealSense: RuntimeError"):
        RealSense(None, tmp_path / "clip.db3")


def plug_in(monkeypatch, *serials):
    devices = [
        SimpleNamespace(get_info={rs.camera_info.serial_number: serial}.get) for serial in serials
    ]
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


def live_camera(monkeypatch, fov=42.5, supported=(False, True)):
    """The mocked pipeline, configuration and sensors of camera 22, which films a red disc."""
    plug_in(monkeypatch, "11", "22")
    pipeline, config = mock.create_autospec(rs.pipeline)(), mock.create_autospec(rs.config)()
    sensors = [mock.Mock(spec=rs.sensor, **{"supports.return_value": yes}) for yes in supported]
    profile = pipeline.start.return_value
    profile.get_device.return_value = mock.Mock(
        spec=rs.device, **{"query_sensors.return_value": sensors}
    )
    lens = mock.Mock(height=480, fy=240 / math.tan(math.radians(fov / 2)))
    profile.get_stream().as_video_stream_profile().get_intrinsics.return_value = lens
    pipeline.wait_for_frames().get_color_frame().get_data.return_value = lab.red_disc()
    monkeypatch.setattr(rs, "pipeline", lambda: pipeline)
    monkeypatch.setattr(rs, "config", lambda: config)
    return pipeline, config, sensors


def test_a_live_camera_keeps_its_frame_rate_and_is_released_if_it_sends_nothing(monkeypatch):
    pipeline, config, (depth, colour) = live_camera(monkeypatch)
    pipeline.wait_for_frames.side_effect = RuntimeError("Frame didn't arrive within 5000")
    with pytest.raises(Fault, match="didn't arrive"):
        RealSense("22", None)
    config.enable_device.assert_called_once_with("22")
    colour.set_option.assert_called_once_with(rs.option.auto_exposure_priority, 0)
    depth.set_option.assert_not_called()
    pipeline.stop.assert_called_once()


def test_a_camera_without_exposure_priority_starts(monkeypatch):
    _, _, (sensor,) = live_camera(monkeypatch, supported=[False])
    sensor.set_option.side_effect = RuntimeError("object doesn't support option")
    lab.assert_red_and_round(real_robot.shrink_frame(RealSense("22", None).frame(), 84))


def test_a_wide_camera_is_cropped_to_a_trained_field_of_view(monkeypatch):
    live_camera(monkeypatch, fov=65)
    frame = RealSense("22", None).frame()
    height, width, _ = frame.shape
    fov = 2 * math.degrees(math.atan(height / 480 * math.tan(math.radians(65 / 2))))
    assert height == width and fov == pytest.approx(47.5, abs=0.2)
    rows, columns = np.nonzero(frame[..., 0] == 255)
    assert (rows.mean(), columns.mean()) == pytest.approx((height / 2, width / 2), abs=1)


def test_a_narrow_camera_is_refused_and_released(monkeypatch):
    pipeline, _, _ = live_camera(monkeypatch, fov=35)
    with pytest.raises(InputError, match=r"spans 35\.0 degrees.*trained for 40 to 55"):
        RealSense("22", None)
    pipeline.stop.assert_called_once()
