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
from measure import write_result
from viewdistill import replay

PAD, JITTER = 4, 0.3
ENVS, ACTION = 8, 5  # rows in one add, and floats in an action
CAMERAS, PIXELS, BATCH = 3, 84, 128  # the case that the peers are compared on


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


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


# ---- Buffers ----


@dataclass
class Buffer:
    add: Callable[[], object]
    """stores ENVS rows"""
    sample: Callable[[], tuple[Any, Any]]
    """the images and next images of BATCH transitions"""


def full_buffer(capacity: int, cameras: int, pixels: int, augment: bool) -> tuple[Any, Callable[[], None]]:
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
    return lambda: frames.take(rng.integers(len(frames), size=len(out)), axis=0, out=out, mode="clip")


def stable_baselines3(capacity: int, frames_once: bool) -> Buffer:
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import ReplayBuffer

    images, action, zeros = noise(ENVS, CAMERAS * 3, PIXELS, PIXELS), np.zeros((ENVS, ACTION)), np.zeros(ENVS)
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

    images, action, zeros = noise(ENVS, CAMERAS * 3, PIXELS, PIXELS), np.zeros((ENVS, ACTION)), np.zeros(ENVS)
    frame = {"shape": images.shape[1:], "dtype": np.uint8}
    layout = {"obs": frame, "act": {"shape": ACTION}, "rew": {}, "done": {}}
    if frames_once:
        buffer = ReplayBuffer(capacity, layout, next_of="obs")
    else:
        buffer = ReplayBuffer(capacity, layout | {"next_obs": frame})

    def sample() -> tuple[Any, Any]:
        batch = buffer.sample(BATCH)
        return batch["obs"], batch["next_obs"]

    return Buffer(lambda: buffer.add(obs=images, next_obs=images, act=action, rew=zeros, done=zeros), sample)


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

Augmentation = Callable[[torch.Tensor], torch.Tensor]


def batched_torch(images: torch.Tensor) -> torch.Tensor:
    """Tuned by hand: it shifts while still uint8, and folds the three jitters into one map, as we do."""
    count, _, height, width = images.shape
    dy, dx = torch.randint(2 * PAD + 1, (2, count))
    windows = torch.nn.functional.pad(images, [PAD] * 4, "replicate").unfold(2, height, 1).unfold(3, width, 1)
    values = windows[torch.arange(count), :, dy, dx].flatten(2).float()
    b, c, s = torch.empty(3, count, 1, 1).uniform_(1 - JITTER, 1 + JITTER)
    grey = torch.add(0.299 * values[:, :1], values[:, 1:2], alpha=0.587).add_(values[:, 2:], alpha=0.114)
    mean = grey.mean(2, keepdim=True)
    offset = grey.mul_(b * c * (1 - s)).add_(b * (1 - c) * mean)
    return values.mul_(b * c * s).add_(offset).clamp_(0, 255).view(images.shape)


def augmentations() -> dict[str, Augmentation]:
    import kornia.augmentation as kornia
    from torchvision.transforms import v2

    # torchvision makes one draw for a whole batch, so it has to go image by image.
    one_image = v2.Compose(
        [v2.RandomCrop(PIXELS, padding=PAD, padding_mode="edge"), v2.ColorJitter(JITTER, JITTER, JITTER)]
    )
    batched_kornia = torch.nn.Sequential(
        kornia.RandomCrop((PIXELS, PIXELS), padding=PAD, padding_mode="replicate"),
        kornia.ColorJitter(JITTER, JITTER, JITTER, order=(0, 1, 2)),  # the order leaves out hue
    )
    return {
        "torch": batched_torch,
        "torchvision": lambda images: torch.stack([one_image(image) for image in images]),
        "kornia": lambda images: batched_kornia(images / 255),
    }


def augment_batch(pair: tuple[Any, Any], augmentation: Augmentation, chunk: int) -> list[torch.Tensor]:
    """Small chunks keep the float intermediates in cache."""
    images = [torch.as_tensor(frames).reshape(-1, 3, PIXELS, PIXELS) for frames in pair]
    return [augmentation(part) for frames in images for part in frames.split(chunk)]


# ---- Measurements ----


def time_ours(args: Args) -> dict[str, float]:
    timed = partial(milliseconds, seconds=args.seconds)
    buffer, add = full_buffer(args.capacity, CAMERAS, PIXELS, augment=False)
    result = {"sample": timed(partial(buffer.sample_transitions, BATCH)), "add": timed(add)}
    buffer, add = full_buffer(args.capacity, CAMERAS, PIXELS, augment=True)
    return result | {
        "sample_augmented": timed(partial(buffer.sample_transitions, BATCH)),
        "add_with_jitter": timed(add),  # also takes each frame's mean
        "copy_only": timed(copy_only(buffer, BATCH)),
    }


def time_peers(args: Args) -> dict[str, Any]:
    timed = partial(milliseconds, seconds=args.seconds)
    pair = (noise(BATCH, CAMERAS * 3, PIXELS, PIXELS), noise(BATCH, CAMERAS * 3, PIXELS, PIXELS))
    options = augmentations()
    alone = {
        (name, chunk): timed(partial(augment_batch, pair, options[name], chunk))
        for name, chunk in itertools.product(options, (16, 64, BATCH * CAMERAS))
    }
    best, best_chunk = min(alone, key=lambda key: alone[key])

    def time_buffer(buffer: Buffer) -> dict[str, float]:
        for _ in range(args.capacity // ENVS + 1):
            buffer.add()
        return {
            "sample": timed(buffer.sample),
            "add": timed(buffer.add),
            "sample_augmented": timed(lambda: augment_batch(buffer.sample(), options[best], best_chunk)),
        }

    buffers = {}
    for make in (stable_baselines3, cpprb, torchrl):
        runs = []
        for frames_once in (True, False):
            runs.append(time_buffer(make(args.capacity, frames_once)))
            gc.collect()  # gigabytes hang on reference cycles
        buffers[make.__name__] = {key: min(run[key] for run in runs) for key in runs[0]}
    packages = ("stable-baselines3", "cpprb", "torchrl", "torchvision", "kornia")
    return {
        "versions": {name: version(name) for name in packages},
        "augmentation_alone": {name: min(t for (n, _), t in alone.items() if n == name) for name in options},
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
            rows.append(case | {"sample_augmented": ours, "copy_only": copy, "ratio": round(ours / copy, 2)})
            print(*(f"{key} {value:<7}" for key, value in rows[-1].items()))
    return rows


def main(args: Args) -> None:
    torch.set_num_threads(1)
    if platform.libc_ver()[0] == "glibc":
        # Our buffer reuses the memory of dropped batches. Let malloc do the same for the peers.
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)

    ours = time_ours(args)
    ratios = {"augmented_over_copy": ours["sample_augmented"] / ours["copy_only"]}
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
            fastest = min(times[key] for times in result["peers"]["buffers"].values())
            ratios[f"{key}_speedup_over_fastest_peer"] = fastest / ours[key]
    result["ratios"] = {key: round(ratio, 2) for key, ratio in ratios.items()}
    print(json.dumps(result, indent=2))
    if args.grid:
        result["grid"] = time_grid(args)
    write_result(result, args.json)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
