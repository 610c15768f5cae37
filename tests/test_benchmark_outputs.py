"""The speed scripts refuse bad flags and precious outputs before they time anything."""

import json
import sys
from pathlib import Path

import env_speed
import measure
import pytest
import training_speed
from fakes.commands import ROOT

from evaluate import InputError

PRECIOUS = {
    "checkpoint": (ROOT / "checkpoints/student-cube.pt").read_bytes(),
    "recording": b'{"format_version": 1}\n',
    "kept result": (ROOT / "benchmark/results/paper/cube-camera-cost.json").read_bytes(),
    "settings": b'{"mine": 1}',
    "picture": (ROOT / "docs/images/view_maps.png").read_bytes(),
}


@pytest.fixture
def no_timing(monkeypatch):
    monkeypatch.setattr(training_speed, "time_to", lambda *_: pytest.fail("timing began"))
    monkeypatch.setattr(env_speed, "time_envs", lambda: pytest.fail("timing began"))


@pytest.mark.parametrize("kind", PRECIOUS)
def test_json_replaces_nothing_but_an_earlier_timing(kind, tmp_path, no_timing):
    path = tmp_path / ("file.png" if kind == "picture" else "file.json")
    path.write_bytes(PRECIOUS[kind])
    with pytest.raises(InputError, match="name another file"):
        training_speed.main("teacher", json=path)
    with pytest.raises(InputError, match="name another file"):
        env_speed.main(peer=False, json=path)
    assert path.read_bytes() == PRECIOUS[kind]


def test_a_timing_goes_under_the_home_folder_and_can_be_renewed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for seconds in (1, 2):
        measure.write_result({"seconds": seconds}, Path("~/new/timing.json"))
    assert json.loads((tmp_path / "new/timing.json").read_text())["seconds"] == 2


@pytest.mark.parametrize(
    ("trainer", "options", "message"),
    [
        ("student", {"peer": True}, "teacher of the cube"),
        ("teacher", {"peer": True, "flags": "--task mug"}, "teacher of the cube"),
        ("teacher", {"flags": "--seed 4"}, "by --seeds"),
        ("teacher", {"flags": "--run-dir x"}, "not yours to set"),
        ("teacher", {"flags": "--evals 1"}, "--evals 2 or more"),
        ("teacher", {"seeds": (1, 1)}, "different seeds"),
        ("teacher", {"target": 90}, "--target"),
    ],
)
def test_a_flag_that_could_not_act_is_refused(trainer, options, message, no_timing):
    with pytest.raises(InputError, match=message):
        training_speed.main(trainer, **options)


def test_the_target_counts_from_the_first_of_two_evaluations_in_a_row(tmp_path):
    rows = [
        {"step": step, "eval/success_rate": rate, "eval/seconds": 1000 * step}
        for step, rate in enumerate([0.95, 0.5, 0.9, 0.92, 1.0])
    ]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    result = training_speed.time_to(0.9, ["true"], tmp_path)
    assert [point["step"] for point in result["curve"]] == [0, 1, 2, 3]
    assert result["seconds"] == result["curve"][2]["seconds"] != result["curve"][3]["seconds"]
    with pytest.raises(InputError, match="failed: its cause"):
        training_speed.time_to(2, [sys.executable, "-c", "exit('its cause')"], tmp_path)
