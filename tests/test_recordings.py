"""Recordings as people really save them are read whole, or refused by line and cause."""

import json

import pytest
from fakes.commands import ROOT

from teacher_sac import InputError, parse_takes

FIRST, SECOND = (ROOT / "tests/released/recording.jsonl").read_text().splitlines()
TAKES = [json.loads(FIRST), json.loads(SECOND)]


def read(text):
    return parse_takes(text.encode(), "takes.jsonl", "cube")


def second_with(key, change):
    """Both takes, with `change` applied to each row of one key in the second."""
    take = TAKES[1] | {key: [change(row) for row in TAKES[1][key]]}
    return f"{FIRST}\n{json.dumps(take)}\n"


@pytest.mark.parametrize(
    "text",
    [
        f"{FIRST}\n{SECOND}",
        f"{FIRST}{SECOND}",
        f"\ufeff{FIRST} \ufeff{SECOND}\n",
        f"\ufeff{FIRST}\r\n\r\n\ufeff{SECOND}\r\n",
    ],
    ids=["no final newline", "joined by cat", "one line", "windows"],
)
def test_every_take_is_read(text):
    assert read(text) == TAKES


def test_a_last_take_that_a_crash_cut_short_is_named_and_skipped(capsys):
    assert read(f"{FIRST}\n{SECOND[:500]}") == TAKES[:1]
    assert "line 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{FIRST}\n{SECOND[:500]}{SECOND}", "line 2: Expecting"),
        (f"{FIRST}\n{SECOND[:500]}\n{SECOND}\n", "line 2: Expecting"),
        (f"{FIRST}\nsome notes", "line 2: Expecting value"),
        (json.dumps(TAKES), "line 1: .* found an array"),
        (json.dumps(TAKES[0], indent=1), "line 1: Expecting property name"),
        (f"{FIRST}\n{SECOND.replace('rewards', 'reward')}", 'line 2: the key "rewards" is missing'),
        (FIRST.replace('"cube"', '"mug"'), "line 1: .* is 'mug'"),
        (FIRST.replace('"format_version": 1', '"format_version": 7'), '"format_version" is 7'),
        (second_with("actions", lambda row: [7.5 * x for x in row]), 'line 2: "actions" must lie'),
        (second_with("actions", lambda row: row[:4]), 'line 2: "actions" must be .* rows of 5'),
        (second_with("actions", lambda row: list(map(str, row))), '"actions" must be'),
        (second_with("actions", lambda row: [float("nan")] * 5), '"actions" must be .* finite'),
        (second_with("rewards", lambda reward: reward / 100), '"rewards" must be 0 or 100'),
        (second_with("states", lambda s: [57 * x for x in s[:7]] + s[7:]), '"states" .* radians'),
        (second_with("states", lambda s: [*s[:7], 40, 40, *s[9:]]), '"states" has a finger'),
        (second_with("states", lambda s: [*s[:9], 500, 0, 25, *s[12:]]), '"states" .* metres'),
        (second_with("states", lambda s: [*s[:12], 0, 0, 0, 0]), '"states" .* quaternion'),
        (FIRST.replace("100.0", "0.0"), "no take that lifts"),
        ("", "no take that lifts"),
    ],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_right_is_refused_by_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)
