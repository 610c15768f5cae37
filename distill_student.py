"""The one-camera student: DAgger and a feature loss from a multi-camera teacher.

    python distill_student.py --teacher-cams 3 --feat-loss mse

This is the second half of Algorithm 1 in Acar et al. (RA-L 2023). "Line n" and "Eq. n" refer to
that paper, and "ours" marks what we add. A state is one moment of the simulation, and a view of it
is what one placement of the student's camera shows.

    Line 9   let the teacher drive, and store what is seen
    Line 10  for each step:
    Line 11      update the student on stored observations (Eq. 5, with Eq. 8 or Eq. 6)
    Line 12      execute the student
    Line 13      store the new observations
    Line 14      if the episode is done:
    Line 15          move the camera at random

    1. The method        the flags, the losses, the curriculum and the loop; you can stop there
    2. The networks      the encoder, the policy, and the student's own classes for you to change
    3. The task          actions, cameras, the env, and what the student sees of it
    4. Beyond the paper  domain randomisation, for a real arm
    5. Machinery         the optimiser, flags, logs and saves, trials and the simulator
"""

import copy
import fcntl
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
import shlex
import signal
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from colorsys import hsv_to_rgb
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, NoReturn, Self, TextIO

import gymnasium as gym
import numpy as np
import pybullet
import pybullet_data
import torch
import tyro
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm
from viewdistill.replay import ReplayBuffer

# ==== 1. The method ===============================================================================


@dataclass
class Args:
    # >>> run_flags (owner: teacher_sac.py)
    task: str = "cube"
    """the object to lift: cube, mug, or one that tools/add_object.py has put in objects/"""
    seed: int = 1
    """the same seed and flags give the same run on one CPU machine"""
    run_dir: str | None = None
    """the folder to write to; by default a new one under runs/"""
    resume: bool = False
    """carry on the interrupted run in --run-dir, with the flags that it had"""
    paper: bool = False
    """give every flag marked "departure" the paper's value, unless you also set it"""
    joint_state: bool = False
    """show the policy the arm's 7 joint angles too"""
    num_envs: int = field(default_factory=lambda: min(max(usable_cores(), 4), 16))
    """simulators, each in its own process"""
    threads: int = field(default_factory=lambda: min(max(usable_cores() // 2, 1), 8))
    """threads for the updates, which run while the simulators step"""
    cuda: bool = True
    """train on a CUDA device if there is one"""
    evals: int = 8
    """evaluations after the one at step 0, for the learning curve; the early ones are closer"""
    eval_episodes: int | None = None
    """trials in each evaluation and final score; by default 100, or fewer to suit a short run"""
    tensorboard: bool = False
    """log to TensorBoard too"""
    track: bool = False
    """log to TensorBoard and mirror that to Weights & Biases"""
    # <<< run_flags 62220a45

    teacher_cams: Literal[1, 2, 3] | None = None
    """learn from the shipped teacher with this many cameras (3, unless --teacher is given)"""
    teacher: str | None = None
    """learn from this checkpoint instead: a file, a run folder or a shipped name"""
    feat_loss: Literal["mse", "sim", "none"] = "mse"
    """match the teacher's features (Eq. 8), their similarities (Eq. 6), or only its actions"""
    feat_weight: float = 8.0
    """the feature loss's weight beside the action loss; each loss has a tuned default"""
    curriculum: Literal["linear", "adaptive", "none"] = "linear"
    """widen the camera's range steadily as the paper does, as success allows, or at once"""
    azimuth_range: tuple[float, float] = (-60, 60)
    """where the camera may stand, in degrees round the table; 0 faces the robot, 90 is on its left"""
    elevation_range: tuple[float, float] = (20, 55)
    """in degrees above the table"""
    distance_range: tuple[float, float] = (0.75, 1.1)
    """in metres from the middle of the workspace"""
    image_size: int = 84
    """the side of the student's frames, in pixels"""
    domain_rand: bool = False
    """not in the paper: vary the look of the student's scene and the arm's lag, for a real arm"""
    init: str | None = None
    """not in the paper: start from this student's weights, to train it on or add joint angles"""
    total_timesteps: int = 30_000
    """control steps, over all envs; 8000 suits an ablation, and harder runs default to more"""
    teacher_steps: int = 500
    """control steps in which the teacher drives, before the student first does"""
    buffer_size: int = 50_000
    """views that the replay buffer keeps"""
    train_frequency: int = 4
    """control steps for each update"""
    batch_size: int = 64
    """views in an update"""
    views_together: int = 1
    """not in the paper: sample this many neighbouring views at a time, for a loss that pairs them"""
    learning_rate: float = 8e-3
    """at its peak"""
    decay_from: float = 0.1
    """the fraction of the run after which the rate falls steadily to zero"""
    weight_decay: float = 0.1
    """of the weight matrices"""
    layout: Literal["standard", "compact"] = "compact"
    """departure: the shape of the encoder (paper: standard, the teacher's)"""
    width: int | None = 64
    """departure: channels in the encoder (paper: None, the teacher's)"""
    episode_steps: int = 60
    """departure: cut training episodes at this length (paper: 100)"""
    lifted_steps: int = 2
    """departure: cut them after this many lifted steps too (paper: 100)"""
    hold_share: float = 0.04
    """the share of episodes that are not cut at a lift, so that it learns to hold on"""
    teacher_share: float = 0.2
    """departure: the share of later steps in which the teacher drives (paper: 0)"""
    handover: bool = True
    """departure: that share falls to 0 as the episodes grow to their full length (paper: off)"""
    views: int = 8
    """departure: store each state from this many random views (paper: 1)"""
    approach_share: float = 0.5
    """departure: render only this share of them while the hand is still high (paper: 1)"""
    carry_share: float = 0.25
    """departure: and only this share once the object is off the table (paper: 1)"""
    action_loss: Literal["mse", "smooth-l1"] = "smooth-l1"
    """departure: square only the small errors, so that outliers pull less (paper: mse)"""
    augmentation: tuple[int, float] = (3, 0.0)
    """departure: the largest pixel shift and colour jitter (paper: the teacher's, 4 0.2)"""
    early_updates: bool = True
    """departure: update the student during --teacher-steps too (paper: off)"""


CURRICULUM_EPISODES = 50  # the paper widens the camera's range this often
MIN_CURRICULUM_STAGES = 3  # a short run widens it more often, to have this many
WARM_UP = 0.03  # the fraction of the run over which the learning rate rises
ADAPTIVE_SUCCESS_RATE = 0.6  # below this, the adaptive curriculum narrows the range again


class Distillation(nn.Module):
    """The student, and the loss that Eq. 3 minimises. Any layer added here is trained too."""

    def __init__(self, student: Student, args: Args) -> None:
        super().__init__()
        self.student = student
        self.args = args

    def forward(self, batch: Batch) -> tuple[Tensor, Batch]:
        """The loss and its logged parts. Rows with the same batch["state_id"] show one state."""
        # (B, 5) and (B, 64). The features are o_s in Eq. 2 and 4, and the teacher's are o_t.
        action, features = self.student(batch["images"], batch["joints"])

        # Where the paper writes a norm or a sum, we take the mean square, as its text describes.
        action_loss = F.mse_loss(action, batch["teacher_action"])  # Eq. 5
        if self.args.action_loss == "smooth-l1":  # ours: the same below 0.5, and linear above
            action_loss = F.smooth_l1_loss(action, batch["teacher_action"], beta=0.5)
        feat_loss = feature_loss(self.args.feat_loss, features, batch["teacher_features"])
        loss = action_loss + self.args.feat_weight * feat_loss
        return loss, as_metrics(loss=loss, distill_loss=action_loss, feature_loss=feat_loss)


def feature_loss(kind: str, student: Tensor, teacher: Tensor) -> Tensor:
    if kind == "mse":
        return F.mse_loss(student, teacher)  # Eq. 8
    if kind == "sim":
        return F.mse_loss(cosine_similarities(student), cosine_similarities(teacher))  # Eq. 6
    return student.new_zeros(())


def cosine_similarities(features: Tensor) -> Tensor:
    """Eq. 7: (B, 64) -> (B, B)."""
    directions = F.normalize(features, dim=1)
    return directions @ directions.T


def next_spread(args: Args, spread: float, success_rate: float) -> float:
    """The curriculum: the share of the camera's full range to use in the next stage."""
    stages, _ = curriculum_stages(args)
    if args.curriculum == "none":
        return 1.0
    if args.curriculum == "linear":  # the paper's
        return min(spread + 1 / stages, 1.0)
    if success_rate >= ADAPTIVE_SUCCESS_RATE:  # ours: twice as fast while the student keeps up
        return min(spread + 2 / stages, 1.0)
    return max(spread - 1 / stages, 1 / stages)


def place_cameras(
    rng: np.random.Generator, args: Args, spread: float, count: int, acting_camera: Camera | None
) -> list[Camera]:
    """Where the views of one state are taken from. Each env calls this at every step."""
    # Eq. 4: the angle, and each other parameter, is uniform over the share `spread` of its range.
    cameras = [Camera.random(rng, spread, camera_range(args)) for _ in range(count)]
    # Lines 14 and 15: the student acts from the first, which moves only when an episode is done.
    if acting_camera is not None:
        cameras[0] = acting_camera
    return cameras


def train(args: Args) -> None:
    check_flags(args)
    folder = RunFolder(args, "student")
    progress = Progress(args.total_timesteps)  # counts steps, updates and episodes
    progress.spread = next_spread(args, spread=0, success_rate=0)  # the first stage
    torch.manual_seed(args.seed)
    torch.set_num_threads(args.threads)
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")

    teacher_file = find_teacher(args, folder)
    teacher = load_teacher(args, teacher_file).to(device)  # frozen
    student = make_student(args, teacher.spec, folder)
    distillation = Distillation(student, args).to(device)
    optimizer = Muon(distillation.parameters(), args.weight_decay)  # the paper names no optimiser
    # B in Algorithm 1. A row is one of the student's views, with the teacher's labels for it.
    replay = ReplayBuffer(
        args.buffer_size,
        image_shape=image_shape(args),
        fields=LABEL_SIZES,  # of the joints, the teacher's action and features, and state_id
        pad=args.augmentation[0],
        jitter=args.augmentation[1],
        seed=args.seed,
        threads=args.threads,
    )
    snapshot = Snapshot(student, distillation, optimizer, replay, progress)  # all that a save holds
    if folder.has_save:
        snapshot.restore(folder)  # over the weights, the optimiser, the buffer and the counters
    rng = np.random.default_rng([args.seed, progress.step])

    def distill(batch: Batch) -> Batch:
        loss, losses = distillation(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return losses

    update = graphed(distill, device)  # the same, quicker on a GPU
    first_update_step = 0 if args.early_updates else args.teacher_steps
    _, stage_episodes = curriculum_stages(args)
    env_class = RandomisedEnv if args.domain_rand else StudentEnv

    with (
        StopSignals() as stop,  # holds back Ctrl-C and the like until the loop allows a stop
        folder.opened(input_copies={"teacher-copy.pt": teacher_file.content}),
        start_envs(lambda: env_class(args, teacher.spec, progress), args.num_envs) as envs,
        Log(folder, progress, envs, f"student of {teacher_file}; on {device}") as log,
        Saver(folder, snapshot) as saver,  # also saves when a stop or an error ends this block
    ):
        curve = LearningCurve(student, args, progress)
        with stop.allowed():
            if curve.is_due():  # at step 0, or if a stop cut an evaluation short
                log.record(curve.measure())

        # obs["images"] has the teacher's cameras, and obs["views"] the student's views of the same
        # state, as (envs, views, 1, H, W, 3). The student acts from the first of them.
        obs, _ = envs.reset(seed=int(rng.integers(MAX_TRAINING_SEED)))
        # An env that shows an episode's final frame ignores the next action, and starts a new
        # episode instead. That is gymnasium's autoreset, and it does not count as a step.
        obs_is_final = np.zeros(args.num_envs, bool)
        losses: Batch = {}

        while progress.step < args.total_timesteps:  # Line 10
            with torch.no_grad():
                seen = to_device(obs, device)
                teacher_action, teacher_features = teacher(seen["images"], seen["joints"])
                student_action, _ = student(seen["views"][:, 0], seen["joints"])

            # Lines 9 and 12 start first, so that the simulators step in their own processes during
            # the update. The student that acts is therefore always one round of updates behind.
            beta = args.teacher_share * (1 - progress.fraction if args.handover else 1)  # ours
            teacher_chance = 1 if progress.step < args.teacher_steps else beta
            teacher_drives = rng.random((args.num_envs, 1)) < teacher_chance
            envs.step_async(np.where(teacher_drives, teacher_action.cpu(), student_action.cpu()))

            # Line 13: store the views, of which an easy state has fewer (ours).
            env_index, view_index = np.nonzero(obs["rendered"])
            state_id = (progress.states + env_index) % MAX_STATE_ID  # exact in float32
            replay.add(
                obs["views"][env_index, view_index],
                joints=obs["joints"][env_index],
                teacher_action=teacher_action.cpu().numpy()[env_index],
                teacher_features=teacher_features.cpu().numpy()[env_index],
                state_id=state_id[:, None].astype(np.float32),
            )
            progress.states += args.num_envs

            # Line 11: update the student, on frames that the buffer has augmented.
            share = np.interp(progress.fraction, (0, WARM_UP, args.decay_from, 1), (0, 1, 1, 0))
            optimizer.set_learning_rate(share * args.learning_rate)  # it rises, holds and falls
            updates_due = (progress.step - first_update_step) // args.train_frequency
            while progress.updates < updates_due:
                batch = replay.sample(args.batch_size, consecutive=args.views_together)
                losses = update(to_device(batch, device))
                progress.updates += 1

            # Line 12 ends. An env whose episode is done will move its camera, in `place_cameras`.
            obs, _, _, truncated, info = envs.step_wait()
            stage_before = progress.episodes // stage_episodes
            progress.count(stepped=~obs_is_final, info=info)  # the steps, and finished episodes
            obs_is_final = truncated

            # The curriculum. The success rate is that of the last 50 episodes, whoever drove.
            for _ in range(stage_before, progress.episodes // stage_episodes):
                progress.spread = next_spread(args, progress.spread, progress.success_rate)
                envs.call("enter_stage", progress.spread, progress.fraction)

            with stop.allowed():
                evaluation = curve.measure() if curve.is_due() else {}
                log.record(losses | evaluation | {"charts/camera_spread": progress.spread})
            if saver.is_due():
                saver.save()

        with stop.allowed():  # the paper's scores are printed beside ours
            score_and_finish(folder, curve, log, TABLE_I[teacher.spec.cams].get(args.task))


# ==== 2. The networks =============================================================================

# A block between >>> and <<< is shared with the other scripts, so that each can stand alone.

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


class StudentEncoder(Encoder):
    """The student's f, in the layout that --layout names. Change its layers here.

    The teacher is loaded into `Encoder` itself, so no change to this class can break it.
    """


class Student(Policy):
    """The policy that this script trains."""

    encoder_class = StudentEncoder


def make_student(args: Args, teacher: PolicySpec, folder: RunFolder) -> Student:
    spec = PolicySpec(
        role="student",
        task=args.task,
        cams=1,
        width=args.width or teacher.width,
        image_size=args.image_size,
        joint_state=args.joint_state,
        layout=args.layout,
        camera_range=camera_range(args),
        object_digest=read_object(args.task).digest,
    )
    with LiftEnv(
        args.task, spec.cams, spec.image_size, Camera.centre_of(camera_range(args))
    ) as env:
        obs, _ = env.reset(seed=args.seed)
    student = Student(spec, reference_frame=torch.from_numpy(obs["images"]))
    if args.init and not folder.has_save:
        start_from(load_policy(args.init, Student), student)
    return student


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

CARRY_HEIGHT = 0.03  # an object that is this far off the table is being carried
APPROACH_HEIGHT = 0.12  # above this, the fingertips are still on their way down
FIRST_EPISODE_SHARE = 0.4  # with --handover, episodes start at this share of their full length
MAX_STATE_ID = 2**24  # the buffer stores float32, which counts exactly up to here
LABEL_SIZES = {
    "joints": ARM_JOINTS,
    "teacher_action": ACTION_SIZE,
    "teacher_features": FEATURES,
    "state_id": 1,
}
# >>> augmentation (owner: teacher_sac.py)
SHIFT_PIXELS = 4  # the teacher's augmentation: each sampled frame moves by up to this much,
COLOUR_JITTER = 0.2  # and its brightness, contrast and saturation change by up to this share
# <<< augmentation 84df8c57


def image_shape(args: Args) -> tuple[int, int, int, int]:
    return (1, args.image_size, args.image_size, 3)


def camera_range(args: Args) -> CameraRange:
    return CameraRange(args.azimuth_range, args.elevation_range, args.distance_range)


class StudentEnv(LiftEnv):
    """The teacher's frames, and --views views of the same state for the student."""

    student_camera: Camera

    def __init__(self, args: Args, teacher: PolicySpec, progress: Progress) -> None:
        super().__init__(args.task, teacher.cams, teacher.image_size)
        self.args = args
        self.enter_stage(progress.spread, progress.fraction)
        self.views_shape = (args.views, *image_shape(args))
        self.observation_space["views"] = gym.spaces.Box(0, 255, self.views_shape, np.uint8)
        self.observation_space["rendered"] = gym.spaces.MultiBinary(args.views)  # others are blank

    def enter_stage(self, spread: float, run_fraction: float) -> None:
        self.spread = spread
        self.max_steps = self.args.episode_steps
        # A beginner is stuck so often that short episodes show it more. Later its rare stalls are
        # what is left to learn, and long episodes fill the buffer with them.
        if self.args.handover:
            share = np.interp(run_fraction, (0, 1), (FIRST_EPISODE_SHARE, 1))
            self.max_steps = math.ceil(share * self.max_steps)

    def reset(self, **kwargs: Any) -> tuple[Observation, dict]:
        obs, info = super().reset(**kwargs)
        # Holding on is easy, but must be seen now and then: high up, the hand leaves the frame.
        holds_on = self.np_random.random() < self.args.hold_share
        self.max_lifted_steps = EPISODE_STEPS if holds_on else self.args.lifted_steps
        return obs, info

    def observe(self) -> Observation:
        count = self.args.views
        if self.object_pose()[2] > self.object_spec.rest_height + CARRY_HEIGHT:
            count = math.ceil(count * self.args.carry_share)
        elif self.hand_pose()[2] > APPROACH_HEIGHT:
            count = math.ceil(count * self.args.approach_share)
        acting_camera = self.student_camera if self.steps > 0 else None
        cameras = place_cameras(self.np_random, self.args, self.spread, count, acting_camera)
        self.student_camera = cameras[0]

        views = np.zeros(self.views_shape, np.uint8)
        rendered = np.zeros(self.args.views, np.int8)
        for index, camera in enumerate(cameras):
            views[index] = self.student_frame(camera)
            rendered[index] = 1
        return super().observe() | {"views": views, "rendered": rendered}

    def student_frame(self, camera: Camera) -> np.ndarray:
        return self.photograph(camera.matrices(), self.args.image_size)


# ==== 4. Beyond the paper =========================================================================

# A pair is a range from which a value is drawn uniformly, here once an episode.
LAG_SHARE = 0.75  # of episodes; in the others the arm is the task's own
STEP_COVERED = (0.25, 1)  # the share of a step that the arm covers once it is under way
LOG_ACCELERATION = (-2.5, 0)  # of the most by which that share changes in a step: 0.08 to 1


class LaggingEnv(LiftEnv):
    """A real arm takes time to gather speed, and real_robot.py holds it while the fingers move."""

    def reset(self, **kwargs: Any) -> tuple[Observation, dict]:
        obs, info = super().reset(**kwargs)
        self.lags = self.np_random.random() < LAG_SHARE
        self.step_covered = self.np_random.uniform(*STEP_COVERED)
        self.most_change = ACTION_SCALE * math.exp(self.np_random.uniform(*LOG_ACCELERATION))
        self.velocity = np.zeros(ARM_ACTIONS)  # of the pose, per step
        self.last_opened = True
        return obs, info

    def move(self, pose: np.ndarray, open_fingers: bool) -> None:
        if self.lags:
            here = self.hand_pose()
            if open_fingers != self.last_opened:
                super().move(here, open_fingers)
                self.velocity[:] = 0
            change = self.step_covered * (pose - here) - self.velocity
            self.velocity += change.clip(-self.most_change, self.most_change)
            pose = np.clip(here + self.velocity, WORKSPACE_LOW, WORKSPACE_HIGH)
        self.last_opened = open_fingers
        super().move(pose, open_fingers)


PLAIN_SHARE = 0.1  # of frames, which show the task's own scene
LIGHT_TILT = 1.0  # the standard deviation of the light's x and y, where its z is 1
# A point (x, y) is under the workspace if edge . (x, y, 1) > 0 for each of these edges.
WORKSPACE_EDGES = np.array([[1, 0, -0.3], [-1, 0, 0.7], [0, 1, 0.25], [0, -1, 0.25]])
TABLE_TILT = 0.08  # the standard deviation of each edge's direction, in radians
TABLE_MARGIN = (0.08, 0.8)  # from the workspace to each edge of the table
CLUTTER_COUNT = (-6, 10)  # below zero there is none
CLUTTER_LOG_SIDE = (-3.3, -1)  # of a share of the frame's side
SHADOW_SHARE = 0.5  # of frames
SHADOW_THRESHOLD = (0.55, 1)  # a pattern casts a shadow where it is above this
SHADOW_LIGHT = (0.55, 1)

ROBOT_PARTS = 12  # the base and the links, as far as the fingers
ARM_PARTS = 7  # those of them above the wrist
FINGER_PARTS = [10, 11]
LINK_SHIFT = 24  # the segmentation mask holds a pixel's link number plus one from this bit up
AVERAGE_LIGHT = 0.72  # of a surface in PyBullet's renderer
SHADING_POWER = (0.5, 2.5)  # above 1, the sides that face away from the light are darker
ROBOT_BRIGHTNESS = (0.5, 0.95)
PART_VARIATION = 0.1  # a standard deviation of brightness, as the next is of each colour channel
ROBOT_TINT = 0.03
FINGER_BRIGHTNESS = (0.2, 0.9)  # squared, so that most are dark
FINGER_OPACITY = (0.35, 1.3)  # a thin finger fills only part of its pixels
MARKING_THRESHOLD = (0.6, 0.95)
MARKING_BRIGHTNESS = (0.1, 0.7)
GAP_THRESHOLD = (0, 0.45)  # an arm link has a gap where its pattern is below this
OWN_COLOUR_SHARE = 0.5  # a student first finds the object by its colour, and later by its shape
OWN_COLOUR_BRIGHTNESS = (0.45, 1)
OWN_COLOUR_TINT = (0, 0.15)  # added to each channel
GREY_OBJECT_SHARE = 0.1  # from black to white
OBJECT_SATURATION = (0.5, 1)
OBJECT_BRIGHTNESS = (0.35, 0.9)
OBJECT_GRAIN = (0, 0.8)  # how much a pattern changes its brightness

MAX_SURFACE_SATURATION = 0.85
MIN_SURFACE_BRIGHTNESS = 0.1
SURFACE_CONTRAST = 0.7  # at most about this, with a standard deviation between the channels of:
CONTRAST_TINT = 0.15
BLUR = (0, 0.2)
MAX_NOISE = 0.08

PATTERNS = 128
PATTERN_MARGIN = 64  # pixels by which a stored pattern is larger than a frame
PATTERN_LOG_STRETCH = (2, 5.5)
TILE_SIZE = 256
TILE_LOWEST_FREQUENCY = 0.02
TILE_DEVIATION = 0.17


class RandomisedEnv(LaggingEnv, StudentEnv):
    """Each student frame has a look of its own, and the arm lags. The teacher's scene is plain."""

    def student_frame(self, camera: Camera) -> np.ndarray:
        """Repaint a render, part by part. Until the last line, an image is (3, pixels) in 0..1."""
        rng = self.look_generator(camera)
        if rng.random() < PLAIN_SHARE:
            return super().student_frame(camera)
        size = self.args.image_size
        matrices = camera.matrices()
        light = np.array([*rng.normal(0, LIGHT_TILT, 2), 1])
        shading, depth, segment = self.render_parts(matrices, light)
        solid = np.flatnonzero(segment >= 0)  # the pixels of the robot and the object
        image = random_room(rng, matrices, size)

        # The shadows of things outside the frame, and of those in it.
        if rng.random() < SHADOW_SHARE:
            shaded = random_pattern(rng, size) > rng.uniform(*SHADOW_THRESHOLD)
            shaded[shadow_pixels(solid, depth[solid], matrices, light, size)] = True
            image *= np.where(shaded, np.float32(rng.uniform(*SHADOW_LIGHT)), np.float32(1))

        # The robot has dark markings and the object a grain. Its paint comes after the robot's.
        on_object = segment[solid] == self.object
        part = np.where(on_object, ROBOT_PARTS, segment[solid] >> LINK_SHIFT)
        pattern = random_pattern(rng, size)[solid]
        marked = pattern > rng.uniform(*MARKING_THRESHOLD)
        marking = np.where(marked, rng.uniform(*MARKING_BRIGHTNESS), 1)
        grain = 1 + rng.uniform(*OBJECT_GRAIN) * (pattern - 0.5)
        lit = (shading[solid] / self.usual_shades()[part]) ** rng.uniform(*SHADING_POWER)
        paints, opacities = random_paints(rng, self.object_spec.colour)
        painted = paints[:, part] * (lit * np.where(on_object, grain, marking))
        # Our links are convex hulls, which real ones do not fill.
        in_gap = (part < ARM_PARTS) & (pattern < rng.uniform(*GAP_THRESHOLD))
        image[:, solid] += np.where(in_gap, 0, opacities[part]) * (painted - image[:, solid])
        return blur_and_noise(rng, image.reshape(3, size, size))

    def look_generator(self, camera: Camera) -> np.random.Generator:
        """The acting view keeps its look for an episode, so a mistake lasts as in a real room."""
        if camera is not self.student_camera:
            return self.np_random
        if self.steps == 0:
            self.look_seed = self.np_random.integers(MAX_TRAINING_SEED)
        return np.random.default_rng(self.look_seed)

    def render_parts(self, matrices: Matrices, light: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each pixel's shade, depth and segment. The shade is the object's brightest channel."""
        size = self.args.image_size
        flags = pybullet.ER_SEGMENTATION_MASK_OBJECT_AND_LINKINDEX
        render = self.sim.getCameraImage(size, size, *matrices, light.tolist(), flags=flags)
        _, _, rgba, depth, segment = render
        channel = np.argmax(self.object_spec.colour)
        return np.ravel(rgba)[channel::4], np.ravel(depth), np.ravel(segment)

    def usual_shades(self) -> np.ndarray:
        """Each part's shade in average light. Dividing by these leaves only the lighting."""
        shades = np.ones(ROBOT_PARTS + 1)
        shades[FINGER_PARTS] = FINGER_GREY
        shades[ROBOT_PARTS] = max(self.object_spec.colour)
        return 255 * AVERAGE_LIGHT * shades


def random_paints(rng: np.random.Generator, own_colour: Sequence[float]) -> tuple[np.ndarray, ...]:
    """The colours, (3, parts), and opacities: greyish links and fingers, and last the object."""
    brightness = rng.uniform(*ROBOT_BRIGHTNESS) * rng.normal(1, PART_VARIATION, ROBOT_PARTS + 1)
    paints = brightness * rng.normal(1, ROBOT_TINT, (3, 1))
    paints[:, FINGER_PARTS] = rng.uniform(*FINGER_BRIGHTNESS) ** 2
    opacities = np.ones(ROBOT_PARTS + 1)
    opacities[FINGER_PARTS] = min(rng.uniform(*FINGER_OPACITY), 1)
    paints[:, ROBOT_PARTS] = random_object_colour(rng, own_colour)
    return paints, opacities


def random_object_colour(rng: np.random.Generator, own_colour: Sequence[float]) -> np.ndarray:
    draw = rng.random()
    if draw < OWN_COLOUR_SHARE:
        shade = np.multiply(own_colour, rng.uniform(*OWN_COLOUR_BRIGHTNESS))
        return shade + rng.uniform(*OWN_COLOUR_TINT, 3)
    if draw < OWN_COLOUR_SHARE + GREY_OBJECT_SHARE:
        return np.full(3, rng.uniform(0, OBJECT_BRIGHTNESS[1]))
    saturation = rng.uniform(*OBJECT_SATURATION)
    return np.array(hsv_to_rgb(rng.random(), saturation, rng.uniform(*OBJECT_BRIGHTNESS)))


def random_room(rng: np.random.Generator, matrices: Matrices, size: int) -> np.ndarray:
    """(3, pixels): a table of any size and texture before any background, and clutter on both."""
    table_edges = WORKSPACE_EDGES + rng.normal(0, TABLE_TILT, WORKSPACE_EDGES.shape) * (1, 1, 0)
    table_edges[:, 2] += rng.uniform(*TABLE_MARGIN, len(table_edges))
    to_table = screen_to_table(matrices)
    over_table = (table_edges @ to_table @ pixel_grid(size) > 0).all(axis=0)
    room = np.where(over_table, random_surface(rng, size), random_surface(rng, size))

    clutter_count = rng.integers(*CLUTTER_COUNT)
    if clutter_count <= 0:
        return room
    cluttered = room.reshape(3, size, size).copy()
    corners = rng.integers(size, size=(clutter_count, 2))
    sides = np.ceil(size * np.exp(rng.uniform(*CLUTTER_LOG_SIDE, corners.shape))).astype(int)
    colours = rng.random((clutter_count, 3, 1, 1)) * rng.random((clutter_count, 1, 1, 1)) ** 0.5
    for (top, left), (height, width), colour in zip(corners, sides, colours, strict=True):
        cluttered[:, top : top + height, left : left + width] = colour
    # The workspace stays clear, since anything in it could be the object.
    under_workspace = (WORKSPACE_EDGES @ to_table @ pixel_grid(size) > 0).all(axis=0)
    return np.where(under_workspace, room, cluttered.reshape(3, -1))


def shadow_pixels(
    pixels: np.ndarray, depth: np.ndarray, matrices: Matrices, light: np.ndarray, size: int
) -> np.ndarray:
    """Slide rendered points down the light onto the table, and find the pixels where they land."""
    right, up, ones = pixel_grid(size)[:, pixels]
    to_screen = world_to_screen(matrices)
    x, y, z, w = np.linalg.inv(to_screen) @ [right, up, 2 * depth - 1, ones]
    right, up, _, scale = to_screen @ [x - light[0] * z, y - light[1] * z, 0 * z, w]
    row = np.rint((1 - up / scale) * size / 2 - 1).clip(0, size - 1)
    column = np.rint((1 + right / scale) * size / 2).clip(0, size - 1)
    return (row * size + column).astype(int)


def blur_and_noise(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """A lens and a sensor: (3, H, W) in 0..1 -> uint8 (H, W, 3)."""
    blur = np.float32(rng.uniform(*BLUR))
    image[:, 1:-1] += blur * np.diff(image, 2, axis=1)  # a second difference pulls a pixel
    image[:, :, 1:-1] += blur * np.diff(image, 2, axis=2)  # towards its two neighbours
    noise = rng.random(image.shape, np.float32) - 0.5
    image += noise * np.float32(MAX_NOISE * rng.random() ** 2)
    return (255 * image.clip(0, 1)).astype(np.uint8).transpose(1, 2, 0)


def random_surface(rng: np.random.Generator, size: int) -> np.ndarray:
    """(3, pixels): one colour, most often a pale one, with a pattern over it."""
    hue = rng.random()
    saturation = MAX_SURFACE_SATURATION * rng.random() ** 2
    brightness = rng.triangular(MIN_SURFACE_BRIGHTNESS, 1, 1)
    colour = np.array(hsv_to_rgb(hue, saturation, brightness), np.float32)
    contrast = rng.random() ** 2 * rng.normal(SURFACE_CONTRAST, CONTRAST_TINT, 3)
    pattern = random_pattern(rng, size) - 0.5
    return colour[:, None] + contrast.astype(np.float32)[:, None] * pattern


def random_pattern(rng: np.random.Generator, size: int) -> np.ndarray:
    """(pixels,), mostly in 0..1: any part of any stored pattern."""
    index, top, left = rng.integers((PATTERNS, PATTERN_MARGIN, PATTERN_MARGIN))
    pattern = stored_pattern(int(index), size + PATTERN_MARGIN)
    return pattern[top : top + size, left : left + size].ravel()


@functools.cache
def stored_pattern(index: int, size: int) -> np.ndarray:
    """The noise tile, turned and stretched into blotches, speckle or grain."""
    rng = np.random.default_rng(index)
    stretch = rng.normal(size=(2, 2)) * np.exp(rng.uniform(*PATTERN_LOG_STRETCH, (2, 1)))
    row, column = (2 * stretch @ pixel_grid(size)[:2]).astype(int) % TILE_SIZE
    return noise_tile()[row, column].reshape(size, size)


@functools.cache
def noise_tile() -> np.ndarray:
    """A square of smooth noise, mostly within 0..1, whose opposite edges match."""
    white_noise = np.random.default_rng(0).normal(size=(TILE_SIZE, TILE_SIZE))
    along_a_side = np.fft.fftfreq(TILE_SIZE)
    frequency = np.hypot(*np.meshgrid(along_a_side, along_a_side))
    spectrum = np.fft.fft2(white_noise) / (frequency + TILE_LOWEST_FREQUENCY) ** 2
    tile = np.fft.ifft2(spectrum).real
    return (0.5 + TILE_DEVIATION * (tile - tile.mean()) / tile.std()).astype(np.float32)


# ==== 5. Machinery ================================================================================

# ---- This script's flags and saves ---------------------------------------------------------------

PAPER: dict[str, Any] = {  # what --paper sets
    "layout": "standard",
    "width": None,
    "episode_steps": 100,
    "lifted_steps": 100,
    "views": 1,
    "approach_share": 1.0,
    "carry_share": 1.0,
    "action_loss": "mse",
    "teacher_share": 0.0,
    "handover": False,
    "augmentation": (SHIFT_PIXELS, COLOUR_JITTER),
    "early_updates": False,
}
LIMITS = {
    "feat_weight": (0, 1000),
    "teacher_steps": (0, 10**9),
    "views": (1, 64),
    "views_together": (1, 64),
    "hold_share": (0, 1),
    "approach_share": (0.01, 1),
    "carry_share": (0.01, 1),
    "teacher_share": (0, 1),
    "decay_from": (WARM_UP, 1),
}
MAX_AUGMENTATION = (20, 1)
FEATURE_WEIGHTS = {"mse": 8.0, "sim": 2.0}  # tuned for the default recipe; --paper has 1
FROM_INIT: dict[str, Any] = {"learning_rate": 3e-3, "curriculum": "none"}  # it can lift already
BY_OBJECT: dict[str, dict[str, Any]] = {
    "cube": {},
    "mug": {  # a miss knocks it over for good, so the rest of a long episode teaches little
        "total_timesteps": 42_000,
        "episode_steps": 30,
        "learning_rate": 6e-3,
        "weight_decay": 0.05,
    },
}
OTHER_OBJECTS: dict[str, Any] = {"total_timesteps": 42_000}
PAPER_STEPS = 66_000
WITH_DOMAIN_RAND: dict[str, Any] = {
    "total_timesteps": 160_000,
    # It takes long to find the object, and left to drive it would store only states far from it.
    "teacher_share": 0.9,
    "episode_steps": 70,  # a lagging arm needs up to four times as long
    "curriculum": "none",
    "buffer_size": 200_000,
    "batch_size": 96,
    "learning_rate": 4e-3,
    "weight_decay": 0.03,
    "augmentation": (3, 0.2),
}
STEPS_PER_CURVE_TRIAL = 60  # of training, which keeps the evaluations near a tenth of the time
TABLE_I = {  # the paper's success rates by teacher cameras, from the fixed view and random ones
    1: {"cube": (93.0, 84.6)},
    2: {"cube": (96.6, 88.7), "mug": (89.6, 77.0)},
    3: {"cube": (99.0, 96.0), "mug": (91.6, 81.7)},
}
DEFAULT_TEACHER_CAMS = 3
VERSION_1_FLAGS = {  # what those runs did without a flag
    "views_together": 1,
    "augmentation": (2, 0.1),
    "early_updates": True,
    "handover": False,
    "decay_from": 0.5,
    **{f"{name}_range": limits for name, limits in RANDOM_RANGE.items()},
    "weight_decay": 0.0,
    "layout": "standard",
    "hold_share": 0.15,
    "approach_share": 1.0,
    "action_loss": "mse",
}


def default_flags(args: Args) -> Args:
    """The defaults that depend on other flags."""
    changes: dict[str, Any] = {"feat_weight": FEATURE_WEIGHTS.get(args.feat_loss, 1.0)}
    start = read_checkpoint(args.init).unpack()[0] if args.init else None
    changes |= BY_OBJECT.get(start.task if start else args.task, OTHER_OBJECTS)
    if args.paper:
        changes |= PAPER | {"feat_weight": 1.0, "total_timesteps": PAPER_STEPS}
    elif args.domain_rand:
        changes |= WITH_DOMAIN_RAND
    if start:
        for name in ("task", "layout", "width", "image_size", "joint_state"):
            changes[name] = getattr(start, name)
        for name, limits in (start.camera_range or RANDOM_RANGE).items():
            changes[f"{name}_range"] = limits
        changes |= FROM_INIT
    return Args(**changes)


def check_flags(args: Args) -> None:
    check_run_flags(args)
    check_limits(args, {"image_size": SPEC_LIMITS["image_size"]})
    require(args.teacher != "", "--teacher is empty")
    camera_range(args)  # which checks itself
    for value, highest in zip(args.augmentation, MAX_AUGMENTATION, strict=True):
        require(0 <= value <= highest, f"--augmentation must be from 0 0 to {MAX_AUGMENTATION}")
    one_round = args.views * args.num_envs
    require(args.buffer_size >= one_round, f"--buffer-size must hold one step's {one_round} views")
    require(args.views_together <= args.batch_size, "--views-together must fit in --batch-size")

    learning_steps = args.total_timesteps - (0 if args.early_updates else args.teacher_steps)
    require(
        args.resume or learning_steps > args.train_frequency,
        "the run would make no update; raise --total-timesteps",
    )
    teacher_always_drives = args.teacher_steps >= args.total_timesteps
    refuse_idle_run_flags(
        args,
        [
            ("feat_weight", args.feat_loss == "none", "with --feat-loss none"),
            ("feat_loss", args.feat_weight == 0, "with --feat-weight 0"),
            ("approach_share", args.views == 1, "with one view of each state"),
            ("hold_share", args.lifted_steps >= args.episode_steps, "when no lift cuts an episode"),
            ("lifted_steps", args.hold_share == 1, "with --hold-share 1"),
            ("carry_share", args.views == 1, "with one view of each state"),
            ("views_together", args.views == 1, "with one view of each state"),
            ("teacher_share", teacher_always_drives, "when --teacher-steps fills the run"),
            ("teacher_steps", args.teacher_steps > args.total_timesteps, "above --total-timesteps"),
            (
                "teacher_steps",
                args.teacher_share == 1 and args.early_updates and not args.handover,
                "at --teacher-share 1",
            ),
            ("early_updates", args.teacher_steps == 0, "with --teacher-steps 0"),
        ],
    )


def upgrade_flags(saved: dict[str, Any]) -> dict[str, Any]:
    return VERSION_1_FLAGS | saved


def upgrade_method_state(state: dict[str, Any]) -> None:
    """Version 1 saved the student alone, and no state_id. A state's views have the same labels."""
    state["model"] = {f"student.{name}": weight for name, weight in state["model"].items()}
    features = state["replay"]["fields.teacher_features"]
    starts_a_state = (features != features.roll(1, dims=0)).any(dim=1, keepdim=True)
    state["replay"]["fields.state_id"] = (starts_a_state.cumsum(0) - 1).float()


# ---- Finding the teacher -------------------------------------------------------------------------


def named_teacher(args: Args) -> Checkpoint:
    if args.teacher:
        return read_checkpoint(args.teacher)
    cams = args.teacher_cams or DEFAULT_TEACHER_CAMS
    name = f"teacher-{args.task}-{cams}cam"
    advice = "train one with teacher_sac.py, and name its folder with --teacher"
    require(
        package_files(f"checkpoints/{name}.pt"),
        f"no teacher is shipped for the {args.task}; {advice}",
    )
    return read_shipped_checkpoint(name)


def curriculum_stages(args: Args) -> tuple[int, int]:
    """The number of stages and the episodes in each, which fit in the first third of the run."""
    episodes = args.total_timesteps // 3 // args.episode_steps  # if none is cut short by a lift
    stages = max(episodes // CURRICULUM_EPISODES, MIN_CURRICULUM_STAGES)
    return stages, min(max(episodes // stages, 1), CURRICULUM_EPISODES)


def find_teacher(args: Args, folder: RunFolder) -> Checkpoint:
    """The teacher that the flags name, or the one with which a resumed run began."""
    own_copy = folder.path / "teacher-copy.pt"
    if own_copy.exists():
        return read_checkpoint(own_copy)
    if not folder.has_save:
        return named_teacher(args)
    with saved_state(folder) as state:
        require(state["format_version"] == 1, f"{own_copy} is gone; put the teacher's file there")
        weight_sum = state["teacher_checksum"]
    return find_version_1_teacher(args, folder, weight_sum)


def find_version_1_teacher(args: Args, folder: RunFolder, weight_sum: float) -> Checkpoint:
    """Such a run kept only the sum of its teacher's weights, so look for the file that has it."""
    # A shipped teacher that has been replaced stays in a folder under checkpoints/.
    candidates = package_files("checkpoints/**/teacher-*.pt")
    if args.teacher:  # a relative path probably began in a folder above the run's
        homes = [Path.cwd(), *folder.path.resolve().parents]
        candidates = [home / user_path(args.teacher) for home in homes] + candidates
    for candidate in candidates:
        with suppress(InputError, OSError):
            checkpoint = read_checkpoint(candidate)
            weights = checkpoint.load().parameters()
            if math.isclose(sum(weight.double().sum().item() for weight in weights), weight_sum):
                return checkpoint
    raise InputError(
        "the teacher's weights have changed since this run began; "
        f"put the earlier ones at {folder.path / 'teacher-copy.pt'}"
    )


def load_teacher(args: Args, file: Checkpoint) -> Policy:
    teacher = file.load()
    spec = teacher.spec
    require(spec.role == "teacher", f"{file} is a {spec.role}, not a teacher")
    require(spec.task == args.task, f"{file} lifts the {spec.task}, but --task is {args.task}")
    right_cameras = args.teacher_cams in (None, spec.cams)
    require(right_cameras, f"{file} has {spec.cams} cameras, not {args.teacher_cams}")
    trained_object(spec)
    return teacher


# >>> optimiser (owner: teacher_sac.py)
# ---- The optimiser, and updates on a GPU ---------------------------------------------------------

type Batch = dict[str, Tensor]
MIN_MUON_ROWS = 16  # a thinner matrix is an output layer, which Adam suits better
MUON_MOMENTUM = 0.9
ADAM_BETAS = (0.9, 0.99)
ADAM_STEP_RMS = 0.2  # Muon's steps are scaled to this, so that one learning rate serves both
NEWTON_SCHULZ_STEPS = 3  # it learns as well as with the usual five
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # from Jordan et al.'s Muon
CALLS_BEFORE_GRAPH = 3


class Muon:
    """Steps each weight matrix along its orthogonalised momentum, and other weights by Adam.

    torch.optim.Muon takes no convolutions, and works in bfloat16, which many CPUs emulate slowly.
    """

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float = 0) -> None:
        self.weight_decay = weight_decay  # of the matrices only
        self.weights = [weight for weight in parameters if weight.requires_grad]
        by_shape = defaultdict(list)
        others = []
        for weight in self.weights:
            if weight.ndim > 1 and len(weight) >= MIN_MUON_ROWS:
                by_shape[weight.shape].append(weight)
            else:
                others.append(weight)
        # Matrices of one shape form a group, and are orthogonalised together.
        self.groups: list[list[Tensor]] = list(by_shape.values())
        self.momenta = [torch.zeros_like(torch.stack(group).flatten(2)) for group in self.groups]

        # The rate is a tensor so that a CUDA graph reads its current value.
        self.learning_rate = torch.zeros((), device=self.weights[0].device)
        on_gpu = self.learning_rate.is_cuda
        self.adam = torch.optim.Adam(
            others, self.learning_rate, ADAM_BETAS, fused=True, capturable=on_gpu
        )

    def set_learning_rate(self, rate: float) -> None:
        self.learning_rate.fill_(rate)

    def zero_grad(self) -> None:
        for weight in self.weights:
            weight.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients. A weight that has none stays as it is."""
        for group, momentum in zip(self.groups, self.momenta, strict=True):
            gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in group]
            gradient = torch.stack(gradients).flatten(2)  # (matrices, rows, columns)
            momentum.lerp_(gradient, 1 - MUON_MOMENTUM)
            nesterov = gradient.lerp_(momentum, MUON_MOMENTUM)
            scale = ADAM_STEP_RMS * math.sqrt(max(gradient.shape[1:]))
            steps = orthogonalise(nesterov) * (scale * self.learning_rate)
            kept_share = 1 - self.weight_decay * self.learning_rate
            for weight, step in zip(group, steps, strict=True):
                if weight.grad is not None:
                    weight.mul_(kept_share)
                    weight.sub_(step.reshape(weight.shape))
        self.adam.step()

    def state_dict(self) -> dict[str, Any]:
        return {"momenta": self.momenta, "adam": self.adam.state_dict()["state"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for momentum, saved in zip(self.momenta, state["momenta"], strict=True):
            momentum.copy_(saved)
        # Adam keeps the tensors that it is given, and those would keep their whole file mapped.
        moments = {
            index: {name: tensor.clone() for name, tensor in saved.items()}
            for index, saved in state["adam"].items()
        }
        self.adam.load_state_dict(self.adam.state_dict() | {"state": moments})
        self.adam.param_groups[0]["lr"] = self.learning_rate  # loading replaced it with a copy


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix towards 1, by Newton-Schulz iteration."""
    _, rows, columns = matrices.shape
    if rows > columns:  # the smaller Gram matrix is cheaper
        return orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.to(fastest_float(matrices.device))
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b G + c G^2
        x = torch.baddbmm(x, polynomial, x, beta=a)  # a X + (b G + c G^2) X
    return x.float()


def to_device(arrays: Mapping[str, Any], device: torch.device) -> Batch:
    batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if device.type != "cuda":
        return batch
    return {name: value.pin_memory().to(device, non_blocking=True) for name, value in batch.items()}


def as_metrics(**losses: Tensor) -> Batch:
    return {f"losses/{name}": value.detach() for name, value in losses.items()}


def graphed(update: Callable[[Batch], Batch], device: torch.device) -> Callable[[Batch], Batch]:
    """On a GPU, record `update` as a CUDA graph after a few plain calls, and then replay that."""
    if device.type != "cuda":
        return update
    graph = torch.cuda.CUDAGraph()
    calls = itertools.count()
    inputs: Batch = {}  # the graph always reads and writes these same tensors
    outputs: Batch = {}

    def replay_graph(batch: Batch) -> Batch:
        if next(calls) < CALLS_BEFORE_GRAPH:
            return update(batch)
        if not inputs:
            inputs.update(batch)
            with torch.cuda.graph(graph):
                outputs.update(update(inputs))
        for name, tensor in batch.items():
            inputs[name].copy_(tensor)
        graph.replay()
        return outputs

    return replay_graph


# <<< optimiser b62194e1

# >>> training (owner: teacher_sac.py)
# ---- Flags ---------------------------------------------------------------------------------------

RUN_LIMITS = {
    "seed": (0, 2**32 - 1),
    "total_timesteps": (1, 10**9),
    "buffer_size": (100, 10**8),
    "num_envs": (1, 256),
    "threads": (1, 256),
    "evals": (0, 1000),
    "eval_episodes": (1, 10**5),
    "batch_size": (2, 8192),
    "train_frequency": (1, 1000),
    "learning_rate": (0, 1),
    "weight_decay": (0, 1),
    "episode_steps": (1, EPISODE_STEPS),
    "lifted_steps": (1, EPISODE_STEPS),
}
FREE_ON_RESUMING = ("run_dir", "resume", "num_envs", "threads", "cuda", "tensorboard", "track")
BASE_GIGABYTES = 1.0  # torch, the networks and a batch
ENV_GIGABYTES = 0.05


def parse_flags(argv: Sequence[str]) -> Args:
    """Read a command line over the defaults that suit it, or over the run to resume."""

    def parse(defaults: Args) -> Args:
        return tyro.cli(Args, args=argv, default=defaults, description=__doc__.splitlines()[0])

    args = parse(Args())
    args = parse(saved_flags(args.run_dir) if args.resume else default_flags(args))
    check_flags(args)
    return args


def saved_flags(run_dir: str | None) -> Args:
    file = user_path(run_dir or "") / "args.json"
    require(run_dir and file.is_file(), "--resume needs --run-dir with an earlier run's folder")
    try:
        saved = upgrade_flags(json.loads(file.read_bytes()))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged: {error}") from None
    require(saved.keys() == vars(Args()).keys(), f"{run_dir} holds a run of another script")
    for name, default in vars(Args()).items():
        if isinstance(default, Path | tuple):  # which JSON holds as text and as a list
            saved[name] = type(default)(saved[name])
    return Args(**saved)


def plain_flags(args: Args) -> dict[str, Any]:
    """The flags as JSON holds them, which a checkpoint can hold too."""
    return json.loads(json.dumps(asdict(args), default=str))


def check_run_flags(args: Args) -> None:
    check_limits(args, RUN_LIMITS | {"width": SPEC_LIMITS["width"]} | LIMITS)
    require(args.run_dir != "", "--run-dir is empty")
    require(args.init != "", "--init is empty")
    read_object(args.task)
    require(
        args.buffer_size >= 4 * args.num_envs, "--buffer-size must be 4 times --num-envs or more"
    )
    needed = {"tensorboard": args.tensorboard or args.track, "wandb": args.track}
    for package in filter(needed.get, needed):
        require(importlib.util.find_spec(package), f"that logging needs `pip install {package}`")
    if args.resume:
        for name, value in vars(saved_flags(args.run_dir)).items():
            unchanged = name in FREE_ON_RESUMING or value == getattr(args, name)
            require(unchanged, f"the run to resume has {flag(name)} {value}")


def refuse_idle_run_flags(args: Args, rules: list[tuple[str, object, str]]) -> None:
    """Refuse the flags that these rules, or those of both trainers, show to have no effect."""
    if args.resume:  # its flags are no longer a choice
        return
    as_ours = all(getattr(args, name) == getattr(Args(), name) for name in PAPER)
    require(not (args.paper and as_ours), "--paper has no effect when every departure is set")
    never_reached = args.episode_steps <= args.lifted_steps < EPISODE_STEPS
    shared = [("lifted_steps", never_reached, "at or above --episode-steps")]
    refuse_idle_flags(args, default_flags(args), [*rules, *shared])


def gigabytes_needed(args: Args) -> float:
    frames = args.buffer_size * math.prod(image_shape(args)) / 1e9
    return frames + BASE_GIGABYTES + ENV_GIGABYTES * args.num_envs


def start_from(earlier: Policy, policy: Policy) -> None:
    """--init: copy an earlier policy's weights into this one, which then acts as that one did."""
    weights = earlier.state_dict()
    may_differ = {"camera_range", "object_digest"}
    if policy.spec.joint_state and not earlier.spec.joint_state:
        may_differ.add("joint_state")
        reads_joints = "encoder.project.0.0.weight"
        weights[reads_joints] = F.pad(weights[reads_joints], (0, ARM_JOINTS))  # with zeros
    for name, theirs in vars(earlier.spec).items():
        ours = getattr(policy.spec, name)
        fits = name in may_differ or ours == theirs
        require(fits, f"--init has {name} {theirs}, but this run has {ours}")
    policy.load_state_dict(weights)


# ---- Simulators and counters ---------------------------------------------------------------------

MAX_TRAINING_SEED = 2**62  # below FIRST_TRIAL_SEED
RECENT_EPISODES = 50
MMAP_THRESHOLD_BYTES = 31 << 20  # just under the most to which glibc raises it


@contextmanager
def start_envs(make_env: Callable[[], LiftEnv], count: int) -> Iterator[gym.vector.AsyncVectorEnv]:
    """Run each env in a process of its own, until the block ends."""

    def make_worker_env() -> gym.Env:
        become_worker()
        env: gym.Env = gym.wrappers.RecordEpisodeStatistics(make_env())
        env.set_wrapper_attr("process_time", time.process_time)  # for the log
        return env

    # Once glibc has freed a block this large, it stops handing each update's tensors back to the
    # system, which costs a fifth of the update. See M_MMAP_THRESHOLD in mallopt(3).
    np.empty(MMAP_THRESHOLD_BYTES, np.uint8)
    envs = gym.vector.AsyncVectorEnv([make_worker_env] * count, context=PROCESS_START)
    try:
        yield envs
    except EOFError, ConnectionError:
        raise ChildProcessError(WORKER_DIED) from None
    finally:
        for process in envs.processes:
            process.kill()
            process.join()
        envs.closed = True  # gymnasium's own clean-up would wait for a dead worker


@dataclass
class Progress:
    """How far a run has come. All of it is saved."""

    total_steps: int
    step: int = 0
    updates: int = 0
    episodes: int = 0
    states: int = 0  # whose views the student has stored
    spread: float = 0.0  # the student's curriculum
    recent_returns: list[float] = field(default_factory=list)
    rows: list[dict[str, float]] = field(default_factory=list)  # of the log
    earlier_seconds: float = 0.0  # before this sitting
    eval_seconds: float = 0.0

    def __post_init__(self) -> None:
        self.started = time.monotonic()
        self.cpu_started = time.process_time()

    def count(self, stepped: np.ndarray, info: dict[str, Any]) -> None:
        """Count one round of the envs, and the episodes that it ended."""
        self.step += int(stepped.sum())
        if "episode" in info:  # from gymnasium's RecordEpisodeStatistics
            returns = info["episode"]["r"][info["_episode"]].tolist()
            self.episodes += len(returns)
            self.recent_returns = (self.recent_returns + returns)[-RECENT_EPISODES:]

    @property
    def fraction(self) -> float:
        return self.step / self.total_steps

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.started

    @property
    def success_rate(self) -> float:
        """Of the recent training episodes."""
        successes = sum(total > 0 for total in self.recent_returns)
        return successes / max(len(self.recent_returns), 1)

    def is_due(self, steps: Sequence[int], tag: str) -> bool:
        """Whether one of these steps has been reached since this tag was last logged."""
        last_step = next((row["step"] for row in reversed(self.rows) if tag in row), -1)
        return any(last_step < step <= self.step for step in steps)


# ---- The run folder and its log ------------------------------------------------------------------

LOG_ROWS = 100


class RunFolder:
    """Where a run writes. Making one checks that nothing would be lost, and changes nothing."""

    def __init__(self, args: Args, role: str) -> None:
        self.args = args
        new_name = f"runs/{args.task}__{role}__{args.seed}__{time.time_ns()}"
        self.path = user_path(args.run_dir or new_name)
        self.log_path = self.path / "metrics.jsonl"
        if self.log_path.exists():
            with self.locked_log():
                pass
        self.check_contents()

    @property
    def has_save(self) -> bool:
        return (self.path / "state.pt").exists()

    @property
    def finished(self) -> bool:
        return (self.path / "result.json").exists()

    def check_contents(self) -> None:
        require(not self.finished, f"{self.path} holds a finished run")
        files = [self.path / name for name in RUN_FILES]
        present = [file.name for file in files if file.exists() and file.stat().st_size > 0]
        if not self.args.resume:
            advice = "add --resume or name another folder"
            require("args.json" not in present, f"{self.path} holds a run; {advice}")
            require(not present, f"a run would overwrite {', '.join(present)} in {self.path}")
        elif not self.has_save:
            has_trained = "policy.pt" in present or "metrics.jsonl" in present
            require(not has_trained, f"{self.path} has no state.pt, so its run cannot be resumed")

    @contextmanager
    def locked_log(self) -> Iterator[TextIO]:
        """NFS honours a lock only on a file that is open for writing, so the log serves as one."""
        with self.log_path.open("a") as file:
            try:  # the system drops this lock however the process ends
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another run is writing to {self.path}") from None
            try:
                yield file
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # even if a forked process still has the file

    @contextmanager
    def opened(self, input_copies: dict[str, bytes]) -> Iterator[None]:
        """Make and lock the folder, and keep in it the flags and the inputs that resuming needs."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self.locked_log() as self.log_file:
            self.check_contents()  # another run may have started meanwhile
            self.write_json("args.json", plain_flags(self.args))
            for name, content in input_copies.items():
                if content:
                    with self.replacing(name) as file:
                        file.write(content)
            yield

    def write_json(self, name: str, content: Any) -> None:
        with self.replacing(name) as file:
            file.write(json.dumps(content, indent=1).encode())

    @contextmanager
    def replacing(self, name: str) -> Iterator[BinaryIO]:
        """A file that takes this name once it is whole, so a kill or a full disk spares the last."""
        path = self.path / name
        partial = path.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
            raise OSError(f"cannot write {path}: {error.__context__ or error}") from error
        finally:
            partial.unlink(missing_ok=True)


class Log:
    """The progress bar, metrics.jsonl, and TensorBoard or Weights & Biases if they are wanted."""

    def __init__(
        self, folder: RunFolder, progress: Progress, envs: gym.vector.AsyncVectorEnv, about: str
    ) -> None:
        self.folder = folder
        self.progress = progress
        self.envs = envs
        self.about = about
        self.row_steps = [
            math.ceil(progress.total_steps * row / LOG_ROWS) for row in range(1, LOG_ROWS + 1)
        ]
        self.earlier_cpu_seconds = max((row["cpu_seconds"] for row in progress.rows), default=0)
        self.writer: Any = None
        self.cleanup = ExitStack()

    def __enter__(self) -> Self:
        gigabytes = gigabytes_needed(self.folder.args)
        tell(f"{self.about}; needs up to {gigabytes:.1f} GB; writing to {self.folder.path}")
        if not pybullet.isNumpyEnabled():
            tell("PyBullet was compiled without NumPy, so it renders slowly; see docs/install.md")
        self.start_trackers()
        self.folder.log_file.truncate(0)  # rows newer than the last save are dropped
        for row in self.progress.rows:
            self.write(row)
        self.bar = tqdm(
            total=self.progress.total_steps,
            initial=min(self.progress.step, self.progress.total_steps),
            unit="step",
            smoothing=0,
            mininterval=1,
            dynamic_ncols=True,
            file=Unbreakable(sys.stderr),
        )
        self.cleanup.callback(self.bar.close)
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup.close()

    def start_trackers(self) -> None:
        args = self.folder.args
        if args.track:
            import wandb

            name = self.folder.path.name
            wandb.init(project="viewdistill", name=name, config=vars(args), sync_tensorboard=True)
            self.cleanup.callback(wandb.finish)
        if args.tensorboard or args.track:
            from torch.utils.tensorboard import SummaryWriter

            self.writer = SummaryWriter(str(self.folder.path), purge_step=self.progress.step + 1)
            self.cleanup.callback(self.writer.close)
            self.writer.add_text("hyperparameters", "    " + json.dumps(plain_flags(args)))

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Move the bar and check the metrics. Write a row for an evaluation, or if one is due."""
        progress = self.progress
        values = {tag: float(value) for tag, value in metrics.items()}
        for tag, value in values.items():
            if not math.isfinite(value):
                advice = "try a lower --learning-rate"
                raise FloatingPointError(f"{tag} is {value} at step {progress.step}; {advice}")
        if "eval/success_rate" in values or progress.is_due(self.row_steps, "step"):
            self.add_row(values)
        self.bar.update(min(progress.step, progress.total_steps) - self.bar.n)

    def add_row(self, values: dict[str, float]) -> None:
        progress = self.progress
        seconds = progress.seconds
        values["charts/SPS"] = progress.step / seconds
        values["eval/seconds"] = progress.eval_seconds
        if progress.recent_returns:
            values["charts/episodic_return"] = float(np.mean(progress.recent_returns))
            values["charts/success_rate"] = progress.success_rate
        in_trainer = time.process_time() - progress.cpu_started
        in_workers = sum(self.envs.call("process_time"))
        cpu_seconds = self.earlier_cpu_seconds + in_trainer + in_workers

        row = {"step": progress.step, "seconds": seconds, "cpu_seconds": cpu_seconds, **values}
        progress.rows.append(row)
        self.write(row)
        if self.writer:
            for tag, value in values.items():
                self.writer.add_scalar(tag, value, progress.step)

        status = f"success {progress.success_rate:.0%} in training"
        _, scores = self.series("eval/success_rate")
        if scores:
            status += f", {scores[-1]:.0%} in trials"
        self.bar.set_postfix_str(status)

    def write(self, row: dict[str, float]) -> None:
        print(json.dumps(row), file=self.folder.log_file, flush=True)

    def series(self, tag: str) -> tuple[list[float], list[float]]:
        """The steps at which a tag was logged, and its values."""
        rows = [row for row in self.progress.rows if tag in row]
        return [row["step"] for row in rows], [row[tag] for row in rows]


class Unbreakable:
    """A stream for the progress bar, which must not end the run when its reader has gone."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> None:
        with printing_to(self.stream):
            self.stream.write(text)
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


# ---- Stopping, saving and resuming ---------------------------------------------------------------

RUN_VERSION = 2
FIRST_SAVE_SECONDS = 30
SAVE_SECONDS = 60
MAX_SAVING_SHARE = 0.025  # of a run's time; a large buffer is saved less often


class StopSignals:
    """Turns a signal into `Stopped`, but only where the run's state is whole and can be saved."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.may_raise = False
        self.old_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            for number in STOP_SIGNALS:
                under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self.old_handlers[number] = signal.signal(number, self.receive)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self.old_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if isinstance(error, ChildProcessError):  # a SIGTERM to the whole group ends workers too
            self.raise_if_requested()

    def receive(self, number: int, frame: object) -> None:
        self.received = self.received or number
        if self.may_raise:
            self.raise_if_requested()

    def raise_if_requested(self) -> None:
        if self.received:
            self.may_raise = False  # a second Ctrl-C must not cut the save short
            raise Stopped(self.received) from None

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """A signal that has come, or that comes within this block, stops the run at once."""
        try:
            self.may_raise = True
            self.raise_if_requested()
            yield
        finally:
            self.may_raise = False


@dataclass
class Snapshot:
    """What state.pt holds: all that a run changes. `model` is everything trained, the policy included."""

    policy: Policy
    model: nn.Module
    optimizer: Muon
    replay: ReplayBuffer
    progress: Progress

    def as_dict(self) -> dict[str, Any]:
        replay = self.replay.state_dict()
        return {
            "format_version": RUN_VERSION,
            "progress": asdict(self.progress) | {"earlier_seconds": self.progress.seconds},
            "model": self.model.state_dict(),
            "object_digest": self.policy.spec.object_digest,
            "reference_output": reference_output(as_saved(self.policy)),
            "optimizer": self.optimizer.state_dict(),
            "replay": {name: torch.from_numpy(array) for name, array in replay.items()},
        }

    def restore(self, folder: RunFolder) -> None:
        with saved_state(folder) as state:
            if state["format_version"] == 1:
                upgrade_state(state)
            source = str(folder.path / "state.pt")
            spec = self.policy.spec
            began_with = state.get("object_digest", VERSION_1_OBJECTS.get(spec.task))
            unchanged = began_with in (spec.object_digest, None)
            require(unchanged, f"{object_folder(spec.task)} has changed since this run began")
            check_fit(self.model, state["model"], source)
            self.model.load_state_dict(state["model"])
            check_behaviour(as_saved(self.policy), state, source)
            self.optimizer.load_state_dict(state["optimizer"])
            self.replay.load_state_dict(state["replay"])
            vars(self.progress).update(state["progress"])


@contextmanager
def saved_state(folder: RunFolder) -> Iterator[dict[str, Any]]:
    """The contents of state.pt. An error in reading or using them is reported as damage."""
    file = folder.path / "state.pt"
    try:
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        version = state["format_version"]
        require(
            version in range(1, RUN_VERSION + 1),
            f"{file} has format_version {version}; this code reads 1 to {RUN_VERSION}",
        )
        yield state
    except InputError, MemoryError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in zip, pickle or torch
        raise InputError(f"{file} is damaged ({type(error).__name__})") from error


def upgrade_state(state: dict[str, Any]) -> None:
    """Bring a saved run of version 1 to version 2, in place."""
    progress = state["progress"] = state.pop("counters")
    progress["earlier_seconds"] = state["seconds"]
    progress["states"] = len(state["replay"]["images"])  # above every state_id in the buffer
    cpu_seconds = 0.0
    for row in progress["rows"]:  # a stop could leave a row without this
        cpu_seconds = row.setdefault("cpu_seconds", cpu_seconds)

    # It kept no recent returns, but its log has their mean and the share above zero.
    last_row = progress["rows"][-1] if progress["rows"] else {}
    if "charts/success_rate" in last_row:
        episodes = min(progress["episodes"], RECENT_EPISODES)
        successes = round(episodes * last_row["charts/success_rate"])
        success_return = last_row["charts/episodic_return"] * episodes / max(successes, 1)
        progress["recent_returns"] = [0.0] * (episodes - successes) + [success_return] * successes
    upgrade_method_state(state)


class Saver:
    """Saves a run now and then, and when its block is left before the run has finished."""

    def __init__(self, folder: RunFolder, snapshot: Snapshot) -> None:
        self.folder = folder
        self.snapshot = snapshot
        self.next_save = time.monotonic() + FIRST_SAVE_SECONDS

    def __enter__(self) -> Self:
        if not self.folder.has_save:  # so that even an early `kill -9` leaves a run that resumes
            self.save_state()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        diverged = isinstance(error, FloatingPointError)  # the last save is worth more than this
        if self.folder.finished or diverged:
            return
        self.save()
        run_dir = shlex.quote(str(self.folder.path))
        tell(f"\nsaved; carry on with --resume --run-dir {run_dir}", sys.stderr)

    def is_due(self) -> bool:
        return time.monotonic() > self.next_save

    def save(self) -> None:
        started = time.monotonic()
        self.save_state()
        save_policy(as_saved(self.snapshot.policy), self.folder)
        seconds = time.monotonic() - started
        self.next_save = time.monotonic() + max(SAVE_SECONDS, seconds / MAX_SAVING_SHARE)

    def save_state(self) -> None:
        state = self.snapshot.as_dict()  # which refuses weights that have diverged
        with self.folder.replacing("state.pt") as file:
            torch.save(state, file)


def half_precision(policy: Policy) -> dict[str, Tensor]:
    weights = policy.state_dict()
    return {name: w.half() if w.is_floating_point() else w for name, w in weights.items()}


def as_saved(policy: Policy) -> Policy:
    """A frozen copy on the CPU, rounded as in its file, so that what is scored is what is kept."""
    weights = half_precision(policy)
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise FloatingPointError("the weights are no longer finite; try a lower --learning-rate")
    rounded = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
    rounded.load_state_dict(weights)
    return rounded


def save_policy(policy: Policy, folder: RunFolder) -> None:
    """Write policy.pt, for a policy that `as_saved` has given."""
    checkpoint = {
        "format_version": CHECKPOINT_VERSION,
        "scene_version": SCENE_VERSION,
        "spec": asdict(policy.spec),
        "weights": half_precision(policy),
        "reference_frame": policy.reference_frame,
        "reference_output": reference_output(policy),
        "args": plain_flags(folder.args),
    }
    with folder.replacing("policy.pt") as file:
        torch.save(checkpoint, file)


# ---- Evaluations and the final score -------------------------------------------------------------

GIF_TRIALS = 4
SCORE_TRIALS = 100
MIN_TRIALS = 10
STEPS_PER_SIDE_TRIAL = 300  # of training, for each trial from the view that it did not train on
CURVE_POWER = 1.5  # evaluation i of n comes at (i / n) to this power of the run


def evaluation_steps(total_steps: int, evals: int) -> list[int]:
    """From step 0 to the last. They are closer at first, when success changes fastest."""
    if evals == 0:
        return []
    return [round(total_steps * (index / evals) ** CURVE_POWER) for index in range(evals + 1)]


def trial_count(args: Args, affordable: int) -> int:
    return args.eval_episodes or min(max(affordable, MIN_TRIALS), SCORE_TRIALS)


def curve_trials(args: Args) -> int:
    return trial_count(args, args.total_timesteps // STEPS_PER_CURVE_TRIAL // (args.evals + 1))


def side_trials(args: Args) -> int:
    return trial_count(args, args.total_timesteps // STEPS_PER_SIDE_TRIAL)


class LearningCurve:
    """Measures the success rate during a run, from the cameras that the policy is trained for."""

    def __init__(self, policy: Policy, args: Args, progress: Progress) -> None:
        self.policy = policy
        self.args = args
        self.progress = progress
        self.view = trained_view(policy.spec)
        self.steps = evaluation_steps(args.total_timesteps, args.evals)

    def is_due(self) -> bool:
        return self.progress.is_due(self.steps, "eval/success_rate")

    def measure(self) -> dict[str, Any]:
        started = time.monotonic()
        count = curve_trials(self.args)
        # Each evaluation has tuning trials of its own, so that their luck averages out.
        still_to_come = sum(step > self.progress.step for step in self.steps)
        first = Trial(TUNING_SEED, count * still_to_come, self.view, stop_at_lift=True)
        score = score_trials(as_saved(self.policy), first, count, self.args)
        self.progress.eval_seconds += time.monotonic() - started
        return {"eval/success_rate": score["success_rate"], "eval/episodes": count}


def score_trials(policy: Policy, first: Trial, count: int, args: Args) -> dict[str, Any]:
    trials = [replace(first, index=first.index + offset) for offset in range(count)]
    outcomes = run_trials(policy, trials, workers=min(usable_cores(), args.num_envs))
    return summarise([outcome.total_reward for outcome in outcomes])


def score_and_finish(
    folder: RunFolder, curve: LearningCurve, log: Log, paper_scores: Sequence[float | None] | None
) -> None:
    """Save and score the last weights, draw the curve and a GIF, and delete the saved state."""
    log.bar.close()
    args = folder.args
    policy = as_saved(curve.policy)
    save_policy(policy, folder)

    views: dict[str, View] = {"fixed": "fixed", "random": "random"}
    if isinstance(curve.view, CameraRange):
        views = {"trained": curve.view}
    in_paper = dict(zip(("fixed", "random"), paper_scores or (), strict=False))
    result = {}
    for name, view in views.items():
        count = trial_count(args, SCORE_TRIALS) if view == curve.view else side_trials(args)
        result[name] = score_trials(policy, Trial(REPORTING_SEED, 0, view), count, args)
        line = f"{describe_view(view)}: {describe(result[name])}"
        if in_paper.get(name) is not None:
            line += f"; the paper, in its own scene: {in_paper[name]}%"
        tell(line)
    if isinstance(curve.view, CameraRange):
        result["trained"]["camera_range"] = asdict(curve.view)

    plot_curve(log, describe_view(curve.view), folder.path / "curve.png")
    filmed = range(min(GIF_TRIALS, args.eval_episodes or GIF_TRIALS))
    trials = [Trial(TUNING_SEED, index, curve.view) for index in filmed]
    save_gif(policy, trials, usable_cores(), folder.path / "rollout.gif")

    folder.write_json("result.json", result)
    (folder.path / "state.pt").unlink(missing_ok=True)
    for name in ("policy.pt", "curve.png", "rollout.gif"):
        tell(str(folder.path / name))


def plot_curve(log: Log, title: str, path: Path) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="control steps", ylabel="success rate", ylim=(-0.02, 1.02))
    axes.plot(*log.series("charts/success_rate"), label="training episodes")
    axes.plot(*log.series("eval/success_rate"), marker="o", label="evaluation trials")
    axes.set_title(title, size="small")
    axes.legend()
    figure.savefig(path, dpi=120)


# <<< training 6b086f90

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

if __name__ == "__main__":
    run_script(lambda: train(parse_flags(sys.argv[1:])))
