"""A sweep's tables and its results.csv, from the result.json and metrics.jsonl of its runs."""

import csv
import io
import statistics
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from sweep_plan import Job, seeds_by_label, varied_flags
from sweep_stats import LEVELS, Difference, Measures, measure, paired_difference

from evaluate import require
from real_robot import markdown_table

VIEWS = ("fixed", "random")
SCORED_VIEWS = (*VIEWS, "trained")  # the last is for a student with a camera range of its own
FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet computes a cell that starts so
SCORES_CAPTION = (
    "Mean ± sample standard deviation over seeds. Success and return are those of the last "
    "checkpoints; the other columns come from the learning curves."
)
COMPARISON_CAPTION = (
    "Each row less the baseline, seed by seed. A difference is clear if its 95% interval, from a "
    "paired t-test, excludes zero; about one in twenty does so by chance. A run that never "
    "reaches a level counts as needing its whole budget."
)

type Pairs = list[tuple[Measures, Measures]]  # a row's run and the baseline's, for each seed


def mean_and_spread(values: list[float], decimals: int) -> str:
    if not values:
        return "-"
    spread = f" ± {statistics.stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{decimals}f}{spread}"


def success_and_return(scores: list[dict[str, float]]) -> tuple[str, str]:
    """From one view, over seeds. Success is in %."""
    success = mean_and_spread([100 * score["success_rate"] for score in scores], decimals=1)
    mean_return = mean_and_spread([score["mean_return"] for score in scores], decimals=0)
    return success, mean_return


def report(jobs: list[Job], baselines: dict[str, str]) -> str:
    parts = [scores_table(jobs), SCORES_CAPTION]
    for role, baseline in baselines.items():
        if table := comparison_table([job for job in jobs if job.role == role], baseline):
            parts += [table, COMPARISON_CAPTION]
    return "\n\n".join(parts) + "\n"


# ---- Each row by itself --------------------------------------------------------------------------


def scores_table(jobs: list[Job]) -> str:
    scored = {view for job in jobs if job.finished for view in job.scores()}
    views = [view for view in SCORED_VIEWS if view in (scored or VIEWS)]
    header = ["run", "seeds"]
    for view in views:
        header += [f"{view} success %", f"{view} return"]
    header += ["curve mean %", *(f"steps to {level}%" for level in LEVELS)]

    rows = [header]
    for label, seeds in seeds_by_label(jobs).items():
        finished = [job for job in seeds if job.finished]
        results = [job.scores() for job in finished]
        runs = [measure(job) for job in finished]
        row = [label, f"{len(finished)} of {len(seeds)}"]
        for view in views:
            row += success_and_return([result[view] for result in results if view in result])
        row.append(
            mean_and_spread([run.curve_mean for run in runs if run.curve_mean is not None], 1)
        )
        row += [
            steps_cell([run.steps_to[level] for run in runs if run.steps_to]) for level in LEVELS
        ]
        rows.append(row)
    return markdown_table(rows)


def steps_cell(steps: list[float | None]) -> str:
    reached = [value for value in steps if value is not None]
    if len(reached) == len(steps):
        return mean_and_spread(reached, decimals=0)
    if not reached:
        return "never"
    return (
        f"never in {len(steps) - len(reached)} of {len(steps)}, else {statistics.mean(reached):.0f}"
    )


# ---- Each row against the baseline ---------------------------------------------------------------


def choose_baselines(jobs: list[Job], wanted: str | None, role: str) -> dict[str, str]:
    """The label of each trainer's baseline: its first row, unless --baseline names another."""
    baselines: dict[str, str] = {}
    for label, seeds in seeds_by_label(jobs).items():
        baselines.setdefault(seeds[0].role, label)
    if wanted:
        labels = list(seeds_by_label([job for job in jobs if job.role == role]))
        parts = {part.strip() for part in wanted.split(",")}
        matches = [label for label in labels if parts <= set(label.split(", "))]
        require(len(matches) == 1, f"--baseline must pick one of the rows: {'; '.join(labels)}")
        (baselines[role],) = matches
    return baselines


def comparison_table(jobs: list[Job], baseline: str) -> str | None:
    measures = {
        label: {job.args.seed: measure(job) for job in seeds if job.finished}
        for label, seeds in seeds_by_label(jobs).items()
    }
    theirs = measures.pop(baseline)
    rows = [[f"against {baseline}", "measure", "difference", "95% interval", "verdict"]]
    for label, ours in measures.items():
        pairs = [(run, theirs[seed]) for seed, run in ours.items() if seed in theirs]
        if pairs:
            rows.append([label, "last success %", *compare_scores(pairs, "last_success")])
            rows.append(["", "curve mean %", *compare_scores(pairs, "curve_mean")])
            rows += [["", f"steps to {level}%", *compare_steps(pairs, level)] for level in LEVELS]
    return markdown_table(rows) if len(rows) > 1 else None


def compare_scores(pairs: Pairs, name: str) -> list[str]:
    ours = [getattr(run, name) for run, _ in pairs]
    theirs = [getattr(run, name) for _, run in pairs]
    if None in ours + theirs:
        return not_compared("there is no curve")
    if name == "curve_mean" and budgets_differ(pairs):
        return not_compared("the budgets differ")
    difference = paired_difference(ours, theirs)
    return describe(difference, len(pairs), "+.1f", "higher" if difference.mean > 0 else "lower")


def compare_steps(pairs: Pairs, level: int) -> list[str]:
    runs = [run for pair in pairs for run in pair]
    if not all(run.steps_to for run in runs):
        return not_compared("there is no curve")
    never = [run.steps_to[level] is None for run in runs]
    if all(never):
        return not_compared("no run gets there")
    if any(never) and budgets_differ(pairs):
        return not_compared("the budgets differ, and not every run gets there")

    def steps(run: Measures) -> float:
        reached = run.steps_to[level]
        return run.budget if reached is None else reached

    difference = paired_difference(
        [steps(run) for run, _ in pairs], [steps(run) for _, run in pairs]
    )
    return describe(difference, len(pairs), "+.0f", "later" if difference.mean > 0 else "sooner")


def budgets_differ(pairs: Pairs) -> bool:
    return any(ours.budget != theirs.budget for ours, theirs in pairs)


def not_compared(reason: str) -> list[str]:
    return ["-", "-", reason]


def describe(difference: Difference, seeds: int, style: str, direction: str) -> list[str]:
    mean = f"{difference.mean:{style}}"
    if difference.interval is None:
        reason = "one seed cannot tell" if seeds == 1 else "the seeds show no spread"
        return [mean, "-", f"not clear: {reason}"]
    low, high = difference.interval
    verdict = f"clearly {direction}" if difference.is_clear else "not clear"
    return [mean, f"{low:{style}} to {high:{style}}", verdict]


# ---- A line for each run -------------------------------------------------------------------------


def results_csv(jobs: list[Job]) -> str:
    flags = sorted({name for job in jobs for name in varied_flags(jobs, job.role)})
    rows = [csv_row(job, flags) for seeds in seeds_by_label(jobs).values() for job in seeds]
    text = io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def csv_row(job: Job, flags: list[str]) -> dict[str, Any]:
    row: dict[str, Any] = {"run": job.label, "seed": job.args.seed}
    for name in flags:
        value = job.point.get(name, "")
        row[name] = f"'{value}" if value.startswith(FORMULA_SIGNS) else value
    row |= {"folder": job.folder.name, "finished": job.finished}
    if not job.finished:
        return row

    for view, score in job.scores().items():
        row[f"{view}_success_percent"] = round(100 * score["success_rate"], 2)
        row[f"{view}_return"] = round(score["mean_return"], 1)
        row[f"{view}_trials"] = score["episodes"]
    run = measure(job)
    if run.curve_mean is not None:
        row["curve_mean_percent"] = round(run.curve_mean, 2)
    for level, steps in run.steps_to.items():
        row[f"steps_to_{level}"] = "never" if steps is None else round(steps)
    return row
