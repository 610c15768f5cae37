"""Find a grasp from above: list those that fit the hand, and let the demonstrator try them."""

import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import trimesh

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import teacher_sac
from teacher_sac import FINGER_TRAVEL, WORKSPACE_LOW, Grasp, LiftEnv, ObjectSpec

# The open hand about its fingertips, in metres. The fingers slide sideways.
FINGER_HALF_WIDTH = 0.011
FINGER_THICKNESS = 0.022
FINGER_BELOW_TIPS = 0.007
PALM_ABOVE_TIPS = 0.036
PALM_HALF_SIZES = (0.034, 0.105)  # ahead and sideways
MIN_CLEARANCE = 0.003  # of each open finger
AMPLE_CLEARANCE = 0.015
MIN_GRIP_DEPTH = 0.004

SURFACE_POINTS = 2500
YAWS = np.linspace(0, math.pi, 12, endpoint=False)
GRID_STEP = 0.01
ANY_YAW = 0.05  # a symmetry so fine that the hand need not turn
DISTINCT_DISTANCE = 0.012  # between two candidates; a radian of yaw counts as YAW_LEVER
ROUNDS = ((30, 4), (8, 16), (3, 40))  # so many of the best candidates get so many tries each
NO_TURN_BONUS = 0.08  # in success, since a grasp that needs no turn is much easier to learn


def find_grasp(spec: ObjectSpec, parts: list[trimesh.Trimesh]) -> Grasp | None:
    surface = trimesh.util.concatenate(parts)
    points, _ = trimesh.sample.sample_surface(surface, SURFACE_POINTS, seed=0)[:2]
    grasps = candidates(points, spec.rest_height)
    with demonstrator_env(spec) as env:
        for seed, (count, tries) in enumerate(ROUNDS):
            grasps = grasps[:count]
            merits = [merit(env, grasp, tries, seed) for grasp in grasps]
            grasps = [grasps[index] for index in np.argsort(np.negative(merits), kind="stable")]
    return grasps[0] if grasps else None


def merit(env: LiftEnv, grasp: Grasp, tries: int, seed: int) -> float:
    env.object_spec = replace(env.object_spec, grasp=grasp)
    takes = demonstrations(env, tries, seed)
    return share_held(takes) + NO_TURN_BONUS * (1 - grasp.symmetry / math.pi)


def demonstrator_env(spec: ObjectSpec) -> LiftEnv:
    flags = teacher_sac.Args
    return LiftEnv(spec, 1, 1, max_steps=flags.episode_steps, max_lifted_steps=flags.lifted_steps)


def demonstrations(env: LiftEnv, count: int, seed: int) -> list[teacher_sac.Take]:
    return teacher_sac.demonstrate(env, count, np.random.default_rng(seed))


def share_held(takes: list[teacher_sac.Take]) -> float:
    """Of the takes, those that end with the object still lifted."""
    return float(np.mean([take["rewards"][-1] > 0 for take in takes]))


# ---- Candidates ----------------------------------------------------------------------------------


def candidates(points: np.ndarray, rest_height: float) -> list[Grasp]:
    """The grasps that fit, unlike each other and the most promising first."""
    lowest = WORKSPACE_LOW[2] - rest_height
    heights = np.arange(lowest, points[:, 2].max() + FINGER_BELOW_TIPS, GRID_STEP)
    fitting = [fit for yaw in YAWS for height in heights for fit in fits(points, yaw, height)]

    chosen: list[Grasp] = []
    most, _ = ROUNDS[0]
    for _, grasp in sorted(fitting):
        if len(chosen) < most and all(differ(grasp, other) for other in chosen):
            chosen.append(grasp)

    # A small or round object may need only a quarter turn of the hand, or none.
    simpler = []
    for grasp in chosen[:3]:
        simpler.append(Grasp([0.0, 0.0, grasp.position[2]], 0.0, ANY_YAW))
        simpler.append(grasp._replace(symmetry=math.pi / 2))
    return simpler + chosen


def differ(first: Grasp, second: Grasp) -> bool:
    turn = abs(math.remainder(first.yaw - second.yaw, math.pi))
    distance = math.dist(first.position, second.position) + teacher_sac.YAW_LEVER * turn
    return distance > DISTINCT_DISTANCE


def fits(points: np.ndarray, yaw: float, height: float) -> list[tuple[float, Grasp]]:
    """The grasps at one yaw and height, each with its cost: off the centre of mass, tight, shallow."""
    to_hand = np.array([[math.cos(yaw), math.sin(yaw)], [-math.sin(yaw), math.cos(yaw)]])
    reached = points[points[:, 2] > height - FINGER_BELOW_TIPS]  # by a hand that comes down to here
    if len(reached) == 0:
        return []
    ahead, sideways = to_hand @ reached[:, :2].T
    above = reached[:, 2] - height

    found = []
    for x in grid_over(ahead):
        in_line = abs(ahead - x) < FINGER_HALF_WIDTH
        blocking = (abs(ahead - x) < PALM_HALF_SIZES[0]) & (above > PALM_ABOVE_TIPS)
        for y, clearance in pinches(sideways[in_line], above[in_line]):
            if not (abs(sideways[blocking] - y) < PALM_HALF_SIZES[1]).any():
                tightness = max(AMPLE_CLEARANCE - clearance, 0)
                cost = math.hypot(x, y) + 2 * tightness + 0.5 * abs(height)
                position = np.append(to_hand.T @ (x, y), height).round(4)
                found.append((cost, Grasp(position.tolist(), round(yaw, 4), math.pi)))
    return found


def pinches(sideways: np.ndarray, above: np.ndarray) -> set[tuple[float, float]]:
    """Where the fingers can meet among the points in their line, and the room that they have."""
    found = set()
    for y in grid_over(sideways) if len(sideways) else []:
        between = abs(sideways - y) < FINGER_TRAVEL
        if not between.any() or above[between].max() + FINGER_BELOW_TIPS < MIN_GRIP_DEPTH:
            continue
        middle = (sideways[between].min() + sideways[between].max()) / 2
        aside = abs(sideways - middle)
        clearance = FINGER_TRAVEL - aside[aside < FINGER_TRAVEL + FINGER_THICKNESS].max()
        if clearance >= MIN_CLEARANCE:
            found.add((middle, clearance))
    return found


def grid_over(values: np.ndarray) -> np.ndarray:
    return GRID_STEP * np.arange(
        round(values.min() / GRID_STEP), round(values.max() / GRID_STEP) + 1
    )
