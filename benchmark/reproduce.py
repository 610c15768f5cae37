"""Run the paper's experiments, and write the page that compares them with its results.

    python benchmark/reproduce.py --plan

Repeat the command to carry on. Each finished run leaves one small file in --results, and is not run again.
"""

import json
import re
import shlex
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import camera_cost
import measure
import paper_report
import sweep
import tyro
from sweep_plan import Job, Point, make_job

import evaluate
from teacher_sac import require

SEEDS = (1, 2, 3)
TEACHERS: dict[str, Point] = {
    "3cam": {"cams": "3"},
    "2cam": {"cams": "2"},
    "1cam": {"cams": "1"},
    "cross-view": {"cams": "2", "fusion": "cross-view"},
    "random-camera": {"cams": "1", "random-view": "true"},
}
MAPPED = ("cube-teacher-1cam-seed1", "cube-teacher-3cam-seed1", "cube-student-3cam-seed1")


@dataclass
class Args(sweep.Resources):
    only: str = ""
    """run only the runs whose names match this regular expression, and the teachers that they need"""
    out: Path = Path("runs/paper")
    """the folder for the runs"""
    results: Path | None = None
    """the folder for the result files; by default results/ in --out"""
    page: Path | None = None
    """the report, whose figures go in images/ beside it; by default results.md in --out"""
    teacher_flags: str = ""
    """flags for every teacher, as --teacher-flags="--total-timesteps 5000" """
    student_flags: str = ""
    """flags for every student"""


def experiments(args: Args) -> list[dict[str, Job]]:
    """Units of one teacher and its students, by name, with the three-camera rows first."""
    teacher_flags, student_flags = map(read_flags, (args.teacher_flags, args.student_flags))

    def unit(task: str, seed: int, kind: str, own: Point, students: dict[str, Point]) -> dict[str, Job]:
        shared = {"task": task, "seed": str(seed)}
        teacher = make_job("teacher", teacher_flags | shared | own, args.out)
        jobs = {f"teacher-{kind}": teacher}
        for name, point in students.items():
            jobs[f"student-{name}"] = make_job("student", student_flags | shared | point, args.out, teacher)
        return {f"{task}-{name}-seed{seed}": job for name, job in jobs.items()}

    units = []
    for kind, point in TEACHERS.items():
        for seed in SEEDS:
            for task in paper_report.TASKS:
                students: dict[str, Point] = {kind: {}} if kind.endswith("cam") else {}
                if (task, kind) == ("cube", "3cam"):
                    students |= {f"feat-{loss}": {"feat-loss": loss} for loss in ("sim", "none")}
                if (task, kind, seed) == ("cube", "3cam", 1):
                    students |= {f"curriculum-{name}": {"curriculum": name} for name in ("adaptive", "none")}
                units.append(unit(task, seed, kind, point, students))
    return [*units, unit("cube", 1, "paper", {"paper": "true"}, {"paper": {"paper": "true"}})]


def timings(named: dict[str, Job]) -> dict[str, Job]:
    """Each task's timing, and the run whose folder's name hashes the same teacher's and student's flags."""
    return {f"{task}-camera-cost": named[f"{task}-student-3cam-seed1"] for task in paper_report.TASKS}


def read_flags(line: str) -> Point:
    """ "--width 8 --no-cuda" -> {"width": "8", "cuda": "false"}."""
    require(re.fullmatch(r"(\s*--[\w-]+([ =]+[^-\s]\S*)?)*\s*", line), f"cannot read the flags {shlex.quote(line)}")
    point = {}
    for negated, name, value in re.findall(r"--(no-)?([\w-]+)(?:[ =]+([^-\s]\S*))?", line):
        point[name.replace("_", "-")] = value or ("false" if negated else "true")
    return point


def is_kept(file: Path, job: Job) -> bool:
    """A file from other flags or defaults is refused: one table must not mix two recipes."""
    if not file.exists():
        return False
    same = paper_report.read_run(file)["folder"] == job.folder.name
    require(same, f"{file} comes from other flags or defaults; delete it, or name another --results")
    return True


def keep(file: Path, job: Job) -> None:
    """All that the report needs of a finished run."""
    record = {
        "folder": job.folder.name,
        "args": asdict(job.args),
        "scores": json.loads((job.folder / "result.json").read_text()),
        "curve": job.curve(),
    }
    if file.stem in MAPPED:
        trials = max(job.args.eval_episodes // 10, 1)
        options = evaluate.Args((str(job.folder),), episodes=trials, out_dir=job.folder)
        record["view_map"] = evaluate.view_map(options)
        record["view_map"]["maps"] = {file.stem: record["view_map"]["maps"][str(job.folder)]}
    measure.write_result(record, file)


def time_cameras(task: str, args: Args, recipe: Job, file: Path) -> None:
    flags = {"teacher": read_flags(args.teacher_flags), "student": read_flags(args.student_flags)}
    seconds = {role: camera_cost.whole_run_seconds(role, flags[role] | {"task": task}) for role in flags}
    measure.write_result({"folder": recipe.folder.name, "seconds": seconds}, file)


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    args.check()
    results = args.results or args.out / "results"
    try:
        wanted = re.compile(args.only)
    except re.error as error:
        sys.exit(f"error: --only is not a regular expression: {error}")
    named = {name: job for unit in experiments(args) for name, job in unit.items()}
    recipes = named | timings(named)
    require(any(map(wanted.search, recipes)), f"no run's name matches {args.only}; see --plan")
    left = [name for name, job in recipes.items() if not is_kept(results / f"{name}.json", job) and wanted.search(name)]
    missing, untimed = [named[name] for name in left if name in named], [name for name in left if name not in named]
    # A kept result holds no weights, so a teacher whose folder is gone is trained again for its students.
    needed = {other.folder for job in missing for other in (job, job.teacher) if other}
    jobs = [replace(job, name=name) for name, job in named.items() if job.folder in needed]

    def keep_if_new(job: Job) -> None:
        if not (file := results / f"{job.name}.json").exists():
            keep(file, job)

    sweep.run(jobs, args, keep_if_new)
    for name in untimed:
        print(f"then {name}: six short runs on this machine, to time each camera", flush=True)
        if not args.plan:
            time_cameras(name.split("-")[0], args, recipes[name], results / f"{name}.json")
    if not args.plan:
        if any(results.glob("*.json")):
            paper_report.main(results, args.page or args.out / "results.md")
        sweep.exit_if_unfinished(jobs)


if __name__ == "__main__":
    sweep.run_command(main)
