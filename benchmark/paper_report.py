"""Rebuild the results page from the files that reproduce.py keeps. It trains nothing.

python benchmark/paper_report.py
"""

import sys
from pathlib import Path
from typing import Any

import tyro
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from measure import ROOT, check_folder, check_report, prepare_report, write_report
from paper_claims import FAILS, LEVEL, evidence_table, list_claims
from paper_results import FEATURE_LOSSES, ROWS, SEEDS, TASKS, Results, Run
from sweep_plots import draw_curves
from sweep_report import VIEWS, success_and_return

import distill_student
import evaluate
import teacher_sac
from evaluate import check_output, flag, prepare_output, require, run_script, tell, user_path
from real_robot import markdown_table

CURRICULA = {
    "student-3cam": "linear",
    "student-curriculum-adaptive": "adaptive",
    "student-curriculum-none": "none",
}
DEPARTURES = {
    "teacher-3cam": "teacher",
    "teacher-paper": "teacher, --paper",
    "student-3cam": "student",
    "student-paper": "student, both --paper",
}
TRAINERS: dict[str, Any] = {"teacher": teacher_sac, "student": distill_student}
FIGURES = ("learning_curves.png", "feature_losses.png", "view_maps.png")


# ---- Tables --------------------------------------------------------------------------------------


def our_cell(runs: list[Run], view: str) -> str:
    if not runs:
        return "not run"
    success, mean_return = success_and_return([run["scores"][view] for run in runs])
    return f"{success} ({mean_return})"


def steps_cell(runs: list[Run]) -> str:
    return f"{runs[0]['args']['total_timesteps']:,}" if runs else "-"


def paper_cell(success: float | None, mean_return: float | None) -> str:
    if success is None:
        return "-"
    return f"{success}" if mean_return is None else f"{success} ({mean_return})"


def table_one(results: Results, task: str) -> str:
    rows = [[task, "seeds", "steps", "fixed view", "the paper", "random views", "the paper"]]
    for name, row in ROWS.items():
        runs = results.seeds(task, name)
        cells = [row.title, f"{len(runs)} of {SEEDS}", steps_cell(runs)]
        successes = row.success.get(task, (None, None))
        returns = row.returns.get(task, (None, None))
        for view, success, mean_return in zip(VIEWS, successes, returns, strict=True):
            cells += [our_cell(runs, view), paper_cell(success, mean_return)]
        rows.append(cells)
    return markdown_table(rows)


def cube_table(results: Results, heading: str, titles: dict[str, str], seeds: int) -> str:
    rows = [[heading, "seeds", "steps", "fixed view", "random views"]]
    for name, title in titles.items():
        runs = results.seeds("cube", name, seeds)
        scores = [our_cell(runs, view) for view in VIEWS]
        rows.append([title, f"{len(runs)} of {seeds}", steps_cell(runs), *scores])
    return markdown_table(rows)


def departures_table(results: Results) -> str:
    """The table, and what --paper sets today that the code of its rows could not."""
    table = cube_table(results, "3 cameras", DEPARTURES, seeds=1)
    lacking = []
    for role, trainer in TRAINERS.items():
        for run in results.seeds("cube", f"{role}-paper", count=1):
            absent = [
                spell(name, value)
                for name, value in trainer.PAPER.items()
                if name not in run["args"] and trainer.VERSION_1_FLAGS.get(name) != value
            ]
            if absent:
                lacking.append(f"- The {role} lacked {' and '.join(absent)}.")
    if not lacking:
        return table
    note = "The code that made the `--paper` rows undid fewer departures than `--paper` does:"
    return "\n".join([table, "", note, "", *lacking])


def spell(name: str, value: Any) -> str:
    if isinstance(value, tuple):
        value = " ".join(map(str, value))
    if isinstance(value, bool):
        return f"`{flag(name if value else f'no_{name}')}`"
    return f"`{flag(name)} {value:g}`" if isinstance(value, float) else f"`{flag(name)} {value}`"


# ---- Figures -------------------------------------------------------------------------------------


def curves(results: Results, panels: dict[str, tuple[str, dict[str, str]]], path: Path) -> str:
    """`panels` maps each title to a task and its rows' labels. Panels without runs are left out."""
    drawn = {}
    for title, (task, labels) in panels.items():
        groups = {}
        for name, label in labels.items():
            groups[label] = [run["curve"] for run in results.seeds(task, name)]
        if any(groups.values()):
            drawn[title] = groups
    if not drawn:
        return "Not run."

    figure = Figure(figsize=(8, 2.8 * len(drawn)), layout="constrained")
    all_axes = figure.subplots(len(drawn), squeeze=False).flat
    for axes, (title, groups) in zip(all_axes, drawn.items(), strict=True):
        draw_curves(axes, title, groups)
    figure.savefig(path, dpi=100)
    return f"![Success against control steps](images/{path.name})"


def learning_curves(results: Results, path: Path) -> str:
    panels = {}
    for role in ("teacher", "student"):
        labels = {name: row.title for name, row in ROWS.items() if name.startswith(role)}
        for task in TASKS:
            panels[f"{role}s, {task}"] = (task, labels)
    return curves(results, panels, path)


def view_maps(results: Results, path: Path) -> str:
    runs = [run for name in ROWS for run in results.seeds("cube", name)]
    mapped = [run["view_map"] for run in runs if "view_map" in run]
    if not mapped:
        return "Not run."
    maps = {name: success for one in mapped for name, success in one["maps"].items()}
    ranges = dict.fromkeys(maps, vars(evaluate.RANDOM_RANGE))
    evaluate.plot_view_maps(mapped[0] | {"maps": maps, "ranges": ranges}, path)
    trials = mapped[0]["episodes"]
    caption = f"Seed 1, {trials} trials at each position. A teacher keeps its other cameras."
    return f"![Success over azimuth and elevation](images/{path.name})\n\n{caption}"


# ---- The page ------------------------------------------------------------------------------------


def name_code(results: Results) -> str:
    """Commits that differ only in other files hold the same code, so there may be several."""
    commits = sorted({run["commit"] for run in results.files.values() if run["commit"]})
    return f"commit {' or '.join(commits)}" if commits else f"not committed; digest {results.code}"


def figure_files(page: Path) -> list[Path]:
    return [page.parent / "images" / name for name in FIGURES]


def check_page(page: Path) -> Path:
    """Refuse a page that would replace anything but an earlier one, and write nothing."""
    page = check_report(page)
    require(page.suffix == ".md", f"--page must name a .md file, not {page}")
    check_folder(page.parent / "images")
    for figure in figure_files(page):
        check_output(figure)
    return page


def prepare_page(page: Path) -> None:
    prepare_report(page)
    for figure in figure_files(page):
        prepare_output(figure)


def write_page(results: Results, page: Path) -> None:
    learning_file, feature_file, maps_file = figure_files(page)
    trials = {run["scores"]["fixed"]["episodes"] for run in results.runs.values()}
    template = Path(__file__).with_name("paper_report.md").read_text(encoding="utf-8")
    text = template.format(
        runs=len(results.runs),
        code=name_code(results),
        hardware="; ".join(sorted({run["hardware"] for run in results.files.values()})),
        trials=" or ".join(map(str, sorted(trials))),
        fails=f"{FAILS:.0%}",
        cube=table_one(results, "cube"),
        mug=table_one(results, "mug"),
        feature_losses=cube_table(results, "--feat-loss", FEATURE_LOSSES, SEEDS),
        curricula=cube_table(results, "--curriculum", CURRICULA, seeds=1),
        departures=departures_table(results),
        claims=list_claims(results),
        evidence=evidence_table(results),
        level=LEVEL,
        learning=learning_curves(results, learning_file),
        feature_curves=curves(results, {"students, cube": ("cube", FEATURE_LOSSES)}, feature_file),
        view_maps=view_maps(results, maps_file),
    )
    write_report(text, page, "benchmark/paper_report.py, from benchmark/paper_report.md")


def main(
    results: Path = ROOT / "benchmark/results/paper", page: Path = ROOT / "docs/results.md"
) -> None:
    """Rebuild the results page.

    Args:
        results: the folder of result files
        page: the page to write; its figures go in images/ beside it
    """
    page = check_page(page)
    kept = Results(user_path(results))
    prepare_page(page)
    write_page(kept, page)
    tell(str(page))


if __name__ == "__main__":
    run_script(lambda: tyro.cli(main))
