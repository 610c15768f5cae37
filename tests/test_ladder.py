"""The ladder from the paper's recipe to ours."""

import itertools
import json
from dataclasses import replace

import ladder
import pytest
from fakes.commands import SMALLEST

import distill_student
import teacher_sac
from evaluate import InputError

DEPARTURES_OF_TWO_FLAGS = (["episode_steps", "lifted_steps"], ["approach_share", "carry_share"])


@pytest.mark.parametrize(
    ("role", "script"), [("teacher", teacher_sac), ("student", distill_student)]
)
def test_each_rung_adds_one_departure_from_the_papers_recipe_to_ours(role, script, tmp_path):
    jobs = ladder.plan(ladder.Args(role, seeds=1, out=tmp_path))
    flags = [vars(replace(job.args, paper=False)) for job in jobs]
    assert flags[0] | script.PAPER == flags[0]
    short = {"total_timesteps": int(ladder.SHORT_BUDGETS[role]), "evals": 4, "eval_episodes": 24}
    assert flags[-1] == vars(script.Args(**short, num_envs=4, threads=1))
    for job, (before, after) in zip(jobs[1:], itertools.pairwise(flags), strict=True):
        changed = [name for name in before if before[name] != after[name]]
        named = [part.split()[0] for part in job.label.removeprefix("+ ").split(", ")]
        assert named == [name.replace("_", "-") for name in changed]
        assert len(changed) == 1 or changed in DEPARTURES_OF_TWO_FLAGS


def test_the_table_compares_each_rung_with_the_one_above(tmp_path):
    jobs = ladder.plan(ladder.Args("student", seeds=2, out=tmp_path))
    last_rates = {"--paper": (0.2, 0.2), "+ views 8": (1.0, 0.99)}
    jobs = [job for job in jobs if job.label in last_rates]
    for job in jobs:
        rate = last_rates[job.label][job.args.seed - 1]
        start = {"step": 0, "seconds": 5, "eval/seconds": 5, "eval/success_rate": 0}
        end = {"step": 8000, "seconds": 110, "eval/seconds": 10, "eval/success_rate": rate}
        start["cpu_seconds"], end["cpu_seconds"] = 0, 180
        job.folder.mkdir()
        (job.folder / "metrics.jsonl").write_text(f"{json.dumps(start)}\n{json.dumps(end)}\n")
        (job.folder / "result.json").write_text(json.dumps({"random": {"success_rate": rate}}))
    *_, paper, rung = (" ".join(row.split()) for row in ladder.table(jobs, "wall").splitlines())
    assert paper == "| --paper | 20.0 ± 0.0 | never | never | 100 ± 0 | - | - | - |"
    assert rung.startswith("| + views 8 | 99.5 ± 0.7 | 4020 ± 29 | 50 ± 0 | 100 ± 0 | +39.8")
    assert rung.endswith("| clearly higher |")
    assert "| 90 ± 1 | 180 ± 0 |" in " ".join(ladder.table(jobs, "cpu").split())


def test_setting_one_of_a_departures_two_flags_leaves_a_rung_for_the_other(tmp_path):
    jobs = ladder.plan(ladder.Args("student", seeds=1, flags="--lifted-steps 5", out=tmp_path))
    assert [job.label for job in jobs[:3]] == ["--paper", "+ episode-steps 60", "+ views 8"]


@pytest.mark.slow
def test_a_departure_that_every_run_sets_has_no_rung(tmp_path):
    fixed = (
        "--episode-steps 30 --lifted-steps 6 --demo-share 0.5 --twin-q mean --no-soft-target "
        "--no-target-encoder --bc-weight 1 --margin-weight 1 --action-cost 0 --random-actions 0"
    )
    flags = " ".join([*SMALLEST["teacher_sac.py"], "--cams 1", fixed])
    ladder.main(ladder.Args("teacher", seeds=1, flags=flags, out=tmp_path))
    lines = (tmp_path / "teacher-ladder.md").read_text(encoding="utf-8").splitlines()
    rows = [line.split("|") for line in lines if line.startswith("|")][2:]
    assert [row[1].strip() for row in rows] == ["--paper", "+ n-step 3"]
    assert "one seed cannot tell" in rows[1][-2]


@pytest.mark.parametrize(
    ("flags", "message"), [("--seed 2", "sets --seed"), ("--evals 0", "needs --evals")]
)
def test_flags_that_would_spoil_it_are_refused(flags, message, tmp_path):
    with pytest.raises(InputError, match=message):
        ladder.main(ladder.Args("student", flags=flags, out=tmp_path))
