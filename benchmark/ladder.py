"""Climb from the paper's recipe to ours, one departure at a time, and say what each one buys.

    python benchmark/ladder.py student --plan

Repeat the command to carry on: finished runs are skipped, and interrupted ones resume.
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from measure import check_folder, check_report, hardware, prepare_report, write_report
from sweep_flags import Point, read_line
from sweep_plan import Job, Planner, read_metrics, seeds_by_label
from sweep_report import compare_scores, mean_and_spread, steps_cell
from sweep_run import Resources, require_finished, run, run_command
from sweep_stats import measure, steps_to

from evaluate import check_limits, require, tell
from real_robot import markdown_table

SHORT_BUDGETS = {"teacher": "3000", "student": "5000"}  # in steps
EVALUATIONS: Point = {"evals": "4", "eval-episodes": "24"}
LEVEL = 50  # success, in %; the low rungs get no further at a short budget
# What gets a run to learn at all comes first, since nothing can show a gain on a run that does not.
FIRST_RUNGS = {
    "teacher": ["episode_steps", "lifted_steps", "demo_share", "bc_weight", "n_step"],
    "student": ["episode_steps", "lifted_steps", "views", "teacher_share", "feat_weight"],
}
# Short episodes, and fewer views of easy states, each take two flags, which share a rung.
SECOND_FLAG = {"episode_steps": "lifted_steps", "approach_share": "carry_share"}
CAPTION = (
    "Each rung keeps the departures above it. A cell is the mean ± sample standard deviation over "
    "seeds. The gain is in the curve's mean success, against the rung above, with the interval of "
    "a paired t-test. Seconds leave out evaluations, and were measured on {hardware}, with "
    "`--cores {cores} --clock {clock}`."
)

type Clock = Literal["wall", "cpu"]


@dataclass
class Args(Resources):
    trainer: tyro.conf.Positional[Literal["teacher", "student"]]
    """teacher_sac.py or distill_student.py"""
    seeds: int = 3
    """training seeds for each rung, from 1 up"""
    flags: str = ""
    """flags for every run, as --flags="--task mug"; a departure that is set here has no rung"""
    clock: Clock = "wall"
    """cpu adds up the time of a run's processes, and so suits a machine that is not quiet"""
    out: Path = Path("runs/ladder")
    """the folder for the runs and the table"""


def as_words(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def rungs(planner: Planner, role: str, common: Point) -> dict[str, Point]:
    """The flags of each rung, by its label. The first is --paper, and the last is the default."""
    point = common | {"paper": "true"}
    ours = vars(planner.parse(role, common))
    papers = vars(planner.parse(role, point))
    departures = [name for name in ours if name != "paper" and ours[name] != papers[name]]
    first = [name for name in FIRST_RUNGS[role] if name in departures]

    points = {"--paper": point}
    order = list(dict.fromkeys(first + departures))
    added: list[str] = []
    for name in order:
        flag = name.replace("_", "-")
        point = point | {flag: as_words(ours[name])}
        shown = "by default" if ours[name] is None else point[flag]
        added.append(f"{flag} {shown}")
        if SECOND_FLAG.get(name) in departures:
            continue  # the next flag completes this rung
        label = "+ " + ", ".join(added)
        points[label] = common if name == order[-1] else point
        added = []
    return points


def plan(args: Args) -> list[Job]:
    planner = Planner(args.out)
    short_run = {"total-timesteps": SHORT_BUDGETS[args.trainer]} | EVALUATIONS
    common = short_run | planner.point(args.trainer, read_line(args.flags))
    require(not {"seed", "paper"} & set(common), "the ladder sets --seed and --paper itself")
    jobs = []
    for seed in range(1, args.seeds + 1):
        for label, point in rungs(planner, args.trainer, common).items():
            job = planner.job(args.trainer, point | {"seed": str(seed)})
            require(job.args.evals > 0, "the ladder compares learning curves, so it needs --evals")
            jobs.append(replace(job, label=label))
    return jobs


def training_seconds(row: dict[str, float], clock: Clock) -> float:
    if clock == "cpu":
        return row["cpu_seconds"]  # the evaluations' processes are not in it
    return row["seconds"] - row["eval/seconds"]


def curve_in_seconds(job: Job, clock: Clock) -> list[tuple[float, float]]:
    evaluations = [row for row in read_metrics(job.folder) if "eval/success_rate" in row]
    return [(training_seconds(row, clock), row["eval/success_rate"]) for row in evaluations]


def table(jobs: list[Job], clock: Clock) -> str:
    rows = [["rung", "last success %", f"steps to {LEVEL}%", f"seconds to {LEVEL}%", "seconds"]]
    rows[0] += ["gain", "95% interval", "verdict"]
    above: dict[int, Any] = {}
    for label, seeds in seeds_by_label(jobs).items():
        finished = [job for job in seeds if job.finished]
        runs = {job.args.seed: measure(job) for job in finished}
        curves = [curve_in_seconds(job, clock) for job in finished]
        pairs = [(ours, above[seed]) for seed, ours in runs.items() if seed in above]
        rows.append(
            [
                label,
                mean_and_spread([ours.last_success for ours in runs.values()], decimals=1),
                steps_cell([ours.steps_to[LEVEL] for ours in runs.values()]),
                steps_cell([steps_to(LEVEL, curve) for curve in curves]),
                mean_and_spread([curve[-1][0] for curve in curves], decimals=0),
                *(compare_scores(pairs, "curve_mean") if pairs else ["-"] * 3),
            ]
        )
        above = runs
    return markdown_table(rows)


def main(args: Args) -> None:
    args.check()
    check_limits(args, {"seeds": (1, 100)})
    args = replace(args, out=check_folder(args.out))
    page = check_report(args.out / f"{args.trainer}-ladder.md")
    jobs = plan(args)
    if args.plan:
        run(jobs, args)
        return

    prepare_report(page)
    run(jobs, args)
    caption = CAPTION.format(hardware=hardware(), cores=args.cores, clock=args.clock)
    report = f"{table(jobs, args.clock)}\n\n{caption}\n"
    write_report(report, page, "benchmark/ladder.py")
    tell(f"\n{report}\n{page}")
    require_finished(jobs)


if __name__ == "__main__":
    run_command(lambda: main(tyro.cli(Args, description=__doc__)))
