"""The multi-camera teacher: SAC from pixels, demonstrations and a sparse reward (Algorithm 1, lines 2-7).

    python teacher_sac.py --task cube --cams 3

"Eq. n" and "Line n" are from Acar et al. (RA-L 2023); "SAC Eq. n" is from arXiv:1812.05905.
The method is the last third of this file: flags, demonstrations, SAC, and `train`, which is where to start.
The blocks before it, between >>> and <<<, let the script stand alone and are the same in each script:
task, simulator, policy (the networks), trials (scoring) and training (the optimiser, logs and saves).
"""

import copy
import fcntl
import functools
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
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import gymnasium as gym
import numpy as np
import pybullet
import pybullet_data
import torch
import tyro
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm
from viewdistill.replay import ReplayBuffer

# >>> task (owner: evaluate.py) ------------------------------------------------------------------------------
# Metres and radians in the robot's base frame: x forward, z up. A pose is the fingertips' (x, y, z, yaw).
SCENE_VERSION = 1  # checkpoints record it; raise it when what a policy sees or does changes
CONTROL_HZ = 10
EPISODE_STEPS = 100
ACTION_SIZE = 5  # dx, dy, dz, dyaw in [-1, 1], and the gripper: above 0 opens
ACTION_SCALE = np.array([0.03, 0.03, 0.03, 0.2])
WORKSPACE_LOW = np.array([0.3, -0.25, 0.012, -1.9])
WORKSPACE_HIGH = np.array([0.7, 0.25, 0.35, 1.9])
START_JOINTS = np.array([0, 0.00573, 0, -2.36059, 0, 2.36632, math.pi / 4])  # the pose (0.5, 0, 0.22, 0)


def next_pose(pose: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Where an action sends the fingertips from their measured pose."""
    return np.clip(pose + ACTION_SCALE * np.clip(action[:4], -1, 1), WORKSPACE_LOW, WORKSPACE_HIGH)


class InputError(ValueError):
    """A flag or a file that cannot be used. The scripts print its message alone."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


# <<< task

# >>> simulator (owner: evaluate.py) -------------------------------------------------------------------------
DATA = Path(pybullet_data.getDataPath())
ARM, FINGERS, FINGERTIPS = range(7), (9, 10), 11  # joint and link numbers in panda.urdf
TABLE_EDGES = np.array([[1, 0, 0.25], [-1, 0, 0.95], [0, 1, 0.55], [0, -1, 0.55]])  # edge . (x, y, 1) > 0
TABLE_PIXEL = np.array([171, 138, 100, 255], np.uint8)  # (0.72, 0.58, 0.42) under the default light
REST_HEIGHT = {"cube": 0.025, "mug": 0.05}  # of the object's centre
Observation = dict[str, np.ndarray]


@dataclass(frozen=True)
class Camera:
    """A third-person camera, in degrees and metres. The defaults are the front camera."""

    azimuth: float = 0.0
    elevation: float = 35.0
    distance: float = 0.9
    fov: float = 45.0
    aspect: float = 1.0
    roll: float = 0.0
    x: float = 0.5  # the point that it looks at
    y: float = 0.0
    z: float = 0.1

    @staticmethod
    def random(rng: np.random.Generator, spread: float = 1.0) -> "Camera":
        """Eq. 4. `spread` scales every range about the front camera's value."""
        low = (-60, 20, 0.75, 40, 0.9, -5, 0.45, -0.05, 0.05)
        high = (60, 55, 1.1, 55, 1.33, 5, 0.55, 0.05, 0.15)
        front = np.array(list(vars(Camera()).values()))
        return Camera(*(front + spread * (rng.uniform(low, high) - front)))

    def matrices(self) -> tuple[Any, Any]:
        """OpenGL's view and projection matrices."""
        azimuth, elevation, roll = np.radians([self.azimuth, self.elevation, self.roll])
        outward = np.array([math.cos(azimuth), math.sin(azimuth), 0])
        right, vertical = np.array([-outward[1], outward[0], 0]), np.array([0, 0, 1])
        back = math.cos(elevation) * outward + math.sin(elevation) * vertical
        up = math.cos(elevation) * vertical - math.sin(elevation) * outward
        target = np.array([self.x, self.y, self.z])
        eye, up = target + self.distance * back, math.cos(roll) * up + math.sin(roll) * right
        return camera_matrices(eye, target, up, self.fov, self.aspect)


def camera_matrices(eye: Any, target: Any, up: Any, fov: float, aspect: float = 1.0) -> tuple[Any, Any]:
    return pybullet.computeViewMatrix(eye, target, up), pybullet.computeProjectionMatrixFOV(fov, aspect, 0.01, 10)


@functools.cache
def pixel_grid(size: int) -> np.ndarray:
    """(3, size * size): the homogeneous screen position at which the renderer samples each pixel."""
    row, column = np.indices((size, size)).reshape(2, -1)
    return np.stack([2 * column / size - 1, 1 - 2 * (row + 1) / size, np.ones(size * size)])


def table_homography(matrices: tuple[Any, Any]) -> np.ndarray:
    """The 3x3 map from a screen position to the point at which its ray meets the table, as a multiple of (x, y, 1)."""
    view, projection = np.reshape(matrices, (2, 4, 4))
    return np.linalg.inv((view @ projection).T[[0, 1, 3]][:, [0, 1, 3]])


@functools.cache
def coarse_mesh(path: Path, cell: float) -> str:
    """An OBJ mesh with the vertices in each grid cell merged. Rendering time goes with the triangle count."""
    text = path.read_text()
    vertices = np.array(re.findall(r"^v +(\S+) +(\S+) +(\S+)", text, re.M), float)
    faces = np.array(re.findall(r"^f +(\d+)\S* +(\d+)\S* +(\d+)", text, re.M), int) - 1
    group = np.unique((vertices - vertices.min(0)) // cell, axis=0, return_inverse=True)[1].ravel()
    merged = [vertices[group == index].mean(0) for index in range(group.max() + 1)]
    kept = [face for face in group[faces] + 1 if len(set(face)) == 3]
    return "".join(f"{tag} {a} {b} {c}\n" for tag, rows in (("v", merged), ("f", kept)) for a, b, c in rows)


View = Camera | Literal["fixed", "random"]  # where the front camera stands


def inverse_kinematics(x: float, y: float, z: float, yaw: float) -> list[float]:
    """Joint angles with the hand pointing down. With joints 3 and 5 at zero, the arm is a triangle in a plane.

    PyBullet's solver stops once the position fits, so a pure turn of the hand throws it centimetres aside.
    """
    out, up = math.hypot(x, y) - 0.088, z + 0.212 - 0.333  # from the shoulder to the wrist
    reach, upper_arm, forearm = math.hypot(out, up), math.hypot(0.316, 0.0825), math.hypot(0.384, 0.0825)
    upper_kink, forearm_kink = math.atan2(0.0825, 0.316), math.atan2(0.0825, 0.384)
    at_shoulder = math.acos((upper_arm**2 + reach**2 - forearm**2) / (2 * upper_arm * reach))
    at_elbow = math.acos((upper_arm**2 + forearm**2 - reach**2) / (2 * upper_arm * forearm))
    base, shoulder = math.atan2(y, x), math.atan2(out, up) - at_shoulder - upper_kink
    elbow = at_elbow - math.pi - upper_kink - forearm_kink
    return [base, shoulder, 0, elbow, 0, shoulder - elbow, min(math.pi / 4 + base - yaw, 2.96)]


class Simulation:
    """PyBullet's functions, bound to a world of their own, so that envs can share a process."""

    def __init__(self) -> None:
        self.client = pybullet.connect(pybullet.DIRECT)

    def __getattr__(self, name: str) -> Any:
        return functools.partial(getattr(pybullet, name), physicsClientId=self.client)


class LiftEnv(gym.Env):
    """A Panda lifts a cube or a mug. Cameras 1 to 3 are in front, on the hand and at the side."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": CONTROL_HZ}  # noqa: RUF012

    def __init__(
        self,
        task: str = "cube",
        cams: int = 3,
        image_size: int = 84,
        view: View = "fixed",
        max_steps: int = EPISODE_STEPS,
        max_lifted_steps: int = EPISODE_STEPS,
        render_mode: str | None = None,
    ) -> None:
        require(task in REST_HEIGHT and cams in (1, 2, 3), f"there is no task {task!r} with {cams} cameras")
        self.task, self.cams, self.image_size, self.view = task, cams, image_size, view
        self.max_steps, self.max_lifted_steps, self.render_mode = max_steps, max_lifted_steps, render_mode
        self.action_space = gym.spaces.Box(-1, 1, (ACTION_SIZE,))
        images = gym.spaces.Box(0, 255, (cams, image_size, image_size, 3), np.uint8)
        self.observation_space: gym.spaces.Dict = gym.spaces.Dict(images=images, joints=gym.spaces.Box(-4, 4, (7,)))
        self.build_world()

    def build_world(self) -> None:
        self.sim = sim = Simulation()
        sim.setGravity(0, 0, -9.81)
        sim.setPhysicsEngineParameter(fixedTimeStep=1 / 120, numSolverIterations=50, deterministicOverlappingPairs=1)
        table = sim.createCollisionShape(pybullet.GEOM_BOX, halfExtents=(0.6, 0.55, 0.05))
        self.table = sim.createMultiBody(0, table, basePosition=(0.35, 0, -0.05))
        sim.changeVisualShape(self.table, -1, rgbaColor=(0, 0, 0, 0))  # `photograph` paints it
        self.robot = self.load_robot()
        for joint, angle in zip([*ARM, *FINGERS], [*START_JOINTS, 0.04, 0.04], strict=True):
            sim.resetJointState(self.robot, joint, angle)
        # The two fingers are geared together, as on the real hand.
        left, right, origin = (self.robot, FINGERS[0]), (self.robot, FINGERS[1]), (0, 0, 0)
        gear = sim.createConstraint(*left, *right, pybullet.JOINT_GEAR, (1, 0, 0), origin, origin)
        sim.changeConstraint(gear, gearRatio=-1, erp=0.1, maxForce=50)
        self.object = self.load_object()
        self.start_state = sim.saveState()

    def load_robot(self) -> int:
        """The stock Panda, drawn with coarse copies of its collision meshes."""
        panda = DATA / "franka_panda"
        urdf = re.sub(r"(<visual>.*?)package://meshes/\w+/", r"\1", (panda / "panda.urdf").read_text(), flags=re.S)
        with tempfile.TemporaryDirectory() as folder:
            for mesh in panda.glob("meshes/collision/*.obj"):
                Path(folder, mesh.name).write_text(coarse_mesh(mesh, 0.025 if "link" in mesh.name else 0.002))
            Path(folder, "panda.urdf").write_text(urdf.replace("package://", ""))
            Path(folder, "meshes").symlink_to(panda / "meshes")
            robot = self.sim.loadURDF(f"{folder}/panda.urdf", useFixedBase=True)
        for finger in FINGERS:
            self.sim.changeVisualShape(robot, finger, rgbaColor=(0.15, 0.15, 0.15, 1))
        return robot

    def load_object(self) -> int:
        if self.task == "cube":
            mass, boxes = 0.1, [((0.025, 0.025, 0.025), (0.0, 0.0, 0.0), 0.0)]  # half sizes, centre, yaw
            looks = {"shapeType": pybullet.GEOM_BOX, "halfExtents": boxes[0][0]}
        else:  # PyBullet's own mug collides as a solid cylinder; these boxes follow the hollow mesh
            turns = np.arange(12) * math.pi / 6
            wall = [((0.004, 0.01, 0.05), (0.037 * np.cos(a), 0.037 * np.sin(a), 0.0), a) for a in turns]
            bottom = ((0.026, 0.026, 0.0045), (0, 0, -0.0455), 0)
            handle = ((0.005, 0.0045, 0.025), (0, 0.076, 0), 0)
            handle_ends = [((0.005, 0.016, 0.004), (0, 0.057, z), 0) for z in (-0.029, 0.029)]
            mass, boxes = 0.2, [*wall, bottom, handle, *handle_ends]
            mesh = str(DATA / "objects/mug.obj")
            looks = {"shapeType": pybullet.GEOM_MESH, "fileName": mesh, "visualFramePosition": (0, 0, -0.05)}
        sizes, centres, yaws = map(list, zip(*boxes, strict=True))  # tuples crash PyBullet here
        shape = self.sim.createCollisionShapeArray(
            [pybullet.GEOM_BOX] * len(boxes),
            halfExtents=sizes,
            collisionFramePositions=centres,
            collisionFrameOrientations=[pybullet.getQuaternionFromEuler((0, 0, yaw)) for yaw in yaws],
        )
        body = self.sim.createMultiBody(mass, shape, self.sim.createVisualShape(**looks), (0.5, 0, 1))
        self.sim.changeVisualShape(body, -1, rgbaColor=(0.9, 0.1, 0.1, 1))
        self.sim.changeDynamics(body, -1, lateralFriction=1.0)
        return body

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        self.sim.restoreState(self.start_state)
        # Bullet caches contacts, which would carry the last episode into this one. These two calls drop them.
        self.sim.performCollisionDetection()
        self.sim.setCollisionFilterGroupMask(self.object, -1, 1, -1)
        x, y, yaw = self.np_random.uniform((0.4, -0.15, -math.pi), (0.6, 0.15, math.pi))
        orientation = pybullet.getQuaternionFromEuler((0, 0, yaw))
        self.sim.resetBasePositionAndOrientation(self.object, (x, y, REST_HEIGHT[self.task]), orientation)
        named = {"fixed": Camera(), "random": Camera.random(self.np_random)}
        self.camera = self.view if isinstance(self.view, Camera) else named[self.view]
        self.steps = self.lifted_steps = 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict]:
        self.move(next_pose(self.hand_pose(), action), open_fingers=action[4] > 0)
        lifted = self.is_lifted()
        self.steps += 1
        self.lifted_steps += lifted
        truncated = self.steps >= self.max_steps or self.lifted_steps >= self.max_lifted_steps
        return self.observe(), 100.0 * lifted, False, truncated, {}

    def move(self, pose: np.ndarray, open_fingers: bool) -> None:
        """Drive the motors towards a pose for one control step."""
        self.sim.setJointMotorControlArray(
            self.robot,
            [*ARM, *FINGERS],
            pybullet.POSITION_CONTROL,
            targetPositions=[*inverse_kinematics(*pose), *[0.04 * open_fingers] * 2],
            positionGains=[0.3] * 9,
            forces=[87, 87, 87, 87, 12, 12, 12, 20, 20],
        )
        for _ in range(120 // CONTROL_HZ):
            self.sim.stepSimulation()

    def hand_pose(self) -> np.ndarray:
        position, orientation = self.sim.getLinkState(self.robot, FINGERTIPS, computeForwardKinematics=True)[4:6]
        return np.array([*position, pybullet.getEulerFromQuaternion(orientation)[2]])

    def object_pose(self) -> np.ndarray:
        position, orientation = self.sim.getBasePositionAndOrientation(self.object)
        return np.array([*position, pybullet.getEulerFromQuaternion(orientation)[2]])

    def is_held(self) -> bool:
        touching = {point[3] for point in self.sim.getContactPoints(self.robot, self.object) if point[9] > 0}
        return touching.issuperset(FINGERS)

    def is_lifted(self) -> bool:
        return bool(self.object_pose()[2] >= REST_HEIGHT[self.task] + 0.1) and self.is_held()

    def observe(self) -> Observation:
        x, y, z, yaw = self.hand_pose()
        eye = (x + 0.06 * math.cos(yaw), y + 0.06 * math.sin(yaw), z + 0.07)
        on_hand = camera_matrices(eye, (x, y, z - 0.06), (0, 0, 1), fov=80)
        cameras = [self.camera.matrices(), on_hand, Camera(azimuth=90).matrices()][: self.cams]
        joints = [state[0] for state in self.sim.getJointStates(self.robot, ARM)]
        images = np.stack([self.photograph(camera, self.image_size) for camera in cameras])
        return {"images": images, "joints": np.array(joints, np.float32)}

    def photograph(self, matrices: tuple[Any, Any], size: int) -> np.ndarray:
        """An RGB frame. The table is one flat colour, so we paint it: the renderer would take twice as long."""
        rgba, depth = self.sim.getCameraImage(size, size, *matrices, flags=pybullet.ER_NO_SEGMENTATION_MASK)[2:4]
        rgba = np.asarray(rgba, np.uint8).ravel()
        over_table = (TABLE_EDGES @ table_homography(matrices) @ pixel_grid(size) > 0).all(0)
        np.putmask(rgba.view(np.uint32), over_table & (np.ravel(depth) > 0.99999), TABLE_PIXEL.view(np.uint32))
        return rgba.reshape(size, size, 4)[..., :3]

    def render(self) -> Any:
        return self.photograph(self.camera.matrices(), 168)

    def close(self) -> None:
        if self.sim.isConnected():
            self.sim.disconnect()
            self.sim.client = -1  # PyBullet gives the old number to the next world


# <<< simulator

# >>> policy (owner: evaluate.py) ----------------------------------------------------------------------------
FORMAT_VERSION = 1
FEATURES = 64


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


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu_()) + x).relu_()


class Attention(nn.Module):
    """One residual attention head, in which `tokens` read from `context`. Both are (..., tokens, channels)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.query, self.key, self.value = (nn.Linear(channels, channels) for _ in range(3))

    def forward(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        x = self.norm(tokens)
        context = x if context is None else self.norm(context)
        # Written out, since the backward pass of torch's fused attention is five times slower on a CPU.
        weights = (self.query(x) @ self.key(context).mT / math.sqrt(x.shape[-1])).softmax(-1)
        return tokens + weights @ self.value(context)


class Encoder(nn.Module):
    """f in Eq. 2: twelve convolutions and one self-attention layer, which the cameras share."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.spec, width = spec, spec.width
        self.convolutions = nn.Sequential(  # shrinking early is what makes a CPU enough
            nn.Conv2d(3, width // 2, 6, stride=4, padding=1),  # 84 pixels -> 21
            nn.ReLU(inplace=True),
            nn.Conv2d(width // 2, width // 2, 3, stride=2, padding=1),  # -> 11
            nn.ReLU(inplace=True),
            Residual(width // 2),
            nn.Conv2d(width // 2, width, 3, stride=2, padding=1),  # -> 6
            nn.ReLU(inplace=True),
            *(Residual(width) for _ in range(3)),
            nn.Conv2d(width, width, 1),
        )
        tokens = math.ceil(spec.image_size // 4 / 4) ** 2
        self.position = nn.Parameter(0.1 * torch.randn(tokens, width))
        self.self_attention = Attention(width)
        self.cross_attention = Attention(width) if spec.fusion == "cross-view" else None
        self.squeeze = nn.Linear(width, 16)
        inputs = spec.cams * tokens * 16 + 7 * spec.joint_state
        self.project = nn.Sequential(mlp(inputs, 256, FEATURES), nn.LayerNorm(FEATURES), nn.Tanh())
        self.start_joints: Tensor
        self.register_buffer("start_joints", torch.tensor(START_JOINTS).float(), persistent=False)

    def forward(self, images: Tensor, joints: Tensor | None) -> Tensor:
        """uint8 (B, cameras, H, W, 3) and (B, 7) -> (B, FEATURES)."""
        dtype = fastest_float(images.device) if self.training else torch.float32
        with torch.autocast(images.device.type, enabled=dtype == torch.bfloat16, dtype=torch.bfloat16):
            pixels = images.flatten(0, 1).permute(0, 3, 1, 2).to(dtype).sub_(128).div_(64)  # channels last
            tokens = self.convolutions(pixels).flatten(2).mT + self.position.to(dtype)
            tokens = self.self_attention(tokens).unflatten(0, images.shape[:2])  # (B, cameras, tokens, width)
            if self.cross_attention:  # Jangir et al.: each of two views reads from the other
                tokens = self.cross_attention(tokens, context=tokens.flip(1))
            x = self.squeeze(tokens).flatten(1).float()
        if self.spec.joint_state and joints is not None:
            x = torch.cat([x, 4 * (joints - self.start_joints)], 1)
        return self.project(x)


def fastest_float(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Where torch has to emulate it, it is many times slower."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def mlp(*sizes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-2])


class Policy(nn.Module):
    """An encoder, and an actor that gives the mean and the log deviation of a tanh-squashed Gaussian."""

    def __init__(self, spec: PolicySpec, reference_frame: Tensor) -> None:
        super().__init__()
        self.spec = spec
        self.reference_frame = reference_frame  # (cameras, H, W, 3): what it expects to see
        self.encoder = Encoder(spec).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.actor = mlp(FEATURES, 128, 128, 2 * ACTION_SIZE)

    def forward(self, images: Tensor, joints: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The deterministic action, and the features that it came from."""
        features = self.encoder(images, joints)
        return self.actor(features)[:, :ACTION_SIZE].tanh(), features

    @torch.no_grad()
    def act(self, images: np.ndarray, joints: np.ndarray | None = None) -> np.ndarray:
        """uint8 (N, cameras, H, W, 3), and (N, 7) joint angles if it needs them -> float32 (N, 5)."""
        shape = (self.spec.cams, self.spec.image_size, self.spec.image_size, 3)
        fits = images.dtype == np.uint8 and images.shape[1:] == shape
        require(fits, f"images must be uint8 (N, {str(shape)[1:]}, not {images.dtype} {images.shape}")
        has_joints = joints is not None and joints.shape == (len(images), 7)
        require(has_joints or not self.spec.joint_state, "this policy needs joint angles too, as (N, 7)")
        device = self.encoder.position.device
        angles = None if joints is None else torch.tensor(joints, dtype=torch.float32, device=device)
        return self(torch.from_numpy(images.copy()).to(device), angles)[0].cpu().numpy()


def load_policy(checkpoint: str | Path) -> Policy:
    """Open a checkpoint file, a run folder, or a shipped checkpoint by its name, on the CPU."""
    package = find_spec("viewdistill")
    homes = [Path(__file__).parent, *getattr(package, "submodule_search_locations", [])]
    shipped = {file.stem: file for home in reversed(homes) for file in Path(home).glob("checkpoints/*.pt")}
    candidates = [Path(checkpoint), Path(checkpoint, "policy.pt"), shipped.get(str(checkpoint))]
    files = [file for file in candidates if file and file.is_file()]
    require(files, f"no checkpoint at {checkpoint}; the shipped ones are {', '.join(sorted(shipped))}")
    try:
        saved = torch.load(files[0], map_location="cpu", weights_only=True)
        for name, ours in (("format_version", FORMAT_VERSION), ("scene_version", SCENE_VERSION)):
            require(saved[name] == ours, f"{files[0]} has {name} {saved[name]}, but this code has {ours}")
        policy = Policy(PolicySpec(**saved["spec"]), saved["reference_frame"])
        policy.load_state_dict(saved["weights"])
    except InputError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in zip, pickle or torch
        raise InputError(f"{files[0]} is cut off, or is not a viewdistill policy ({type(error).__name__})") from error
    require(all(weight.isfinite().all() for weight in policy.parameters()), f"{files[0]} has non-finite weights")
    return policy.eval().requires_grad_(False)


# <<< policy

# >>> trials (owner: evaluate.py) ----------------------------------------------------------------------------
TUNING_SEED, REPORTING_SEED = 0, 1000
FIRST_TRIAL_SEED = 2**64  # training seeds its envs below this, so it never draws a trial
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@dataclass(frozen=True)
class Trial:
    seed: int
    index: int
    view: View
    stop_at_lift: bool = False  # enough to judge success, though not the return
    film: bool = False


def become_worker() -> None:
    """Leave Ctrl-C to the main process, and never outlive it."""
    if parent := multiprocessing.parent_process():
        torch.set_num_threads(1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.nice(5)  # on two cores, the update is what the run waits for

        def follow_parent() -> None:
            parent.join()
            os._exit(1)

        threading.Thread(target=follow_parent, daemon=True).start()


@functools.cache
def open_arena(checkpoint: str | Path) -> tuple[Policy, LiftEnv]:
    become_worker()
    policy = load_policy(checkpoint)
    return policy, LiftEnv(policy.spec.task, policy.spec.cams, policy.spec.image_size)


def play(checkpoint: str | Path, trial: Trial) -> tuple[float, list[np.ndarray]]:
    """One trial's return and frames. It runs whole in one worker, so the number of workers cannot change it."""
    policy, env = open_arena(checkpoint)
    env.view, env.max_lifted_steps = trial.view, 1 if trial.stop_at_lift else EPISODE_STEPS
    obs, _ = env.reset(seed=FIRST_TRIAL_SEED * (1 + trial.seed) + trial.index)
    total, frames, over = 0.0, [], False
    while not over:
        if trial.film and env.lifted_steps < CONTROL_HZ:  # the film ends a second into the lift
            frames.append(env.render())
        obs, reward, _, over, _ = env.step(policy.act(obs["images"][None], obs["joints"][None])[0])
        total += reward
    return total, frames


def run_trials(checkpoint: str | Path, trials: list[Trial], workers: int) -> list[tuple[float, list[np.ndarray]]]:
    with ProcessPoolExecutor(min(workers, len(trials))) as pool:
        results = pool.map(functools.partial(play, checkpoint), trials)
        return list(tqdm(results, "trials", len(trials), leave=False, disable=None))


def summarise(returns: list[float]) -> dict[str, Any]:
    """The success rate with its 95% Wilson interval, and the mean return."""
    n, rate, z = len(returns), float(np.mean(np.greater(returns, 0))), 1.96
    centre, radius = rate + z**2 / (2 * n), z * math.sqrt(rate * (1 - rate) / n + z**2 / (4 * n**2))
    interval = [round((centre + side * radius) / (1 + z**2 / n), 4) for side in (-1, 1)]
    return {"success_rate": rate, "success_interval": interval, "mean_return": float(np.mean(returns)), "episodes": n}


def describe(score: dict[str, Any]) -> str:
    template = "success {success_rate:.1%} (95% interval {0:.1%} to {1:.1%}), mean return {mean_return:.0f}"
    return template.format(*score["success_interval"], **score) + f", {score['episodes']} trials"


def save_gif(checkpoint: str | Path, trials: list[Trial], workers: int, path: Path) -> None:
    """Film trials side by side, four to a row."""
    films = [frames for _, frames in run_trials(checkpoint, [replace(t, film=True) for t in trials], workers)]
    size, columns = len(films[0][0]), min(len(films), 4)
    sheets = []
    for step in range(max(map(len, films))):
        sheets.append(Image.new("RGB", (size * columns, size * math.ceil(len(films) / columns)), "white"))
        for index, film in enumerate(films):
            corner = (size * (index % columns), size * (index // columns))
            sheets[-1].paste(Image.fromarray(film[min(step, len(film) - 1)]), corner)
    sheets[0].save(path, save_all=True, append_images=sheets[1:], duration=1000 // CONTROL_HZ, loop=0)


# <<< trials

# >>> training (owner: teacher_sac.py) -----------------------------------------------------------------------
LAUNCHED = time.monotonic()
Batch = dict[str, Tensor]


@dataclass
class RunArgs:
    task: Literal["cube", "mug"] = "cube"
    """the object to lift"""
    seed: int = 1
    """the same seed and flags give the same run on one CPU machine"""
    run_dir: str | None = None
    """the folder to write to; by default a new one under runs/"""
    resume: bool = False
    """carry on the interrupted run in --run-dir, with the flags that it had"""
    paper: bool = False
    """turn off every flag marked "departure", unless you also give it"""
    joint_state: bool = False
    """show the policy the arm's 7 joint angles too"""
    buffer_size: int = 50_000
    """steps (teacher) or views (student) that the replay buffer keeps"""
    num_envs: int = min(max(CORES, 4), 16)
    """simulators, each in its own process"""
    threads: int = min(max(CORES // 2, 1), 8)
    """threads for the updates, which run while the simulators step"""
    cuda: bool = True
    """train on a CUDA device if there is one"""
    evals: int = 8
    """evaluations during training, evenly spaced, for the learning curve"""
    eval_episodes: int = 100
    """trials in each evaluation, and in each final score"""
    tensorboard: bool = False
    """log to TensorBoard too"""
    track: bool = False
    """log to TensorBoard and mirror that to Weights & Biases"""
    total_timesteps: int = 0  # each trainer sets these two
    learning_rate: float = 0

    def check(self) -> None:
        """Refuse flags that do not go together."""


Flags = TypeVar("Flags", bound=RunArgs)


def parse_flags(defaults: Flags, paper: dict[str, Any], limits: dict[str, Any]) -> Flags:
    """Read the command line over the defaults, the paper's settings, or the flags of the run to resume."""
    parse = functools.partial(tyro.cli, type(defaults), description=__doc__.splitlines()[0])
    args = parse(default=defaults)
    if args.resume:
        saved_file = Path(args.run_dir or "", "args.json")
        require(args.run_dir and saved_file.is_file(), "--resume needs --run-dir with the folder of an earlier run")
        saved = json.loads(saved_file.read_text())
        require(saved.keys() <= vars(args).keys(), f"{args.run_dir} holds a run of another script")
        args = parse(default=replace(defaults, **paper | saved))  # a departure that is newer than the run stays off
        free = ("run_dir", "resume", "num_envs", "threads", "cuda", "tensorboard", "track")
        for name, value in saved.items():
            require(name in free or value == getattr(args, name), f"the run to resume has {flag(name)} {value}")
    elif args.paper:
        args = parse(default=replace(defaults, **paper))
    shared = {"seed": (0, 2**32 - 1), "total_timesteps": (1, 10**9), "buffer_size": (100, 10**8), "evals": (0, 1000)}
    shared |= {"num_envs": (1, 256), "threads": (1, 256), "eval_episodes": (1, 10**5), "batch_size": (2, 8192)}
    shared |= {"train_frequency": (1, 1000), "episode_steps": (1, EPISODE_STEPS), "lifted_steps": (1, EPISODE_STEPS)}
    for name, (low, high) in (shared | {"learning_rate": (0, 1), "width": (2, 512)} | limits).items():
        value = getattr(args, name)
        require(value is None or low <= value <= high, f"{flag(name)} must be from {low} to {high}")
    require(args.buffer_size >= 4 * args.num_envs, "--buffer-size must be at least four times --num-envs")
    for package, wanted in (("tensorboard", args.tensorboard or args.track), ("wandb", args.track)):
        require(not wanted or find_spec(package), f"that logging needs `pip install {package}`")
    args.check()
    torch.manual_seed(args.seed)
    torch.set_num_threads(args.threads)
    # Once glibc has freed a block this large, it stops handing each update's tensors back to the system, which
    # costs a fifth of the update in page faults. See the dynamic M_MMAP_THRESHOLD in mallopt(3).
    np.empty(31 << 20, np.uint8)
    return args


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Muon:
    """Steps each weight matrix along its orthogonalised momentum, and the other parameters by Adam.

    torch.optim.Muon takes no convolutions, and always works in bfloat16, which many CPUs emulate slowly.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.matrices: dict[torch.Size, list[Tensor]] = defaultdict(list)  # one shape, one batch
        for weight in parameters:
            self.matrices[weight.shape if weight.ndim > 1 and len(weight) >= 16 else torch.Size()].append(weight)
        others, device = self.matrices.pop(torch.Size()), parameters[0].device
        rate = torch.zeros((), device=device)  # a tensor, which a CUDA graph reads afresh
        self.adam = torch.optim.Adam(others, rate, betas=(0.9, 0.99), fused=True, capturable=rate.is_cuda)
        self.momenta = [torch.zeros_like(torch.stack(weights).flatten(2)) for weights in self.matrices.values()]

    @property
    def learning_rate(self) -> Tensor:
        return self.adam.param_groups[0]["lr"]

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients, and clear them."""
        for (shape, weights), momentum in zip(self.matrices.items(), self.momenta, strict=True):
            gradient = torch.stack([weight.grad for weight in weights]).flatten(2)  # type: ignore[misc]
            direction = orthogonalise(gradient.lerp_(momentum.lerp_(gradient, 0.1), 0.9))  # Nesterov
            steps = direction * (0.2 * math.sqrt(max(gradient.shape[1:])) * self.learning_rate)  # Adam's size
            for weight, step in zip(weights, steps.reshape(-1, *shape), strict=True):
                weight.sub_(step).grad = None
        self.adam.step()
        self.adam.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {"momenta": self.momenta, "adam": self.adam.state_dict()["state"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.momenta = [momentum.to(self.learning_rate.device, copy=True) for momentum in state["momenta"]]
        self.adam.load_state_dict(self.adam.state_dict() | {"state": state["adam"]})


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix towards 1, by Newton-Schulz steps with Muon's coefficients."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(fastest_float(matrices.device))
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


def to_device(arrays: dict[str, np.ndarray], device: torch.device) -> Batch:
    batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if device.type == "cuda":
        return {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in batch.items()}
    return batch


def graphed(update: Callable[[Batch], Batch], device: torch.device) -> Callable[[Batch], Batch]:
    """On a GPU, record `update` as a CUDA graph after three plain calls, and replay it from then on."""
    if device.type != "cuda":
        return update
    graph, calls = torch.cuda.CUDAGraph(), itertools.count()
    inputs: Batch = {}
    outputs: Batch = {}

    def replay(batch: Batch) -> Batch:
        if next(calls) < 3:
            return update(batch)
        if not inputs:
            inputs.update(batch)
            with torch.cuda.graph(graph):
                outputs.update(update(inputs))
        for name, tensor in batch.items():
            inputs[name].copy_(tensor)
        graph.replay()
        return outputs

    return replay


def save_atomically(content: Any, path: Path) -> None:
    """A kill or a full disk leaves the previous file whole."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(content, indent=1).encode())
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps a failed write in a RuntimeError
        partial.unlink(missing_ok=True)
        raise OSError(f"cannot write {path}: {error.__context__ or error}") from error


class Run:
    """All that surrounds the algorithm: the workers, the run folder, logs, evaluations, saves and resuming."""

    def __init__(
        self,
        args: RunArgs,
        policy: Policy,
        model: nn.Module,
        replay: ReplayBuffer,
        view: View,
        about: str,
        teacher_checksum: float = 0,
    ) -> None:
        """`model` holds all that is trained, the policy included. The learning curve is measured from `view`."""
        self.teacher_checksum = teacher_checksum
        self.args, self.policy, self.replay, self.view, self.about = args, policy, replay, view, about
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.model = model.to(self.device)
        self.optimizer = Muon([weight for weight in model.parameters() if weight.requires_grad])
        self.step = self.updates = self.episodes = 0
        self.spread = 0.0  # the student's curriculum
        self.rows: list[dict[str, float]] = []
        self.returns: deque[float] = deque(maxlen=50)  # of the latest training episodes
        self.open_returns = np.zeros(args.num_envs)
        self.launched, self.eval_seconds, self.stop_signal = LAUNCHED, 0.0, 0

        name = f"{args.task}__{policy.spec.role}__{args.seed}__{int(time.time())}_{os.getpid()}"
        self.folder = Path(args.run_dir or f"runs/{name}")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:  # the system drops this lock however the process ends
            fcntl.flock(os.open(self.folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing to {self.folder}") from None
        require(not (self.folder / "result.json").exists(), f"{self.folder} holds a finished run")
        taken = any((self.folder / file).exists() for file in ("args.json", "policy.pt", "metrics.jsonl"))
        require(args.resume or not taken, f"{self.folder} holds a run; add --resume or name another folder")
        if args.resume and (self.folder / "state.pt").exists():
            self.restore()
        save_atomically(asdict(args), self.folder / "args.json")
        self.rng = np.random.default_rng([args.seed, self.step])
        self.earlier_cpu_seconds = max((row.get("cpu_seconds", 0) for row in self.rows), default=0)

    def __enter__(self) -> Self:
        gigabytes = self.replay.nbytes / 1e9 + 0.7 + 0.03 * self.args.num_envs
        print(f"{self.about}; on {self.device}; needs up to {gigabytes:.1f} GB; writing to {self.folder}", flush=True)
        if self.args.track:
            import wandb

            wandb.init(project="viewdistill", name=self.folder.name, config=vars(self.args), sync_tensorboard=True)
        self.writer = None
        if self.args.tensorboard or self.args.track:
            from torch.utils.tensorboard import SummaryWriter

            self.writer = SummaryWriter(str(self.folder), purge_step=self.step + 1)
            self.writer.add_text("hyperparameters", "    " + json.dumps(vars(self.args)))
        self.log_file = (self.folder / "metrics.jsonl").open("w")  # rows newer than the last save are dropped
        self.log_file.writelines(json.dumps(row) + "\n" for row in self.rows)
        self.bar = tqdm(total=self.args.total_timesteps, initial=self.step, unit="step", smoothing=0, mininterval=1)
        self.next_save = time.monotonic() + 30
        for number in (signal.SIGINT, signal.SIGTERM):  # stop between updates, when the state is whole
            signal.signal(number, lambda received, _: setattr(self, "stop_signal", received))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.bar.close()
        self.log_file.close()
        if self.writer:
            self.writer.close()
        for worker in multiprocessing.active_children():
            worker.kill()
        if hasattr(self, "envs"):
            self.envs.closed = True  # gymnasium's own clean-up would wait for a dead worker
        if isinstance(error, KeyboardInterrupt | EOFError | ConnectionError | BrokenExecutor):
            self.save()
            cause = "interrupted" if self.stop_signal else "error: a simulator process died, perhaps out of memory"
            print(f"{cause}; carry on with --resume --run-dir {shlex.quote(str(self.folder))}", file=sys.stderr)
            sys.exit(128 + self.stop_signal if self.stop_signal else 1)

    def start_envs(self, make_env: Callable[[], LiftEnv]) -> tuple[gym.vector.AsyncVectorEnv, Observation]:
        """After an episode's final frame, an env ignores the next action and starts a new episode."""

        def make_worker_env() -> LiftEnv:
            become_worker()
            env = make_env()
            env.set_wrapper_attr("process_time", time.process_time)  # for `log`
            return env

        self.envs = gym.vector.AsyncVectorEnv([make_worker_env] * self.args.num_envs)
        return self.envs, self.envs.reset(seed=int(self.rng.integers(2**62)))[0]

    def updates_until(self, total: int) -> Iterator[int]:
        """Count the updates that are due. The learning rate holds for half of the run, then falls to zero."""
        self.optimizer.learning_rate.fill_(self.args.learning_rate * min(1, 2 * (1 - self.progress)))
        while not self.stop_signal and self.updates < total:
            yield self.updates
            self.updates += 1
        if self.stop_signal:
            raise KeyboardInterrupt

    @property
    def progress(self) -> float:
        return self.step / self.args.total_timesteps

    @property
    def success_rate(self) -> float:
        return sum(total > 0 for total in self.returns) / max(len(self.returns), 1)

    def advance(self, stepped: np.ndarray, reward: np.ndarray, final: np.ndarray, metrics: dict[str, Any]) -> None:
        """Count one step of the envs, then log, evaluate and save when each is due."""
        before, self.step = self.step, self.step + int(stepped.sum())
        self.bar.update(min(self.step, self.bar.total) - self.bar.n)
        self.open_returns += reward
        self.returns.extend(self.open_returns[final].tolist())
        self.open_returns[final] = 0
        self.episodes += int(final.sum())
        row = {tag: float(value) for tag, value in metrics.items()}
        for tag, value in row.items():
            require(math.isfinite(value), f"{tag} is {value} at step {self.step}; try a lower --learning-rate")

        def due(times_a_run: int) -> bool:
            total = self.args.total_timesteps
            return min(self.step, total) * times_a_run // total > before * times_a_run // total

        if due(self.args.evals):
            started = time.monotonic()
            row["eval/success_rate"] = self.score(TUNING_SEED, self.view, stop_at_lift=True)["success_rate"]
            self.eval_seconds += time.monotonic() - started
        if due(100) or due(self.args.evals):
            self.log(row)
        if (started := time.monotonic()) > self.next_save:
            self.save()
            self.next_save = time.monotonic() + max(60, 40 * (time.monotonic() - started))  # 2.5% of the time

    def log(self, row: dict[str, float]) -> None:
        seconds = time.monotonic() - self.launched
        row |= {"charts/SPS": self.step / seconds, "eval/seconds": self.eval_seconds}
        if self.returns:
            row["charts/episodic_return"] = float(np.mean(self.returns))
            row["charts/success_rate"] = self.success_rate
        self.rows.append({"step": self.step, "seconds": seconds, **row})  # first, as SIGTERM may have ended the workers
        in_workers = sum(self.envs.call("process_time"))
        self.rows[-1]["cpu_seconds"] = self.earlier_cpu_seconds + time.process_time() + in_workers
        print(json.dumps(self.rows[-1]), file=self.log_file, flush=True)
        scores = [f", {old['eval/success_rate']:.0%} in trials" for old in self.rows if "eval/success_rate" in old]
        self.bar.set_postfix_str(f"success {self.success_rate:.0%} in training{''.join(scores[-1:])}")
        if self.writer:
            for tag, value in row.items():
                self.writer.add_scalar(tag, value, self.step)

    def score(self, seed: int, view: View, stop_at_lift: bool = False) -> dict[str, Any]:
        """Write policy.pt and run trials of that file, so that what is scored is what is shipped."""
        self.save_policy()
        trials = [Trial(seed, index, view, stop_at_lift) for index in range(self.args.eval_episodes)]
        return summarise([total for total, _ in run_trials(self.folder, trials, min(CORES, self.args.num_envs))])

    def save_policy(self) -> None:
        weights = {name: weight.half().cpu() for name, weight in self.policy.state_dict().items()}
        require(all(weight.isfinite().all() for weight in weights.values()), f"non-finite weights at step {self.step}")
        saved = {"format_version": FORMAT_VERSION, "scene_version": SCENE_VERSION, "spec": asdict(self.policy.spec)}
        saved |= {"weights": weights, "reference_frame": self.policy.reference_frame, "args": asdict(self.args)}
        save_atomically(saved, self.folder / "policy.pt")

    def save(self) -> None:
        counters = ("step", "updates", "episodes", "spread", "rows", "eval_seconds")
        state: dict[str, Any] = {"format_version": FORMAT_VERSION, "seconds": time.monotonic() - self.launched}
        state["counters"] = {name: getattr(self, name) for name in counters}
        state["teacher_checksum"] = self.teacher_checksum
        state |= {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        state["replay"] = {name: torch.from_numpy(array) for name, array in self.replay.state_dict().items()}
        self.save_policy()
        save_atomically(state, self.folder / "state.pt")

    def restore(self) -> None:
        try:
            state = torch.load(self.folder / "state.pt", map_location="cpu", weights_only=True, mmap=True)
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.replay.load_state_dict({name: tensor.numpy() for name, tensor in state["replay"].items()})
        except Exception as error:
            raise InputError(f"{self.folder / 'state.pt'} is damaged ({type(error).__name__})") from error
        same_teacher = state.get("teacher_checksum", self.teacher_checksum) == self.teacher_checksum
        require(same_teacher, "the teacher's weights have changed since this run began; put the earlier ones back")
        vars(self).update(state["counters"])
        self.launched -= state["seconds"]

    def finish(self, paper_scores: tuple[float | None, float | None] | None) -> None:
        """Score the last weights from both views, and draw the curve and the GIF."""
        self.bar.close()
        for number in (signal.SIGINT, signal.SIGTERM):  # no update is left to protect
            signal.signal(number, signal.default_int_handler)
        self.stop_signal = signal.SIGINT
        result = {"fixed": self.score(REPORTING_SEED, "fixed"), "random": self.score(REPORTING_SEED, "random")}
        for (view, score), paper in zip(result.items(), paper_scores or (None, None), strict=True):
            beside = "" if paper is None else f"; the paper, in its own scene: {paper}%"
            print(f"{view} view: {describe(score)}{beside}")
        figure = Figure(figsize=(6, 3.5), layout="constrained")
        axes = figure.add_subplot(xlabel="control steps", ylabel="success rate", ylim=(-0.02, 1.02))
        for tag, style, label in (("charts", "-", "training episodes"), ("eval", "o-", "evaluation trials")):
            rows = [row for row in self.rows if f"{tag}/success_rate" in row]
            axes.plot([row["step"] for row in rows], [row[f"{tag}/success_rate"] for row in rows], style, label=label)
        axes.legend()
        figure.savefig(self.folder / "curve.png", dpi=120)
        trials = [Trial(TUNING_SEED, index, self.view) for index in range(min(4, self.args.eval_episodes))]
        save_gif(self.folder, trials, CORES, self.folder / "rollout.gif")
        save_atomically(result, self.folder / "result.json")
        (self.folder / "state.pt").unlink(missing_ok=True)
        print(*(self.folder / file for file in ("policy.pt", "curve.png", "rollout.gif")), sep="\n")


# <<< training

# ---- Flags -------------------------------------------------------------------------------------------------


@dataclass
class Args(RunArgs):
    cams: Literal[1, 2, 3] = 3
    """1: in front; 2: and on the hand; 3: and at the side"""
    fusion: Literal["concat", "cross-view"] = "concat"
    """how the views meet; cross-view is the attention of Jangir et al., for --cams 2"""
    random_view: bool = False
    """move the front camera every episode; with --cams 1, the paper's baseline without distillation"""
    num_demos: int = 50
    """scripted lifts to start from; random actions almost never grasp"""
    demos: str | None = None
    """a file from tools/record_demos.py, to use in place of the scripted lifts"""
    total_timesteps: int = 60_000
    """control steps, over all envs"""
    warmup_updates: int = 200
    """updates on the demonstrations before the policy first acts"""
    train_frequency: int = 8
    """control steps for each update"""
    batch_size: int = 32
    """transitions in an update"""
    learning_rate: float = 2e-3
    """for the first half of the run; it then falls to zero"""
    width: int = 32
    """channels in the encoder"""
    gamma: float = 0.9
    """the discount"""
    episode_steps: int = 30
    """departure: cut training episodes at this length (paper: 100)"""
    lifted_steps: int = 6
    """departure: cut them after this many lifted steps too (paper: 100)"""
    n_step: int = 3
    """departure: rewards summed before bootstrapping (paper: 1)"""
    demo_share: float = 0.25
    """departure: the share of each batch that comes from the demonstrations; 0 mixes them into the one buffer"""
    soft_target: bool = False
    """departure when off: count future entropy in the critics' target, as Eq. 1 does"""
    bc_weight: float = 1.0
    """departure: at first, pull the actor towards the demonstrated actions (paper: 0)"""
    action_cost: float = 0.03
    """departure: a small price on moving, so that the arm keeps still where Q does not care (paper: 0)"""
    random_actions: float = 0.1
    """departure: the share of random arm moves, from which it learns to recover as a student must (paper: 0)"""
    margin_weight: float = 0.0
    """not in the paper: at first, make the critics rank demonstrated actions above others; try 1"""
    wobble: float = 0.0
    """not in the paper: unseen errors in each move, as a share of the 3 cm step, for a sturdier grasp; try 0.3"""

    def check(self) -> None:
        require(self.fusion == "concat" or self.cams == 2, "--fusion cross-view needs --cams 2")


PAPER = {"episode_steps": 100, "lifted_steps": 100, "n_step": 1, "demo_share": 0.0, "soft_target": True}
PAPER |= {"bc_weight": 0.0, "action_cost": 0.0, "random_actions": 0.0}
LIMITS = {"num_demos": (1, 10_000), "warmup_updates": (0, 10**6), "gamma": (0, 0.999), "n_step": (1, 100)}
LIMITS |= {"demo_share": (0, 0.9), "bc_weight": (0, 100), "action_cost": (0, 100), "random_actions": (0, 1)}
LIMITS |= {"margin_weight": (0, 100), "wobble": (0, 2)}
TABLE_I: dict[tuple, dict] = {  # the paper's success rates, from the fixed view and from random ones
    (1, "concat", "fixed"): {"cube": (96.5, 2.0), "mug": (0.0, 0.0)},
    (2, "concat", "fixed"): {"cube": (98.6, 23.3), "mug": (99.3, 30.6)},
    (2, "cross-view", "fixed"): {"cube": (99.3, 39.6), "mug": (99.3, 37.3)},
    (3, "concat", "fixed"): {"cube": (99.3, 68.7), "mug": (100.0, 41.3)},
    (1, "concat", "random"): {"cube": (None, 0.0), "mug": (None, 0.0)},
}

# ---- Demonstrations: B_e in Algorithm 1 --------------------------------------------------------------------
Take = dict[str, Any]  # one episode: T + 1 "states" of the simulator, T "actions" and T "rewards"


def scripted_action(env: LiftEnv) -> np.ndarray:
    """Line up, descend, close and lift. Nothing else that acts may read the simulator's state."""
    hand, (x, y, z, yaw) = env.hand_pose(), env.object_pose()
    if env.task == "cube":
        grip, symmetry = np.array([x, y, z, yaw]), math.pi / 2
    else:  # across the handle, which is on the mug's +y side
        grip = np.array([x - 0.066 * math.sin(yaw), y + 0.066 * math.cos(yaw), z + 0.022, yaw + math.pi / 2])
        symmetry = math.pi
    error = grip - hand
    if env.is_held() and np.linalg.norm(error[:3]) < 0.04:
        return np.array([0.0, 0.0, 1.0, 0.0, -1.0])
    error[3] = math.remainder(error[3], symmetry)
    if abs(hand[3] + error[3]) > WORKSPACE_HIGH[3]:
        error[3] -= math.copysign(symmetry, error[3])
    miss = math.hypot(error[0], error[1]) + 0.03 * abs(error[3])
    arrived = miss < 0.015 and error[2] > -0.015
    error[2] += np.clip(3 * (miss - 0.012), 0, 0.06)  # a funnel: stay high until lined up
    return np.append(np.clip(error / ACTION_SCALE, -1, 1), -1 if arrived else 1)


def record_take(env: LiftEnv, choose_action: Callable[[], np.ndarray], seed: int) -> Take:
    env.reset(seed=seed)
    take: Take = {"format_version": FORMAT_VERSION, "scene_version": SCENE_VERSION, "task": env.task}
    take |= {"seed": seed, "states": [simulator_state(env)], "actions": [], "rewards": []}
    over = False
    while not over:
        action = np.clip(choose_action(), -1, 1)
        _, reward, _, over, _ = env.step(action)
        take["states"].append(simulator_state(env))
        take["actions"].append(action.tolist())
        take["rewards"].append(reward)
    return take


def simulator_state(env: LiftEnv) -> list[float]:
    """9 joint positions, then the object's position and quaternion: enough to draw any camera."""
    position, orientation = env.sim.getBasePositionAndOrientation(env.object)
    return [*(state[0] for state in env.sim.getJointStates(env.robot, [*ARM, *FINGERS])), *position, *orientation]


def scripted_takes(args: Args) -> list[Take]:
    """Lifts with noisy actions, so that the critics also see what a wrong action costs."""
    rng = np.random.default_rng(args.seed)
    env = LiftEnv(args.task, cams=1, image_size=1, max_steps=args.episode_steps, max_lifted_steps=args.lifted_steps)
    seeds = rng.integers(2**62, size=args.num_demos).tolist()
    return [record_take(env, lambda: scripted_action(env) + rng.normal(0, 0.3, ACTION_SIZE), seed) for seed in seeds]


def read_takes(path: str, task: str) -> list[Take]:
    """A recording has one take a line, as JSON."""
    takes: list[Take] = []
    for number, line in enumerate(Path(path).read_bytes().splitlines(keepends=True), 1):
        where = f"{path}, line {number}"
        try:
            take = json.loads(line)
            arrays = [np.array(take[name], float) for name in ("states", "actions", "rewards")]
            versions, steps = (take["format_version"], take["scene_version"]), len(take["rewards"])
            require(take["task"] == task, f"{where}: a take of the {take['task']}, but --task is {task}")
        except InputError:
            raise
        except (ValueError, TypeError, KeyError):
            cut_by_crash = takes and not line.endswith(b"\n")
            require(cut_by_crash or not line.strip(), f"{where}: not a take from tools/record_demos.py")
            continue
        require(versions == (FORMAT_VERSION, SCENE_VERSION), f"{where}: from another format or scene {versions}")
        whole = [array.shape for array in arrays] == [(steps + 1, 16), (steps, ACTION_SIZE), (steps,)]
        require(whole and all(np.isfinite(array).all() for array in arrays), f"{where}: the take is damaged")
        takes.append(take)
    require(any(any(take["rewards"]) for take in takes), f"{path} holds no take that lifts the {task}")
    return takes


def store_takes(takes: list[Take], env: LiftEnv, replay: ReplayBuffer) -> None:
    """Draw each state from the teacher's cameras."""
    for take in takes:
        env.reset()  # for the camera, if it is random
        actions, rewards = [*take["actions"], [0] * ACTION_SIZE], [*take["rewards"], 0]
        for step, state in enumerate(take["states"]):
            for joint, position in zip([*ARM, *FINGERS], state[:9], strict=True):
                env.sim.resetJointState(env.robot, joint, position)
            env.sim.resetBasePositionAndOrientation(env.object, state[9:12], state[12:])
            obs, final = env.observe(), np.array([step == len(take["actions"])])
            action, reward = np.array([actions[step]], np.float32), np.array([rewards[step]], np.float32)
            replay.add(obs["images"][None], joints=obs["joints"][None], action=action, reward=reward, final=final)


# ---- Soft Actor-Critic -------------------------------------------------------------------------------------
TAU = 0.02
TARGET_ENTROPY = -1.0
MARGIN = 0.03  # in Q, for each unit of squared distance from a demonstrated action


class Critics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.heads = nn.ModuleList(mlp(FEATURES + ACTION_SIZE, 128, 128, 1) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """(..., 2): two estimates of Q."""
        inputs = torch.cat([features, action], -1)
        return torch.cat([head(inputs) for head in self.heads], -1)


class SAC(nn.Module):
    def __init__(self, policy: Policy, args: Args) -> None:
        super().__init__()
        self.policy, self.args = policy, args
        self.critics = Critics()
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(0.003).log())

    def sample_action(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A random action, its log-probability, and the deterministic action."""
        mean, spread = self.policy.actor(features).chunk(2, 1)
        log_std = -5 + 3.5 * (spread.tanh() + 1)
        noise = torch.randn_like(mean)
        raw = mean + log_std.exp() * noise  # SAC Eq. 8: the noise is an input, so gradients pass the draw
        log_gaussian = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # log(1 - tanh^2), finite for any input
        return raw.tanh(), (log_gaussian - log_slope).sum(1), mean.tanh()

    def critic_loss(self, batch: Batch, features: Tensor) -> tuple[Tensor, Tensor]:
        """SAC Eq. 5, for each critic, and their mean values. Only the critics' losses move the encoder."""
        with torch.no_grad():
            next_features = self.policy.encoder(batch["next_images"], batch["next_joints"])
            next_action, next_log_prob, _ = self.sample_action(next_features)
            next_value = self.target_critics(next_features, next_action).mean(1)
            if self.args.soft_target:
                next_value -= self.log_alpha.exp() * next_log_prob  # SAC Eq. 3
            reward = batch["reward"] * (1 - self.args.gamma) / 100  # so that Q lies in 0..1
            target = reward + batch["discount"] * next_value  # running out of time is no ending: bootstrap
        q = self.critics(features, batch["action"])
        return (q - target[:, None]).square().mean(0), q.mean(0)

    def margin_loss(self, batch: Batch, features: Tensor) -> Tensor:
        """Optional, from DQfD (Hester et al.): redrawing one number of a demonstrated action should lower its Q."""
        action = batch["action"].expand(ACTION_SIZE, -1, -1)  # (5, B, 5); in `other`, copy i redraws number i
        other = action.lerp(2 * torch.rand_like(action) - 1, torch.eye(ACTION_SIZE, device=action.device)[:, None])
        excess = self.critics(features.expand(ACTION_SIZE, -1, -1), other) - self.critics(features, batch["action"])
        shortfall = (excess + MARGIN * (other - action).square().sum(2, keepdim=True)).relu().mean(0).sum(1)
        return (batch["guidance"] * shortfall).sum() / batch["demonstrated"].sum().clamp(min=1)

    def actor_loss(self, batch: Batch, features: Tensor) -> tuple[Tensor, Tensor]:
        """Eq. 1, as SAC Eq. 9, and the loss that tunes its temperature, SAC Eq. 18."""
        action, log_prob, mean_action = self.sample_action(features)
        loss = self.log_alpha.exp().detach() * log_prob - self.critics(features, action).mean(1)
        loss += self.args.bc_weight * batch["guidance"] * (mean_action - batch["action"]).square().mean(1)
        loss += self.args.action_cost * mean_action[:, :4].square().mean(1)
        return loss.mean(), -self.log_alpha * (log_prob.detach().mean() + TARGET_ENTROPY)

    def update(self, optimizer: Muon, batch: Batch) -> Batch:
        features = self.policy.encoder(batch["images"], batch["joints"])
        critic_losses, values = self.critic_loss(batch, features)
        actor_loss, alpha_loss = self.actor_loss(batch, features.detach())
        margin_loss = self.margin_loss(batch, features) if self.args.margin_weight else features.new_zeros(())
        (critic_losses.sum() + self.args.margin_weight * margin_loss).backward()
        (actor_loss + alpha_loss).backward(inputs=[*self.policy.actor.parameters(), self.log_alpha])
        optimizer.step()
        with torch.no_grad():
            for target, weight in zip(self.target_critics.parameters(), self.critics.parameters(), strict=True):
                target.lerp_(weight, TAU)
            losses = {"qf1_values": values[0], "qf2_values": values[1], "qf_loss": critic_losses.mean()}
            losses |= {"qf1_loss": critic_losses[0], "qf2_loss": critic_losses[1], "actor_loss": actor_loss}
            losses |= {"alpha": self.log_alpha.exp(), "alpha_loss": alpha_loss, "margin_loss": margin_loss}
            return {f"losses/{name}": value.detach() for name, value in losses.items()}


# ---- Beyond the paper: --wobble ----------------------------------------------------------------------------


class TeacherEnv(LiftEnv):
    """With --wobble, an arm on which only a grasp with room to spare pays."""

    def __init__(self, args: Args, view: View) -> None:
        super().__init__(args.task, args.cams, 84, view, args.episode_steps, args.lifted_steps)
        self.wobble = args.wobble

    def reset(self, **kwargs: Any) -> tuple[Observation, dict]:
        self.fingers_open = True
        return super().reset(**kwargs)

    def move(self, pose: np.ndarray, open_fingers: bool) -> None:
        if self.wobble:
            if self.fingers_open and not open_fingers and self.np_random.random() < 0.5:
                super().move(self.hand_pose(), open_fingers)  # the fingers close before the arm moves
            pose = next_pose(pose, np.append(self.np_random.normal(0, self.wobble, 3), 0))
        self.fingers_open = open_fingers
        super().move(pose, open_fingers)


# ---- Algorithm 1, lines 2-7 --------------------------------------------------------------------------------


def train(args: Args) -> None:
    view: View = "random" if args.random_view else "fixed"
    make_env = functools.partial(TeacherEnv, args, view)
    env = make_env()
    spec = PolicySpec("teacher", args.task, args.cams, args.width, joint_state=args.joint_state, fusion=args.fusion)
    policy = Policy(spec, reference_frame=torch.from_numpy(env.reset(seed=args.seed)[0]["images"]))
    sac = SAC(policy, args)

    def make_replay(capacity: int, seed: int) -> ReplayBuffer:
        layout: Any = {"image_shape": (args.cams, 84, 84, 3), "fields": {"action": ACTION_SIZE, "joints": 7}}
        returns: Any = {"n_step": args.n_step, "gamma": args.gamma}
        return ReplayBuffer(capacity, **layout, **returns, pad=4, jitter=0.2, seed=seed, threads=args.threads)

    # Line 1: a buffer of demonstrations. Ours stands apart, so that it is never overwritten.
    takes = read_takes(args.demos, args.task) if args.demos else scripted_takes(args)
    replay = make_replay(args.buffer_size, args.seed)
    demos = make_replay(sum(len(take["states"]) for take in takes), args.seed + 1) if args.demo_share else replay

    def sample() -> Batch:
        """A batch whose first rows are demonstrations; all of them are, until the policy has acted."""
        from_demos = math.ceil(args.demo_share * args.batch_size) if run.step > 2 * args.num_envs else args.batch_size
        sizes = ((demos, from_demos), (replay, args.batch_size - from_demos))
        parts = [to_device(buffer.sample_transitions(size), run.device) for buffer, size in sizes if size]
        batch = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        batch["demonstrated"] = (torch.arange(args.batch_size, device=run.device) < from_demos).float()
        batch["guidance"] = batch["demonstrated"] * max(0, 1 - 2 * run.progress)  # it fades out by mid-run
        return batch

    about = f"{args.cams}-camera teacher for the {args.task}, from {len(takes)} demonstrations"
    with Run(args, policy, sac, replay, view, about) as run:
        if len(demos) == 0:  # a resumed buffer has them already
            store_takes(takes, env, demos)
        update = graphed(functools.partial(sac.update, run.optimizer), run.device)
        envs, obs = run.start_envs(make_env)
        final = np.zeros(args.num_envs, bool)  # whose frame is the last of an episode
        losses: Batch = {}
        for _ in run.updates_until(args.warmup_updates):
            losses = update(sample())

        while run.step < args.total_timesteps:  # Line 3
            # Line 5: execute the policy. The simulators step while the update runs.
            with torch.no_grad():
                features = policy.encoder(**to_device(obs, run.device))
                action = sac.sample_action(features)[0].cpu().numpy()
            slips = run.rng.random(args.num_envs) < args.random_actions
            action[slips, :4] = run.rng.uniform(-1, 1, (slips.sum(), 4))
            envs.step_async(action)

            # Line 4: update the policy and the encoder.
            for _ in run.updates_until(args.warmup_updates + run.step // args.train_frequency):
                losses = update(sample())

            # Line 6: add the new transitions to the buffer.
            next_obs, reward, _, next_final, _ = envs.step_wait()
            replay.add(obs["images"], joints=obs["joints"], action=action, reward=reward, final=final)
            run.advance(~final, reward, next_final, losses)
            obs, final = next_obs, next_final

        run.finish(TABLE_I.get((args.cams, args.fusion, view), {}).get(args.task))


if __name__ == "__main__":
    try:
        train(parse_flags(Args(), PAPER, LIMITS))
    except (InputError, MemoryError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
