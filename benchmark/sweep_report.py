"""A sweep's table and plot, from the result.json and metrics.jsonl of its finished runs."""

import statistics
import sys
import textwrap
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from sweep_plan import Curve, Job

from real_robot import markdown_table

VIEWS = ("fixed", "random")
DASHES = ("-", "--", ":", "-.")
COLOURS = 10  # matplotlib's then repeat, and the dashes change
LEGEND_COLUMNS = 50  # characters; a longer label would squeeze the plot


def seeds_by_label(jobs: list[Job]) -> dict[str, list[Job]]:
    """Teachers come first. Runs share a label only if they differ in nothing but the seed."""
    groups: dict[str, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.role != "teacher"):
        groups.setdefault(job.label, []).append(job)
    return groups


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


def table(jobs: list[Job]) -> str:
    header = ["run", "seeds"]
    for view in VIEWS:
        header += [f"{view} success %", f"{view} return"]
    rows = [header]
    for label, seeds in seeds_by_label(jobs).items():
        results = [job.scores() for job in seeds if job.finished]
        row = [label, f"{len(results)} of {len(seeds)}"]
        for view in VIEWS:
            row += success_and_return([result[view] for result in results])
        rows.append(row)
    caption = "Last checkpoints: mean ± sample standard deviation over seeds."
    return f"{markdown_table(rows)}\n\n{caption}\n"


def learning_curves(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Steps (T,) and success in % (seeds, T). Seeds evaluate at nearly the same steps."""
    columns = [np.transpose(curve) for curve in curves if curve]
    steps = columns[0][0] if columns else np.empty(0)
    success = [100 * np.interp(steps, own_steps, rates) for own_steps, rates in columns]
    return steps, np.array(success)


def draw_curves(axes: Axes, title: str, groups: dict[str, list[Curve]]) -> None:
    """Each group's mean over seeds, inside a band from the worst to the best."""
    axes.set(title=f"{title}: mean, and min to max over seeds", xlabel="control steps")
    axes.set(ylabel="evaluation success (%)", ylim=(-2, 102))
    axes.grid(alpha=0.3)
    labels: list[str] = []
    for label, curves in groups.items():
        steps, success = learning_curves(curves)
        if len(steps) == 0:
            continue
        dashes = DASHES[len(labels) // COLOURS % len(DASHES)]
        (line,) = axes.plot(steps, success.mean(0), marker=".", linestyle=dashes, label="to come")
        axes.fill_between(steps, success.min(0), success.max(0), color=line.get_color(), alpha=0.2)
        labels.append(label)
    if labels:
        legend = axes.legend(
            loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False
        )
        # Set afterwards, since matplotlib hides a label that starts with _ and typesets $...$.
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=textwrap.fill(label, LEGEND_COLUMNS), parse_math=False)


def plot(jobs: list[Job]) -> Figure:
    """A panel for each trainer."""
    roles = sorted({job.role for job in jobs}, reverse=True)
    figure = Figure(figsize=(8, 3.5 * len(roles)), layout="constrained")
    panels = figure.subplots(len(roles), squeeze=False).flat
    for role, axes in zip(roles, panels, strict=True):
        groups = {}
        for label, seeds in seeds_by_label([job for job in jobs if job.role == role]).items():
            groups[label] = [job.curve() for job in seeds if job.finished]
        draw_curves(axes, f"{role}s", groups)
    return figure
