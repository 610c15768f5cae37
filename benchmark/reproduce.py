"""Run the paper's experiments, and write the page that compares them with its results.

    python benchmark/reproduce.py --plan

Repeat the command to carry on. Each finished run leaves one small file in --results, and is not
run again.
"""

import re
import subprocess
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import paper_report
from camera_cost import Timing
from measure import ROOT, check_folder, digest, write_result
from paper_results import SEEDS, TASKS, read_run
from sweep_flags import Point, read_line
from sweep_inputs import BUFFER_SOURCES, TRAINERS, buffer_digest
from sweep_plan import Job, Planner
from sweep_run import Resources, require_finished, run, run_command

import evaluate
from evaluate import InputError, prepare_output, require, tell

# A teacher that trains longer makes a better student, even once its own success has levelled. So
# every teacher gets the steps that the slowest one, with one camera, needs on that object.
TEACHER_BUDGETS: dict[str, Point] = {
    "cube": {"total-timesteps": "28000"},
    "mug": {"total-timesteps": "92000"},
}
LONGER_BUDGETS: dict[str, Point] = {  # of the runs that are slower still
    "cube-teacher-random-camera": {"total-timesteps": "60000"},
    "cube-teacher-paper": {"total-timesteps": "60000"},
    "cube-student-paper": {
        "total-timesteps": "180000",
        "buffer-size": "200000",
        "learning-rate": "4e-3",
        "weight-decay": "0.03",
    },
}
# One camera has more updates by default, which would hide what a camera costs.
EQUAL_UPDATES: Point = {"train-frequency": "6", "batch-size": "32"}
PAPER_TRIALS: Point = {"eval-episodes": "100"}  # a short run would take fewer
TEACHERS: dict[str, Point] = {
    "3cam": {"cams": "3"},
    "2cam": {"cams": "2"},
    "1cam": {"cams": "1"},
    "cross-view": {"cams": "2", "fusion": "cross-view"},
    "random-camera": {"cams": "1", "random-view": "true"},
}
SET_BY_EXPERIMENTS = {
    "teacher": ("task", "seed", "paper", "cams", "fusion", "random-view"),
    "student": ("task", "seed", "paper", "teacher", "teacher-cams", "feat-loss", "curriculum"),
}
MAPPED = ("cube-teacher-1cam-seed1", "cube-teacher-3cam-seed1", "cube-student-3cam-seed1")


@dataclass
class Args(Resources):
    only: str = ""
    """run only the runs whose names match this regular expression, and the teachers they need"""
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


class Experiments:
    """The paper's runs, by name."""

    def __init__(self, args: Args) -> None:
        self.planner = Planner(args.out)
        self.flags = {
            "teacher": PAPER_TRIALS | self.read_flags("teacher", args.teacher_flags),
            "student": PAPER_TRIALS | self.read_flags("student", args.student_flags),
        }
        # Each teacher comes just before its students, and the three-camera rows come first.
        self.jobs: dict[str, Job] = {}
        for kind, point in TEACHERS.items():
            for seed in range(1, SEEDS + 1):
                for task in TASKS:
                    self.add_unit(task, seed, kind, point, students_of(task, seed, kind))
        self.add_unit("cube", 1, "paper", {"paper": "true"}, {"paper": {"paper": "true"}})

        # Each result file names a run's folder, whose name stands for the flags and the inputs.
        self.folders = {name: job.folder.name for name, job in self.jobs.items()}
        for task in TASKS:
            self.folders[f"{task}-camera-cost"] = self.folders[f"{task}-student-3cam-seed1"]
        self.origin = self.find_origin()

    def read_flags(self, role: str, line: str) -> Point:
        point = self.planner.point(role, read_line(line))
        for name in SET_BY_EXPERIMENTS[role]:
            require(name not in point, f"the experiments set each {role}'s --{name} themselves")
        return point

    def add_unit(
        self, task: str, seed: int, kind: str, own: Point, students: dict[str, Point]
    ) -> None:
        def add(role: str, row: str, point: Point, teacher: Job | None = None) -> Job:
            chosen = {"task": task, "seed": str(seed)} | point
            flags = budget(task, role, row) | self.flags[role] | chosen
            name = f"{task}-{role}-{row}-seed{seed}"
            self.jobs[name] = replace(self.planner.job(role, flags, teacher), label=name)
            return self.jobs[name]

        teacher = add("teacher", kind, own)
        for row, point in students.items():
            add("student", row, point, teacher)

    def timings(self, task: str) -> dict[str, Timing]:
        recipes = {"teacher": TEACHER_BUDGETS[task] | EQUAL_UPDATES, "student": {}}
        return {
            role: Timing(self.planner, role, recipes[role] | flags | {"task": task})
            for role, flags in self.flags.items()
        }

    def find_origin(self) -> dict[str, str | None]:
        """A digest of all the code that shapes a result, and the commit that has that code."""
        scripts = [self.planner.script(role, self.flags[role].get("script")) for role in TRAINERS]
        scorer = Path(evaluate.__file__)
        digests = [script.source.digest for script in scripts]
        digests += [buffer_digest(), digest(scorer.read_bytes())]
        files = [*(script.path for script in scripts), scorer, *BUFFER_SOURCES]
        return {"code": digest(" ".join(digests).encode()), "commit": last_commit(files)}


def budget(task: str, role: str, row: str) -> Point:
    """The flags that set a run's length. A student without any has its script's default."""
    usual = TEACHER_BUDGETS[task] if role == "teacher" else {}
    return LONGER_BUDGETS.get(f"{task}-{role}-{row}", usual)


def students_of(task: str, seed: int, kind: str) -> dict[str, Point]:
    students: dict[str, Point] = {}
    if kind.endswith("cam"):
        students[kind] = {}
    if (task, kind) == ("cube", "3cam"):
        for loss in ("sim", "none"):
            students[f"feat-{loss}"] = {"feat-loss": loss}
    if (task, kind, seed) == ("cube", "3cam", 1):
        for curriculum in ("adaptive", "none"):
            students[f"curriculum-{curriculum}"] = {"curriculum": curriculum}
    return students


def last_commit(files: list[Path]) -> str | None:
    """The commit that gave these files their content, if git has that content."""

    def git(*words: str) -> str:
        command = ["git", "-C", str(ROOT), *words, "--", *map(str, files)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        edited = git("status", "--porcelain", "--ignored")
        return None if edited else git("log", "-1", "--format=%h") or None
    except OSError, subprocess.CalledProcessError:  # there is no git, or this is no repository
        return None


def kept_names(results: Path, experiments: Experiments) -> set[str]:
    """One table must not mix recipes, so a file from other code or flags is refused."""
    files = sorted(results.glob("*.json"))
    for file in files:
        kept = read_run(file)
        advice = "name another --results, or move its files away"
        require(file.stem in experiments.folders, f"{file} is none of the experiments; {advice}")
        same_code = kept["code"] == experiments.origin["code"]
        require(same_code, f"{file} comes from other code; {advice}")
        same_flags = kept["folder"] == experiments.folders[file.stem]
        require(same_flags, f"{file} comes from other flags or inputs; {advice}")
    return {file.stem for file in files}


def summarise(job: Job) -> dict[str, Any]:
    """All that the report needs of a finished run."""
    record = {"args": asdict(job.args), "scores": job.scores(), "curve": job.curve()}
    if job.label in MAPPED:
        module = job.script.module
        policy = evaluate.load_policy(job.folder, getattr(module, "Student", module.Policy))
        trials = max(job.args.eval_episodes * evaluate.MAP_TRIALS // evaluate.SCORE_TRIALS, 1)
        record["view_map"] = evaluate.view_map(
            {job.label: policy}, trials, evaluate.REPORTING_SEED, evaluate.Args().num_envs
        )
    return record


def matching(pattern: str, names: list[str]) -> list[str]:
    try:
        matches = list(filter(re.compile(pattern).search, names))
    except re.error as error:
        raise InputError(f"--only is not a regular expression: {error}") from None
    require(matches, f"no run's name matches {pattern}; see --plan")
    return matches


def reproduce(args: Args) -> None:
    args.check()
    args = replace(args, out=check_folder(args.out))
    results = check_folder(args.results or args.out / "results")
    page = paper_report.check_page(args.page or args.out / "results.md")
    experiments = Experiments(args)
    kept = kept_names(results, experiments)
    left = [name for name in matching(args.only, list(experiments.folders)) if name not in kept]

    # A kept result holds no weights, so a teacher whose folder is gone is trained again.
    wanted = [job for name, job in experiments.jobs.items() if name in left]
    teachers = {job.teacher.label for job in wanted if job.teacher}
    jobs = [job for name, job in experiments.jobs.items() if name in left or name in teachers]
    timings = {}
    for task in TASKS:
        if f"{task}-camera-cost" in left:
            timings[f"{task}-camera-cost"] = experiments.timings(task)

    def keep(name: str, record: dict[str, Any]) -> None:
        source = {"folder": experiments.folders[name], **experiments.origin}
        write_result(source | record, results / f"{name}.json")

    def keep_if_new(job: Job) -> None:
        if not (results / f"{job.label}.json").exists():
            keep(job.label, summarise(job))

    if not args.plan:
        paper_report.prepare_page(page)
        for name in left:
            prepare_output(results / f"{name}.json")
    run(jobs, args, keep_if_new)
    for name, by_role in timings.items():
        tell(f"then {name}: six short runs on this machine, to time each camera")
        if not args.plan:
            seconds = {role: timing.whole_run_seconds() for role, timing in by_role.items()}
            keep(name, {"seconds": seconds})
    if not args.plan:
        if any(results.glob("*.json")):
            paper_report.main(results, page)
        require_finished(jobs)


if __name__ == "__main__":
    run_command(lambda: reproduce(tyro.cli(Args, description=__doc__)))
