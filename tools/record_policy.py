"""Record a teacher's own lifts, so that the next teacher starts from the grasp that this one found.

python tools/record_policy.py --checkpoint teacher-mug-2cam --out demos/rim.jsonl
python teacher_sac.py --task mug --demos demos/rim.jsonl
"""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import evaluate
import teacher_sac
from teacher_sac import InputError, Policy, Take, require, tell

TRIES = 10  # for each take that is asked for
LIMITS = {
    "takes": teacher_sac.LIMITS["num_demos"],
    "wobble": teacher_sac.LIMITS["wobble"],
    "seed": teacher_sac.RUN_LIMITS["seed"],
}


@dataclass
class Args:
    checkpoint: str
    """the teacher: a file, a run folder or a shipped name"""
    out: Path
    """a new file"""
    takes: int = 200
    """lifts to record; a try that lifts nothing is dropped"""
    wobble: float = 0.3
    """as in teacher_sac.py, so that the takes show recoveries too"""
    seed: int = 1
    """for the object's starting poses, and the wobble"""


def record_lifts(policy: Policy, args: Args) -> tuple[list[Take], int]:
    """The takes, and the number of tries that they took."""
    flags: dict[str, Any] = {"task": policy.spec.task, "cams": policy.spec.cams}
    rng = np.random.default_rng(args.seed)
    seeds = rng.integers(teacher_sac.MAX_TRAINING_SEED, size=TRIES * args.takes).tolist()
    takes = []
    with teacher_sac.TeacherEnv(teacher_sac.Args(wobble=args.wobble, **flags)) as env:

        def choose_action() -> np.ndarray:
            obs = env.observe()
            return policy.act(obs["images"][None], obs["joints"][None])[0]

        for tries, seed in enumerate(seeds, 1):
            take = teacher_sac.record_take(env, choose_action, seed)
            if teacher_sac.lifts(take):
                takes.append(take)
            if len(takes) == args.takes:
                return takes, tries
    raise InputError(f"{args.checkpoint} lifted in only {len(takes)} of {len(seeds)} tries")


def prepare_new_file(path: Path) -> Path:
    path = teacher_sac.user_path(path)
    require(not os.path.lexists(path), f"{path} exists; name a new file")
    try:
        return evaluate.prepare_output(path)
    except evaluate.InputError as error:  # each script has its own class
        raise InputError(str(error)) from None


def main(args: Args) -> None:
    teacher_sac.check_limits(args, LIMITS)
    policy = teacher_sac.load_policy(args.checkpoint)
    require(policy.spec.role == "teacher", f"{args.checkpoint} is a student, not a teacher")
    out = prepare_new_file(args.out)
    torch.set_num_threads(1)

    takes, tries = record_lifts(policy, args)
    with out.open("x") as file:  # which fails if the file has appeared meanwhile
        file.writelines(json.dumps(take) + "\n" for take in takes)
    tell(f"{out}: {args.takes} lifts, from {tries} tries")


if __name__ == "__main__":
    teacher_sac.run_script(lambda: main(tyro.cli(Args, description=__doc__)))
