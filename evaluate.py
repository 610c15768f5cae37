"""Score a teacher or a student, film it, or map the camera positions from which it works.

    python evaluate.py --checkpoint student-cube --view random --capture-video

This script owns the task, the simulator, the policy and the trials; the other scripts carry copies.
"""

import functools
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
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import pybullet
import pybullet_data
import torch
import tyro
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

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

# ---- Flags -------------------------------------------------------------------------------------------------


@dataclass
class Args:
    checkpoint: tuple[str, ...] = ("student-cube",)
    """a file, a run folder or a shipped name; --view-map takes several"""
    view: Literal["fixed", "random"] = "random"
    """where the front camera stands; a teacher keeps its other cameras"""
    camera: tuple[float, float, float] | None = None
    """or place it yourself: azimuth and elevation in degrees, and distance in metres"""
    episodes: int | None = None
    """trials: 100, or with --view-map 10 at each position"""
    seed: int = REPORTING_SEED
    """which trials; 1000 is for reported scores and 0 for tuning"""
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
    num_envs: int = min(CORES, 16)
    """worker processes; the result does not depend on it"""


# ---- Reports -----------------------------------------------------------------------------------------------
MAP_AZIMUTHS = range(-90, 91, 20)  # training covers -60..60
MAP_ELEVATIONS = range(5, 76, 10)  # and 20..55


def label(checkpoint: str) -> str:
    """A short name: a policy.pt goes by its run folder."""
    path = Path(checkpoint).absolute()
    return path.parent.name if path.name == "policy.pt" else path.name.removesuffix(".pt")


def score(args: Args) -> dict[str, Any]:
    (checkpoint,) = args.checkpoint
    view = Camera(*args.camera) if args.camera else args.view
    trials = [Trial(args.seed, index, view) for index in range(args.episodes or 100)]
    returns = [total for total, _ in run_trials(checkpoint, trials, args.num_envs)]
    result = summarise(returns)
    print(f"{checkpoint}, {f'camera at {args.camera}' if args.camera else f'{view} view'}: {describe(result)}")
    failed = [trial for trial, total in zip(trials, returns, strict=True) if total == 0]
    if args.failed_only and not failed:
        print("no trial failed, so there is nothing to film")
    elif args.capture_video or args.failed_only:
        path = args.out_dir / f"{label(checkpoint)}{'-failed' * args.failed_only}.gif"
        save_gif(checkpoint, (failed if args.failed_only else trials)[: args.video_trials], args.num_envs, path)
        print(path)
    return result | {"failed_trials": [trial.index for trial in failed]}


def view_map(args: Args) -> dict[str, Any]:
    cameras = [Camera(azimuth, elevation) for elevation in MAP_ELEVATIONS for azimuth in MAP_AZIMUTHS]
    episodes = args.episodes or 10
    trials = [Trial(args.seed, index, camera, stop_at_lift=True) for camera in cameras for index in range(episodes)]
    maps = {}
    for checkpoint in args.checkpoint:
        lifted = [total > 0 for total, _ in run_trials(checkpoint, trials, args.num_envs)]
        maps[checkpoint] = np.reshape(lifted, (len(MAP_ELEVATIONS), len(MAP_AZIMUTHS), episodes)).mean(2).tolist()
    result = {"azimuths": [*MAP_AZIMUTHS], "elevations": [*MAP_ELEVATIONS], "episodes": episodes, "maps": maps}
    plot_view_maps(result, args.out_dir / "view_map.png")
    print(args.out_dir / "view_map.png")
    return result


def plot_view_maps(result: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(1 + 3.6 * len(result["maps"]), 3.3), layout="constrained")
    panels = figure.subplots(1, len(result["maps"]), sharey=True, squeeze=False)[0]
    for panel, (checkpoint, success) in zip(panels, result["maps"].items(), strict=True):
        mesh = panel.pcolormesh(result["azimuths"], result["elevations"], success, vmin=0, vmax=1)
        panel.add_patch(Rectangle((-60, 20), 120, 35, fill=False, color="red", linestyle="--"))
        panel.set_title(label(checkpoint), parse_math=False)
        panel.set(xlabel="azimuth (degrees)", xticks=range(-90, 91, 30))
    panels[0].set(ylabel="elevation (degrees)")
    figure.colorbar(mesh, ax=panels, label="success (dashed: random views)")
    figure.savefig(path, dpi=120)


def main(args: Args) -> None:
    require(len(args.checkpoint) == 1 or (args.view_map and args.checkpoint), "name one --checkpoint to score")
    for name, low, high in (("episodes", 1, 10**5), ("seed", 0, 2**32), ("num_envs", 1, 256), ("video_trials", 1, 64)):
        value = getattr(args, name)
        require(value is None or low <= value <= high, f"--{name.replace('_', '-')} must be from {low} to {high}")
    if args.camera:
        azimuth, elevation, distance = args.camera
        usable = abs(azimuth) <= 360 and 0 <= elevation <= 90 and 0.2 <= distance <= 5
        require(usable, "--camera needs an azimuth within 360, an elevation of 0 to 90 and a distance of 0.2 to 5")
    filming = args.capture_video or args.failed_only
    require(not args.view_map or not (filming or args.camera), "--view-map goes without --camera or a video")
    for checkpoint in args.checkpoint:
        load_policy(checkpoint)  # refuse a bad one before any trial
    if args.json:
        require(not args.json.is_dir(), f"--json {args.json} is a folder")
        args.json.parent.mkdir(parents=True, exist_ok=True)
    if filming or args.view_map:
        args.out_dir.mkdir(parents=True, exist_ok=True)

    result = view_map(args) if args.view_map else score(args)
    if args.json:
        args.json.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main(tyro.cli(Args, description=__doc__.splitlines()[0]))
    except (InputError, OSError, BrokenExecutor) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
