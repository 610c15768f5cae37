"""A sweep's table and plot, from the result.json and metrics.jsonl of its finished runs."""

import json
import statistics

import numpy as np
from matplotlib.figure import Figure
from sweep_plan import Job, label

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


def table(jobs: list[Job]) -> str:
    """Markdown, padded so that it also reads well in a terminal."""
    rows = [["run", "seeds", *(f"{view} {score}" for view in VIEWS for score in SCORES)]]
    for name, seeds in seeds_by_label(jobs).items():
        results = [json.loads((job.folder / "result.json").read_text()) for job in seeds if job.finished]
        rows.append([name, f"{len(results)} of {len(seeds)}"])
        for view in VIEWS:
            for key, scale, decimals in SCORES.values():
                rows[-1].append(mean_and_spread([scale * result[view][key] for result in results], decimals))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    return "\n".join([*lines, "", "Last checkpoints: mean ± sample standard deviation over seeds.", ""])


def learning_curves(seeds: list[Job]) -> tuple[np.ndarray, np.ndarray]:
    """Steps (T,) and success in % (seeds, T). Seeds evaluate a few steps apart, so the first sets T."""
    tag = "eval/success_rate"
    logs = [[(row["step"], row[tag]) for row in job.metrics() if tag in row] for job in seeds if job.finished]
    curves = [np.transpose(log) for log in logs if log]
    steps = curves[0][0] if curves else np.empty(0)
    return steps, np.array([100 * np.interp(steps, *curve) for curve in curves])


def plot(jobs: list[Job]) -> Figure:
    """A panel for each trainer, with the mean over seeds inside a band from the worst to the best."""
    roles = sorted({job.role for job in jobs}, reverse=True)
    figure = Figure(figsize=(8, 3.5 * len(roles)), layout="constrained")
    for role, axes in zip(roles, figure.subplots(len(roles), squeeze=False).flat, strict=True):
        axes.set(title=f"{role}s: mean, and min to max over seeds", xlabel="control steps")
        axes.set(ylabel="evaluation success (%)", ylim=(-2, 102))
        axes.grid(alpha=0.3)
        for name, seeds in seeds_by_label([job for job in jobs if job.role == role]).items():
            steps, success = learning_curves(seeds)
            if len(steps):
                dashes = ("-", "--", ":", "-.")[len(axes.lines) // 10 % 4]  # the colours repeat after ten
                (line,) = axes.plot(steps, success.mean(0), marker=".", linestyle=dashes, label=name)
                axes.fill_between(steps, success.min(0), success.max(0), color=line.get_color(), alpha=0.2)
        if axes.lines:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
    return figure
