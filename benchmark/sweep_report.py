"""A sweep's table and plot, from the result.json and metrics.jsonl of its finished runs."""

import json
import statistics

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sweep_plan import Curve, Job, label

SCORES = {"success %": ("success_rate", 100, 1), "return": ("mean_return", 1, 0)}  # key, scale, decimals
VIEWS = ("fixed", "random")


def seeds_by_label(jobs: list[Job]) -> dict[str, list[Job]]:
    groups: dict[str, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.role != "teacher"):
        groups.setdefault(label(job, jobs), []).append(job)
    return groups


def mean_and_spread(values: list[float], decimals: int) -> str:
    if not values:
        return "-"
    spread = f" ± {statistics.stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{decimals}f}{spread}"


def markdown(rows: list[list[str]]) -> str:
    """A table under its first row, padded so that it also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def table(jobs: list[Job]) -> str:
    rows = [["run", "seeds", *(f"{view} {score}" for view in VIEWS for score in SCORES)]]
    for name, seeds in seeds_by_label(jobs).items():
        results = [json.loads((job.folder / "result.json").read_text()) for job in seeds if job.finished]
        rows.append([name, f"{len(results)} of {len(seeds)}"])
        for view in VIEWS:
            for key, scale, decimals in SCORES.values():
                rows[-1].append(mean_and_spread([scale * result[view][key] for result in results], decimals))
    return markdown(rows) + "\n\nLast checkpoints: mean ± sample standard deviation over seeds.\n"


def learning_curves(logs: list[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Steps (T,) and success in % (seeds, T). Seeds evaluate a few steps apart, so the first sets T."""
    curves = [np.transpose(log) for log in logs if log]
    steps = curves[0][0] if curves else np.empty(0)
    return steps, np.array([100 * np.interp(steps, *curve) for curve in curves])


def draw_curves(axes: Axes, title: str, groups: dict[str, list[Curve]]) -> None:
    """Each group's mean over seeds, inside a band from the worst to the best."""
    axes.set(title=f"{title}: mean, and min to max over seeds", xlabel="control steps")
    axes.set(ylabel="evaluation success (%)", ylim=(-2, 102))
    axes.grid(alpha=0.3)
    for name, logs in groups.items():
        steps, success = learning_curves(logs)
        if len(steps):
            dashes = ("-", "--", ":", "-.")[len(axes.lines) // 10 % 4]  # the colours repeat after ten
            (line,) = axes.plot(steps, success.mean(0), marker=".", linestyle=dashes, label=name)
            axes.fill_between(steps, success.min(0), success.max(0), color=line.get_color(), alpha=0.2)
    if axes.lines:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)


def plot(jobs: list[Job]) -> Figure:
    """A panel for each trainer."""
    roles = sorted({job.role for job in jobs}, reverse=True)
    figure = Figure(figsize=(8, 3.5 * len(roles)), layout="constrained")
    for role, axes in zip(roles, figure.subplots(len(roles), squeeze=False).flat, strict=True):
        groups = seeds_by_label([job for job in jobs if job.role == role])
        logs = {name: [job.curve() for job in seeds if job.finished] for name, seeds in groups.items()}
        draw_curves(axes, f"{role}s", logs)
    return figure
