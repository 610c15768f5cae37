"""Small untrained policies, in the checkpoint format that the trainers write."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from evaluate import ACTION_SIZE, FORMAT_VERSION, SCENE_VERSION, Policy, PolicySpec


def save_policy(
    path: Path,
    role: str = "student",
    task: str = "cube",
    joint_state: bool = False,
    action: Sequence[float] | None = None,
) -> Path:
    """With `action`, the policy gives that action whatever it sees."""
    spec = PolicySpec(role, task, cams=1, width=16, joint_state=joint_state)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        policy = Policy(spec, torch.full((1, spec.image_size, spec.image_size, 3), 128, dtype=torch.uint8))
        if action is not None:
            policy.actor[-1].weight.zero_()
            policy.actor[-1].bias[:ACTION_SIZE] = torch.tensor(action).clamp(-0.9999, 0.9999).atanh()
    saved = {"format_version": FORMAT_VERSION, "scene_version": SCENE_VERSION, "spec": asdict(spec)}
    weights = {name: weight.half() for name, weight in policy.state_dict().items()}
    torch.save(saved | {"weights": weights, "reference_frame": policy.reference_frame, "args": {}}, path)
    return path
