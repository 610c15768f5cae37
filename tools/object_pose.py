"""Find how an object rests on the table, whichever axis its file takes for up."""

import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull, QhullError
from scipy.spatial.transform import Rotation
from trimesh import Trimesh

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from object_mesh import as_obj

import evaluate
from evaluate import BASE_LINK, PHYSICS_HZ, ObjectSpec

AXES = {"x": (1, 0, 0), "y": (0, 1, 0), "z": (0, 0, 1)}
DROP_HEIGHT = 0.002
SETTLING_SECONDS = 5
DAMPING = 0.6  # so that a round object stops rocking in that time
UPRIGHT_DEGREES = 15  # an object that settles within this of how it was put down has stayed up
FOOT_HEIGHT = 0.0015  # the vertices this close to the table bear its weight


class Rest(NamedTuple):
    up: str  # the file's axis that pointed up when it was put down
    rotation: Rotation  # from the file's frame to the resting one
    height: float  # of the centre of mass
    stayed_up: bool
    tipping_angle: float  # by which it must be tilted to fall over


def find_rest(spec: ObjectSpec, parts: list[Trimesh], up: str, y_is_up: bool) -> Rest:
    """Prefer an axis on which it stays up, then a usual one, and then the steadiest."""
    if up != "auto":
        return settle(spec, parts, up)
    rests = [settle(spec, parts, axis) for axis in "zyx"]

    def likelihood(rest: Rest) -> tuple[bool, bool, bool, float]:
        stands = rest.stayed_up and rest.tipping_angle > math.radians(UPRIGHT_DEGREES / 3)
        return stands, y_is_up and rest.up == "y", rest.up != "x", round(rest.tipping_angle, 1)

    return max(rests, key=likelihood)


def settle(spec: ObjectSpec, parts: list[Trimesh], up: str) -> Rest:
    """Put the object down with this axis up, such as y or -z, and wait."""
    direction = np.multiply(AXES[up[-1]], -1 if up.startswith("-") else 1)
    upright, _ = Rotation.align_vectors([AXES["z"]], [direction])
    points = np.vstack([part.vertices for part in parts])

    sim = evaluate.Simulation()
    evaluate.load_table(sim)
    body = evaluate.load_object(sim, replace(spec, collision=as_obj(parts)))
    sim.changeDynamics(body, BASE_LINK, linearDamping=DAMPING, angularDamping=DAMPING)
    x, y, _ = evaluate.TABLE_CENTRE
    z = DROP_HEIGHT - upright.apply(points)[:, 2].min()
    sim.resetBasePositionAndOrientation(body, (x, y, z), upright.as_quat())
    for _ in range(SETTLING_SECONDS * PHYSICS_HZ):
        sim.stepSimulation()
    (_, _, height), quaternion = sim.getBasePositionAndOrientation(body)
    sim.close()

    rotation = Rotation.from_quat(quaternion)
    stayed_up = rotation.apply(direction)[2] > math.cos(math.radians(UPRIGHT_DEGREES))
    return Rest(up, rotation, height, stayed_up, tipping_angle(rotation.apply(points)))


def tipping_angle(points: np.ndarray) -> float:
    """The centre of mass is at the origin, and it falls once that is past the edge of its foot."""
    floor = points[:, 2].min()
    foot = points[points[:, 2] < floor + FOOT_HEIGHT, :2]
    try:
        to_nearest_edge = -ConvexHull(foot).equations[:, 2].max()
    except QhullError:  # it rests on a point or a line
        return 0.0
    return math.atan2(to_nearest_edge, -floor)
