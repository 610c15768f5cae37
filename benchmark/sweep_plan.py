"""Turn a grid of flags into checked runs, each with a folder that its flags and inputs decide."""

import json
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from measure import digest
from sweep_flags import Grid, Point, is_known, points, spell
from sweep_inputs import TRAINERS, Input, ObjectCopy, Script, buffer_digest, read_script

from distill_student import DEFAULT_TEACHER_CAMS
from evaluate import OBJECTS_VARIABLE, RANDOM_RANGE, InputError, require, user_path

ENVS_PER_CORE = 4
TWO_CORES = {"threads": "1", "num-envs": "4"}  # left to itself, a trainer takes the whole machine
TEACHERS = "teachers."  # the prefix of the flags that go to the students' teachers
LOGGING_FLAGS = ("tensorboard", "track")  # they change nothing that a run learns

type Curve = list[tuple[float, float]]  # (step, value) at each row of a log that has the value


@dataclass
class Job:
    """One run of a trainer."""

    script: Script
    point: Point
    args: Any  # the script's own Args, defaults included
    inputs: dict[str, Input]  # by the flag that names each
    object: ObjectCopy
    out: Path
    teacher: Job | None = None  # it must finish first
    label: str = ""  # what sets it apart from the other runs, seeds aside
    duplicates: list[str] = field(default_factory=list)  # labels that spell this same run

    def __post_init__(self) -> None:
        # All that shapes the run except its seed. A file counts by its content, not by its path.
        identity = {name.replace("_", "-"): value for name, value in vars(self.args).items()}
        identity |= {name: file.digest for name, file in self.inputs.items()}
        identity |= dict.fromkeys(["seed", "teacher-cams", *LOGGING_FLAGS])
        if self.teacher:
            identity["teacher"] = self.teacher.recipe
        code = [self.script.source.digest, buffer_digest(), self.object.digest]
        self.recipe: str = digest(
            json.dumps([code, identity], sort_keys=True, default=str).encode()
        )
        self.folder = self.out / f"{self.role}-{self.args.task}-seed{self.args.seed}-{self.recipe}"

    @property
    def role(self) -> str:
        return self.script.role

    @property
    def finished(self) -> bool:
        return (self.folder / "result.json").exists()

    @property
    def started(self) -> bool:
        return (self.folder / "args.json").exists()

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def cores(self) -> int:
        simulators = (self.args.num_envs + ENVS_PER_CORE - 1) // ENVS_PER_CORE
        return self.args.threads + simulators

    @property
    def gigabytes(self) -> float:
        with self.script.reporting_errors():
            return self.script.module.gigabytes_needed(self.args)

    @property
    def trained_view(self) -> str:
        """The key in `scores` of the cameras that the run trains on."""
        if self.role == "teacher":
            return "random" if self.args.random_view else "fixed"
        own_range = vars(self.script.module.camera_range(self.args)) != vars(RANDOM_RANGE)
        return "trained" if own_range else "random"

    def curve(self, tag: str = "eval/success_rate") -> Curve:
        return [(row["step"], row[tag]) for row in read_metrics(self.folder) if tag in row]

    def scores(self) -> dict[str, Any]:
        file = self.folder / "result.json"
        try:
            return json.loads(file.read_bytes())
        except ValueError as error:
            raise InputError(f"{file} is damaged: {error}") from None

    def prepare(self) -> None:
        """Make the folder and the copies that `command` names."""
        for file in (self.script.source, *self.inputs.values()):
            file.copy_into(self.out)
        self.object.copy_into(self.out)
        self.folder.mkdir(parents=True, exist_ok=True)

    def command(self) -> list[str]:
        """The shell chooses to start or to resume, as Slurm reruns a pre-empted job unchanged."""
        folder = self.folder.absolute()
        flags = trainer_flags(self.point)
        flags |= {name: str(file.path_in(self.out)) for name, file in self.inputs.items()}
        if self.teacher:
            flags["teacher"] = str(self.teacher.folder.absolute())
        logging = {name: flags[name] for name in LOGGING_FLAGS if name in flags}

        script = [sys.executable, str(self.script.source.path_in(self.out)), f"--run-dir={folder}"]
        start = shlex.join([*script, *spell(flags, self.script.types)])
        resume = shlex.join([*script, "--resume", *spell(logging, self.script.types)])
        steps = [
            f"exec >>{shlex.quote(str(self.log.absolute()))} 2>&1",
            f"export {OBJECTS_VARIABLE}={shlex.quote(str(self.object.home_in(self.out)))}",
            f"[ -f {shlex.quote(str(folder / 'args.json'))} ] && exec {resume}",
            f"exec {start}",
        ]
        return ["sh", "-c", "; ".join(steps)]


def read_metrics(folder: Path) -> list[dict[str, float]]:
    rows = []
    with suppress(FileNotFoundError, json.JSONDecodeError):  # the last row may be half written
        for line in (folder / "metrics.jsonl").read_text().splitlines():
            rows.append(json.loads(line))
    return rows


def trainer_flags(point: Point) -> Point:
    """A point without the flags that only the sweep knows."""
    return {
        name: value
        for name, value in point.items()
        if name != "script" and not name.startswith(TEACHERS)
    }


class Planner:
    """Makes jobs. It reads each script and file once, so one name never means two contents."""

    def __init__(self, out: Path, defaults: Point = TWO_CORES) -> None:
        self.out = out
        self.defaults = defaults
        self.scripts: dict[tuple[str, str | None], Script] = {}
        self.files: dict[str, Input] = {}
        self.objects: dict[str, ObjectCopy] = {}
        self.checked: set[tuple] = set()

    def script(self, role: str, name: str | None = None) -> Script:
        if (role, name) not in self.scripts:
            self.scripts[role, name] = read_script(role, name)
        return self.scripts[role, name]

    def points(self, role: str, grid: Grid) -> Iterator[Point]:
        """Every combination. A flag that only some of the scripts have goes only to those."""
        require(grid.get("script") != [], "--script needs a value")
        flags = {name: words for name, words in grid.items() if name != "script"}
        names: list[str | None] = [*grid.get("script", [None])]
        scripts = {name: self.script(role, name) for name in names}
        for flag, words in flags.items():
            known = any(is_known(flag, script.types) for script in scripts.values())
            require(known, f"--{flag} is a flag of neither the {role} nor the sweep")
            ours = flag.removeprefix("no-") in ("run-dir", "resume")
            require(not ours, f"--{flag} is not yours to set, as each run has a folder of its own")
            idle = flag in LOGGING_FLAGS and len(words) > 1
            require(not idle, f"--{flag} changes no result, so it takes one value")
        for name, script in scripts.items():
            for point in points(flags, script.types):
                yield ({"script": name} if name else {}) | point

    def point(self, role: str, grid: Grid) -> Point:
        """The one combination of flags that are not being swept."""
        first, *others = self.points(role, grid)
        swept = [name for other in others for name in other if other[name] != first.get(name)]
        require(not swept, f"--{min(swept, default='')} takes one value here")
        return first

    def parse(self, role: str, point: Point) -> Any:
        script = self.script(role, point.get("script"))
        try:
            return script.parse(trainer_flags(self.defaults | point))
        except InputError as error:  # say which combination of a grid is at fault
            flags = [f"{name} {value}" for name, value in point.items()]
            raise InputError(f"{error} ({readable(', '.join([role, *flags]))})") from None

    def job(self, role: str, point: Point, teacher: Job | None = None) -> Job:
        script = self.script(role, point.get("script"))
        args = self.parse(role, point)
        with script.reporting_errors():
            inputs = self.own_files(script, args)
            if role == "teacher" and args.demos:
                inputs["demos"] = self.recording(script, args)
            if role == "student" and not teacher:
                inputs["teacher"] = self.teacher_file(script, args)
            if args.init:
                inputs["init"] = self.earlier_policy(script, args)
        if args.task not in self.objects:
            self.objects[args.task] = ObjectCopy.of(args.task)
        return Job(
            script, self.defaults | point, args, inputs, self.objects[args.task], self.out, teacher
        )

    def recording(self, script: Script, args: Any) -> Input:
        if args.demos not in self.files:
            self.files[args.demos] = Input(script.module.recording_bytes(args.demos), ".jsonl")
        file = self.files[args.demos]
        if self.is_new(script, file, args.task, args.num_demos):
            script.module.recorded_takes(file.content, args)
        return file

    def teacher_file(self, script: Script, args: Any) -> Input:
        file, checkpoint = self.as_first_read(script.module.named_teacher(args))
        if self.is_new(script, file, args.task, args.teacher_cams):
            script.module.load_teacher(args, checkpoint)
        return file

    def earlier_policy(self, script: Script, args: Any) -> Input:
        file, checkpoint = self.as_first_read(script.module.read_checkpoint(args.init))
        if self.is_new(script, file, args.task):
            spec = checkpoint.load(getattr(script.module, "Student", script.module.Policy)).spec
            fits = (spec.role, spec.task) == (script.role, args.task)
            require(
                fits,
                f"--init needs a {script.role} of the {args.task}, and {checkpoint} is not one",
            )
        return file

    def as_first_read(self, checkpoint: Any) -> tuple[Input, Any]:
        """Every script gets the same weights for a name, wherever it would look by itself."""
        file = self.files.setdefault(checkpoint.source, Input(checkpoint.content, ".pt"))
        return file, type(checkpoint)(checkpoint.source, file.content)

    def own_files(self, script: Script, args: Any) -> dict[str, Input]:
        """The files named by the flags that a user has added to a copy."""
        inputs = {}
        for name in script.types.keys() - self.script(script.role).types.keys():
            value = getattr(args, name.replace("-", "_"))
            if isinstance(value, str | Path) and os.path.isfile(path := user_path(value)):
                if str(path) not in self.files:
                    self.files[str(path)] = Input(path.read_bytes(), path.suffix)
                inputs[name] = self.files[str(path)]
        return inputs

    def is_new(self, *check: object) -> bool:
        """Whether this check of a file is still to be made. A large grid repeats each often."""
        new = check not in self.checked
        self.checked.add(check)
        return new


def plan(role: str, grid: Grid, out: Path, train_teachers: bool = False) -> list[Job]:
    """Every run once, each teacher just before its students."""
    require(role == "student" or not train_teachers, "--train-teachers is for a sweep of students")
    own_grid: Grid = {}
    teacher_grid: Grid = {}
    for name, words in grid.items():
        if name.startswith(TEACHERS):
            require(train_teachers, f"--{name} needs --train-teachers")
            teacher_grid[name.removeprefix(TEACHERS)] = words
        else:
            own_grid[name] = words

    planner = Planner(out)
    units: dict[Path | None, list[Job]] = {}
    for point in planner.points(role, own_grid):
        if not train_teachers:
            units.setdefault(None, []).append(planner.job(role, point))
            continue
        for teacher_point in planner.points("teacher", teacher_grid):
            teacher = make_teacher(planner, teacher_point, planner.parse("student", point))
            prefixed = {TEACHERS + name: value for name, value in teacher_point.items()}
            student = planner.job("student", point | prefixed, teacher)
            units.setdefault(teacher.folder, [teacher]).append(student)
    return labelled_once([job for unit in units.values() for job in unit])


def make_teacher(planner: Planner, point: Point, student: Any) -> Job:
    """The teacher of a student's own task, seed and camera count."""
    require(student.teacher is None, "--teacher and --train-teachers exclude each other")
    inherited = {
        "task": student.task,
        "seed": str(student.seed),
        "cams": str(student.teacher_cams or DEFAULT_TEACHER_CAMS),
    }
    require(
        not point.keys() & inherited,
        "teachers follow their students' --task, --seed and --teacher-cams",
    )
    return planner.job("teacher", inherited | {"cuda": str(student.cuda).lower()} | point)


def labelled_once(jobs: list[Job]) -> list[Job]:
    """Drop the jobs that repeat another, and give each recipe a label of its own."""
    varied = {role: varied_flags(jobs, role) for role in TRAINERS}
    budgets = {role: {j.args.total_timesteps for j in jobs if j.role == role} for role in varied}
    labels: dict[str, str] = {}
    unique: dict[Path, Job] = {}
    for job in jobs:
        flags = [f"{name} {value}" for name, value in job.point.items() if name in varied[job.role]]
        if len(budgets[job.role]) > 1 and "total-timesteps" not in varied[job.role]:
            flags.append(f"{job.args.total_timesteps} steps")  # a default that other flags decide
        label = readable(", ".join([job.role, *flags]))
        if job.folder in unique:
            if label != unique[job.folder].label:
                unique[job.folder].duplicates.append(label)
            continue
        if job.recipe not in labels:
            labels[job.recipe] = f"{label} ({job.recipe})" if label in labels.values() else label
        job.label = labels[job.recipe]
        unique[job.folder] = job
    return list(unique.values())


def seeds_by_label(jobs: list[Job]) -> dict[str, list[Job]]:
    """Teachers come first. Runs share a label only if they differ in nothing but the seed."""
    groups: dict[str, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.role != "teacher"):
        groups.setdefault(job.label, []).append(job)
    return groups


def varied_flags(jobs: list[Job], role: str) -> set[str]:
    peers = [job.point for job in jobs if job.role == role]
    names = {name for point in peers for name in point} - {"seed"}
    return {name for name in names if len({point.get(name) for point in peers}) > 1}


def readable(text: str) -> str:
    """Text as a table or a plot shows it: printable, and with single spaces."""
    letters = [letter if letter.isprintable() else ascii(letter).strip("'") for letter in text]
    return " ".join("".join(letters).split())
