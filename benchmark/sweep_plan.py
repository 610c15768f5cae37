"""Turn a grid of flags into checked runs, each with a folder that its flags alone decide."""

import contextlib
import hashlib
import io
import itertools
import json
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import distill_student
import teacher_sac
from teacher_sac import SCENE_VERSION, InputError, require

TRAINERS: dict[str, Any] = {"teacher": teacher_sac, "student": distill_student}
INPUT_ERRORS = (InputError, distill_student.InputError)  # each script has its own class
STEPS_PER_SECOND = {"teacher": 130, "student": 88}  # on 2 cores, with default flags
TWO_CORES = {"threads": "1", "num-envs": "4"}  # left to itself, a trainer takes the whole machine
TEACHERS = "teachers."  # the prefix of the flags that go to the students' teachers
# Flags that are hashed only when they are not at these values, so that the folders of earlier sweeps keep their names.
NEWER_FLAGS = {"margin_weight": 0, "wobble": 0, "carry_share": 1}

Grid = dict[str, list[str]]  # {"seed": ["1", "2"]}
Point = dict[str, str]  # {"seed": "1"}
Curve = list[tuple[float, float]]  # (step, success rate) at each evaluation


@dataclass
class Job:
    role: str
    point: Point
    args: Any  # the trainer's own Args, defaults included
    folder: Path
    teacher: "Job | None" = None  # must finish first
    name: str = ""  # shown in place of the flags that set it apart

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
        return self.args.threads + (self.args.num_envs + 3) // 4  # four simulators keep a core busy

    @property
    def gigabytes(self) -> float:
        pixels = self.args.cams * 84**2 if self.role == "teacher" else self.args.image_size**2
        return self.args.buffer_size * pixels * 3 / 1e9 + 1 + 0.05 * self.args.num_envs

    @property
    def seconds_left(self) -> float:
        steps_done = max((row["step"] for row in self.metrics()), default=0)
        steps_left = 0 if self.finished else max(self.args.total_timesteps - steps_done, 0)
        return steps_left / STEPS_PER_SECOND[self.role]

    def metrics(self) -> Iterator[dict[str, float]]:
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):  # a kill can cut the last row
            yield from map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())

    def curve(self) -> Curve:
        return [(row["step"], row["eval/success_rate"]) for row in self.metrics() if "eval/success_rate" in row]

    def command(self) -> list[str]:
        """The shell chooses between starting and resuming, since Slurm reruns a pre-empted job as it was."""
        script = [sys.executable, TRAINERS[self.role].__file__, "--run-dir", str(self.folder)]
        teacher = ["--teacher", str(self.teacher.folder)] if self.teacher else []
        start = shlex.join([*script, *spell(self.role, self.point), *teacher])
        resume = shlex.join([*script, "--resume"])
        saved, log = shlex.quote(str(self.folder / "args.json")), shlex.quote(str(self.log))
        return ["sh", "-c", f"exec >>{log} 2>&1; [ -f {saved} ] && exec {resume}; exec {start}"]


def points(grid: Grid) -> Iterator[Point]:
    """Every combination. A flag with no value is a switch, and --no-cuda is --cuda false."""
    switches = {name: "false" if name.rpartition(".")[2].startswith("no-") else "true" for name in grid}
    names = [name if grid[name] else re.sub(r"(^|\.)no-", r"\1", name) for name in grid]
    require(len(set(names)) == len(names), "a flag is given both with and without no-")
    for values in itertools.product(*(grid[name] or [switches[name]] for name in grid)):
        yield dict(zip(names, values, strict=True))


def spell(role: str, point: Point) -> list[str]:
    """A point, as its trainer's command line."""
    defaults, words = asdict(TRAINERS[role].Args()), []
    for name, value in (TWO_CORES | point).items():
        if role == "student" and name.startswith(TEACHERS):
            continue
        field = name.replace("-", "_")
        require(field in defaults, f"--{name} is a flag of neither the {role} nor the sweep")
        require(field not in ("run_dir", "resume"), f"the sweep sets --{name} itself; see --out")
        if isinstance(defaults[field], bool):
            require(value.lower() in ("true", "false"), f"--{name} takes true or false, not {value}")
            words.append(f"--{name}" if value.lower() == "true" else f"--no-{name}")
        else:
            words += [f"--{name}", value]
    return words


def parse(role: str, point: Point) -> Any:
    """What the trainer itself makes of these flags."""
    trainer, complaint = TRAINERS[role], io.StringIO()
    try:
        with mock.patch("sys.argv", [role, *spell(role, point)]), contextlib.redirect_stderr(complaint):
            return trainer.parse_flags(trainer.Args(), trainer.PAPER, trainer.LIMITS)
    except SystemExit:  # tyro draws a titled box, with the reason above the first rule
        box = re.sub(r"\x1b\[[\d;]*m|│", "", complaint.getvalue()).strip().partition("\n")[2]
        raise InputError(" ".join(re.split("[─╰]", box)[0].split())) from None


def make_job(role: str, point: Point, out: Path, teacher: Job | None = None) -> Job:
    """The folder's name hashes all that shapes the run: flags, defaults, and what its input files hold."""
    args = parse(role, point)
    identity = asdict(args) | {"scene": SCENE_VERSION, "tensorboard": None, "track": None}
    identity = {name: value for name, value in identity.items() if (name, value) not in NEWER_FLAGS.items()}
    if teacher:
        identity |= {"teacher": teacher.folder.name, "teacher_cams": None}
    elif role == "student":
        weights = distill_student.load_teacher(args)[0].state_dict().values()
        identity |= {"teacher": digest(b"".join(w.numpy().tobytes() for w in weights)), "teacher_cams": None}
    elif args.demos:
        identity["demos"] = teacher_sac.read_takes(args.demos, args.task)
    code = digest(json.dumps(identity, sort_keys=True).encode())
    return Job(role, point, args, out / f"{role}-{args.task}-seed{args.seed}-{code}", teacher)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:10]


def make_teacher(student_point: Point, out: Path) -> Job:
    """The teacher of a student's own task, seed and camera count."""
    student = parse("student", student_point)
    require(student.teacher is None, "--teacher and --train-teachers exclude each other")
    own = {name.removeprefix(TEACHERS): v for name, v in student_point.items() if name.startswith(TEACHERS)}
    inherited = {"task": student.task, "seed": str(student.seed), "cams": str(student.teacher_cams or 3)}
    require(not own.keys() & inherited, "teachers follow their students' --task, --seed and --teacher-cams")
    return make_job("teacher", inherited | {"cuda": str(student.cuda).lower()} | own, out)


def plan(role: str, grid: Grid, out: Path, train_teachers: bool = False) -> list[Job]:
    """Every run once, each teacher just before its students."""
    require(role == "student" or not train_teachers, "--train-teachers is for a sweep of students")
    for name in grid:
        require(train_teachers or not name.startswith(TEACHERS), f"--{name} needs --train-teachers")
    units: dict[Path | None, list[Job]] = {}
    for point in points(grid):
        if train_teachers:
            teacher = make_teacher(point, out)
            units.setdefault(teacher.folder, [teacher]).append(make_job(role, point, out, teacher))
        else:
            units.setdefault(None, []).append(make_job(role, point, out))
    return list({job.folder: job for unit in units.values() for job in unit}.values())


def label(job: Job, jobs: list[Job]) -> str:
    """What sets a run apart from the others of its trainer, seeds aside."""
    peers = [other.point for other in jobs if other.role == job.role]
    varied = [name for name, value in job.point.items() if any(peer.get(name) != value for peer in peers)]
    return job.name or ", ".join([job.role, *(f"{name} {job.point[name]}" for name in varied if name != "seed")])
