"""Film a student's first trials in robosuite, in real time and whether they lift or not.

python benchmark/robosuite_film.py --checkpoint student-cube-robust --out videos/robosuite.gif
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))

import film
from robosuite_lift import RobosuiteLab, check_can_play, set_scene
from simulated_lab import load_students, play_trial, run_benchmark

import evaluate
import real_robot

LIMITS = {"trials": (1, 12), "size": (128, 480), "seed": (0, 2**32)}


@dataclass
class Args:
    checkpoint: str = "student-cube-robust"
    """a cube student: a file, a run folder or a shipped name"""
    out: Path = Path("videos/robosuite.gif")
    """a .gif or an .mp4"""
    trials: int = 3
    """one tile each"""
    size: int = 256
    """the side of a tile's picture, in pixels"""
    seed: int = evaluate.TUNING_SEED
    """which trials"""


class FilmedLab(RobosuiteLab):
    """Takes a picture at every tick, so the film shows the waits for the hand too."""

    def __init__(self, scene: Any, size: int, image_size: int) -> None:
        super().__init__(scene)
        self.size = size
        self.image_size = image_size
        self.tiles: list[Image.Image] = []

    def frame(self) -> np.ndarray:
        frame = super().frame()
        self.seen = real_robot.shrink_frame(frame, self.image_size)[None]
        return frame

    def tick(self) -> None:
        super().tick()
        picture = self.scene.picture(self.size)
        camera = self.scene.ours.camera
        self.tiles.append(film.labelled(picture, camera, self.seen, self.scene.is_lifted()))


def main(args: Args) -> None:
    real_robot.check_limits(args, LIMITS)
    (student,) = load_students((args.checkpoint,))
    check_can_play([student])
    out = film.prepare_film(args.out)

    image_size = student.policy.spec.image_size
    films = []
    lifts = 0
    for index in range(args.trials):
        lab = FilmedLab(set_scene(args.seed, index), args.size, image_size)
        lifts += play_trial(student.policy, lab, evaluate.EPISODE_STEPS)["lifted"]
        films.append(lab.tiles)

    name = evaluate.short_name(args.checkpoint)
    caption = [f"Simulation: {name} in robosuite, which it never saw in training."]
    film.save_film(film.all_sheets(films, caption, args.size), out)
    real_robot.tell(f"{out}: {lifts} of {args.trials} trials lift, in simulation")


if __name__ == "__main__":
    run_benchmark(main, Args, __doc__)
