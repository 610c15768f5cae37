"""Draw a teacher and its student, with the shapes of the tensors that really pass through them.

python tools/diagram.py --out videos/method.png
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from evaluate import ARM_JOINTS, Policy, load_policy, prepare_output, require, run_script, tell

COLOURS = {"teacher": "#dce8f5", "student": "#fde9d0"}
LOSS_COLOUR = "#b02a2a"
BOX_HALF_WIDTH = 0.36
BOX_HALF_HEIGHT = 0.2


@dataclass
class Args:
    teacher: str = "teacher-cube-3cam"
    """a file, a run folder or a shipped name"""
    student: str = "student-cube"
    """a file, a run folder or a shipped name"""
    out: Path = Path("videos/method.png")
    """a PNG or a PDF"""


def stages(policy: Policy) -> dict[str, tuple[int, ...]]:
    """Each stage's output for one state."""
    shapes = {"frames": tuple(policy.reference_frame.shape)}
    layers = {
        "12 convolutions": policy.encoder.convolutions,
        "self-attention": policy.encoder.self_attention,
    }
    hooks = [
        layer.register_forward_hook(
            lambda _, __, out, name=name: shapes.update({name: tuple(out.shape)})
        )
        for name, layer in layers.items()
    ]
    with torch.no_grad():
        action, features = policy(policy.reference_frame[None], torch.zeros(1, ARM_JOINTS))
    for hook in hooks:
        hook.remove()
    return shapes | {"features": tuple(features[0].shape), "action": tuple(action[0].shape)}


def draw_policy(axes: Axes, policy: Policy, y: float, title: str) -> None:
    size = policy.reference_frame.shape[1]
    frames = policy.reference_frame.permute(1, 0, 2, 3).reshape(size, -1, 3).numpy()
    half_width = 0.14 * policy.spec.cams
    axes.imshow(frames, extent=(-0.45 - 2 * half_width, -0.45, y - 0.14, y + 0.14))
    axes.text(-0.45, y + 0.2, title, ha="right", weight="bold")
    for x, (name, shape) in enumerate(stages(policy).items()):
        corners_x = (x - BOX_HALF_WIDTH, x + BOX_HALF_WIDTH)
        axes.fill_between(
            corners_x, y - BOX_HALF_HEIGHT, y + BOX_HALF_HEIGHT, color=COLOURS[policy.spec.role]
        )
        axes.text(x, y, f"{name}\n{' x '.join(map(str, shape))}", ha="center", va="center")
        if x > 0:
            start, end = (x - 1 + BOX_HALF_WIDTH, y), (x - BOX_HALF_WIDTH, y)
            axes.annotate("", end, start, arrowprops={"arrowstyle": "->"})


def diagram(teacher: Policy, student: Policy) -> Figure:
    figure = Figure(figsize=(11, 2.9), layout="constrained")
    axes = figure.add_subplot()
    draw_policy(axes, teacher, y=0.9, title="teacher, frozen")
    draw_policy(axes, student, y=0, title="student")
    for x, name in ((3, "feature loss\nEq. 8 or 6"), (4, "action loss\nEq. 5")):
        arrow = {"arrowstyle": "<->", "color": LOSS_COLOUR}
        axes.annotate("", (x, BOX_HALF_HEIGHT), (x, 0.9 - BOX_HALF_HEIGHT), arrowprops=arrow)
        axes.text(x - 0.05, 0.45, name, ha="right", va="center", color=LOSS_COLOUR)
    axes.set(xlim=(-1.35, 4.45), ylim=(-0.25, 1.25))
    axes.set_axis_off()
    return figure


def main(args: Args) -> None:
    require(args.out.suffix in (".png", ".pdf"), "--out must end in .png or .pdf")
    teacher = load_policy(args.teacher)
    student = load_policy(args.student)
    require(teacher.spec.role == "teacher", f"{args.teacher} is not a teacher")
    require(student.spec.role == "student", f"{args.student} is not a student")
    diagram(teacher, student).savefig(prepare_output(args.out), dpi=100)
    tell(str(args.out))


if __name__ == "__main__":
    run_script(lambda: main(tyro.cli(Args, description=__doc__)))
