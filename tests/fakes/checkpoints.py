"""Small untrained policies, in the checkpoint format that the trainers write."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

import teacher_sac
from teacher_sac import ACTION_SIZE, Policy, PolicySpec


def save_policy(
    path: Path,
    role: str = "student",
    task: str = "cube",
    joint_state: bool = False,
    action: Sequence[float] | None = None,
) -> Path:
    """With `action`, the policy gives that action whatever it sees."""
    camera_range = teacher_sac.RANDOM_RANGE if role == "student" else None
    spec = PolicySpec(
        role, task, cams=1, width=16, joint_state=joint_state, camera_range=camera_range
    )
    grey = torch.full((1, spec.image_size, spec.image_size, 3), 128, dtype=torch.uint8)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        policy = Policy(spec, grey)
        if action is not None:
            policy.actor[-1].weight.zero_()
            policy.actor[-1].bias[:ACTION_SIZE] = (
                torch.tensor(action).clamp(-0.9999, 0.9999).atanh()
            )
    policy = teacher_sac.as_saved(policy)
    saved = {
        "format_version": teacher_sac.CHECKPOINT_VERSION,
        "scene_version": teacher_sac.SCENE_VERSION,
        "spec": asdict(spec),
        "weights": teacher_sac.half_precision(policy),
        "reference_frame": grey,
        "reference_output": teacher_sac.reference_output(policy),
        "args": {},
    }
    torch.save(saved, path)
    return path
