"""Write a policy as an ONNX file, for a robot's computer that has neither torch nor PyBullet.

python tools/export_onnx.py --checkpoint student-cube-robust --out student.onnx
"""

import json
import logging
import os
import sys
import warnings
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import evaluate
from evaluate import Checkpoint, Policy, require

OPSET = 18
IR_VERSION = 8  # the oldest that has this opset, so that onnxruntime 1.14 can read the file
ACTION_MEANING = (
    "dx, dy, dz and dyaw of the fingertips in the robot's base frame: multiply by action_scale, "
    "add to the measured pose and clip to the workspace; then the gripper, which opens above 0"
)


@dataclass
class Args:
    checkpoint: str = "student-cube-robust"
    """a file, a run folder or a shipped name"""
    out: Path | None = None
    """a new file; by default the checkpoint's name with .onnx, in the working folder"""
    script: Path | None = None
    """your changed copy of a trainer, which is imported for the network that it defines"""


class ActionOnly(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, images: Tensor, joints: Tensor | None = None) -> Tensor:
        action, _ = self.policy(images, joints)
        return action


def example_inputs(policy: Policy, batch: int) -> dict[str, Tensor]:
    inputs = {"images": torch.stack([policy.reference_frame] * batch)}
    if policy.spec.joint_state:
        inputs["joints"] = torch.tensor(evaluate.START_JOINTS).float().repeat(batch, 1)
    return inputs


def metadata(policy: Policy, checkpoint: Checkpoint) -> dict[str, Any]:
    """All that a control loop needs to know. Lengths are in metres, and the yaw is in radians."""
    spec = policy.spec
    cameras: dict[str, Any] = asdict(evaluate.range_of(evaluate.trained_view(spec)))
    if spec.camera_range:
        cameras = evaluate.CAMERA_RANGES | cameras
    return {
        "task": spec.task,
        "role": spec.role,
        "cameras": spec.cams,
        "image_size": spec.image_size,
        "control_hz": evaluate.CONTROL_HZ,
        "action": ACTION_MEANING,
        "action_scale": evaluate.ACTION_SCALE.tolist(),
        "workspace_low": evaluate.WORKSPACE_LOW.tolist(),
        "workspace_high": evaluate.WORKSPACE_HIGH.tolist(),
        "start_joints": evaluate.START_JOINTS.tolist(),
        "camera_range": cameras,
        "checkpoint_sha256": checkpoint.digest,
    }


def export(policy: Policy, checkpoint: Checkpoint) -> bytes:
    inputs = example_inputs(policy, batch=2)  # the exporter takes a size of 1 for a constant
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            ActionOnly(policy).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["action"],
            dynamic_shapes={name: {0: "batch"} for name in inputs},
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    model.ir_version = IR_VERSION
    graph = model.graph
    for part in (
        graph,
        *graph.node,
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.initializer,
    ):
        part.ClearField("metadata_props")  # stack traces, with the paths of this machine
    for key, value in metadata(policy, checkpoint).items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    return model.SerializeToString()


def check_export(content: bytes, policy: Policy) -> None:
    import onnxruntime

    inputs = {name: tensor.numpy() for name, tensor in example_inputs(policy, batch=1).items()}
    (action,) = onnxruntime.InferenceSession(content).run(None, inputs)
    same = np.allclose(action, policy.act(**inputs), atol=evaluate.OUTPUT_TOLERANCE)
    require(same, "the exported network does not give the policy's action, so it was not written")


def main(args: Args) -> None:
    for package in ("onnx", "onnxscript", "onnxruntime"):
        require(find_spec(package), "exporting needs `pip install '.[onnx]'`")
    checkpoint = evaluate.read_checkpoint(args.checkpoint)
    policy = checkpoint.load(evaluate.import_network(args.script) if args.script else Policy)
    out = evaluate.user_path(args.out or f"{evaluate.short_name(args.checkpoint)}.onnx")
    require(not os.path.lexists(out), f"{out} exists; name a new file with --out")
    evaluate.prepare_output(out)

    content = export(policy, checkpoint)
    check_export(content, policy)
    with out.open("xb") as file:  # which fails if the file has appeared meanwhile
        file.write(content)
    evaluate.tell(str(out))


if __name__ == "__main__":
    evaluate.run_script(lambda: main(tyro.cli(Args, description=__doc__.splitlines()[0])))
