"""Record a teacher's own lifts, so that the next teacher starts from the grasp that this one found.

python tools/record_policy.py --checkpoint teacher-mug-2cam --out demos/rim.jsonl
python teacher_sac.py --task mug --demos demos/rim.jsonl
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import teacher_sac
from teacher_sac import InputError, TeacherEnv, load_policy, record_take, require

TRIES = 10  # for each take that is asked for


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


def main(args: Args) -> None:
    require(1 <= args.takes <= 10_000, "--takes must be from 1 to 10000")
    require(0 <= args.wobble <= 2, "--wobble must be from 0 to 2")
    require(args.seed >= 0, "--seed must not be negative")
    require(not args.out.exists(), f"{args.out} exists; name a new file")
    policy = load_policy(args.checkpoint)
    require(policy.spec.role == "teacher", f"{args.checkpoint} is a student, not a teacher")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    env = TeacherEnv(teacher_sac.Args(task=policy.spec.task, cams=policy.spec.cams, wobble=args.wobble), "fixed")  # type: ignore[arg-type]

    def choose_action() -> np.ndarray:
        obs = env.observe()
        return policy.act(obs["images"][None], obs["joints"][None])[0]

    lines = []
    for tries, seed in enumerate(np.random.default_rng(args.seed).integers(2**62, size=TRIES * args.takes), 1):
        take = record_take(env, choose_action, int(seed))
        if any(take["rewards"]):
            lines.append(json.dumps(take) + "\n")
        if len(lines) == args.takes:
            args.out.write_text("".join(lines))
            print(f"{args.out}: {args.takes} lifts, from {tries} tries")
            return
    raise InputError(f"{args.checkpoint} lifted in only {len(lines)} of {TRIES * args.takes} tries")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args, description=__doc__))
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
