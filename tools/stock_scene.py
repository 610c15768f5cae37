"""The task among PyBullet's own Panda meshes and wooden table, which training never shows."""

import sys
from pathlib import Path

import numpy as np
import pybullet

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import evaluate
from evaluate import BASE_LINK, DATA, Camera, ObjectSpec

STOCK_TABLE_POSITION = (0.35, 0, -0.625)  # which puts its top at z = 0
OUT_OF_SIGHT = (0, 0, -100)


class StockScene(evaluate.LiftEnv):
    """It has the task's physics. It renders only when `frame` is called, and with shadows."""

    def __init__(self, task: str | ObjectSpec) -> None:
        super().__init__(task, cams=1)
        urdf = str(DATA / "table/table.urdf")
        stock_table = self.sim.loadURDF(urdf, STOCK_TABLE_POSITION, useFixedBase=True)
        _, friction, *_ = self.sim.getDynamicsInfo(self.table, BASE_LINK)
        self.sim.changeDynamics(stock_table, BASE_LINK, lateralFriction=friction)
        self.sim.resetBasePositionAndOrientation(self.table, OUT_OF_SIGHT, evaluate.turn_about_z(0))
        self.table = stock_table
        self.start_state = self.sim.saveState()

    def load_robot(self) -> int:
        return self.sim.loadURDF(str(DATA / "franka_panda/panda.urdf"), useFixedBase=True)

    def observe(self) -> evaluate.Observation:
        return {}

    def frame(self, camera: Camera, width: int, height: int, **lighting: object) -> np.ndarray:
        options = {"shadow": 1, "flags": pybullet.ER_NO_SEGMENTATION_MASK} | lighting
        _, _, rgba, *_ = self.sim.getCameraImage(width, height, *camera.matrices(), **options)
        return np.asarray(rgba, np.uint8).reshape(height, width, 4)[..., :3]
