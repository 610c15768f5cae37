"""robosuite's Lift, with our cube, start pose and camera. Its looks and physics stay its own.

Poses are in our robot's base frame. No training code may import this file.
"""

import math
import os
import sys
from pathlib import Path

os.environ.setdefault("MUJOCO_GL", "osmesa")  # which needs no screen; it is read at import

import numpy as np
from PIL import Image
from robosuite.controllers import load_composite_controller_config
from robosuite.environments.manipulation.lift import Lift
from scipy.spatial.transform import Rotation

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from evaluate import CONTROL_HZ, FINGER_TRAVEL, LIFT_HEIGHT, LiftEnv
from real_robot import START_JOINTS

BASE = np.array([-0.56, 0, 0.912])  # where Lift stands the Panda in its world
SITE_TO_FINGERTIPS = 0.0085  # from robosuite's grip site, along the fingers
CAMERA = "frontview"  # one of the arena's, which each trial moves
FRAME_SIZE = 168


class LevelLift(Lift):
    """The table is level with the robot's base, and the cube has the size and mass of ours."""

    def __init__(self, half_size: float, mass: float) -> None:
        self.half_size = half_size
        self.mass = mass
        controller = load_composite_controller_config(robot="Panda")  # OSC_POSE
        controller["body_parts"]["right"].update(input_type="absolute", input_ref_frame="world")
        super().__init__(
            robots="Panda",
            controller_configs=controller,
            control_freq=CONTROL_HZ,
            initialization_noise=None,
            use_camera_obs=False,
            use_object_obs=False,
            ignore_done=True,
            hard_reset=False,
        )
        self.robots[0].init_qpos = START_JOINTS

    def _load_model(self) -> None:
        self.table_offset = np.array([0, 0, BASE[2]])
        super()._load_model()
        for geom in self.model.worldbody.iter("geom"):
            if geom.get("name") in self.cube.contact_geoms + self.cube.visual_geoms:
                geom.set("size", f"{self.half_size} " * 3)
            if geom.get("name") in self.cube.contact_geoms:
                geom.set("mass", str(self.mass))


class RobosuiteScene:
    """Those parts of `LiftEnv` that the control loop and the demonstrator use."""

    def __init__(self) -> None:
        self.ours = LiftEnv("cube", cams=1, image_size=1, view="random")  # it draws each trial
        self.object_spec = self.ours.object_spec
        self.lift = LevelLift(half_size=self.object_spec.rest_height, mass=self.object_spec.mass)
        self.robot = self.lift.robots[0]

    def reset(self, seed: int | None = None) -> None:
        self.ours.reset(seed=seed)
        self.lift.reset()
        sim = self.lift.sim
        self.start_rotation = self.site_rotation()
        sim.model.site_rgba[:, 3] = 0  # hides the markers
        left, right = self.robot.gripper["right"].joints
        sim.data.set_joint_qpos(left, FINGER_TRAVEL)  # robosuite starts with them half open
        sim.data.set_joint_qpos(right, -FINGER_TRAVEL)

        *position, yaw = self.ours.object_pose()
        quaternion = [math.cos(yaw / 2), 0, 0, math.sin(yaw / 2)]  # MuJoCo's order is w, x, y, z
        sim.data.set_joint_qpos(self.lift.cube.joints[0], [*(BASE + position), *quaternion])

        # Both renderers follow OpenGL, whose matrices are stored column by column.
        world_to_eye, _ = self.ours.camera.matrices()
        eye_to_world = np.linalg.inv(np.reshape(world_to_eye, (4, 4), order="F"))
        x, y, z, w = Rotation.from_matrix(eye_to_world[:3, :3]).as_quat()
        camera = sim.model.camera_name2id(CAMERA)
        sim.model.cam_pos[camera] = BASE + eye_to_world[:3, 3]
        sim.model.cam_quat[camera] = w, x, y, z
        sim.model.cam_fovy[camera] = self.ours.camera.fov
        sim.forward()

    def move(self, pose: np.ndarray, open_fingers: bool) -> None:
        rotation = Rotation.from_euler("z", pose[3]) * self.start_rotation
        site = BASE + pose[:3] - rotation.apply([0, 0, SITE_TO_FINGERTIPS])
        self.lift.step(np.array([*site, *rotation.as_rotvec(), -1 if open_fingers else 1]))

    def frame(self) -> np.ndarray:
        """A square frame. MuJoCo's pixels are square too, so resizing gives the camera's aspect."""
        width = round(FRAME_SIZE * self.ours.camera.aspect)
        upside_down = self.lift.sim.render(width, FRAME_SIZE, camera_name=CAMERA)
        image = Image.fromarray(upside_down[::-1])
        return np.asarray(image.resize((FRAME_SIZE, FRAME_SIZE), Image.Resampling.BILINEAR))

    def picture(self, size: int) -> Image.Image:
        """For a film: the same view, with square pixels."""
        return Image.fromarray(self.lift.sim.render(size, size, camera_name=CAMERA)[::-1])

    def joints(self) -> np.ndarray:
        return np.array(
            [self.lift.sim.data.get_joint_qpos(name) for name in self.robot.robot_joints]
        )

    def site_rotation(self) -> Rotation:
        matrix = self.lift.sim.data.site_xmat[self.robot.eef_site_id["right"]]
        return Rotation.from_matrix(matrix.reshape(3, 3))

    def hand_pose(self) -> np.ndarray:
        rotation = self.site_rotation()
        site = self.lift.sim.data.site_xpos[self.robot.eef_site_id["right"]]
        fingertips = site + rotation.apply([0, 0, SITE_TO_FINGERTIPS])
        return as_pose(fingertips, rotation * self.start_rotation.inv())

    def object_pose(self) -> np.ndarray:
        data = self.lift.sim.data
        rotation = Rotation.from_matrix(data.body_xmat[self.lift.cube_body_id].reshape(3, 3))
        return as_pose(data.body_xpos[self.lift.cube_body_id], rotation)

    def is_held(self) -> bool:
        """Whether both fingers touch the cube."""
        parts = self.robot.gripper["right"].important_geoms
        fingers = (parts["left_finger"], parts["right_finger"])
        return all(self.lift.check_contact(finger, self.lift.cube) for finger in fingers)

    def is_lifted(self) -> bool:
        height = self.object_pose()[2]
        return bool(height >= self.object_spec.rest_height + LIFT_HEIGHT) and self.is_held()


def as_pose(world_position: np.ndarray, rotation: Rotation) -> np.ndarray:
    x, y, _ = rotation.apply([1, 0, 0])
    return np.array([*(world_position - BASE), math.atan2(y, x)])
