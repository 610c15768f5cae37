"""Paired comparisons, of a sweep's rows and of checkpoints, against independent formulas."""

import csv
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import sweep
import sweep_report
import sweep_stats
import sweep_time
from sweep_plan import plan

import distill_student
import evaluate

T_95 = {2: 4.3027}  # by degrees of freedom, from a table


def test_steps_to_a_level_are_interpolated_on_a_curve_that_never_falls():
    curve = [(0, 0), (100, 0.9), (200, 0.5), (300, 0.9), (400, 0.9)]  # 0, 70, 70, 90, 90
    assert sweep_stats.steps_to(35, curve) == pytest.approx(50)
    assert sweep_stats.steps_to(80, curve) == pytest.approx(250)
    assert sweep_stats.steps_to(90, curve) == pytest.approx(300)
    assert sweep_stats.steps_to(91, curve) is None
    assert sweep_stats.steps_to(50, [(0, 0.6), (10, 0.7)]) == 0


def test_the_curves_mean_weighs_each_stretch_by_its_steps():
    assert sweep_stats.curve_mean([(0, 0), (10, 1), (100, 1)]) == pytest.approx(95)


def test_a_difference_is_paired_so_that_a_seeds_own_luck_cancels():
    difference = sweep_stats.paired_difference([15, 56, 97], [10, 50, 90])
    radius = T_95[2] * 1 / math.sqrt(3)
    assert difference.interval == pytest.approx((6 - radius, 6 + radius), abs=1e-3)
    assert difference.is_clear
    assert not sweep_stats.paired_difference([15, 45, 97], [10, 50, 90]).is_clear
    assert not sweep_stats.paired_difference([15], [10]).is_clear
    assert not sweep_stats.paired_difference([15, 55], [10, 50]).is_clear


@pytest.fixture
def finished_sweep(tmp_path):
    """`mse` passes 80% at about 400 steps of 1,000, and `none` levels off at 60%."""
    grid = {"feat-loss": ["none", "mse"], "seed": ["1", "2", "3"], "total-timesteps": ["1000"]}
    jobs = plan("student", grid, tmp_path)
    for job in jobs:
        top = 1 if job.args.feat_loss == "mse" else 0.6
        curve = {0: 0, 480 + 10 * job.args.seed: top, 1000: top}
        rows = [
            {"step": step, "eval/success_rate": rate, "losses/distill_loss": 1}
            for step, rate in curve.items()
        ]
        score = {
            "success_rate": 0.5 + 0.1 * (job.args.seed == 1) * top,
            "mean_return": 1,
            "episodes": 10,
        }
        job.folder.mkdir()
        (job.folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (job.folder / "result.json").write_text(json.dumps({"fixed": score, "random": score}))
    return jobs, sweep.Args("student", out=tmp_path)


def cells(table, *wanted):
    (line,) = [line for line in table.splitlines() if all(word in line for word in wanted)]
    return [cell.strip() for cell in line.strip("|").split("|")]


def test_a_sweep_says_in_words_what_is_clear(finished_sweep, tmp_path):
    jobs, args = finished_sweep
    sweep.sweep(jobs, args)
    table = (tmp_path / "table.md").read_text()
    assert cells(table, "feat-loss none", "3 of 3")[-2:] == ["never", "never"]
    assert cells(table, "feat-loss mse", "3 of 3")[-2:] == ["400 ± 8", "450 ± 9"]
    assert cells(table, "steps to 80%", "clear")[2:] == ["-600", "-620 to -580", "clearly sooner"]
    assert cells(table, "curve mean %", "clear")[-1] == "clearly higher"
    assert cells(table, "last success %")[-1] == "not clear"
    assert len(list(tmp_path.glob("*.p[nd][gf]"))) == 4

    rows = list(csv.DictReader((tmp_path / "results.csv").open()))
    assert [(row["feat-loss"], row["seed"], row["steps_to_80"]) for row in rows[2:4]] == [
        ("none", "3", "never"),
        ("mse", "1", "392"),
    ]

    sweep.sweep(jobs, replace(args, baseline="feat-loss mse"))
    assert (
        cells((tmp_path / "table.md").read_text(), "steps to 80%", "clear")[-1] == "clearly later"
    )
    with pytest.raises(evaluate.InputError, match="--baseline must pick one"):
        sweep.sweep(jobs, replace(args, baseline="feat-loss sim"))


def test_an_edited_results_csv_is_not_replaced(finished_sweep, tmp_path):
    sweep.sweep(*finished_sweep)
    with (tmp_path / "results.csv").open("a") as file:
        file.write("my notes\n")
    with pytest.raises(evaluate.InputError, match="has been edited"):
        sweep.sweep(*finished_sweep)


def test_a_row_in_which_only_some_seeds_get_there_says_so():
    assert sweep_report.steps_cell([100, None, 300]) == "never in 1 of 3, else 200"


def test_the_expected_time_follows_this_machines_costs(tmp_path, monkeypatch):
    (job,) = plan("student", {"total-timesteps": ["100000"]}, tmp_path)
    seconds = []
    for slowness in (1, 3):
        costs = sweep_time.Costs(0.04 * slowness, 0.005 * slowness, 0.001 * slowness)
        monkeypatch.setattr(sweep_time, "measure_costs", lambda *_, costs=costs: costs)
        seconds.append(sweep_time.seconds_left(job))
    assert 1000 < seconds[0] < 1500 and seconds[1] == pytest.approx(3 * seconds[0], rel=0.02)


def test_evaluations_start_at_step_0_and_are_closer_at_first():
    steps = distill_student.evaluation_steps(8000, 8)
    assert (steps[0], steps[-1], len(steps)) == (0, 8000, 9) and (np.diff(steps, 2) > 0).all()
    short = distill_student.Args(total_timesteps=8000)
    assert distill_student.curve_trials(short) < 20
    assert distill_student.curve_trials(replace(short, eval_episodes=100)) == 100


def test_the_interval_of_a_success_difference_covers_the_truth_as_often_as_it_says():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(2000):
        outcome = rng.choice(4, size=100, p=[0.8, 0.1, 0.04, 0.06])  # both, ours, theirs, neither
        low, high = evaluate.success_difference(outcome <= 1, outcome % 2 == 0)["success_interval"]
        covered.append(low <= 0.06 <= high)
    assert 0.93 < np.mean(covered) < 0.975


def test_checkpoints_are_compared_on_the_same_trials(tmp_path, capsys):
    names = ("teacher-cube-1cam", "student-cube")
    args = evaluate.Args(names, camera=(50, 50, 0.9), episodes=6, json=tmp_path / "both.json")
    evaluate.main(args)
    result = json.loads(args.json.read_text())
    first, second = (result["scores"][name] for name in names)
    (difference,) = result["differences"]
    assert difference["mean_return"] == pytest.approx(second["mean_return"] - first["mean_return"])
    assert (
        difference["only_it_lifted"]
        == len(set(first["failed_trials"]) - set(second["failed_trials"]))
        > 0
    )
    assert "student-cube less teacher-cube-1cam: success +" in capsys.readouterr().out

    evaluate.main(replace(args, checkpoint=names[:1], stop_at_lift=True))
    alone = json.loads(args.json.read_text())
    assert alone["failed_trials"] == first["failed_trials"] and "mean_return" not in alone
    with pytest.raises(evaluate.InputError, match="cannot share trials"):
        evaluate.main(evaluate.Args(("student-cube", "student-mug")))
