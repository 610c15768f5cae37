"""Draw what a policy sees, which pixels move its action, and where states fall in feature space.

    python tools/look_inside.py --checkpoint student-cube
    python tools/look_inside.py --checkpoint runs/with-feature-loss runs/without

Each picture is written as PNG and PDF.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import evaluate
from evaluate import CAMERA_NAMES, Camera, LiftEnv, Policy, Trial, require
from teacher_sac import set_simulator_state, simulator_state

LIMITS = {"states": (3, 10), "views": (2, 200), "seed": (0, 2**32)}
MAX_POLICIES = 6
MOMENTS = {"start": 0.0, "approach": 0.3, "grasp": 0.6, "lift": 1.0}  # as shares of a trial
STUDENT_VIEWS_SHOWN = 3
PATCH_SHARE = 1 / 14  # the side of the patch that is blurred out, as a share of the frame's
BLUR_SHARE = 1 / 10
FRAMES_AT_ONCE = 128

type State = list[float]


@dataclass
class Args:
    checkpoint: tuple[str, ...] = ("student-cube",)
    """students or teachers of one task: files, run folders or shipped names"""
    teacher: str | None = None
    """the students' teacher; by default a run folder's own copy, or the shipped one that it names"""
    out_dir: Path = Path("videos")
    """where the pictures go"""
    states: int = 6
    """in the feature picture, each from a trial of its own"""
    views: int = 30
    """random cameras for each of those states"""
    seed: int = evaluate.TUNING_SEED
    """which trials and cameras"""
    script: Path | None = None
    """your changed copy of a trainer, which is imported for the network that it defines"""


class Stage:
    """Shows any state to any policy, from any front camera."""

    def __init__(self, teacher: Policy, seed: int) -> None:
        self.teacher = teacher
        self.seed = seed
        self.env = LiftEnv(evaluate.trained_object(teacher.spec), teacher.spec.cams)

    def trial_states(self, index: int) -> list[State]:
        """Those that the teacher passes through on its way to a lift."""
        self.env.cams = self.teacher.spec.cams
        self.env.image_size = self.teacher.spec.image_size
        trial = Trial(self.seed, index, "fixed", stop_at_lift=True)
        return [
            simulator_state(self.env) for _ in evaluate.trial_steps(self.env, self.teacher, trial)
        ]

    def moments(self) -> dict[str, State]:
        states = self.trial_states(0)
        return {name: at_share(states, share) for name, share in MOMENTS.items()}

    def cameras(self, policy: Policy, count: int) -> list[Camera]:
        rng = np.random.default_rng(self.seed)
        within = policy.spec.camera_range or evaluate.RANDOM_RANGE
        return [Camera.random(rng, within=within) for _ in range(count)]

    def observe(self, policy: Policy, state: State, camera: Camera) -> evaluate.Observation:
        set_simulator_state(self.env, state)
        self.env.camera = camera
        self.env.cams = policy.spec.cams
        self.env.image_size = policy.spec.image_size
        return self.env.observe()

    def features(self, policy: Policy, state: State, cameras: list[Camera]) -> np.ndarray:
        """(cameras, FEATURES)."""
        seen = [self.observe(policy, state, camera) for camera in cameras]
        images, joints = (
            torch.tensor(np.stack([obs[key] for obs in seen])) for key in ("images", "joints")
        )
        with torch.no_grad():
            _, features = policy(images, joints)
        return features.numpy()


def at_share(states: list[State], share: float) -> State:
    return states[round(share * (len(states) - 1))]


def frame_grid(rows: int, columns: int) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(1.7 * columns + 0.8, 1.7 * rows + 0.8), layout="constrained")
    no_ticks: dict = {"xticks": [], "yticks": []}
    return figure, figure.subplots(rows, columns, squeeze=False, subplot_kw=no_ticks)


# ---- What the cameras see ------------------------------------------------------------------------


def cameras_picture(stage: Stage, student: Policy | None) -> Figure:
    teacher = stage.teacher
    cameras = stage.cameras(student, STUDENT_VIEWS_SHOWN) if student else []
    titles = [f"teacher: {name}" for name in CAMERA_NAMES[: teacher.spec.cams]]
    titles += [f"student: at {camera.azimuth:.0f}°" for camera in cameras]
    figure, grid = frame_grid(len(MOMENTS), len(titles))
    for row, (moment, state) in zip(grid, stage.moments().items(), strict=True):
        frames = list(stage.observe(teacher, state, Camera())["images"])
        if student:
            frames += [stage.observe(student, state, camera)["images"][0] for camera in cameras]
        for axes, frame in zip(row, frames, strict=True):
            axes.imshow(frame, interpolation="nearest")
        row[0].set_ylabel(moment)
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, size=10)
    if student:
        figure.suptitle(
            "The teacher sees all of its frames at once, and the student any one of its own"
        )
    return figure


# ---- Which pixels move the action ----------------------------------------------------------------


def saliency(policy: Policy, obs: evaluate.Observation) -> np.ndarray:
    """(cameras, H, W): how far the action moves when a patch round each pixel is blurred away.

    A gradient would miss an action that has saturated, which most of a good policy's have.
    """
    images = obs["images"]
    cams, size, _, _ = images.shape
    half = max(round(PATCH_SHARE * size / 2), 1)
    blurred = gaussian_filter(images, BLUR_SHARE * size, axes=(1, 2))
    corners = range(0, size - half, half)
    patches = [
        np.s_[cam, top : top + 2 * half, left : left + 2 * half]
        for cam in range(cams)
        for top in corners
        for left in corners
    ]
    action = policy.act(images[None], obs["joints"][None])
    total = np.zeros((cams, size, size))
    count = np.zeros_like(total)
    for first in range(0, len(patches), FRAMES_AT_ONCE):
        batch = patches[first : first + FRAMES_AT_ONCE]
        altered = np.stack([images] * len(batch))
        for frames, patch in zip(altered, batch, strict=True):
            frames[patch] = blurred[patch]
        actions = policy.act(altered, np.stack([obs["joints"]] * len(batch)))
        for patch, change in zip(batch, np.linalg.norm(actions - action, axis=1), strict=True):
            total[patch] += change
            count[patch] += 1
    return total / count.clip(min=1)


def saliency_picture(stage: Stage, policies: dict[str, Policy]) -> Figure:
    figure, grid = frame_grid(sum(policy.spec.cams for policy in policies.values()), len(MOMENTS))
    rows = iter(grid)
    for name, policy in policies.items():
        own_rows = [next(rows) for _ in range(policy.spec.cams)]
        camera = Camera.centre_of(policy.spec.camera_range or evaluate.RANDOM_RANGE)
        for column, state in enumerate(stage.moments().values()):
            obs = stage.observe(policy, state, camera)
            heat = saliency(policy, obs)
            heat /= max(heat.max(), 1e-9)
            for row, frame, cam_heat in zip(own_rows, obs["images"], heat, strict=True):
                row[column].imshow(frame.mean(axis=2), cmap="gray", vmin=0, vmax=255)
                row[column].imshow(
                    cam_heat, cmap="plasma", vmin=0, vmax=1, alpha=0.8 * cam_heat**0.7
                )
        for row, camera_name in zip(own_rows, CAMERA_NAMES, strict=False):
            label = name if policy.spec.cams == 1 else f"{name}\n{camera_name}"
            row[0].set_ylabel(label, size=9, parse_math=False)
    for axes, moment in zip(grid[0], MOMENTS, strict=True):
        axes.set_title(moment, size=10)
    figure.suptitle("Yellow: blurring these pixels changes the action most")
    return figure


# ---- One state, many cameras, one point ----------------------------------------------------------


class Scatter(NamedTuple):
    """Root-mean-square distances over all features, as shares of that between the states."""

    between_views: float  # of one state
    to_teacher: float


def scatter(features: np.ndarray, teacher_features: np.ndarray) -> Scatter:
    """From (states, views, FEATURES) and (states, FEATURES)."""

    def size(differences: np.ndarray) -> float:
        return max(float(np.sqrt(np.square(differences).sum(axis=-1).mean())), 1e-9)

    centres = features.mean(axis=1)
    return Scatter(
        between_views=size(features - centres[:, None]) / size(centres - centres.mean(axis=0)),
        to_teacher=size(features - teacher_features[:, None])
        / size(teacher_features - teacher_features.mean(axis=0)),
    )


def draw_features(
    axes: Axes, features: np.ndarray, teacher_features: np.ndarray, basis: np.ndarray
) -> None:
    """On the two main directions of `basis`, with a colour for each state."""
    centre = basis.mean(axis=0)
    _, _, directions = np.linalg.svd(basis - centre, full_matrices=False)
    plane = directions[:2].T
    for index, views in enumerate(features):
        x, y = ((views - centre) @ plane).T
        axes.scatter(x, y, s=12, color=f"C{index}", alpha=0.6, linewidths=0)
    for index, point in enumerate(teacher_features):
        x, y = (point - centre) @ plane
        axes.scatter(x, y, s=170, marker="*", color=f"C{index}", edgecolors="black")
    axes.set(xticks=[], yticks=[])
    axes.set_aspect("equal", adjustable="datalim")


def features_picture(
    stage: Stage, policies: dict[str, Policy], states: int = Args.states, views: int = Args.views
) -> Figure:
    shares = np.linspace(0, 1, states)
    shown = [at_share(stage.trial_states(index), share) for index, share in enumerate(shares)]
    theirs = np.concatenate([stage.features(stage.teacher, state, [Camera()]) for state in shown])

    figure = Figure(figsize=(max(4.2 * len(policies), 6.4), 8), layout="constrained")
    grid = figure.subplots(2, len(policies), squeeze=False)
    for (upper, lower), (name, policy) in zip(grid.T, policies.items(), strict=True):
        cameras = stage.cameras(policy, views)
        features = np.stack([stage.features(policy, state, cameras) for state in shown])
        distances = scatter(features, theirs)
        draw_features(upper, features, theirs, basis=theirs)
        upper.set_title(name, parse_math=False)
        upper.set_xlabel(f"distance to the teacher: {distances.to_teacher:.2f}")
        draw_features(lower, features, theirs[:0], basis=features.mean(axis=1))
        lower.set_xlabel(f"spread between cameras: {distances.between_views:.2f}")
    grid[0, 0].set_ylabel("on the teacher's two main directions")
    grid[1, 0].set_ylabel("on the policy's own two main directions")
    figure.suptitle(
        f"A colour is a state, a dot one of {views} cameras, and a star the teacher.\n"
        "Distances are over all features; 1 is the spread between states.",
        size=11,
    )
    return figure


# ---- The command ---------------------------------------------------------------------------------


def teacher_of(name: str, policy: Policy) -> evaluate.Checkpoint:
    checkpoint = evaluate.read_checkpoint(name)
    if policy.spec.role == "teacher":
        return checkpoint
    own_copy = Path(checkpoint.source).parent / "teacher-copy.pt"
    if own_copy.is_file() and Path(checkpoint.source).name == "policy.pt":
        return evaluate.read_checkpoint(own_copy)
    _, saved = checkpoint.unpack()
    flags = saved["args"]
    shipped = f"teacher-{policy.spec.task}-{flags.get('teacher_cams') or 3}cam"
    named = flags.get("teacher") or shipped
    is_shipped = evaluate.package_files(f"checkpoints/{Path(named).stem}.pt")
    require(is_shipped, f"{checkpoint} learned from {named}; say where that is with --teacher")
    return evaluate.read_shipped_checkpoint(Path(named).stem)


def main(args: Args) -> None:
    evaluate.check_limits(args, LIMITS)
    require(
        1 <= len(args.checkpoint) <= MAX_POLICIES, f"--checkpoint takes 1 to {MAX_POLICIES} names"
    )
    network = evaluate.import_network(args.script) if args.script else Policy
    loaded = {name: evaluate.load_policy(name, network) for name in args.checkpoint}
    students = [policy for policy in loaded.values() if policy.spec.role == "student"]
    if args.teacher:
        teacher_file = evaluate.read_checkpoint(args.teacher)
    else:
        teacher_file, *others = (teacher_of(name, policy) for name, policy in loaded.items())
        same = all(other.digest == teacher_file.digest for other in others)
        require(same, "these policies have different teachers; choose one with --teacher")
    teacher = teacher_file.load(Policy if students else network)
    require(teacher.spec.role == "teacher", f"{teacher_file} is not a teacher")
    for name, policy in loaded.items():
        require(
            policy.spec.task == teacher.spec.task,
            f"{name} and {teacher_file} lift different objects",
        )
        evaluate.trained_object(policy.spec)
    files = {
        name: [evaluate.prepare_output(args.out_dir / f"{name}.{kind}") for kind in ("png", "pdf")]
        for name in ("cameras", "saliency", "features")
    }

    policies = dict(zip(evaluate.short_names(list(loaded)), loaded.values(), strict=True))
    torch.set_num_threads(1)  # the batches are small, and more threads stall beside a training run
    stage = Stage(teacher, args.seed)
    figures = {
        "cameras": cameras_picture(stage, students[0] if students else None),
        "saliency": saliency_picture(stage, policies),
        "features": features_picture(stage, policies, args.states, args.views),
    }
    evaluate.tell(f"The teacher is {teacher_file}.")
    for name, figure in figures.items():
        for file in files[name]:
            figure.savefig(file, dpi=110)
            evaluate.tell(str(file))


if __name__ == "__main__":
    evaluate.run_script(lambda: main(tyro.cli(Args, description=__doc__)))
