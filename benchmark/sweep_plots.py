"""A sweep's learning curves and losses. A thin line is one seed, and a thick one their mean."""

import sys
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from sweep_plan import Curve, Job, seeds_by_label

DASHES = ("-", "--", ":", "-.")
COLOURS = 10  # matplotlib's then repeat, and the dashes change
LEGEND_COLUMNS = 50  # characters; a longer label would squeeze the plot
LOSSES = {
    "teacher": {"losses/qf_loss": "critics' loss", "losses/actor_loss": "actor's loss"},
    "student": {"losses/distill_loss": "action loss", "losses/feature_loss": "feature loss"},
}


def on_common_steps(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Steps (T,) and values (seeds, T). Seeds log at nearly the same steps."""
    columns = [np.transpose(curve) for curve in curves if curve]
    steps = columns[0][0] if columns else np.empty(0)
    return steps, np.array([np.interp(steps, own_steps, values) for own_steps, values in columns])


def draw_lines(axes: Axes, groups: dict[str, list[Curve]], scale: float, legend: bool) -> None:
    axes.set(xlabel="control steps")
    axes.grid(alpha=0.3)
    means = {}
    for index, (label, curves) in enumerate(groups.items()):
        steps, values = on_common_steps(curves)
        if len(steps) == 0:
            continue
        style: Any = {
            "color": f"C{index % COLOURS}",
            "linestyle": DASHES[index // COLOURS % len(DASHES)],
        }
        axes.plot(steps, scale * values.T, linewidth=0.6, alpha=0.4, **style)
        (means[label],) = axes.plot(steps, scale * values.mean(0), linewidth=2, zorder=3, **style)
    if means and legend:
        place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        box = axes.legend(
            means.values(), ["to come"] * len(means), fontsize="small", frameon=False, **place
        )
        # Set afterwards, since matplotlib hides a label that starts with _ and typesets $...$.
        for text, label in zip(box.get_texts(), means, strict=True):
            text.set(text=textwrap.fill(label, LEGEND_COLUMNS), parse_math=False)


def draw_curves(axes: Axes, title: str, groups: dict[str, list[Curve]]) -> None:
    axes.set(title=f"{title}: each seed, and their mean")
    axes.set(ylabel="evaluation success (%)", ylim=(-2, 102))
    draw_lines(axes, groups, scale=100, legend=True)


def series_by_label(jobs: list[Job], role: str, tag: str) -> dict[str, list[Curve]]:
    groups = seeds_by_label([job for job in jobs if job.role == role])
    return {
        label: [job.curve(tag) for job in seeds if job.finished] for label, seeds in groups.items()
    }


def roles_of(jobs: list[Job]) -> list[str]:
    return sorted({job.role for job in jobs}, reverse=True)  # teachers first


def plot_curves(jobs: list[Job]) -> Figure:
    """A panel for each trainer."""
    roles = roles_of(jobs)
    figure = Figure(figsize=(8, 3.5 * len(roles)), layout="constrained")
    for role, axes in zip(roles, figure.subplots(len(roles), squeeze=False).flat, strict=True):
        draw_curves(axes, f"{role}s", series_by_label(jobs, role, "eval/success_rate"))
    return figure


def plot_losses(jobs: list[Job]) -> Figure:
    """A row for each trainer, with a panel for each of its losses."""
    roles = roles_of(jobs)
    figure = Figure(figsize=(11, 3.5 * len(roles)), layout="constrained")
    for role, row in zip(roles, figure.subplots(len(roles), 2, squeeze=False), strict=True):
        for axes, (tag, name) in zip(row, LOSSES[role].items(), strict=True):
            axes.set(title=f"{role}s: {name}")
            draw_lines(axes, series_by_label(jobs, role, tag), scale=1, legend=axes is row[-1])
    return figure
