"""Judge each of the paper's claims by the kept results."""

import math
import statistics
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from typing import Literal

from paper_results import FEATURE_LOSSES, ROWS, SEEDS, TASKS, Results
from sweep_stats import steps_to

from real_robot import markdown_table

FAILS = 0.1  # a policy that lifts less often than this has not learned the task
LEVEL = 80  # the success, in %, at which the steps that a run needs are counted
STANDARD_ERRORS = 2  # that a lead must pass
ADDED_TIME = {2: 0.091, 3: 0.16}  # the paper's, by teacher cameras, as a share of one camera's


@dataclass
class Finding:
    """One test of a claim."""

    outcome: Literal["agrees", "disagrees", "unclear", "missing"]
    evidence: str = ""
    by_steps: bool = False  # it compares the steps needed, and not the last score


def beats(results: Results, task: str, view: str, better: str, worse: str) -> Finding:
    ours = results.rates(task, better, view)
    theirs = results.rates(task, worse, view)
    if min(len(ours), len(theirs)) < SEEDS:
        return Finding("missing")

    titles = {name: row.title for name, row in ROWS.items()}
    if worse in FEATURE_LOSSES:
        titles = {name: f"`{loss}`" for name, loss in FEATURE_LOSSES.items()}
    evidence = (
        f"{task}, {view} view: {titles[better]} {statistics.mean(ours):.1%}, "
        f"against {titles[worse]} {statistics.mean(theirs):.1%}"
    )
    lead = statistics.mean(ours) - statistics.mean(theirs)
    variance = sum(variance_of_mean(results, task, row, view) for row in (better, worse))
    return judge(lead, variance, evidence)


def sooner(results: Results, task: str, better: str, worse: str) -> Finding:
    """A run that never reaches the level counts as needing its whole budget."""
    steps: dict[str, list[float]] = {}
    words = []
    for row in (better, worse):
        runs = results.seeds(task, row)
        if len(runs) < SEEDS:
            return Finding("missing", by_steps=True)
        reached = [steps_to(LEVEL, run["curve"]) if run["curve"] else None for run in runs]
        budget = runs[0]["args"]["total_timesteps"]
        steps[row] = [budget if step is None else step for step in reached]
        bound = "over " if None in reached else ""
        words.append(f"{ROWS[row].title} {bound}{statistics.mean(steps[row]):,.0f}")

    evidence = f"{task}, steps to {LEVEL}%: {', against '.join(words)}"
    lead = statistics.mean(steps[worse]) - statistics.mean(steps[better])
    variance = sum(statistics.variance(values) / SEEDS for values in steps.values())
    return replace(judge(lead, variance, evidence), by_steps=True)


def judge(lead: float, variance: float, evidence: str) -> Finding:
    if abs(lead) <= STANDARD_ERRORS * math.sqrt(variance):
        return Finding("unclear", evidence)
    return Finding("agrees" if lead > 0 else "disagrees", evidence)


def variance_of_mean(results: Results, task: str, row: str, view: str) -> float:
    """From the spread of the seeds or from the number of trials, whichever gives more."""
    rates = results.rates(task, row, view)
    rate = statistics.mean(rates)
    trials = results.seeds(task, row)[0]["scores"][view]["episodes"]
    return max(statistics.variance(rates), rate * (1 - rate) / trials) / SEEDS


def fails(results: Results, task: str, view: str, row: str) -> Finding:
    rates = results.rates(task, row, view)
    if len(rates) < SEEDS:
        return Finding("missing")
    rate = statistics.mean(rates)
    return Finding("agrees" if rate < FAILS else "disagrees", f"{task}, {view} view: {rate:.1%}")


def adds_little_time(results: Results, task: str, cams: int) -> Finding:
    """The CPU time to train a teacher and then its student, against the same with one camera."""
    timing = results.files.get(f"{task}-camera-cost")
    if not timing:
        return Finding("missing")

    def added(*roles: str) -> float:
        with_one = sum(timing["seconds"][role][0] for role in roles)
        with_more = sum(timing["seconds"][role][cams - 1] for role in roles)
        return with_more / with_one - 1

    total = added("teacher", "student")
    parts = f"teacher {added('teacher'):+.0%}, student {added('student'):+.0%}"
    evidence = f"{task}, {cams} cameras: {total:+.0%} ({parts})"
    return Finding("agrees" if total <= ADDED_TIME[cams] else "disagrees", evidence)


def claims(results: Results) -> dict[str, list[Finding]]:
    def on_both_tasks(view: str, *pairs: tuple[str, str]) -> list[Finding]:
        return [beats(results, task, view, *pair) for task in TASKS for pair in pairs]

    def sooner_on_both_tasks(*pairs: tuple[str, str]) -> list[Finding]:
        return [sooner(results, task, *pair) for task in TASKS for pair in pairs]

    teachers = ["teacher-3cam", "teacher-2cam", "teacher-1cam"]
    students = ["student-3cam", "student-2cam", "student-1cam"]
    rivals = list(zip(students, teachers, strict=True))
    rivals += [(student, "teacher-cross-view") for student in students]
    return {
        "More cameras make a better teacher": [
            *on_both_tasks("fixed", *pairwise(teachers)),
            *on_both_tasks("random", *pairwise(teachers)),
            *sooner_on_both_tasks(*pairwise(teachers)),
        ],
        "One camera cannot learn the mug": [fails(results, "mug", "fixed", "teacher-1cam")],
        "From random views, students beat their teachers and cross-view attention": (
            on_both_tasks("random", *rivals)
        ),
        "A better teacher makes a better student": [
            *on_both_tasks("random", *combinations(students, 2)),
            *sooner_on_both_tasks(*combinations(students, 2)),
        ],
        "`mse` beats `sim`": [beats(results, "cube", "random", "student-3cam", "student-feat-sim")],
        "Camera randomisation alone fails": [
            fails(results, task, "random", "teacher-random-camera") for task in TASKS
        ],
        "A second and a third teacher camera add only 9% and 16% to the total training time": [
            adds_little_time(results, task, cams) for task in TASKS for cams in ADDED_TIME
        ],
    }


def verdict(findings: list[Finding]) -> str:
    outcomes = {finding.outcome for finding in findings}
    if "missing" in outcomes:
        return "not settled, as runs are missing"
    if "agrees" in outcomes:
        return "holds" if outcomes == {"agrees"} else "holds in part"
    return "does not hold" if "disagrees" in outcomes else "no clear difference"


def list_claims(results: Results) -> str:
    lines = []
    for number, (claim, findings) in enumerate(claims(results).items(), 1):
        text = verdict([finding for finding in findings if not finding.by_steps])
        if by_steps := [finding for finding in findings if finding.by_steps]:
            text = f"by the last score, {text}; by the steps needed, {verdict(by_steps)}"
        lines.append(f"{number}. **{claim}**: {text}.")
    return "\n".join(lines)


def evidence_table(results: Results) -> str:
    rows = [["claim", "what we saw", "outcome"]]
    for number, findings in enumerate(claims(results).values(), 1):
        for finding in findings:
            if finding.outcome != "missing":
                rows.append([str(number), finding.evidence, finding.outcome])
    return markdown_table(rows)
