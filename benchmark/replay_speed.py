"""Time the replay buffer beside a plain copy of the frames, and beside Stable-Baselines3, cpprb and TorchRL.

Everything runs on one thread, and each figure is a median of that thread's CPU time, in milliseconds.
The peers come from the `peers` extra. They get channels-first frames, which torch handles fastest, and may
hand back floats. Each is tried in its plausible configurations, and its best time counts.
"""

import ctypes
import gc
import itertools
import json
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from measure import prepare_result, write_result
from viewdistill import replay

from evaluate import run_script

PAD, JITTER = 4, 0.3
ENVS, ACTION = 8, 5  # rows in one add, and floats in an action
CAMERAS, PIXELS, BATCH = 3, 84, 128  # the case that the peers are compared on
TURNS = 9


@dataclass
class Args:
    json: Path | None = None
    """write the results to this file"""
    capacity: int = 20_000
    """rows in the compared buffers; a peer that stores frames twice takes 2.5 GB"""
    seconds: float = 0.5
    """CPU time to spend on each figure of the comparison; the grid spends a fifth of it"""
    peers: bool = True
    """time the other libraries"""
    torchvision: bool = True
    """try torchvision's augmentation too; it imports only beside a matching build of torch"""
    grid: bool = True
    """time other batch, image and buffer sizes; the largest buffer takes 6.2 GB"""


def milliseconds(work: Callable[[], object], seconds: float) -> float:
    work()  # the first call pays for page faults and lazy imports
    times: list[float] = []
    deadline = time.thread_time() + seconds
    while len(times) < 5 or time.thread_time() < deadline:
        start = time.thread_time()
        work()
        times.append(time.thread_time() - start)
    return round(1e3 * statistics.median(times), 4)


def in_turns(works: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Times each in several short turns, so that a slow spell of the machine does not bend their ratios."""
    rounds = [
        {name: milliseconds(work, seconds / TURNS) for name, work in works.items()}
        for _ in range(TURNS)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in works}


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


# ---- Buffers ----


@dataclass
class Buffer:
    add: Callable[[], object]
    """stores ENVS rows"""
    sample: Callable[[], tuple[Any, Any]]
    """the images and next images of BATCH transitions"""


def full_buffer(
    capacity: int, cameras: int, pixels: int, augment: bool
) -> tuple[Any, Callable[[], None]]:
    """One of our buffers, and the function that filled it."""
    images = noise(ENVS, cameras, pixels, pixels, 3)
    pad, jitter = (PAD, JITTER) if augment else (0, 0)
    buffer = replay.ReplayBuffer(
        capacity, image_shape=images.shape[1:], fields={"action": ACTION}, pad=pad, jitter=jitter
    )
    action, reward = np.zeros((ENVS, ACTION), np.float32), np.zeros(ENVS, np.float32)
    add = partial(buffer.add, images, action=action, reward=reward, final=np.zeros(ENVS, bool))
    while len(buffer) < capacity:
        add()
    return buffer, add


def copy_only(buffer: replay.ReplayBuffer, batch: int) -> Callable[[], object]:
    """The floor: one memmove for each row, from the buffer's own memory into an array that already exists."""
    frames, rng = buffer.state_dict()["images"], np.random.default_rng(0)
    out = np.empty((2 * batch, *frames.shape[1:]), np.uint8)
    # In its default mode, take() would copy through a temporary.
    return lambda: frames.take(
        rng.integers(len(frames), size=len(out)), axis=0, out=out, mode="clip"
    )


def stable_baselines3(capacity: int, frames_once: bool) -> Buffer:
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import ReplayBuffer

    images, action, zeros = (
        noise(ENVS, CAMERAS * 3, PIXELS, PIXELS),
        np.zeros((ENVS, ACTION)),
        np.zeros(ENVS),
    )
    buffer = ReplayBuffer(
        capacity,
        Box(0, 255, images.shape[1:], np.uint8),
        Box(-1, 1, (ACTION,)),
        device="cpu",
        n_envs=ENVS,
        optimize_memory_usage=frames_once,
        handle_timeout_termination=False,
    )

    def sample() -> tuple[Any, Any]:
        batch = buffer.sample(BATCH)
        return batch.observations, batch.next_observations

    return Buffer(lambda: buffer.add(images, images, action, zeros, zeros, []), sample)


def cpprb(capacity: int, frames_once: bool) -> Buffer:
    from cpprb import ReplayBuffer

    images, action, zeros = (
        noise(ENVS, CAMERAS * 3, PIXELS, PIXELS),
        np.zeros((ENVS, ACTION)),
        np.zeros(ENVS),
    )
    frame = {"shape": images.shape[1:], "dtype": np.uint8}
    layout = {"obs": frame, "act": {"shape": ACTION}, "rew": {}, "done": {}}
    if frames_once:
        buffer = ReplayBuffer(capacity, layout, next_of="obs")
    else:
        buffer = ReplayBuffer(capacity, layout | {"next_obs": frame})

    def sample() -> tuple[Any, Any]:
        batch = buffer.sample(BATCH)
        return batch["obs"], batch["next_obs"]

    return Buffer(
        lambda: buffer.add(obs=images, next_obs=images, act=action, rew=zeros, done=zeros), sample
    )


def torchrl(capacity: int, frames_once: bool) -> Buffer:
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    images = torch.from_numpy(noise(ENVS, CAMERAS * 3, PIXELS, PIXELS))
    columns = {"obs": images, "action": torch.zeros(ENVS, ACTION), "reward": torch.zeros(ENVS)}
    rows = TensorDict(columns if frames_once else columns | {"next_obs": images}, [ENVS])
    buffer = ReplayBuffer(storage=LazyTensorStorage(capacity), batch_size=BATCH)

    def sample() -> tuple[Any, Any]:
        batch, info = buffer.sample(return_info=True)
        if frames_once:  # ignores episode ends, which can only flatter its time
            return batch["obs"], buffer[(info["index"] + ENVS) % capacity]["obs"]
        return batch["obs"], batch["next_obs"]

    return Buffer(lambda: buffer.extend(rows), sample)


# ---- The peers' augmentations: uint8 (N, 3, H, W) in, and each image gets its own draw ----

type Augmentation = Callable[[torch.Tensor], torch.Tensor]


def batched_torch(images: torch.Tensor) -> torch.Tensor:
    """Tuned by hand: it shifts while still uint8, and folds the three jitters into one map, as we do."""
    count, _, height, width = images.shape
    dy, dx = torch.randint(2 * PAD + 1, (2, count))
    windows = (
        torch.nn.functional.pad(images, [PAD] * 4, "replicate")
        .unfold(2, height, 1)
        .unfold(3, width, 1)
    )
    values = windows[torch.arange(count), :, dy, dx].flatten(2).float()
    b, c, s = torch.empty(3, count, 1, 1).uniform_(1 - JITTER, 1 + JITTER)
    grey = torch.add(0.299 * values[:, :1], values[:, 1:2], alpha=0.587).add_(
        values[:, 2:], alpha=0.114
    )
    mean = grey.mean(2, keepdim=True)
    offset = grey.mul_(b * c * (1 - s)).add_(b * (1 - c) * mean)
    return values.mul_(b * c * s).add_(offset).clamp_(0, 255).view(images.shape)


def kornia_augmentation() -> Augmentation:
    import kornia.augmentation as kornia

    batched = torch.nn.Sequential(
        kornia.RandomCrop((PIXELS, PIXELS), padding=PAD, padding_mode="replicate"),
        kornia.ColorJitter(JITTER, JITTER, JITTER, order=(0, 1, 2)),  # the order leaves out hue
    )
    return lambda images: batched(images / 255)


def torchvision_augmentation() -> Augmentation:
    from torchvision.transforms import v2

    # torchvision makes one draw for a whole batch, so it has to go image by image.
    one_image = v2.Compose(
        [
            v2.RandomCrop(PIXELS, padding=PAD, padding_mode="edge"),
            v2.ColorJitter(JITTER, JITTER, JITTER),
        ]
    )
    return lambda images: torch.stack([one_image(image) for image in images])


def augment_batch(
    pair: tuple[Any, Any], augmentation: Augmentation, chunk: int
) -> list[torch.Tensor]:
    """Small chunks keep the float intermediates in cache."""
    images = [torch.as_tensor(frames).reshape(-1, 3, PIXELS, PIXELS) for frames in pair]
    return [augmentation(part) for frames in images for part in frames.split(chunk)]


# ---- Measurements ----


def time_ours(args: Args) -> dict[str, float]:
    plain, add = full_buffer(args.capacity, CAMERAS, PIXELS, augment=False)
    augmented, add_with_jitter = full_buffer(args.capacity, CAMERAS, PIXELS, augment=True)
    adding = in_turns({"add": add, "add_with_jitter": add_with_jitter}, args.seconds)

    images = noise(
        2 * BATCH * CAMERAS, PIXELS, PIXELS, 3
    )  # as many as a batch of transitions holds
    reading: dict[str, Callable[[], object]] = {
        "sample": partial(plain.sample_transitions, BATCH),
        "sample_augmented": partial(augmented.sample_transitions, BATCH),
        "copy_only": copy_only(augmented, BATCH),
        "augment": partial(replay.augment, images, pad=PAD, jitter=JITTER, seed=0),
        "copy_array": partial(np.copyto, np.empty_like(images), images),
    }
    return adding | in_turns(reading, args.seconds)


def time_peers(args: Args) -> dict[str, Any]:
    pair = (noise(BATCH, CAMERAS * 3, PIXELS, PIXELS), noise(BATCH, CAMERAS * 3, PIXELS, PIXELS))
    options = {"torch": batched_torch, "kornia": kornia_augmentation()}
    if args.torchvision:
        options["torchvision"] = torchvision_augmentation()
    alone = {
        (name, chunk): milliseconds(
            partial(augment_batch, pair, options[name], chunk), args.seconds
        )
        for name, chunk in itertools.product(options, (16, 64, BATCH * CAMERAS))
    }
    best, best_chunk = min(alone, key=lambda key: alone[key])

    plain, add = full_buffer(args.capacity, CAMERAS, PIXELS, augment=False)
    augmented, _ = full_buffer(args.capacity, CAMERAS, PIXELS, augment=True)
    ours: dict[str, Callable[[], object]] = {
        "sample": partial(plain.sample_transitions, BATCH),
        "add": add,
        "sample_augmented": partial(augmented.sample_transitions, BATCH),
    }

    def time_beside_ours(buffer: Buffer) -> dict[str, float]:
        for _ in range(args.capacity // ENVS + 1):
            buffer.add()
        theirs = {
            "sample": buffer.sample,
            "add": buffer.add,
            "sample_augmented": lambda: augment_batch(buffer.sample(), options[best], best_chunk),
        }
        result = {}
        for key in theirs:
            times = in_turns({"theirs": theirs[key], "ours": ours[key]}, args.seconds)
            result[key] = times["theirs"]
            result[f"{key}_over_ours"] = round(times["theirs"] / times["ours"], 2)
        return result

    buffers = {}
    for make in (stable_baselines3, cpprb, torchrl):
        runs = []
        for frames_once in (True, False):
            runs.append(time_beside_ours(make(args.capacity, frames_once)))
            gc.collect()  # gigabytes hang on reference cycles
        buffers[make.__name__] = {key: min(run[key] for run in runs) for key in runs[0]}
    packages = ("stable-baselines3", "cpprb", "torchrl", *options)
    return {
        "versions": {name: version(name) for name in packages},
        "augmentation_alone": {
            name: min(t for (n, _), t in alone.items() if n == name) for name in options
        },
        "augmentation_used": f"{best}, {best_chunk} images at a time",
        "buffers": buffers,
    }


def time_grid(args: Args) -> list[dict[str, float]]:
    cases = [(5_000, cameras, pixels) for cameras in (1, 2, 3) for pixels in (64, 84, 128)]
    rows = []
    for capacity, cameras, pixels in [*cases, (50_000, 3, 84), (500_000, 1, 64)]:
        buffer, _ = full_buffer(capacity, cameras, pixels, augment=True)
        for batch in (32, 128, 1024):
            ours = milliseconds(partial(buffer.sample_transitions, batch), args.seconds / 5)
            copy = milliseconds(copy_only(buffer, batch), args.seconds / 5)
            case = {"capacity": capacity, "cameras": cameras, "pixels": pixels, "batch": batch}
            rows.append(
                case | {"sample_augmented": ours, "copy_only": copy, "ratio": round(ours / copy, 2)}
            )
            print(*(f"{key} {value:<7}" for key, value in rows[-1].items()))
    return rows


def main(args: Args) -> None:
    prepare_result(args.json)
    torch.set_num_threads(1)
    if platform.libc_ver()[0] == "glibc":
        # Our buffer reuses the memory of dropped batches. Let malloc do the same for the peers.
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)

    ours = time_ours(args)
    ratios = {
        "augmented_over_copy": ours["sample_augmented"] / ours["copy_only"],
        "augment_over_copy_array": ours["augment"] / ours["copy_array"],
    }
    result: dict[str, Any] = {
        "instruction_set": replay.instruction_set,
        "versions": {"python": platform.python_version(), "numpy": np.__version__},
        "settings": {key: value for key, value in asdict(args).items() if key != "json"},
        "unit": "ms",
        "viewdistill": ours,
    }
    if args.peers:
        result["peers"] = time_peers(args)
        for key in ("sample_augmented", "sample", "add"):
            speedups = [times[f"{key}_over_ours"] for times in result["peers"]["buffers"].values()]
            ratios[f"{key}_speedup_over_fastest_peer"] = min(speedups)
    result["ratios"] = {key: round(ratio, 2) for key, ratio in ratios.items()}
    print(json.dumps(result, indent=2))
    if args.grid:
        result["grid"] = time_grid(args)
    write_result(result, args.json)


if __name__ == "__main__":
    run_script(lambda: main(tyro.cli(Args, description=__doc__)))
