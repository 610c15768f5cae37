"""Rebuild the results page from the files that reproduce.py keeps. It trains nothing, and takes seconds.

python benchmark/paper_report.py
"""

import json
import math
import statistics
import sys
from dataclasses import dataclass
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

import tyro
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from measure import ROOT
from sweep_report import draw_curves, markdown, mean_and_spread

import distill_student
import evaluate
import teacher_sac
from teacher_sac import InputError, require

Run = dict[str, Any]  # one file of reproduce.py
TASKS, VIEWS, SEEDS = ("cube", "mug"), ("fixed", "random"), 3
TEACHERS, STUDENTS = teacher_sac.TABLE_I, distill_student.TABLE_I
ROWS = {  # the title; the paper's success rates; its returns, for the cube and the mug, each fixed and random
    "teacher-1cam": ("teacher, 1 camera", TEACHERS[1, "concat", "fixed"], (7954, 112, 0, 0)),
    "teacher-2cam": ("teacher, 2 cameras", TEACHERS[2, "concat", "fixed"], (8321, 1598, 8440, 2216)),
    "teacher-cross-view": ("cross-view attention", TEACHERS[2, "cross-view", "fixed"], (8398, 2822, 8574, 2909)),
    "teacher-3cam": ("teacher, 3 cameras", TEACHERS[3, "concat", "fixed"], (8420, 5419, 8543, 2818)),
    "student-1cam": ("student of 1 camera", STUDENTS[1], (4286, 3673, None, None)),
    "student-2cam": ("student of 2 cameras", STUDENTS[2], (8016, 7110, 7431, 5451)),
    "student-3cam": ("student of 3 cameras", STUDENTS[3], (8389, 7815, 7567, 6334)),
    "teacher-random-camera": ("1 random camera, no distillation", TEACHERS[1, "concat", "random"], (None,) * 4),
}
FEATURE_LOSSES = {"student-3cam": "mse", "student-feat-sim": "sim", "student-feat-none": "none"}
CURRICULA = {"student-3cam": "linear", "student-curriculum-adaptive": "adaptive", "student-curriculum-none": "none"}
DEPARTURES = {"teacher-3cam": "teacher", "teacher-paper": "teacher, --paper"}
DEPARTURES |= {"student-3cam": "student", "student-paper": "student, both --paper"}
FAILS = 0.1  # a policy that lifts less often than this has not learned the task


def is_timing(name: str) -> bool:
    return name.endswith("-camera-cost")


def read_run(file: Path) -> Run:
    try:
        run = json.loads(file.read_bytes())
    except ValueError:
        run = None
    fields = {"hardware", "folder"} | ({"seconds"} if is_timing(file.stem) else {"args", "scores", "curve"})
    require(isinstance(run, dict) and fields <= run.keys(), f"{file} is not a result file of reproduce.py")
    return run


class Results:
    def __init__(self, folder: Path) -> None:
        self.files = {file.stem: read_run(file) for file in sorted(folder.glob("*.json"))}
        require(self.files, f"{folder} holds no result files; benchmark/reproduce.py writes them")
        self.runs = {name: run for name, run in self.files.items() if not is_timing(name)}

    def seeds(self, task: str, row: str, count: int = SEEDS) -> list[Run]:
        names = (f"{task}-{row}-seed{seed}" for seed in range(1, count + 1))
        return [self.runs[name] for name in names if name in self.runs]

    def rates(self, task: str, row: str, view: str) -> list[float]:
        return [run["scores"][view]["success_rate"] for run in self.seeds(task, row)]


# ---- Tables and figures ------------------------------------------------------------------------------------


def cell(runs: list[Run], view: str) -> str:
    if not runs:
        return "not run"
    success = mean_and_spread([100 * run["scores"][view]["success_rate"] for run in runs], 1)
    return f"{success} ({mean_and_spread([run['scores'][view]['mean_return'] for run in runs], 0)})"


def table_one(results: Results, task: str) -> str:
    rows = [[task, "seeds", "fixed view", "the paper", "random views", "the paper"]]
    for row, (title, rates, returns) in ROWS.items():
        runs = results.seeds(task, row)
        rows.append([title, f"{len(runs)} of {SEEDS}"])
        theirs = zip(VIEWS, rates.get(task, (None, None)), returns[2 * TASKS.index(task) :], strict=False)
        for view, rate, total in theirs:
            rows[-1] += [cell(runs, view), "-" if rate is None else f"{rate}" + f" ({total})" * (total is not None)]
    return markdown(rows)


def cube_table(results: Results, heading: str, titles: dict[str, str], seeds: int) -> str:
    rows = [[heading, "seeds", "fixed view", "random views"]]
    for row, title in titles.items():
        runs = results.seeds("cube", row, seeds)
        rows.append([title, f"{len(runs)} of {seeds}", *(cell(runs, view) for view in VIEWS)])
    return markdown(rows)


def curves(results: Results, panels: dict[str, tuple[str, dict[str, str]]], path: Path) -> str:
    """`panels` maps each title to a task and the labels of its rows. Panels without runs are left out."""
    logs = {
        title: {label: [run["curve"] for run in results.seeds(task, row)] for row, label in labels.items()}
        for title, (task, labels) in panels.items()
    }
    logs = {title: groups for title, groups in logs.items() if any(groups.values())}
    if not logs:
        return "Not run."
    figure = Figure(figsize=(8, 2.8 * len(logs)), layout="constrained")
    for axes, (title, groups) in zip(figure.subplots(len(logs), squeeze=False).flat, logs.items(), strict=True):
        draw_curves(axes, title, groups)
    figure.savefig(path, dpi=100)
    return f"![Success against control steps](images/{path.name})"


def view_maps(results: Results, path: Path) -> str:
    mapped = [run["view_map"] for row in ROWS for run in results.seeds("cube", row) if "view_map" in run]
    if not mapped:
        return "Not run."
    maps = {name: success for one in mapped for name, success in one["maps"].items()}
    evaluate.plot_view_maps(mapped[0] | {"maps": maps}, path)
    caption = f"Seed 1, {mapped[0]['episodes']} trials at each position. A teacher keeps its other cameras."
    return f"![Success over azimuth and elevation](images/{path.name})\n\n{caption}"


# ---- The paper's claims ------------------------------------------------------------------------------------


@dataclass
class Finding:
    """One test of a claim. `outcome` is 1 for it, -1 against it, 0 if unclear, and None if runs are missing."""

    outcome: int | None
    evidence: str


def beats(results: Results, task: str, view: str, better: str, worse: str) -> Finding:
    """A lead counts once it passes two standard errors, of the seeds or of the trials, whichever is larger."""
    titles = {row: title for row, (title, *_) in ROWS.items()}
    if worse in FEATURE_LOSSES:
        titles = {row: f"`{loss}`" for row, loss in FEATURE_LOSSES.items()}
    sides = [results.rates(task, row, view) for row in (better, worse)]
    figures = [f"{statistics.mean(rates):.1%}" if rates else "not run" for rates in sides]
    evidence = f"{task}, {view} view: {titles[better]} {figures[0]}, against {titles[worse]} {figures[1]}"
    if min(map(len, sides)) < SEEDS:
        return Finding(None, evidence)
    variance = 0.0
    for row, rates in zip((better, worse), sides, strict=True):
        rate, trials = statistics.mean(rates), results.seeds(task, row)[0]["scores"][view]["episodes"]
        variance += max(statistics.variance(rates), rate * (1 - rate) / trials) / SEEDS
    lead = statistics.mean(sides[0]) - statistics.mean(sides[1])
    return Finding(0 if abs(lead) <= 2 * math.sqrt(variance) else 1 if lead > 0 else -1, evidence)


def fails(results: Results, task: str, view: str, row: str) -> Finding:
    rates = results.rates(task, row, view)
    evidence = f"{task}, {view} view: " + (f"{statistics.mean(rates):.1%}" if rates else "not run")
    return Finding(None if len(rates) < SEEDS else 1 if statistics.mean(rates) < FAILS else -1, evidence)


def adds_at_most(results: Results, task: str, cams: int, share: float) -> Finding:
    """The CPU time to train a teacher and then its student, against the same with one camera."""
    if not (timing := results.files.get(f"{task}-camera-cost")):
        return Finding(None, f"{task}, {cams} cameras")
    teacher, student = (timing["seconds"][role] for role in ("teacher", "student"))
    added = (teacher[cams - 1] + student[cams - 1]) / (teacher[0] + student[0]) - 1
    parts = f"teacher {teacher[cams - 1] / teacher[0] - 1:+.0%}, student {student[cams - 1] / student[0] - 1:+.0%}"
    return Finding(1 if added <= share else -1, f"{task}, {cams} cameras: {added:+.0%} ({parts})")


def claims(results: Results) -> dict[str, list[Finding]]:
    def on_both(view: str, *pairs: tuple[str, str]) -> list[Finding]:
        return [beats(results, task, view, *pair) for task in TASKS for pair in pairs]

    teachers, students = ([f"{role}-{cams}cam" for cams in (3, 2, 1)] for role in ("teacher", "student"))
    rivals = [*zip(students, teachers, strict=True), *((student, "teacher-cross-view") for student in students)]
    return {
        "More cameras make a better teacher": [
            finding for view in VIEWS for finding in on_both(view, *pairwise(teachers))
        ],
        "One camera cannot learn the mug": [fails(results, "mug", "fixed", "teacher-1cam")],
        "From random views, students beat their teachers and cross-view attention": on_both("random", *rivals),
        "A better teacher makes a better student": on_both("random", *combinations(students, 2)),
        "`mse` beats `sim`": [beats(results, "cube", "random", "student-3cam", "student-feat-sim")],
        "Camera randomisation alone fails": [fails(results, task, "random", "teacher-random-camera") for task in TASKS],
        "A second and a third teacher camera add only 9% and 16% to the total training time": [
            adds_at_most(results, task, cams, share) for task in TASKS for cams, share in ((2, 0.091), (3, 0.16))
        ],
    }


def verdict(findings: list[Finding]) -> str:
    outcomes = {finding.outcome for finding in findings}
    if None in outcomes:
        return "not settled, as runs are missing"
    if 1 in outcomes:
        return "holds" if outcomes == {1} else "holds in part"
    return "does not hold" if -1 in outcomes else "no clear difference"


def list_claims(results: Results) -> str:
    lines, words = [], {1: "agrees", -1: "disagrees", 0: "unclear"}
    for number, (claim, findings) in enumerate(claims(results).items(), 1):
        lines.append(f"{number}. **{claim}**: {verdict(findings)}.")
        lines += [f"   - {one.evidence}: {words[one.outcome]}" for one in findings if one.outcome is not None]
    return "\n".join(lines)


# ---- The page ----------------------------------------------------------------------------------------------


def write_page(results: Results, page: Path) -> None:
    images = page.parent / "images"
    images.mkdir(parents=True, exist_ok=True)
    learners = {
        f"{role}s, {task}": (task, {row: title for row, (title, *_) in ROWS.items() if row.startswith(role)})
        for role in ("teacher", "student")
        for task in TASKS
    }
    sizes = {
        (run["args"]["task"], name.split("-")[1], run["args"]["total_timesteps"]) for name, run in results.runs.items()
    }
    trials = {run["scores"]["fixed"]["episodes"] for run in results.runs.values()}
    text = Path(__file__).with_name("paper_report.md").read_text(encoding="utf-8")
    text = text.format(
        runs=len(results.runs),
        hardware="; ".join(sorted({run["hardware"] for run in results.files.values()})),
        budgets=", ".join(f"{task} {role}s {steps:,}" for task, role, steps in sorted(sizes)),
        trials=" or ".join(map(str, sorted(trials))),
        fails=f"{FAILS:.0%}",
        cube=table_one(results, "cube"),
        mug=table_one(results, "mug"),
        learning=curves(results, learners, images / "learning_curves.png"),
        feature_losses=cube_table(results, "`--feat-loss`", FEATURE_LOSSES, SEEDS),
        feature_curves=curves(results, {"students, cube": ("cube", FEATURE_LOSSES)}, images / "feature_losses.png"),
        curricula=cube_table(results, "`--curriculum`", CURRICULA, 1),
        departures=cube_table(results, "3 cameras", DEPARTURES, 1),
        view_maps=view_maps(results, images / "view_maps.png"),
        claims=list_claims(results),
    )
    page.write_text(text, encoding="utf-8")


def main(results: Path = ROOT / "benchmark/results/paper", page: Path = ROOT / "docs/results.md") -> None:
    """Rebuild the results page.

    Args:
        results: the folder of result files
        page: the page to write; its figures go in images/ beside it
    """
    write_page(Results(results), page)
    print(page)


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
