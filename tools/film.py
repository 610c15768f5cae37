"""Film a policy for a talk: its trials replayed with the stock Panda, shadows and smooth edges.

    python tools/film.py --checkpoint student-cube --out videos/student.gif

The policy never sees this scene. What it does see is inset in each tile, pixel for pixel.
"""

import functools
import math
import sys
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tyro
from PIL import Image, ImageDraw, ImageFont
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from stock_scene import StockScene

import evaluate
from evaluate import CAMERA_NAMES, CONTROL_HZ, Camera, LiftEnv, Policy, Trial, require
from teacher_sac import set_simulator_state, simulator_state

LIMITS = {"trials": (1, 36), "size": (128, 1080), "seed": (0, 2**32), "workers": (1, 256)}
MAX_SHEET_PIXELS = 3840 * 2160
SUPERSAMPLING = 2  # a tile is rendered at this multiple of its size, and averaged down
LIGHTING = {
    "lightDirection": (0.9, -0.7, 2),
    "lightAmbientCoeff": 0.55,
    "lightDiffuseCoeff": 0.45,
    "lightSpecularCoeff": 0.0,
}
BACKDROP = (214, 221, 230)  # in place of white, against which the robot would vanish
INK = (30, 34, 40)
GAP = 4  # pixels, between tiles and round their contents
HOLD_FRAMES = CONTROL_HZ // 2  # the last frame stays this long before the film loops
MP4_COMMENT = "Simulation, filmed by viewdistill"


@dataclass
class Args:
    checkpoint: str = "student-cube"
    """a file, a run folder or a shipped name"""
    out: Path | None = None
    """a .gif or an .mp4; by default videos/NAME-film.gif"""
    trials: int = 4
    """one tile each"""
    size: int = 320
    """the side of a tile's picture, in pixels"""
    view: Literal["fixed", "random", "trained"] = "trained"
    """the front camera, as in evaluate.py"""
    camera: tuple[float, float, float] | None = None
    """or place it yourself: azimuth and elevation in degrees, and distance in metres"""
    seed: int = evaluate.TUNING_SEED
    """which trials; the first ones are filmed, whether they lift or not"""
    script: Path | None = None
    """your changed copy of a trainer, which is imported for the network that it defines"""
    workers: int = field(default_factory=lambda: min(evaluate.usable_cores(), 16))
    """worker processes"""


class Moment(NamedTuple):
    state: list[float]
    seen: np.ndarray  # (cameras, H, W, 3): the policy's input
    lifted: bool


class Take(NamedTuple):
    camera: Camera
    moments: list[Moment]


def play(policy: Policy, trial: Trial) -> Take:
    """The same trial that evaluate.py scores, until a second into its lift."""
    spec = policy.spec
    moments = []
    with LiftEnv(evaluate.trained_object(spec), spec.cams, spec.image_size) as env:
        for obs, reward in evaluate.trial_steps(env, policy, trial):
            moments.append(Moment(simulator_state(env), obs["images"], lifted=reward > 0))
            if env.lifted_steps == evaluate.FILMED_LIFT_STEPS:
                break
    return Take(env.camera, moments)


# ---- One tile ------------------------------------------------------------------------------------

open_scene = functools.cache(StockScene)


def render(task: str, camera: Camera, state: list[float], size: int) -> Image.Image:
    scene = open_scene(task)
    set_simulator_state(scene, state)
    side = SUPERSAMPLING * size
    pixels = scene.frame(replace(camera, aspect=1), side, side, **LIGHTING).copy()
    pixels[(pixels == 255).all(axis=2)] = BACKDROP
    return Image.fromarray(pixels).reduce(SUPERSAMPLING)


def font_for(size: int) -> Any:
    return ImageFont.load_default(max(size // 24, 10))


def line_height(size: int) -> int:
    return font_for(size).size + 2 * GAP


def tile(task: str, size: int, camera: Camera, moment: Moment) -> Image.Image:
    picture = render(task, camera, moment.state, size)
    return labelled(picture, camera, moment.seen, moment.lifted)


def labelled(picture: Image.Image, camera: Camera, seen: np.ndarray, lifted: bool) -> Image.Image:
    """The picture under its label. One input is inset, and several go in a row below."""
    size = picture.width
    cams, side, _, _ = seen.shape
    font = font_for(size)
    line = line_height(size)
    inset = cams == 1 and side <= size / 3
    row_width = cams * (side + GAP)
    height = line + size + (0 if inset else line + side)
    sheet = Image.new("RGB", (max(size, row_width), height), "white")
    sheet.paste(picture, (0, line))

    draw = ImageDraw.Draw(sheet)
    place = f"{camera.azimuth:.0f}° round, {camera.elevation:.0f}° up, {camera.distance:.2f} m"
    draw.text((GAP, GAP), place, INK, font)
    if lifted:
        draw.text((size - GAP, line + GAP), "lifted", INK, font, anchor="ra")

    for index, frame in enumerate(seen):
        left = GAP if inset else index * (side + GAP)
        top = height - side - (GAP if inset else 0)
        if inset:
            draw.rectangle((left - 1, top - line, left + side, top + side), "white")
        sheet.paste(Image.fromarray(frame), (left, top))
        name = "input" if cams == 1 else CAMERA_NAMES[index]
        draw.text((left + 1, top - line + GAP), name, INK, font)
    return sheet


# ---- The film ------------------------------------------------------------------------------------


def film_tiles(task: str, takes: list[Take], args: Args) -> list[list[Image.Image]]:
    cameras = [take.camera for take in takes for _ in take.moments]
    moments = [moment for take in takes for moment in take.moments]
    with evaluate.worker_pool(args.workers, evaluate.become_worker) as pool:
        rendered = pool.map(functools.partial(tile, task, args.size), cameras, moments)
        tiles = iter(tqdm(rendered, "frames", len(moments), leave=False, disable=None))
        return [[next(tiles) for _ in take.moments] for take in takes]


def grid_shape(count: int) -> tuple[int, int]:
    """Rows and columns, for a picture that is wider than it is tall."""
    rows = max(math.floor(math.sqrt(count / 1.5)), 1)
    return rows, math.ceil(count / rows)


def all_sheets(films: list[list[Image.Image]], caption: list[str], size: int) -> list[Image.Image]:
    steps = max(map(len, films)) + HOLD_FRAMES
    return [sheet_at(step, films, caption, size) for step in range(steps)]


def sheet_at(
    step: int, films: list[list[Image.Image]], caption: list[str], size: int
) -> Image.Image:
    """The tiles side by side. A trial that has ended holds its last frame."""
    rows, columns = grid_shape(len(films))
    width, height = np.add(films[0][0].size, GAP)
    font = font_for(size)
    line = line_height(size)
    sheet_width = max(columns * width - GAP, *(font.getlength(text) + 2 * GAP for text in caption))
    sheet_height = rows * height + len(caption) * line
    even_size = (2 * math.ceil(sheet_width / 2), 2 * math.ceil(sheet_height / 2))  # as H.264 needs
    sheet = Image.new("RGB", even_size, "white")
    for index, tiles in enumerate(films):
        row, column = divmod(index, columns)
        sheet.paste(tiles[min(step, len(tiles) - 1)], (column * width, row * height))
    for index, text in enumerate(caption):
        ImageDraw.Draw(sheet).text((GAP, rows * height + index * line + GAP), text, INK, font)
    return sheet


def save_gif(sheets: list[Image.Image], path: Path) -> None:
    """Every frame has one palette, so that what stands still does not flicker."""
    both_ends = Image.fromarray(np.concatenate([np.asarray(sheets[0]), np.asarray(sheets[-1])]))
    palette = both_ends.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=3)
    first, *rest = (sheet.quantize(palette=palette, dither=Image.Dither.NONE) for sheet in sheets)
    first.save(path, save_all=True, append_images=rest, duration=1000 // CONTROL_HZ, loop=0)


def save_mp4(sheets: list[Image.Image], path: Path) -> None:
    import imageio_ffmpeg

    writer = imageio_ffmpeg.write_frames(
        str(path.absolute()),
        sheets[0].size,
        fps=CONTROL_HZ,
        quality=8,
        macro_block_size=2,
        output_params=["-metadata", f"comment={MP4_COMMENT}"],
    )
    writer.send(None)
    for sheet in sheets:
        writer.send(sheet.tobytes())
    writer.close()


def save_film(sheets: list[Image.Image], path: Path) -> None:
    save = save_mp4 if path.suffix.lower() == ".mp4" else save_gif
    save(sheets, path)


def prepare_film(path: Path) -> Path:
    """A film may replace an earlier one, which an MP4's comment identifies."""
    path = evaluate.user_path(path)
    require(path.suffix.lower() in (".gif", ".mp4"), "--out must end in .gif or .mp4")
    if path.suffix.lower() == ".mp4":
        require(find_spec("imageio_ffmpeg"), "an MP4 needs `pip install '.[mp4]'`")
        if path.is_file() and MP4_COMMENT.encode() in path.read_bytes():
            return path
    return evaluate.prepare_output(path)


def main(args: Args) -> None:
    evaluate.check_limits(args, LIMITS)
    fits = args.trials * args.size**2 <= MAX_SHEET_PIXELS
    require(fits, "that film would be larger than 4K; lower --trials or --size")
    scoring = evaluate.Args(camera=args.camera, episodes=args.trials, seed=args.seed)
    evaluate.check_flags(scoring)
    evaluate.refuse_idle_flags(args, Args(), [("view", args.camera, "with --camera")])
    network = evaluate.import_network(args.script) if args.script else Policy
    policy = evaluate.load_policy(args.checkpoint, network)
    evaluate.trained_object(policy.spec)
    trials = evaluate.common_trials(
        [policy], scoring if args.camera else replace(scoring, view=args.view)
    )
    name = evaluate.short_name(args.checkpoint)
    out = prepare_film(args.out or Path("videos", f"{name}-film.gif"))

    takes = [play(policy, trial) for trial in trials]
    films = film_tiles(policy.spec.task, takes, args)
    caption = [
        f"{name} in simulation, {evaluate.describe_view(trials[0].view)}.",
        f"It sees only the plain {policy.spec.image_size}-pixel frames.",
    ]
    save_film(all_sheets(films, caption, args.size), out)
    lifts = sum(any(moment.lifted for moment in take.moments) for take in takes)
    evaluate.tell(f"{out}: {lifts} of {len(takes)} trials lift")


if __name__ == "__main__":
    evaluate.run_script(lambda: main(tyro.cli(Args, description=__doc__.splitlines()[0])))
