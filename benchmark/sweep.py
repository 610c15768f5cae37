"""Run a grid of flags and seeds over one trainer, and compare the results in tables and plots.

    python benchmark/sweep.py student --feat-loss none mse sim --seed 1 2 3
    python benchmark/sweep.py student --script distill_student.py mine.py --seed 1 2 3

Every flag of the trainer takes one value or several; a switch takes true, false or both.
--script FILE ... runs your edited copies of the trainer, and is swept like any flag.
Repeat the command to carry on: finished runs are skipped, and interrupted ones resume.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import sweep_plots
import sweep_report
from measure import check_folder, check_report, digest, prepare_report, write_report
from sweep_flags import Grid, flag_types, is_known, points, read_grid, spell
from sweep_inputs import TRAINERS
from sweep_plan import Job, plan
from sweep_run import Resources, require_finished, run, run_command

from evaluate import check_output, prepare_output, require, tell


@dataclass
class Args(Resources):
    trainer: tyro.conf.Positional[Literal["teacher", "student"]]
    """teacher_sac.py or distill_student.py; it comes first, and its flags follow"""
    out: Path = Path("runs/sweep")
    """the folder for the runs, tables and plots; sweeps in one folder share their runs"""
    baseline: str | None = None
    """the row to compare the others with, as "feat-loss none"; by default the first"""
    train_teachers: bool = False
    """first train a teacher for each student's task, seed and --teacher-cams; set its flags as
    --teachers.FLAG, such as --teachers.num-demos 10 50"""


def read_command_line(words: list[str]) -> tuple[Args, Grid]:
    """Part the sweep's own flags from the grid."""
    if {"-h", "--help"} & set(words):
        tyro.cli(Args, args=["--help"], description=__doc__)
    named = words and words[0] in TRAINERS
    require(named, "name the trainer first, teacher or student; see --help")
    trainer, *flags = words

    grid = read_grid(flags)
    types = flag_types(Args)
    del types["trainer"]
    own = {name: grid.pop(name) for name in list(grid) if is_known(name, types)}
    slurm_options = own.pop("slurm-options", None)
    for name, values in own.items():
        require(len(values) <= 1, f"--{name} is the sweep's own flag, so it takes one value")
        require(values != [""], f"--{name} is empty")
    (point,) = points(own, types)

    args = tyro.cli(Args, args=[trainer, *spell(point, types)])
    require(slurm_options != [], "--slurm-options needs a value")
    args.slurm_options = tuple(slurm_options or ())
    args.check()
    args.out = check_folder(args.out)
    return args, grid


def digest_file(csv_file: Path) -> Path:
    """A CSV file has no room for a comment, so its digest is kept beside it."""
    return csv_file.with_name(f".{csv_file.name}.digest")


def check_csv(path: Path) -> None:
    if not path.is_file():
        check_output(path)
        return
    record = digest_file(path)
    untouched = record.is_file() and record.read_text() == digest(path.read_bytes())
    require(untouched, f"{path} has been edited, or is not a sweep's; move it away")


def sweep(jobs: list[Job], args: Args) -> None:
    baselines = sweep_report.choose_baselines(jobs, args.baseline, args.trainer)
    table_file = check_report(args.out / "table.md")
    csv_file = args.out / "results.csv"
    check_csv(csv_file)
    plots = {"curves": sweep_plots.plot_curves, "losses": sweep_plots.plot_losses}
    plot_files = {
        name: [check_output(args.out / f"{name}.{kind}") for kind in ("png", "pdf")]
        for name in plots
    }
    if args.plan:
        run(jobs, args)
        return

    prepare_report(table_file)
    run(jobs, args)
    report = sweep_report.report(jobs, baselines)
    tell(f"\n{report}")

    write_report(report, table_file, "benchmark/sweep.py")
    check_csv(csv_file)  # it may have been edited during the runs
    csv_file.write_bytes(sweep_report.results_csv(jobs).encode())
    digest_file(csv_file).write_text(digest(csv_file.read_bytes()))
    tell(f"{table_file}\n{csv_file}")
    for name, plot in plots.items():
        figure = plot(jobs)
        for file in plot_files[name]:
            figure.savefig(prepare_output(file), dpi=120)
            tell(str(file))
    require_finished(jobs)


def main() -> None:
    args, grid = read_command_line(sys.argv[1:])
    sweep(plan(args.trainer, grid, args.out, args.train_teachers), args)


if __name__ == "__main__":
    run_command(main)
