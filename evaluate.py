"""Score and compare policies, film them, or map the camera positions from which they work.

    python evaluate.py --checkpoint student-cube --view random --capture-video
    python evaluate.py --checkpoint runs/first runs/second

This is the protocol of Table I in Acar et al. (RA-L 2023), whose equations are cited as "Eq. n".

    1. Scoring       the flags, a score, a comparison and a view map
    2. The networks  the encoder and the policy
    3. The task      actions, cameras, the env, and its form for other libraries
    4. Machinery     trials, checkpoints, objects, the simulator, and checks on flags and outputs

A block between >>> and <<< is shared with the other scripts, so that each can stand alone.
"""

import functools
import hashlib
import importlib.util
import io
import itertools
import json
import math
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, TextIO

import gymnasium as gym
import numpy as np
import pybullet
import pybullet_data
import torch
import tyro
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image, ImageDraw
from torch import Tensor, nn
from tqdm import tqdm

# ==== 1. Scoring ==================================================================================


@dataclass
class Args:
    checkpoint: tuple[str, ...] = ("student-cube",)
    """a file, a run folder or a shipped name; several are compared on the same trials"""
    script: Path | None = None
    """your changed copy of a trainer, which is imported for the network that it defines"""
    view: Literal["fixed", "random", "trained"] = "random"
    """the front camera: fixed, anywhere in the task's range, or as in the policy's training"""
    camera: tuple[float, float, float] | None = None
    """or place it yourself: azimuth and elevation in degrees, and distance in metres"""
    episodes: int | None = None
    """trials: 100, or with --view-map 10 at each position"""
    seed: int = 1000
    """which trials; 1000 is for reported scores and 0 for tuning"""
    stop_at_lift: bool = False
    """end a trial at its lift: the same success rate several times sooner, but no return"""
    changed_object: bool = False
    """score a policy even if its object has changed since it was trained"""
    json: Path | None = None
    """write the result to this file"""
    capture_video: bool = False
    """film the first trials side by side, as a GIF in --out-dir"""
    video_trials: int = 8
    """how many trials to film; from random views, each has its own camera"""
    failed_only: bool = False
    """film only trials that failed"""
    view_map: bool = False
    """plot success over azimuth and elevation, as a PNG in --out-dir"""
    out_dir: Path = Path("videos")
    """where the GIF and the map go"""
    num_envs: int = field(default_factory=lambda: min(usable_cores(), 16))
    """worker processes; the result does not depend on it"""


SCORE_TRIALS = 100
MAP_TRIALS = 10  # at each position
MAP_COLUMNS = 10
MAP_ROWS = 8
MAP_AZIMUTH_MARGIN = 30  # degrees by which a map reaches past the range of training
MAP_ELEVATION_MARGINS = (15, 20)  # below and above


def main(args: Args) -> None:
    check_flags(args)
    network = import_network(args.script) if args.script else Policy
    # Each file is read once, so that a score and its film come from the same weights.
    checkpoints = {name: read_checkpoint(name) for name in args.checkpoint}
    policies = {name: checkpoint.load(network) for name, checkpoint in checkpoints.items()}
    for policy in policies.values():
        if args.changed_object:
            policy.spec = replace(policy.spec, object_digest=read_object(policy.spec.task).digest)
        trained_object(policy.spec)
    trials = [] if args.view_map else common_trials(list(policies.values()), args)

    json_file = prepare_output(args.json) if args.json else None
    picture_name = name_picture(args)
    picture = prepare_output(args.out_dir / picture_name) if picture_name else None
    require(not picture or picture != json_file, f"--json {args.json} is where the picture goes")

    if args.view_map:
        assert picture
        result = view_map(policies, args.episodes or MAP_TRIALS, args.seed, args.num_envs)
        plot_view_maps(result, picture)
        lines = [str(picture)]
    else:
        returns = {name: returns_of(policy, trials, args) for name, policy in policies.items()}
        scores = {name: score(policies[name], trials[0], returns[name]) for name in policies}
        differences = compare(returns, args)
        lines = [describe_score(checkpoints[name], trials[0].view, scores[name]) for name in scores]
        lines += map(describe_difference, differences)
        first = args.checkpoint[0]
        result = {"scores": scores, "differences": differences} if differences else scores[first]
        if picture:
            filmed = film(policies[first], trials, result, args, picture)
            lines.append(str(picture) if filmed else "no trial failed, so there is nothing to film")

    if json_file:
        result["sha256"] = {name: checkpoint.digest for name, checkpoint in checkpoints.items()}
        json_file.write_text(json.dumps(result, indent=1) + "\n")
    print(*lines, sep="\n")


def common_trials(policies: list[Policy], args: Args) -> list[Trial]:
    tasks = {policy.spec.task for policy in policies}
    require(len(tasks) == 1, f"policies for {' and '.join(sorted(tasks))} cannot share trials")
    view: View
    if args.view == "trained":
        view, *others = {trained_view(policy.spec) for policy in policies}
        require(not others, "--view trained needs policies that were trained on the same range")
    else:
        view = Camera(*args.camera) if args.camera else args.view
    indices = range(args.episodes or SCORE_TRIALS)
    return [Trial(args.seed, index, view, args.stop_at_lift) for index in indices]


def returns_of(policy: Policy, trials: list[Trial], args: Args) -> list[float]:
    return [outcome.total_reward for outcome in run_trials(policy, trials, args.num_envs)]


def score(policy: Policy, trial: Trial, returns: list[float]) -> dict[str, Any]:
    """One cell of Table I, the success rate and the mean return, and where the camera stood."""
    result = summarise(returns)
    if trial.stop_at_lift:
        del result["mean_return"]
    scored_range = range_of(trial.view)
    trained_range = range_of(trained_view(policy.spec))
    return result | {
        "failed_trials": [index for index, total in enumerate(returns) if total == 0],
        "camera_range": asdict(scored_range),
        "trained_range": asdict(trained_range),
        "outside_training": not trained_range.includes(scored_range),
        "object_digest": read_object(policy.spec.task).digest,
    }


def range_of(view: View) -> CameraRange:
    if isinstance(view, CameraRange):
        return view
    if view == "random":
        return RANDOM_RANGE
    camera = view if isinstance(view, Camera) else Camera()
    return CameraRange(*[(getattr(camera, name),) * 2 for name in CAMERA_LIMITS])


def describe_score(checkpoint: Checkpoint, view: View, result: dict[str, Any]) -> str:
    line = f"{checkpoint}, {describe_view(view)}: {describe(result)}"
    if result["outside_training"]:
        trained_range = CameraRange(**result["trained_range"])
        line += f"\n  The camera goes outside the range that it was trained on: {trained_range}."
    return line


def compare(returns: dict[str, list[float]], args: Args) -> list[dict[str, Any]]:
    """Each policy less each earlier one, trial by trial, with 95% intervals."""
    differences = []
    for baseline, name in itertools.combinations(returns, 2):
        ours = np.array(returns[name])
        theirs = np.array(returns[baseline])
        difference: dict[str, Any] = {"checkpoint": name, "baseline": baseline}
        difference |= success_difference(ours > 0, theirs > 0)
        if not args.stop_at_lift and len(ours) > 1:
            gains = ours - theirs
            radius = Z_95 * gains.std(ddof=1) / math.sqrt(len(gains))
            difference["mean_return"] = gains.mean()
            difference["return_interval"] = [gains.mean() - radius, gains.mean() + radius]
        differences.append(difference)
    return differences


def success_difference(ours: np.ndarray, theirs: np.ndarray) -> dict[str, Any]:
    """Agresti and Min's interval, which adds half a trial to each of the four paired outcomes."""
    wins = int(np.sum(ours & ~theirs))
    losses = int(np.sum(theirs & ~ours))
    n = len(ours) + 2
    centre = (wins - losses) / n
    radius = Z_95 * math.sqrt(wins + losses + 1 - n * centre**2) / n
    return {
        "success_rate": (wins - losses) / len(ours),
        "success_interval": [max(centre - radius, -1), min(centre + radius, 1)],
        "only_it_lifted": wins,
        "only_baseline_lifted": losses,
    }


def describe_difference(difference: dict[str, Any]) -> str:
    def in_words(value: float, low: float, high: float, style: str) -> str:
        verdict = "clear" if low > 0 or high < 0 else "not clear"
        return f"{value:{style}} (95% interval {low:{style}} to {high:{style}}, {verdict})"

    low, high = difference["success_interval"]
    line = f"{difference['checkpoint']} less {difference['baseline']}: "
    line += "success " + in_words(difference["success_rate"], low, high, "+.1%")
    if "mean_return" in difference:
        low, high = difference["return_interval"]
        line += ", mean return " + in_words(difference["mean_return"], low, high, "+.0f")
    return line


def film(
    policy: Policy, trials: list[Trial], result: dict[str, Any], args: Args, path: Path
) -> bool:
    """Film the first trials that were scored, and say whether there were any."""
    if args.failed_only:
        trials = [trials[index] for index in result["failed_trials"]]
    if trials:
        save_gif(policy, trials[: args.video_trials], args.num_envs, path)
    return bool(trials)


def view_map(policies: dict[str, Policy], episodes: int, seed: int, workers: int) -> dict[str, Any]:
    """Each policy's success rate on a grid of camera positions, with a row for each elevation."""
    ranges = {name: policy.spec.camera_range or RANDOM_RANGE for name, policy in policies.items()}
    azimuths, elevations = map_grid(list(ranges.values()))
    maps = {}
    for name, policy in policies.items():
        distance = Camera.centre_of(ranges[name]).distance
        trials = [
            Trial(seed, index, Camera(azimuth, elevation, distance), stop_at_lift=True)
            for elevation in elevations
            for azimuth in azimuths
            for index in range(episodes)
        ]
        lifted = [outcome.total_reward > 0 for outcome in run_trials(policy, trials, workers)]
        maps[name] = np.reshape(lifted, (len(elevations), len(azimuths), -1)).mean(axis=2).tolist()
    return {
        "azimuths": azimuths,
        "elevations": elevations,
        "episodes": episodes,
        "maps": maps,
        "ranges": {name: asdict(camera_range) for name, camera_range in ranges.items()},
    }


def map_grid(ranges: list[CameraRange]) -> tuple[list[float], list[float]]:
    """Azimuths and elevations that reach well past all of these ranges."""
    azimuths = [end for camera_range in ranges for end in camera_range.azimuth]
    elevations = [end for camera_range in ranges for end in camera_range.elevation]
    below, above = MAP_ELEVATION_MARGINS
    lowest, highest = CAMERA_LIMITS["elevation"]
    left = min(azimuths) - MAP_AZIMUTH_MARGIN
    right = max(azimuths) + MAP_AZIMUTH_MARGIN
    bottom = max(min(elevations) - below, lowest)
    top = min(max(elevations) + above, highest)
    columns = np.linspace(left, right, MAP_COLUMNS).round(1)
    rows = np.linspace(bottom, top, MAP_ROWS).round(1)
    return columns.tolist(), rows.tolist()


def plot_view_maps(result: dict[str, Any], path: Path) -> None:
    maps = result["maps"]
    titles = short_names(list(maps))
    figure = Figure(figsize=(1 + 3.6 * len(maps), 3.3), layout="constrained")
    panels = figure.subplots(1, len(maps), sharey=True, squeeze=False)[0]
    for panel, title, (name, success) in zip(panels, titles, maps.items(), strict=True):
        mesh = panel.pcolormesh(result["azimuths"], result["elevations"], success, vmin=0, vmax=1)
        camera_range = CameraRange(*map(tuple, result["ranges"][name].values()))
        left, right = camera_range.azimuth
        bottom, top = camera_range.elevation
        box = Rectangle((left, bottom), right - left, top - bottom)
        box.set(fill=False, color="red", linestyle="--")
        panel.add_patch(box)
        panel.set_title(title, parse_math=False)
        panel.set(xlabel=f"azimuth (degrees), at {Camera.centre_of(camera_range).distance:g} m")
    panels[0].set(ylabel="elevation (degrees)")
    figure.colorbar(mesh, ax=panels, label="success (dashed: camera range)")
    figure.savefig(path, dpi=120)


def short_names(checkpoints: list[str]) -> list[str]:
    names = [short_name(checkpoint) for checkpoint in checkpoints]
    return names if len(set(names)) == len(names) else checkpoints


def short_name(checkpoint: str) -> str:
    """A checkpoint's file name, except that a policy.pt goes by its run folder."""
    path = Path(os.path.abspath(user_path(checkpoint)))
    return path.parent.name if path.name == "policy.pt" else path.name.removesuffix(".pt")


def name_picture(args: Args) -> str | None:
    if args.view_map:
        return "view_map.png"
    if args.failed_only:
        return f"{short_name(args.checkpoint[0])}-failed.gif"
    if args.capture_video:
        return f"{short_name(args.checkpoint[0])}.gif"
    return None


# ==== 2. The networks =============================================================================

# >>> networks (owner: evaluate.py)
FEATURES = 64  # the size of o in Eq. 2
FIRST_STRIDE = 4
HEAD_WIDTH = 128  # of the hidden layers of the actor and the critics
GREY = (128, 128, 128)
TAN = (171, 138, 100)  # the table, which fills most of a frame
PIXEL_SCALE = 64
JOINT_SCALE = 4  # per radian, which gives the joints' movements about the pixels' size


@dataclass(frozen=True)
class PolicySpec:
    """Everything needed to rebuild a policy around its weights."""

    role: str  # "teacher" or "student"
    task: str
    cams: int
    width: int
    image_size: int = 84
    joint_state: bool = False
    fusion: str = "concat"
    layout: str = "standard"  # or "compact"
    camera_range: CameraRange | None = None  # of the front camera in training; None if it was fixed
    object_digest: str | None = None  # of the object that it was trained on


class Layout(NamedTuple):
    """The parts of an encoder that differ between the teacher's and the compact one."""

    convolutions: nn.Sequential
    halvings: int  # of a frame's side, after the first convolution
    token_features: int  # what is kept of each token before the tokens are flattened
    projection_width: int
    zero_colour: tuple[int, ...]  # the pixel that the first convolution sees as zero


def standard_layout(width: int) -> Layout:
    """The teacher's. Shrinking early is what makes a CPU enough."""
    half = width // 2
    convolutions = nn.Sequential(
        nn.Conv2d(3, half, 6, stride=FIRST_STRIDE, padding=1),  # 84 pixels a side become 21
        nn.ReLU(inplace=True),
        nn.Conv2d(half, half, 3, stride=2, padding=1),  # then 11
        nn.ReLU(inplace=True),
        Residual(half),
        nn.Conv2d(half, width, 3, stride=2, padding=1),  # then 6
        nn.ReLU(inplace=True),
        Residual(width),
        Residual(width),
        Residual(width),
        nn.Conv2d(width, width, 1),
    )
    return Layout(
        convolutions, halvings=2, token_features=16, projection_width=256, zero_colour=GREY
    )


def compact_layout(width: int) -> Layout:
    """As wide in the first layers, which must find a small object, and far cheaper after them."""
    half = width // 2
    middle = 3 * width // 4
    convolutions = nn.Sequential(
        nn.Conv2d(3, half, FIRST_STRIDE, stride=FIRST_STRIDE),  # 84 pixels a side become 21
        nn.ReLU(inplace=True),
        nn.Conv2d(half, half, 3, stride=2, padding=1),  # then 11
        nn.ReLU(inplace=True),
        Residual(half, second_kernel=1),
        nn.Conv2d(half, middle, 3, stride=2, padding=1),  # then 6
        nn.ReLU(inplace=True),
        Residual(middle, second_kernel=1),
        nn.Conv2d(middle, width, 3, stride=2, padding=1),  # then 3
        nn.ReLU(inplace=True),
        Residual(width, second_kernel=1),
        nn.Conv2d(width, width, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(width, width, 1),
    )
    return Layout(
        convolutions, halvings=3, token_features=32, projection_width=128, zero_colour=TAN
    )


LAYOUTS = {"standard": standard_layout, "compact": compact_layout}


class Encoder(nn.Module):
    """f in Eq. 2: twelve convolutions and one self-attention layer, which the cameras share.

    Every shipped checkpoint needs these layers as they are. To change the student's alone, use
    `StudentEncoder` in distill_student.py.
    """

    start_joints: Tensor
    zero_colour: Tensor

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.spec = spec
        width = spec.width
        layout = LAYOUTS[spec.layout](width)
        self.convolutions = layout.convolutions
        tokens = math.ceil(spec.image_size // FIRST_STRIDE / 2**layout.halvings) ** 2
        self.position = nn.Parameter(0.1 * torch.randn(tokens, width))
        self.self_attention = Attention(width)
        self.cross_attention = Attention(width) if spec.fusion == "cross-view" else None
        self.squeeze = nn.Linear(width, layout.token_features)

        inputs = spec.cams * tokens * layout.token_features
        if spec.joint_state:
            inputs += ARM_JOINTS
        self.project = nn.Sequential(
            mlp(inputs, layout.projection_width, FEATURES),
            nn.LayerNorm(FEATURES),
            nn.Tanh(),
        )
        self.register_buffer("start_joints", torch.tensor(START_JOINTS).float(), persistent=False)
        zero_colour = torch.tensor(layout.zero_colour).repeat(spec.image_size)  # a row of pixels
        self.register_buffer("zero_colour", zero_colour.view(-1, 3).float(), persistent=False)

    def forward(self, images: Tensor, joints: Tensor | None = None) -> Tensor:
        """uint8 (B, cameras, H, W, 3) images and (B, 7) joint angles -> (B, FEATURES)."""
        self.check_input(images, joints)
        dtype = fastest_float(images.device) if self.training else torch.float32
        with torch.autocast(images.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            pixels = images.flatten(0, 1).to(dtype)
            pixels.sub_(self.zero_colour.to(dtype)).div_(PIXEL_SCALE)
            pixels = pixels.permute(0, 3, 1, 2)  # (B * cameras, 3, H, W)
            tokens = self.convolutions(pixels).flatten(2).mT  # (B * cameras, tokens, width)
            tokens = self.self_attention(tokens + self.position.to(dtype))
            tokens = tokens.unflatten(0, images.shape[:2])  # (B, cameras, tokens, width)
            if self.cross_attention:  # Jangir et al.: each of two cameras reads from the other
                tokens = self.cross_attention(tokens, context=tokens.flip(1))
            flat = self.squeeze(tokens).flatten(1).float()
        if self.spec.joint_state and joints is not None:
            movement = joints.float() - self.start_joints
            flat = torch.cat([flat, JOINT_SCALE * movement], dim=1)
        return self.project(flat)

    def check_input(self, images: Tensor, joints: Tensor | None) -> None:
        cams, size = self.spec.cams, self.spec.image_size
        require(
            images.dtype == torch.uint8 and images.shape[1:] == (cams, size, size, 3),
            f"images must be uint8 (N, {cams}, {size}, {size}, 3), "
            f"not {images.dtype} {tuple(images.shape)}",
        )
        if self.spec.joint_state:
            fits = joints is not None and joints.shape == (len(images), ARM_JOINTS)
            require(fits, f"this policy needs joint angles too, as (N, {ARM_JOINTS})")


class Policy(nn.Module):
    """An encoder, and an actor that gives the mean and the width of a tanh-squashed Gaussian."""

    encoder_class = Encoder

    def __init__(self, spec: PolicySpec, reference_frame: Tensor) -> None:
        super().__init__()
        self.spec = spec
        self.reference_frame = reference_frame  # (cameras, H, W, 3): what it expects to see
        self.encoder = self.encoder_class(spec)
        self.encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.actor = mlp(FEATURES, HEAD_WIDTH, HEAD_WIDTH, 2 * ACTION_SIZE)

    def forward(self, images: Tensor, joints: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The deterministic action, (B, 5), and the features that it came from, (B, FEATURES)."""
        features = self.encoder(images, joints)
        mean = self.actor(features)[:, :ACTION_SIZE]
        return mean.tanh(), features

    @torch.no_grad()
    def act(self, images: np.ndarray, joints: np.ndarray | None = None) -> np.ndarray:
        """uint8 (N, cameras, H, W, 3), and (N, 7) joint angles if it needs them -> (N, 5)."""
        device = self.encoder.position.device
        frames = torch.tensor(np.ascontiguousarray(images), device=device)
        angles = None
        if joints is not None and self.spec.joint_state:
            angles = torch.tensor(np.ascontiguousarray(joints, np.float32), device=device)
            require(angles.isfinite().all(), "joint angles must be finite")
        action, _ = self(frames, angles)
        return action.cpu().numpy()


class Residual(nn.Module):
    """Two convolutions, whose output is added to their input."""

    def __init__(self, channels: int, second_kernel: int = 3) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, second_kernel, padding=second_kernel // 2)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x).relu_()
        return (self.second(hidden) + x).relu_()


class Attention(nn.Module):
    """One residual attention head, in which `tokens` read from `context`, or from each other."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.query = nn.Linear(channels, channels)
        self.key = nn.Linear(channels, channels)
        self.value = nn.Linear(channels, channels)

    def forward(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        """Both inputs, and the output, are (..., tokens, channels)."""
        x = self.norm(tokens)
        context = x if context is None else self.norm(context)
        # The backward pass of torch's fused attention is five times slower than this on a CPU.
        scores = self.query(x) @ self.key(context).mT / math.sqrt(x.shape[-1])
        return tokens + scores.softmax(-1) @ self.value(context)


def mlp(*sizes: int) -> nn.Sequential:
    """Linear layers of these sizes, with LayerNorm and ReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        if layers:
            layers += [nn.LayerNorm(inputs), nn.ReLU()]
        layers.append(nn.Linear(inputs, outputs))
    return nn.Sequential(*layers)


def fastest_float(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Where torch has to emulate it, it is far slower."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        in_hardware = torch.cpu._is_avx512_bf16_supported()
        native = in_hardware and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native else torch.float32


# <<< networks fa71ee5c

# ==== 3. The task =================================================================================

# >>> task (owner: evaluate.py)
# Lengths are in metres, in the robot's base frame: x forward, z up.
# A pose is the fingertips' (x, y, z, yaw), with the yaw in radians.
SCENE_VERSION = 1  # checkpoints record it; raise it when what a policy sees or does changes
CONTROL_HZ = 10
EPISODE_STEPS = 100
ACTION_SIZE = 5  # dx, dy, dz and dyaw in [-1, 1], then the gripper
ARM_ACTIONS = 4
GRIPPER = 4  # its place in an action; it opens above 0
ACTION_SCALE = np.array([0.03, 0.03, 0.03, 0.2])
WORKSPACE_LOW = np.array([0.3, -0.25, 0.012, -1.9])
WORKSPACE_HIGH = np.array([0.7, 0.25, 0.35, 1.9])
ARM_JOINTS = 7
START_JOINTS = np.array([0, 0.00573, 0, -2.36059, 0, 2.36632, math.pi / 4])  # (0.5, 0, 0.22, 0)

# A random view draws each of these uniformly. Eq. 4 gives one angle from 0 to an unstated limit;
# we take both sides of the front camera, and vary the other parameters as the paper's text does.
CAMERA_RANGES = {
    "azimuth": (-60, 60),  # degrees from +x towards +y, so that 0 faces the robot
    "elevation": (20, 55),
    "distance": (0.75, 1.1),
    "fov": (40, 55),  # the vertical field of view
    "aspect": (0.9, 1.33),
    "roll": (-5, 5),
    "x": (0.45, 0.55),  # the point that it looks at
    "y": (-0.05, 0.05),
    "z": (0.05, 0.15),
}
CAMERA_LIMITS = {"azimuth": (-360, 360), "elevation": (0, 90), "distance": (0.2, 5)}
FULL_TURN = 360


@dataclass(frozen=True)
class CameraRange:
    """Where a random camera may stand. The defaults are those of the task's random view."""

    azimuth: tuple[float, float] = CAMERA_RANGES["azimuth"]
    elevation: tuple[float, float] = CAMERA_RANGES["elevation"]
    distance: tuple[float, float] = CAMERA_RANGES["distance"]

    def __post_init__(self) -> None:
        for name, (lowest, highest) in CAMERA_LIMITS.items():
            low, high = getattr(self, name)
            if not lowest <= low <= high <= highest:
                rule = f"LOW and then HIGH, both from {lowest} to {highest}"
                raise InputError(f"the {name} range must be {rule}")
        low, high = self.azimuth
        if high - low > FULL_TURN:
            raise InputError("the azimuth range spans more than a full turn")

    def __str__(self) -> str:
        units = {"azimuth": "degrees", "elevation": "degrees", "distance": "m"}
        spans = [f"{name} {low:g} to {high:g} {units[name]}" for name, (low, high) in self.items()]
        return ", ".join(spans)

    def items(self) -> Iterable[tuple[str, tuple[float, float]]]:
        return vars(self).items()

    def includes(self, other: CameraRange) -> bool:
        for name, (low, high) in self.items():
            other_low, other_high = getattr(other, name)
            start = other_low - low
            if name == "azimuth":
                if high - low == FULL_TURN:
                    continue
                start %= FULL_TURN
            if start < 0 or start + (other_high - other_low) > high - low:
                return False
        return True


RANDOM_RANGE = CameraRange()


def next_pose(pose: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Where an action sends the fingertips from their measured pose."""
    step = ACTION_SCALE * np.clip(action[:ARM_ACTIONS], -1, 1)
    return np.clip(pose + step, WORKSPACE_LOW, WORKSPACE_HIGH)


# <<< task 35b0649a

# >>> env (owner: evaluate.py)
SPAWN_LOW = (0.4, -0.15, -math.pi)  # the object's x, y and yaw
SPAWN_HIGH = (0.6, 0.15, math.pi)
LIFT_HEIGHT = 0.1
LIFT_REWARD = 100.0  # at every step at which the object is lifted
MAX_IMAGE_SIZE = 4096
FILM_SIZE = 168  # pixels
CAMERA_NAMES = ("front", "hand", "side")
SIDE_AZIMUTH = 90
HAND_CAMERA_AHEAD = 0.06  # of the fingertips
HAND_CAMERA_ABOVE = 0.07
HAND_CAMERA_AIM_BELOW = 0.06
HAND_CAMERA_FOV = 80


@dataclass(frozen=True)
class Camera:
    """A third-person camera, in the terms of CAMERA_RANGES. The defaults are the front camera."""

    azimuth: float = 0.0
    elevation: float = 35.0
    distance: float = 0.9
    fov: float = 45.0
    aspect: float = 1.0
    roll: float = 0.0
    x: float = 0.5
    y: float = 0.0
    z: float = 0.1

    def __post_init__(self) -> None:
        finite = all(map(math.isfinite, vars(self).values()))
        if not (finite and self.distance > 0 and self.aspect > 0 and 0 < self.fov < 180):
            raise InputError(f"{self} cannot be rendered")

    @staticmethod
    def random(
        rng: np.random.Generator, spread: float = 1.0, within: CameraRange = RANDOM_RANGE
    ) -> Camera:
        """Eq. 4. `spread` is the share of each range in use, about `Camera.centre_of(within)`."""
        centre = Camera.centre_of(within)
        values = {}
        for name, (low, high) in (CAMERA_RANGES | vars(within)).items():
            start = getattr(centre, name)
            values[name] = start + spread * (rng.uniform(low, high) - start)
        return Camera(**values)

    @staticmethod
    @functools.cache
    def centre_of(within: CameraRange) -> Camera:
        """The front camera, moved to the middle of each range that it lies outside."""
        values = {}
        for name, (low, high) in within.items():
            if not low <= getattr(Camera, name) <= high:
                values[name] = (low + high) / 2
        return Camera(**values)

    def matrices(self) -> Matrices:
        azimuth, elevation, roll = np.radians([self.azimuth, self.elevation, self.roll])
        outward = np.array([math.cos(azimuth), math.sin(azimuth), 0])
        right = np.array([-outward[1], outward[0], 0])
        vertical = np.array([0, 0, 1])
        back = math.cos(elevation) * outward + math.sin(elevation) * vertical
        level_up = math.cos(elevation) * vertical - math.sin(elevation) * outward
        up = math.cos(roll) * level_up + math.sin(roll) * right
        target = np.array([self.x, self.y, self.z])
        eye = target + self.distance * back
        return camera_matrices(eye, target, up, self.fov, self.aspect)


type View = Camera | CameraRange | Literal["fixed", "random"]  # where the front camera stands
type Observation = dict[str, np.ndarray]


class LiftEnv(gym.Env):
    """A Panda lifts the object `task`. Cameras 1 to 3 are in front, on the hand and at the side.

    An episode has no terminal state. It is cut after `max_steps`, or after `max_lifted_steps`
    steps with the object lifted.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": CONTROL_HZ}  # noqa: RUF012

    def __init__(
        self,
        task: str | ObjectSpec = "cube",
        cams: int = 3,
        image_size: int = 84,
        view: View = "fixed",
        max_steps: int = EPISODE_STEPS,
        max_lifted_steps: int = EPISODE_STEPS,
        render_mode: str | None = None,
    ) -> None:
        require(cams in (1, 2, 3), f"cams must be 1, 2 or 3, not {cams!r}")
        require(1 <= image_size <= MAX_IMAGE_SIZE, f"image_size must be 1 to {MAX_IMAGE_SIZE}")
        require(min(max_steps, max_lifted_steps) >= 1, "an episode needs at least one step")
        require(render_mode in (None, "rgb_array"), 'the only render_mode is "rgb_array"')
        check_view(view)
        self.object_spec = read_object(task) if isinstance(task, str) else task
        self.task = self.object_spec.name
        self.cams = cams
        self.image_size = image_size
        self.view = view
        self.max_steps = max_steps
        self.max_lifted_steps = max_lifted_steps
        self.render_mode = render_mode
        self.action_space = gym.spaces.Box(-1, 1, (ACTION_SIZE,))
        self.observation_space: gym.spaces.Dict = gym.spaces.Dict(
            images=gym.spaces.Box(0, 255, (cams, image_size, image_size, 3), np.uint8),
            joints=gym.spaces.Box(-4, 4, (ARM_JOINTS,)),
        )

        self.sim = Simulation()
        self.table = load_table(self.sim)
        self.robot = self.load_robot()
        prepare_robot(self.sim, self.robot)
        self.object = load_object(self.sim, self.object_spec)
        self.start_state = self.sim.saveState()
        self.has_reset = False

    def load_robot(self) -> int:
        return load_coarse_panda(self.sim)

    def reset(
        self, *, seed: int | None = None, options: dict | None = None
    ) -> tuple[Observation, dict]:
        require(not options, "this env takes no options at reset")
        check_view(self.view)
        super().reset(seed=seed)
        self.sim.restoreState(self.start_state)
        # Bullet caches contacts, which would carry the last episode into this one. Drop them.
        self.sim.performCollisionDetection()
        self.sim.setCollisionFilterGroupMask(self.object, BASE_LINK, 1, -1)

        x, y, yaw = self.np_random.uniform(SPAWN_LOW, SPAWN_HIGH)
        position = (x, y, self.object_spec.rest_height)
        self.sim.resetBasePositionAndOrientation(self.object, position, turn_about_z(yaw))

        # This is drawn even when it is not used, so that later draws do not depend on the view.
        within = self.view if isinstance(self.view, CameraRange) else RANDOM_RANGE
        random_camera = Camera.random(self.np_random, within=within)
        if isinstance(self.view, Camera):
            self.camera = self.view
        else:
            self.camera = Camera() if self.view == "fixed" else random_camera
        self.steps = 0
        self.lifted_steps = 0
        self.has_reset = True
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict]:
        require(self.has_reset, "call reset before step")
        action = np.asarray(action, float)
        if action.shape != (ACTION_SIZE,) or not np.isfinite(action).all():
            raise InputError(f"an action is {ACTION_SIZE} finite numbers, not {action.tolist()}")

        self.move(next_pose(self.hand_pose(), action), open_fingers=action[GRIPPER] > 0)
        lifted = self.is_lifted()
        self.steps += 1
        if lifted:
            self.lifted_steps += 1
        reward = LIFT_REWARD if lifted else 0.0
        terminated = False
        truncated = self.steps >= self.max_steps or self.lifted_steps >= self.max_lifted_steps
        return self.observe(), reward, terminated, truncated, {}

    def observe(self) -> Observation:
        side = Camera(azimuth=SIDE_AZIMUTH)
        cameras = [self.camera.matrices(), self.hand_camera(), side.matrices()]
        images = [self.photograph(camera, self.image_size) for camera in cameras[: self.cams]]
        joints = joint_positions(self.sim, self.robot, ARM)
        return {"images": np.stack(images), "joints": np.array(joints, np.float32)}

    def hand_camera(self) -> Matrices:
        x, y, z, yaw = self.hand_pose()
        eye = (
            x + HAND_CAMERA_AHEAD * math.cos(yaw),
            y + HAND_CAMERA_AHEAD * math.sin(yaw),
            z + HAND_CAMERA_ABOVE,
        )
        target = (x, y, z - HAND_CAMERA_AIM_BELOW)
        return camera_matrices(eye, target, up=(0, 0, 1), fov=HAND_CAMERA_FOV)

    def is_lifted(self) -> bool:
        height = self.object_pose()[2]
        return bool(height >= self.object_spec.rest_height + LIFT_HEIGHT) and self.is_held()

    def is_held(self) -> bool:
        """Whether both fingers press on the object."""
        contacts = self.sim.getContactPoints(self.robot, self.object)
        pressing = {contact[CONTACT_LINK] for contact in contacts if contact[CONTACT_FORCE] > 0}
        return pressing.issuperset(FINGERS)

    def hand_pose(self) -> np.ndarray:
        link = self.sim.getLinkState(self.robot, FINGERTIPS, computeForwardKinematics=True)
        return as_pose(link[LINK_POSITION], link[LINK_ORIENTATION])

    def object_pose(self) -> np.ndarray:
        return as_pose(*self.sim.getBasePositionAndOrientation(self.object))

    def move(self, pose: np.ndarray, open_fingers: bool) -> None:
        """Drive the motors towards a pose for one control step."""
        finger = FINGER_TRAVEL * open_fingers
        self.sim.setJointMotorControlArray(
            self.robot,
            MOTORS,
            pybullet.POSITION_CONTROL,
            targetPositions=[*inverse_kinematics(*pose), finger, finger],
            positionGains=[MOTOR_GAIN] * len(MOTORS),
            forces=MOTOR_FORCES,
        )
        for _ in range(PHYSICS_HZ // CONTROL_HZ):
            self.sim.stepSimulation()

    def photograph(self, matrices: Matrices, size: int) -> np.ndarray:
        """One frame, as uint8 (size, size, 3)."""
        flags = pybullet.ER_NO_SEGMENTATION_MASK
        _, _, rgba, depth, _ = self.sim.getCameraImage(size, size, *matrices, LIGHT, flags=flags)
        return paint_table(rgba, depth, matrices, size)

    def render(self) -> Any:
        require(self.has_reset, "call reset before render")
        return self.photograph(self.camera.matrices(), FILM_SIZE)

    def close(self) -> None:
        self.sim.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an env cannot be copied or pickled, as its world is inside PyBullet")


def check_view(view: View) -> None:
    if not isinstance(view, Camera | CameraRange) and view not in ("fixed", "random"):
        kinds = '"fixed", "random", or this script\'s Camera or CameraRange'
        raise InputError(f"a view is {kinds}, not {view!r}")


def trained_view(spec: PolicySpec) -> View:
    """Where a policy's front camera stood in training."""
    if spec.camera_range is None:
        return "fixed"
    return "random" if spec.camera_range == RANDOM_RANGE else spec.camera_range


def describe_view(view: View) -> str:
    if isinstance(view, Camera):
        return f"camera at {(view.azimuth, view.elevation, view.distance)}"
    return f"trained view ({view})" if isinstance(view, CameraRange) else f"{view} view"


# <<< env c2f71f49


def make_gym_env(joint_state: bool = False, **options: Any) -> gym.Env:
    """viewdistill/Lift-v0: `LiftEnv` as one (H, W, 3 * cameras) image, which a CNN can take."""
    env = LiftEnv(**options)
    size = env.image_size
    image_space = gym.spaces.Box(0, 255, (size, size, 3 * env.cams), np.uint8)
    space = gym.spaces.Dict(images=image_space, joints=env.observation_space["joints"])

    def stack_cameras(obs: Observation) -> Any:
        image = np.concatenate(obs["images"], axis=-1)
        return obs | {"images": image} if joint_state else image

    return gym.wrappers.TransformObservation(
        env, stack_cameras, space if joint_state else image_space
    )


# ==== 4. Machinery ================================================================================

# >>> trials (owner: evaluate.py)
# ---- Trials --------------------------------------------------------------------------------------

TUNING_SEED = 0
REPORTING_SEED = 1000
FIRST_TRIAL_SEED = 2**64  # training seeds its envs below this, so it never draws a trial
Z_95 = 1.96  # 95% of a normal distribution lies within this many standard deviations
GIF_COLUMNS = 4
FILMED_LIFT_STEPS = CONTROL_HZ  # a film ends a second into the lift
WORKER_NICENESS = 5  # on two cores, the update is what a run waits for
WORKER_DIED = "a simulator process died, perhaps out of memory"
PROCESS_START = "fork" if sys.platform == "linux" else "spawn"  # forking saves importing torch
STOP_SIGNALS = (
    signal.SIGINT,  # Ctrl-C
    signal.SIGTERM,
    signal.SIGHUP,  # a closed terminal
    signal.SIGQUIT,
    signal.SIGUSR1,  # schedulers send this and the next three at their limits
    signal.SIGUSR2,
    signal.SIGXCPU,
    signal.SIGALRM,
)


@dataclass(frozen=True)
class Trial:
    """One scored episode. Every policy meets the same object pose and random camera in it."""

    seed: int
    index: int
    view: View
    stop_at_lift: bool = False  # enough to judge success, though not the return
    film: bool = False

    @property
    def env_seed(self) -> int:
        return FIRST_TRIAL_SEED * (1 + self.seed) + self.index


class Outcome(NamedTuple):
    total_reward: float
    frames: list[np.ndarray]


def play(policy: Policy | str | Path, trial: Trial) -> Outcome:
    """Run one trial of a policy, or of a checkpoint as it is now."""
    if isinstance(policy, str | Path):
        policy = load_policy(policy)
    with LiftEnv(trained_object(policy.spec), policy.spec.cams, policy.spec.image_size) as env:
        outcome = play_in(env, policy, trial)
    return outcome


def play_in(env: LiftEnv, policy: Policy, trial: Trial) -> Outcome:
    total_reward = 0.0
    frames = []
    for _, reward in trial_steps(env, policy, trial):
        total_reward += reward
        if trial.film and env.lifted_steps < FILMED_LIFT_STEPS:
            frames.append(env.render())
    return Outcome(total_reward, frames)


def trial_steps(env: LiftEnv, policy: Policy, trial: Trial) -> Iterator[tuple[Observation, float]]:
    """Each observation of a trial, with the reward that came with it."""
    env.view = trial.view
    env.max_lifted_steps = 1 if trial.stop_at_lift else EPISODE_STEPS
    obs, _ = env.reset(seed=trial.env_seed)
    yield obs, 0.0
    truncated = False
    while not truncated:
        action = policy.act(obs["images"][None], obs["joints"][None])[0]
        obs, reward, _, truncated, _ = env.step(action)
        yield obs, reward


def run_trials(policy: Policy, trials: list[Trial], workers: int) -> list[Outcome]:
    """Each trial runs whole in one worker, so the number of workers cannot change its outcome."""
    object_spec = trained_object(policy.spec)
    with worker_pool(min(workers, len(trials)), start_trial_worker, policy, object_spec) as pool:
        outcomes = pool.map(play_in_worker, trials)
        return list(tqdm(outcomes, "trials", len(trials), leave=False, disable=None))


@contextmanager
def worker_pool(
    workers: int, start: Callable[..., None], *start_args: Any
) -> Iterator[ProcessPoolExecutor]:
    """Processes that each begin with `start`. Work that is still queued at the end is dropped."""
    context = multiprocessing.get_context(PROCESS_START)
    pool = ProcessPoolExecutor(workers, context, start, start_args)
    try:
        yield pool
    except BrokenExecutor:
        raise ChildProcessError(WORKER_DIED) from None
    finally:
        pool.shutdown(cancel_futures=True)


trial_worker: dict[str, Any] = {}  # in a worker process, the env and policy of all its trials


def start_trial_worker(policy: Policy, object_spec: ObjectSpec) -> None:
    become_worker()
    trial_worker["policy"] = policy
    trial_worker["env"] = LiftEnv(object_spec, policy.spec.cams, policy.spec.image_size)


def play_in_worker(trial: Trial) -> Outcome:
    return play_in(trial_worker["env"], trial_worker["policy"], trial)


def become_worker() -> None:
    """In a child process: leave stopping to the parent, and never outlive it."""
    parent = multiprocessing.parent_process()
    if parent is None:
        return
    torch.set_num_threads(1)
    os.nice(WORKER_NICENESS)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # which is how a pool ends its workers

    def follow_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def usable_cores() -> int:
    """The cores that this process may run on, or its container's CPU quota if that is less."""
    cores = os.process_cpu_count() or 1
    cgroup_2_files = ["cpu.max"]
    cgroup_1_files = ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]
    for files in (cgroup_2_files, cgroup_1_files):
        with suppress(OSError, ValueError):  # there is no such file, or the quota is "max"
            text = " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def summarise(returns: list[float]) -> dict[str, Any]:
    """The success rate with its 95% Wilson interval, and the mean return."""
    n = len(returns)
    require(n > 0, "there are no trials to summarise")
    rate = float(np.mean(np.greater(returns, 0)))
    shrinkage = 1 + Z_95**2 / n
    centre = (rate + Z_95**2 / (2 * n)) / shrinkage
    radius = Z_95 * math.sqrt(rate * (1 - rate) / n + Z_95**2 / (4 * n**2)) / shrinkage
    low = max(0.0, centre - radius)
    high = min(1.0, centre + radius)
    return {
        "success_rate": rate,
        "success_interval": [round(low, 4), round(high, 4)],
        "mean_return": float(np.mean(returns)),
        "episodes": n,
    }


def describe(score: dict[str, Any]) -> str:
    low, high = score["success_interval"]
    parts = [f"success {score['success_rate']:.1%} (95% interval {low:.1%} to {high:.1%})"]
    if "mean_return" in score:
        parts.append(f"mean return {score['mean_return']:.0f}")
    return ", ".join([*parts, f"{score['episodes']} trials"])


def save_gif(policy: Policy, trials: list[Trial], workers: int, path: Path) -> None:
    """Film trials side by side. One that ends early holds its last frame."""
    filmed = [replace(trial, stop_at_lift=False, film=True) for trial in trials]
    films = [outcome.frames for outcome in run_trials(policy, filmed, workers)]
    columns = min(len(films), GIF_COLUMNS)
    rows = math.ceil(len(films) / columns)
    sheets = []
    for step in range(max(map(len, films))):
        sheet = Image.new("RGB", (FILM_SIZE * columns, FILM_SIZE * rows), "white")
        for index, frames in enumerate(films):
            row, column = divmod(index, columns)
            frame = frames[min(step, len(frames) - 1)]
            sheet.paste(Image.fromarray(frame), (FILM_SIZE * column, FILM_SIZE * row))
        if isinstance(trials[0].view, CameraRange):  # lest it be taken for the task's random view
            caption = str(trials[0].view).replace(", ", "\n")
            ImageDraw.Draw(sheet).text((2, 2), caption, fill="black")
        sheets.append(sheet)
    milliseconds = 1000 // CONTROL_HZ
    sheets[0].save(path, save_all=True, append_images=sheets[1:], duration=milliseconds, loop=0)


# <<< trials e6174ae2

# >>> checkpoints (owner: evaluate.py)
# ---- Checkpoints ---------------------------------------------------------------------------------

CHECKPOINT_VERSION = 2
MAX_CHECKPOINT_MB = 500  # the widest policy that can be trained takes under a tenth of this
SPEC_LIMITS = {"cams": (1, 3), "width": (2, 512), "image_size": (32, 256)}
OUTPUT_TOLERANCE = 1e-3  # far above the rounding that differs between machines
VERSION_1_ACTION = [0.70054, -0.08089, -0.48091, -0.33181, 0.18693]  # see `matches_version_1`
OTHER_NETWORK = "open it with the script that trained it, as evaluate.py --script FILE does"
RUN_FILES = (  # what a trainer writes into its run folder
    "args.json",
    "metrics.jsonl",
    "policy.pt",
    "state.pt",
    "teacher-copy.pt",
    "demos-copy.jsonl",
    "result.json",
    "curve.png",
    "rollout.gif",
)


def load_policy(checkpoint: str | Path, network: type[Policy] = Policy) -> Policy:
    """Open a checkpoint file, a run folder, or a shipped checkpoint by its name, on the CPU."""
    return read_checkpoint(checkpoint).load(network)


def read_checkpoint(name: str | Path) -> Checkpoint:
    """Read a file or a run folder's policy, and failing those the shipped policy of that name."""
    require(name != "", "a checkpoint's name is empty")
    path = user_path(name)
    for file in (path, path / "policy.pt"):
        if file.is_file():
            megabytes = file.stat().st_size / 1e6
            require(megabytes <= MAX_CHECKPOINT_MB, f"{file} is too large to be a policy")
            return Checkpoint(str(file), file.read_bytes())
    return read_shipped_checkpoint(str(name))


def read_shipped_checkpoint(name: str) -> Checkpoint:
    files = package_files("checkpoints/*.pt")
    for file in files:
        if file.stem == name:
            return Checkpoint(f"the shipped {name}", file.read_bytes())
    names = ", ".join(sorted({file.stem for file in files}))
    raise InputError(f"no checkpoint at {name}; the shipped ones are {names}")


def package_files(pattern: str) -> list[Path]:
    """Data files beside this script, then those in the installed package."""
    homes = [Path(__file__).parent]
    package = importlib.util.find_spec("viewdistill")
    if package and package.submodule_search_locations:
        homes += map(Path, package.submodule_search_locations)
    return [file for home in homes for file in sorted(home.glob(pattern))]


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's bytes as they were read, whatever happens to its file afterwards."""

    source: str
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.source

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def load(self, network: type[Policy] = Policy) -> Policy:
        """A frozen policy. It is refused unless this code computes what the saving code did."""
        spec, saved = self.unpack()
        policy = network(spec, saved["reference_frame"]).eval().requires_grad_(False)
        check_fit(policy, saved["weights"], self.source)
        policy.load_state_dict(saved["weights"])
        check_behaviour(policy, saved, self.source)
        return policy

    def unpack(self) -> tuple[PolicySpec, dict[str, Any]]:
        try:
            saved = torch.load(io.BytesIO(self.content), map_location="cpu", weights_only=True)
            version = saved["format_version"]
            require(
                version in range(1, CHECKPOINT_VERSION + 1),
                f"{self} has format_version {version}; this code reads 1 to {CHECKPOINT_VERSION}",
            )
            require(
                saved["scene_version"] == SCENE_VERSION,
                f"{self} has scene_version {saved['scene_version']}, not {SCENE_VERSION}",
            )
            spec = PolicySpec(**saved["spec"] | {"camera_range": saved_camera_range(saved)})
            for name, (low, high) in SPEC_LIMITS.items():
                usable = getattr(spec, name) in range(low, high + 1)
                require(usable, f"the {name} of {self} is not from {low} to {high}")
            require(spec.layout in LAYOUTS, f"{self} has an encoder that this code does not know")
            finite = all(weight.isfinite().all() for weight in saved["weights"].values())
            require(finite, f"{self} has non-finite weights")
            require(saved["reference_frame"].dtype == torch.uint8, f"{self} has a damaged frame")
            if version > 1:
                saved["reference_output"] = saved["reference_output"].float()
        except InputError:
            raise
        except Exception as error:  # a damaged file can fail anywhere in zip, pickle or torch
            cause = type(error).__name__
            raise InputError(
                f"{self} is cut off, or is not a viewdistill policy ({cause})"
            ) from error
        return spec, saved


def saved_camera_range(saved: dict[str, Any]) -> CameraRange | None:
    if "camera_range" not in saved["spec"]:  # format 1, when there was only the task's range
        moved = saved["spec"]["role"] == "student" or saved["args"].get("random_view")
        return RANDOM_RANGE if moved else None
    ranges = saved["spec"]["camera_range"]
    return CameraRange(**ranges) if ranges else None


def check_fit(network: nn.Module, weights: dict[str, Tensor], source: str) -> None:
    """Name the weights that only one side has, or that have another shape."""
    ours = {name: weight.shape for name, weight in network.state_dict().items()}
    theirs = {name: weight.shape for name, weight in weights.items()}
    misfits = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    difference = f"{source} and this code's network differ in {', '.join(misfits)}"
    require(not misfits, f"{difference}; {OTHER_NETWORK}")


def check_behaviour(policy: Policy, saved: dict[str, Any], source: str) -> None:
    """Weights can fit a network that has changed, such as by a layer that has none."""
    if saved["format_version"] == 1:
        unchanged = matches_version_1(type(policy))
    else:
        unchanged = is_close(reference_output(policy), saved["reference_output"])
    change = f"this code's network no longer gives the stored action for {source}"
    require(unchanged, f"{change}; {OTHER_NETWORK}")


@torch.no_grad()
def reference_output(policy: Policy) -> Tensor:
    """The action and the features for a policy's reference frame, with the joints at zero."""
    joints = torch.zeros(1, ARM_JOINTS)
    action, features = policy(policy.reference_frame[None], joints)
    return torch.cat([action[0], features[0]])


def matches_version_1(network: type[Policy]) -> bool:
    """Whether a network computes what the one of format 1 did, whose files store no action.

    It is given made-up weights and frames, for which that network gave VERSION_1_ACTION.
    """
    rng = np.random.RandomState(0)  # NumPy never changes this generator's numbers
    spec = PolicySpec("teacher", "cube", 2, 8, image_size=32, joint_state=True, fusion="cross-view")
    frames = rng.randint(256, size=(spec.cams, spec.image_size, spec.image_size, 3), dtype=np.uint8)
    with torch.random.fork_rng(devices=[]):
        policy = network(spec, torch.from_numpy(frames)).eval()
    for name, weight in policy.state_dict().items():
        inputs = weight[0].numel()
        deviation = 0.1 if name.endswith("bias") else inputs**-0.5  # so that every layer counts
        weight.copy_(torch.from_numpy(rng.normal(0, deviation, weight.shape)))
    return is_close(reference_output(policy)[:ACTION_SIZE], torch.tensor(VERSION_1_ACTION))


def is_close(ours: Tensor, stored: Tensor) -> bool:
    return ours.shape == stored.shape and torch.allclose(ours, stored, atol=OUTPUT_TOLERANCE)


# <<< checkpoints b7b7092b

# >>> objects (owner: evaluate.py)
# ---- Objects -------------------------------------------------------------------------------------

OBJECT_VERSION = 1
OBJECT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
OBJECTS_VARIABLE = "VIEWDISTILL_OBJECTS"  # names a folder of objects that is searched first
IN_PYBULLET = "pybullet_data:"  # the prefix of a mesh that comes with PyBullet
MAX_OBJECT_MB = 20  # for each of its files
MAX_BOXES = 16  # PyBullet's limit for one body
MIN_BRIGHTNESS = 0.05  # darker shading is lost in rounding to 8 bits
VERSION_1_OBJECTS = {
    "cube": "8cfe561609699864",
    "mug": "3dc523a287ab7733",
}  # their checkpoints hold no digest


class Box(NamedTuple):
    half_sizes: list[float]
    centre: list[float]
    yaw: float


class Grasp(NamedTuple):
    """Where the demonstrator grips an object, in the object's own frame."""

    position: list[float]
    yaw: float
    symmetry: float  # turning the hand by this gives the same grasp


@dataclass(frozen=True)
class ObjectSpec:
    """A folder in objects/. The object's frame is upright at rest, about its centre of mass."""

    name: str
    mass: float
    rest_height: float  # of its origin
    colour: list[float]
    looks: bytes | list[float] = field(repr=False)  # an OBJ file, or a box's half sizes
    looks_offset: list[float]
    collision: bytes | list[Box] = field(repr=False)  # an OBJ file of convex parts, or boxes
    grasp: Grasp

    @property
    def digest(self) -> str:
        """Of all that a policy can see or feel."""
        felt = (self.mass, self.rest_height, self.collision)
        seen = (self.colour, self.looks, self.looks_offset)
        return hashlib.sha256(json.dumps([felt, seen], default=bytes.hex).encode()).hexdigest()[:16]


def object_folder(name: str) -> Path:
    """Look under the working folder, then beside this script, then in the package."""
    files = [*Path("objects").glob("*/object.json"), *package_files("objects/*/object.json")]
    if first := os.environ.get(OBJECTS_VARIABLE):
        files = [*Path(first).glob("*/object.json"), *files]
    folders = [file.parent for file in files if OBJECT_NAME.fullmatch(file.parent.name)]
    for folder in folders:
        if folder.name == name:
            return folder
    names = ", ".join(sorted({folder.name for folder in folders}))
    raise InputError(f"the task must be an object in objects/ ({names}), not {name!r}")


def read_object(name: str) -> ObjectSpec:
    folder = object_folder(name)
    file = folder / "object.json"
    try:
        return parse_object(json.loads(object_file(file)), folder)
    except KeyError as error:
        raise InputError(f"{file} lacks the key {error}") from None
    except (ValueError, TypeError, AttributeError, OSError, RecursionError) as error:
        raise InputError(f"{file} cannot be used: {error}") from None


def parse_object(saved: dict[str, Any], folder: Path) -> ObjectSpec:
    version = saved["format_version"]
    require(version == OBJECT_VERSION, f"it has format_version {version}, not {OBJECT_VERSION}")
    looks = saved["looks"]
    collision = saved["collision"]
    grasp = saved["grasp"]
    colour = triple(saved, "colour", 0, 1)
    require(max(colour) >= MIN_BRIGHTNESS, f'"colour" must reach {MIN_BRIGHTNESS} in one channel')
    return ObjectSpec(
        name=folder.name,
        mass=number(saved, "mass", 0.001, 10),
        rest_height=number(saved, "rest_height", 0, 1),
        colour=colour,
        looks=triple(looks, "box", 1e-4, 1) if "box" in looks else mesh_file(looks, folder),
        looks_offset=triple(looks, "offset", -1, 1) if "offset" in looks else [0.0, 0.0, 0.0],
        collision=parse_boxes(collision) if "boxes" in collision else mesh_file(collision, folder),
        grasp=Grasp(
            position=triple(grasp, "position", -1, 1),
            yaw=number(grasp, "yaw", -math.tau, math.tau),
            symmetry=number(grasp, "symmetry", 0.01, math.pi),
        ),
    )


def parse_boxes(collision: dict[str, Any]) -> list[Box]:
    require(1 <= len(collision["boxes"]) <= MAX_BOXES, f'"boxes" must hold 1 to {MAX_BOXES}')
    return [
        Box(
            half_sizes=triple(box, "half_sizes", 1e-4, 1),
            centre=triple(box, "centre", -1, 1),
            yaw=number(box, "yaw", -math.tau, math.tau),
        )
        for box in collision["boxes"]
    ]


def number(saved: dict[str, Any], key: str, low: float, high: float) -> float:
    value = saved[key]
    usable = isinstance(value, int | float) and low <= value <= high
    require(usable, f'"{key}" must be a number from {low:g} to {high:g}')
    return float(value)


def triple(saved: dict[str, Any], key: str, low: float, high: float) -> list[float]:
    require(isinstance(saved[key], list) and len(saved[key]) == 3, f'"{key}" must be three numbers')
    return [number({key: value}, key, low, high) for value in saved[key]]


def mesh_file(part: dict[str, Any], folder: Path) -> bytes:
    name = part["mesh"]
    home = DATA if name.startswith(IN_PYBULLET) else folder
    path = home / name.removeprefix(IN_PYBULLET)
    inside = path.resolve().is_relative_to(home.resolve())
    require(inside and path.suffix == ".obj", f"{name} must be an .obj file in {home}")
    mesh = object_file(path).replace(b"\r\n", b"\n")  # which git changes on Windows

    # PyBullet crashes on a face whose vertex is missing.
    vertices = len(re.findall(rb"^v\s", mesh, re.M))
    faces = re.findall(rb"^f\s(.*)", mesh, re.M)
    corners = [int(corner.split(b"/")[0]) for face in faces for corner in face.split()]
    require(
        corners and all(1 <= abs(corner) <= vertices for corner in corners), f"{name} is damaged"
    )
    return mesh


def object_file(path: Path) -> bytes:
    require(path.stat().st_size <= MAX_OBJECT_MB * 1e6, f"{path.name} is over {MAX_OBJECT_MB} MB")
    return path.read_bytes()


def trained_object(spec: PolicySpec) -> ObjectSpec:
    """A policy's object. One that has changed since the policy was trained is refused."""
    object_spec = read_object(spec.task)
    trained_on = spec.object_digest or VERSION_1_OBJECTS.get(spec.task)
    change = "has changed since" if trained_on else "may have changed since"
    require(
        object_spec.digest == trained_on,
        f"{object_folder(spec.task)} {change} this {spec.role} was trained; restore it, "
        "train further with --init, or give evaluate.py --changed-object",
    )
    return object_spec


# <<< objects a44cb8ef

# >>> simulator (owner: evaluate.py)
# ---- The PyBullet world --------------------------------------------------------------------------

DATA = Path(pybullet_data.getDataPath())
PHYSICS_HZ = 120
SOLVER_ITERATIONS = 50
GRAVITY = 9.81

# Joint and link numbers in panda.urdf, and places in the tuples that PyBullet returns.
BASE_LINK = -1
ARM = range(ARM_JOINTS)
FINGERS = (9, 10)
FINGERTIPS = 11
MOTORS = [*ARM, *FINGERS]
LINK_POSITION = 4
LINK_ORIENTATION = 5
CONTACT_LINK = 3
CONTACT_FORCE = 9

MOTOR_GAIN = 0.3
MOTOR_FORCES = [87, 87, 87, 87, 12, 12, 12, 20, 20]  # the Panda's limits in N m, then N of grip
FINGER_TRAVEL = 0.04
FINGER_GREY = 0.15
LINK_MESH_CELL = 0.025  # the grids on which the robot's meshes are simplified
HAND_MESH_CELL = 0.002

TABLE_CENTRE = (0.35, 0, -0.05)
TABLE_HALF_SIZES = (0.6, 0.55, 0.05)
# A point (x, y) is over the table if edge . (x, y, 1) > 0 for each of these edges.
TABLE_EDGES = np.array([[1, 0, 0.25], [-1, 0, 0.95], [0, 1, 0.55], [0, -1, 0.55]])
TABLE_PIXEL = np.array([171, 138, 100, 255], np.uint8)  # (0.72, 0.58, 0.42) in the default light
LIGHT = (-50, 30, 100)  # PyBullet's default direction; it keeps any other that it is given
NEAR_PLANE = 0.01
FAR_PLANE = 10
EMPTY_DEPTH = 0.99999  # the depth buffer is above this where a ray hits nothing

type Matrices = tuple[Any, Any]  # OpenGL's world-to-eye and projection matrices


class Simulation:
    """PyBullet's functions, bound to a world of their own, so that envs can share a process."""

    client = -1  # no world

    def __init__(self) -> None:
        self.client = pybullet.connect(pybullet.DIRECT)
        self.setGravity(0, 0, -GRAVITY)
        self.setPhysicsEngineParameter(
            fixedTimeStep=1 / PHYSICS_HZ,
            numSolverIterations=SOLVER_ITERATIONS,
            deterministicOverlappingPairs=1,
        )

    def __getattr__(self, name: str) -> Any:
        function = getattr(pybullet, name)
        require(self.client >= 0, "the env is closed, or PyBullet has no room for another")
        return functools.partial(function, physicsClientId=self.client)

    def close(self) -> None:
        if self.client >= 0 and self.isConnected():
            self.disconnect()
        self.client = -1  # PyBullet gives the old number to the next world

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()


def load_table(sim: Simulation) -> int:
    shape = sim.createCollisionShape(pybullet.GEOM_BOX, halfExtents=TABLE_HALF_SIZES)
    table = sim.createMultiBody(0, shape, basePosition=TABLE_CENTRE)
    sim.changeVisualShape(table, BASE_LINK, rgbaColor=(0, 0, 0, 0))  # `paint_table` shows it
    return table


def load_object(sim: Simulation, spec: ObjectSpec) -> int:
    with tempfile.TemporaryDirectory() as folder:  # PyBullet reads meshes from files alone
        shape = collision_shape(sim, spec, Path(folder, "collision.obj"))
        looks = visual_shape(sim, spec, Path(folder, "looks.obj"))
        out_of_reach = (0.5, 0, 1)  # until `reset` puts it on the table
        body = sim.createMultiBody(spec.mass, shape, looks, out_of_reach)
    sim.changeVisualShape(body, BASE_LINK, rgbaColor=(*spec.colour, 1))
    sim.changeDynamics(body, BASE_LINK, lateralFriction=1.0)
    return body


def collision_shape(sim: Simulation, spec: ObjectSpec, mesh: Path) -> int:
    if isinstance(spec.collision, bytes):  # each part of the file becomes a convex hull
        mesh.write_bytes(spec.collision)
        return sim.createCollisionShape(pybullet.GEOM_MESH, fileName=str(mesh))
    boxes = spec.collision
    return sim.createCollisionShapeArray(  # it takes lists; tuples crash it
        [pybullet.GEOM_BOX] * len(boxes),
        halfExtents=[box.half_sizes for box in boxes],
        collisionFramePositions=[box.centre for box in boxes],
        collisionFrameOrientations=[turn_about_z(box.yaw) for box in boxes],
    )


def visual_shape(sim: Simulation, spec: ObjectSpec, mesh: Path) -> int:
    place = {"visualFramePosition": spec.looks_offset}
    if isinstance(spec.looks, bytes):
        # The colour is the object's own, and PyBullet would look for any material that is named.
        mesh.write_bytes(re.sub(rb"(?m)^\s*(mtllib|usemtl).*", b"", spec.looks))
        return sim.createVisualShape(pybullet.GEOM_MESH, fileName=str(mesh), **place)
    return sim.createVisualShape(pybullet.GEOM_BOX, halfExtents=spec.looks, **place)


def load_coarse_panda(sim: Simulation) -> int:
    """The stock Panda, shown by coarse copies of its collision meshes, which render far sooner."""
    panda = DATA / "franka_panda"
    urdf = (panda / "panda.urdf").read_text()
    urdf = re.sub(r"(<visual>.*?)package://meshes/\w+/", r"\1", urdf, flags=re.S)
    urdf = urdf.replace("package://", "")
    with tempfile.TemporaryDirectory() as folder:
        for mesh in panda.glob("meshes/collision/*.obj"):
            cell = LINK_MESH_CELL if "link" in mesh.name else HAND_MESH_CELL
            Path(folder, mesh.name).write_text(coarse_mesh(mesh, cell))
        Path(folder, "panda.urdf").write_text(urdf)
        Path(folder, "meshes").symlink_to(panda / "meshes")
        robot = sim.loadURDF(f"{folder}/panda.urdf", useFixedBase=True)
    for finger in FINGERS:
        sim.changeVisualShape(robot, finger, rgbaColor=(FINGER_GREY, FINGER_GREY, FINGER_GREY, 1))
    return robot


@functools.cache
def coarse_mesh(path: Path, cell: float) -> str:
    """An OBJ mesh in which the vertices in each cell of a grid are merged into one."""
    text = path.read_text()
    vertices = np.array(re.findall(r"^v +(\S+) +(\S+) +(\S+)", text, re.M), float)
    faces = np.array(re.findall(r"^f +(\d+)\S* +(\d+)\S* +(\d+)", text, re.M), int)
    cells = (vertices - vertices.min(axis=0)) // cell
    group = np.unique(cells, axis=0, return_inverse=True)[1].ravel()
    merged_vertices = [vertices[group == index].mean(axis=0) for index in range(group.max() + 1)]
    merged_faces = group[faces - 1] + 1  # OBJ counts from 1
    lines = [f"v {x} {y} {z}\n" for x, y, z in merged_vertices]
    lines += [f"f {a} {b} {c}\n" for a, b, c in merged_faces if len({a, b, c}) == 3]
    return "".join(lines)


def prepare_robot(sim: Simulation, robot: int) -> None:
    """Put the arm at its start, and gear the two fingers together as on the real hand."""
    for joint, position in zip(MOTORS, [*START_JOINTS, FINGER_TRAVEL, FINGER_TRAVEL], strict=True):
        sim.resetJointState(robot, joint, position)
    left, right = FINGERS
    gear = sim.createConstraint(
        robot,
        left,
        robot,
        right,
        pybullet.JOINT_GEAR,
        jointAxis=(1, 0, 0),
        parentFramePosition=(0, 0, 0),
        childFramePosition=(0, 0, 0),
    )
    sim.changeConstraint(gear, gearRatio=-1, erp=0.1, maxForce=50)


def joint_positions(sim: Simulation, robot: int, joints: Any) -> list[float]:
    return [position for position, *_ in sim.getJointStates(robot, joints)]


def turn_about_z(yaw: float) -> Any:
    return pybullet.getQuaternionFromEuler((0, 0, yaw))


def as_pose(position: Any, quaternion: Any) -> np.ndarray:
    _, _, yaw = pybullet.getEulerFromQuaternion(quaternion)
    return np.array([*position, yaw])


def camera_matrices(eye: Any, target: Any, up: Any, fov: float, aspect: float = 1.0) -> Matrices:
    world_to_eye = pybullet.computeViewMatrix(eye, target, up)
    projection = pybullet.computeProjectionMatrixFOV(fov, aspect, NEAR_PLANE, FAR_PLANE)
    return world_to_eye, projection


def paint_table(rgba: Any, depth: Any, matrices: Matrices, size: int) -> np.ndarray:
    """Add the table to a render. It is one flat colour, which PyBullet fills at half the speed."""
    # PyBullet gives a tuple if it was compiled without NumPy, and bytearray reads that quickly.
    pixels = np.frombuffer(bytearray(rgba), np.uint8)
    over_table = (TABLE_EDGES @ screen_to_table(matrices) @ pixel_grid(size) > 0).all(axis=0)
    empty = np.ravel(depth) > EMPTY_DEPTH
    np.putmask(pixels.view(np.uint32), over_table & empty, TABLE_PIXEL.view(np.uint32))
    return pixels.reshape(size, size, 4)[..., :3]


def world_to_screen(matrices: Matrices) -> np.ndarray:
    """The 4x4 map between homogeneous coordinates. PyBullet lists a matrix column by column."""
    world_to_eye, projection = np.reshape(matrices, (2, 4, 4))
    return (world_to_eye @ projection).T


def screen_to_table(matrices: Matrices) -> np.ndarray:
    """The 3x3 map from a screen position to a multiple of (x, y, 1) where its ray meets z = 0."""
    without_z = [0, 1, 3]
    return np.linalg.inv(world_to_screen(matrices)[without_z][:, without_z])


@functools.cache
def pixel_grid(size: int) -> np.ndarray:
    """(3, size * size): the homogeneous screen position at which each pixel is sampled."""
    row, column = np.indices((size, size)).reshape(2, -1)
    right = 2 * column / size - 1
    up = 1 - 2 * (row + 1) / size
    return np.stack([right, up, np.ones(size * size)])


# <<< simulator cb1bffd8

# >>> kinematics (owner: evaluate.py)
# ---- Kinematics ----------------------------------------------------------------------------------

# The Panda's dimensions, from its Denavit-Hartenberg parameters.
SHOULDER_HEIGHT = 0.333
UPPER_ARM_LENGTH = 0.316
FOREARM_LENGTH = 0.384
ELBOW_OFFSET = 0.0825  # of the elbow from the axes of both the upper arm and the forearm
WRIST_OFFSET = 0.088  # from the wrist out to the hand's axis
HAND_LENGTH = 0.212  # from the wrist down to the fingertips
HAND_MOUNT_ANGLE = math.pi / 4
SIMULATED_JOINT_7_LIMIT = 2.96


def inverse_kinematics(x: float, y: float, z: float, yaw: float) -> list[float]:
    """Joint angles with the hand pointing down.

    With joints 3 and 5 at zero, the shoulder, elbow and wrist are a triangle in a vertical plane.
    PyBullet's solver stops once the position fits, so a pure turn would throw it centimetres aside.
    """
    wrist_out = math.hypot(x, y) - WRIST_OFFSET  # from the shoulder
    wrist_up = z + HAND_LENGTH - SHOULDER_HEIGHT
    reach = math.hypot(wrist_out, wrist_up)

    upper_arm = math.hypot(UPPER_ARM_LENGTH, ELBOW_OFFSET)
    forearm = math.hypot(FOREARM_LENGTH, ELBOW_OFFSET)
    upper_arm_kink = math.atan2(ELBOW_OFFSET, UPPER_ARM_LENGTH)
    forearm_kink = math.atan2(ELBOW_OFFSET, FOREARM_LENGTH)

    # The triangle's angles, by the law of cosines.
    at_shoulder = math.acos((upper_arm**2 + reach**2 - forearm**2) / (2 * upper_arm * reach))
    at_elbow = math.acos((upper_arm**2 + forearm**2 - reach**2) / (2 * upper_arm * forearm))

    base = math.atan2(y, x)
    shoulder = math.atan2(wrist_out, wrist_up) - at_shoulder - upper_arm_kink
    elbow = at_elbow - math.pi - upper_arm_kink - forearm_kink
    wrist = shoulder - elbow
    hand = min(HAND_MOUNT_ANGLE + base - yaw, SIMULATED_JOINT_7_LIMIT)
    return [base, shoulder, 0, elbow, 0, wrist, hand]


# <<< kinematics 15050727

# >>> errors (owner: evaluate.py)
# ---- Errors and printing -------------------------------------------------------------------------


class InputError(ValueError):
    """A flag, a file or an argument that cannot be used. A script prints its message alone."""


class Stopped(KeyboardInterrupt):
    """A signal has asked the script to stop."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_limits(args: Any, limits: Mapping[str, tuple[float, float]]) -> None:
    for name, (low, high) in limits.items():
        value = getattr(args, name)
        require(value is None or low <= value <= high, f"{flag(name)} must be from {low} to {high}")


def refuse_idle_flags(args: Any, defaults: Any, rules: list[tuple[str, object, str]]) -> None:
    """Refuse a changed flag that others make useless. A rule is (name, whether it is, why)."""
    for name, idle, reason in rules:
        changed = getattr(args, name) != getattr(defaults, name)
        require(not (changed and idle), f"{flag(name)} has no effect {reason}")


def user_path(path: str | Path) -> Path:
    """A shell leaves the ~ in --flag=~/file as it is."""
    return Path(os.path.expanduser(path))


@contextmanager
def printing_to(stream: TextIO) -> Iterator[None]:
    """If nobody reads this stream any more, drop what is printed to it and carry on."""
    try:
        yield
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def tell(text: str, stream: TextIO | None = None) -> None:
    """Print a line that must never stand between a script and its saving or stopping."""
    stream = stream or sys.stdout
    with printing_to(stream):
        print(text, file=stream, flush=True)


def run_script(main: Callable[[], None]) -> None:
    """End with one line for what a user can mend, and with a shell's status for a signal."""
    try:
        main()
    except (InputError, FloatingPointError, MemoryError, OSError) as error:
        sys.exit(f"error: {str(error) or type(error).__name__}")
    except Stopped as stop:
        sys.exit(128 + stop.number)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


# <<< errors b3ab030c

# >>> outputs (owner: evaluate.py)
# ---- Outputs -------------------------------------------------------------------------------------

MAX_RESULT_BYTES = 10**8
REAL_RUN_FILE = re.compile(r"args-\d+\.json|trial-\d+\.(json|npz)|placement-.*\.png")


def check_output(path: str | Path) -> Path:
    """The file to write a result or a picture to. It may replace only another of those."""
    path = user_path(path)
    require(not path.is_dir(), f"{path} is a folder")
    target = path.resolve()
    in_run_folder = (target.parent / "args.json").exists()
    trainer_file = in_run_folder and target.name in RUN_FILES
    real_run_file = target.exists() and REAL_RUN_FILE.fullmatch(target.name)
    require(not (trainer_file or real_run_file), f"{path} belongs to a run; name another file")
    if path.is_file() and path.stat().st_size > 0:
        small = path.stat().st_size < MAX_RESULT_BYTES
        earlier_result = small and is_result(path)
        require(earlier_result, f"{path} exists, and is not an earlier result; name another file")
    return path


def is_result(path: Path) -> bool:
    """Whether a file is a picture, or one JSON object other than a take or the record of a run."""
    if path.suffix.lower() == ".pdf":
        return b"/Producer (Matplotlib" in path.read_bytes()
    with suppress(OSError), Image.open(path):
        return path.suffix.lower() in Image.registered_extensions()
    with suppress(ValueError):
        content = json.loads(path.read_bytes())
        return isinstance(content, dict) and not content.keys() & {"format_version", "args"}
    return False


def prepare_output(path: str | Path) -> Path:
    """Check an output and make its folder, so that neither fails after the long work."""
    path = check_output(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    require(os.access(path if path.exists() else path.parent, os.W_OK), f"cannot write to {path}")
    return path


# <<< outputs eaa7e947

# ---- This script's flags -------------------------------------------------------------------------

LIMITS = {"episodes": (1, 10**5), "seed": (0, 2**32), "num_envs": (1, 256), "video_trials": (1, 64)}


def check_flags(args: Args) -> None:
    require(args.checkpoint, "name at least one --checkpoint")
    require(len(set(args.checkpoint)) == len(args.checkpoint), "--checkpoint has a name twice")
    check_limits(args, LIMITS)
    if args.camera:
        for value, (name, (low, high)) in zip(args.camera, CAMERA_LIMITS.items(), strict=True):
            require(low <= value <= high, f"the {name} of --camera must be from {low} to {high}")
    filming = args.capture_video or args.failed_only
    one_policy = len(args.checkpoint) == 1 or args.view_map
    require(one_policy or not filming, "a film takes one --checkpoint")
    rules: list[tuple[str, object, str]] = [
        ("stop_at_lift", args.view_map, "with --view-map"),
        ("view", args.camera, "with --camera"),
        ("view", args.view_map, "with --view-map"),
        ("camera", args.view_map, "with --view-map"),
        ("capture_video", args.view_map, "with --view-map"),
        ("failed_only", args.view_map, "with --view-map"),
        ("video_trials", not filming, "without --capture-video or --failed-only"),
    ]
    refuse_idle_flags(args, Args(), rules)


def import_script(path: Path) -> Any:
    """Run a user's copy of a trainer as a module. Only a flag asks for this, never a checkpoint."""
    path = user_path(path).resolve()
    name = "script_" + hashlib.sha256(bytes(path)).hexdigest()
    spec = importlib.util.spec_from_file_location(name, path)
    if not (path.is_file() and spec):
        raise InputError(f"{path} is not a Python script")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module  # where dataclasses and tyro look up its annotations
    try:
        # Python's bytecode cache can miss an edit made within a second of the last import.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {path}: {type(error).__name__}: {error}") from error
    require(hasattr(module, "Policy"), f"{path} is not a copy of a trainer")
    return module


def import_network(path: Path) -> type[Policy]:
    """The class that a copy of a trainer trains."""
    module = import_script(path)
    return getattr(module, "Student", module.Policy)


if __name__ == "__main__":
    run_script(lambda: main(tyro.cli(Args, description=__doc__.splitlines()[0])))
