"""Recording a teacher's own lifts."""

from pathlib import Path

import pytest
import record_policy
from record_policy import Args

from teacher_sac import InputError, lifts, read_takes

TEACHER = "teacher-cube-2cam"


def test_lifts_go_to_a_new_file_that_the_teacher_reads(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name, wobble in (("steady", 0), ("wobbly", 0.3)):
        record_policy.main(Args(TEACHER, Path(f"~/demos/{name}"), takes=1, wobble=wobble))
    (steady,) = read_takes(tmp_path / "demos/steady", "cube")
    (wobbly,) = read_takes(tmp_path / "demos/wobbly", "cube")
    assert lifts(steady) and lifts(wobbly) and steady["states"] != wobbly["states"]


@pytest.mark.parametrize(
    ("name", "message"), [("args.json", "exists"), ("link", "exists"), ("policy.pt", "to a run")]
)
def test_out_is_checked_before_recording(name, message, tmp_path, monkeypatch):
    monkeypatch.setattr(record_policy, "record_lifts", lambda *_: pytest.fail("it recorded"))
    (tmp_path / "args.json").write_text("{}")
    (tmp_path / "link").symlink_to("nowhere")
    with pytest.raises(InputError, match=message):
        record_policy.main(Args(TEACHER, tmp_path / name))


def test_a_file_that_appears_meanwhile_is_left_alone(tmp_path, monkeypatch):
    def record_lifts(policy, args):
        args.out.write_text("another recording")
        return [{}], 1

    monkeypatch.setattr(record_policy, "record_lifts", record_lifts)
    with pytest.raises(FileExistsError):
        record_policy.main(Args(TEACHER, tmp_path / "out"))
    assert (tmp_path / "out").read_text() == "another recording"
