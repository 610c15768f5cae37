"""The files that reproduce.py keeps, and the paper's figures that they are compared with."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import distill_student
import teacher_sac
from evaluate import require

type Run = dict[str, Any]  # one file of reproduce.py
type Pair = tuple[float | None, float | None]  # from the fixed view, and from random ones
TASKS = ("cube", "mug")
SEEDS = 3
VERSION_1_COMMIT = "2730640"  # the only code whose result files do not name it


class Row(NamedTuple):
    """A row of the paper's Table I. Its figures are by task."""

    title: str
    success: dict[str, Any]
    returns: dict[str, Pair]


ROWS = {
    "teacher-1cam": Row(
        "teacher, 1 camera",
        teacher_sac.TABLE_I[1, "concat", "fixed"],
        {"cube": (7954, 112), "mug": (0, 0)},
    ),
    "teacher-2cam": Row(
        "teacher, 2 cameras",
        teacher_sac.TABLE_I[2, "concat", "fixed"],
        {"cube": (8321, 1598), "mug": (8440, 2216)},
    ),
    "teacher-cross-view": Row(
        "cross-view attention",
        teacher_sac.TABLE_I[2, "cross-view", "fixed"],
        {"cube": (8398, 2822), "mug": (8574, 2909)},
    ),
    "teacher-3cam": Row(
        "teacher, 3 cameras",
        teacher_sac.TABLE_I[3, "concat", "fixed"],
        {"cube": (8420, 5419), "mug": (8543, 2818)},
    ),
    "student-1cam": Row(
        "student of 1 camera",
        distill_student.TABLE_I[1],
        {"cube": (4286, 3673)},
    ),
    "student-2cam": Row(
        "student of 2 cameras",
        distill_student.TABLE_I[2],
        {"cube": (8016, 7110), "mug": (7431, 5451)},
    ),
    "student-3cam": Row(
        "student of 3 cameras",
        distill_student.TABLE_I[3],
        {"cube": (8389, 7815), "mug": (7567, 6334)},
    ),
    "teacher-random-camera": Row(
        "1 random camera, no distillation",
        teacher_sac.TABLE_I[1, "concat", "random"],
        {},
    ),
}
FEATURE_LOSSES = {"student-3cam": "mse", "student-feat-sim": "sim", "student-feat-none": "none"}


def is_camera_cost(name: str) -> bool:
    return name.endswith("-camera-cost")


def read_run(file: Path) -> Run:
    try:
        run = json.loads(file.read_bytes())
    except ValueError:
        run = None
    keys = {"seconds"} if is_camera_cost(file.stem) else {"args", "scores", "curve"}
    whole = isinstance(run, dict) and {"hardware", "folder", *keys} <= run.keys()
    require(whole, f"{file} is not a result file of reproduce.py")
    return {"code": VERSION_1_COMMIT, "commit": VERSION_1_COMMIT} | run


def recipe(run: Run) -> object:
    """What the seeds of one row have in common."""
    if run["code"] == VERSION_1_COMMIT:  # its folders' digests cover the seed too
        return run["args"] | {"seed": None}
    return run["folder"].rpartition("-")[2]


class Results:
    """A folder of result files, all of which one version of the code has made."""

    def __init__(self, folder: Path) -> None:
        self.files = {file.stem: read_run(file) for file in sorted(folder.glob("*.json"))}
        require(self.files, f"{folder} holds no result files; benchmark/reproduce.py writes them")
        self.runs = {name: run for name, run in self.files.items() if not is_camera_cost(name)}

        first, *others = self.files
        self.code = self.files[first]["code"]
        for name in others:
            same = self.files[name]["code"] == self.code
            require(same, f"{first}.json and {name}.json in {folder} come from different code")

    def seeds(self, task: str, row: str, count: int = SEEDS) -> list[Run]:
        names = [f"{task}-{row}-seed{seed}" for seed in range(1, count + 1)]
        runs = [self.runs[name] for name in names if name in self.runs]
        alike = all(recipe(run) == recipe(runs[0]) for run in runs)
        require(alike, f"the seeds of {task}-{row} come from different flags or inputs")
        return runs

    def rates(self, task: str, row: str, view: str) -> list[float]:
        return [run["scores"][view]["success_rate"] for run in self.seeds(task, row)]
