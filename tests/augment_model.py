"""The augmentation in plain float NumPy, one step at a time: what the C++ kernel is checked against."""

import numpy as np

LUMA = np.array([0.299, 0.587, 0.114])

# Half a grey level is lost to rounding, and the rest to the kernel's 16-bit fixed point.
TOLERANCE = 1.0


def splitmix64(seed):
    while True:
        seed = (seed + 0x9E3779B97F4A7C15) % 2**64
        z = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def draw(random, pad, jitter):
    """One image's (dy, dx) and (brightness, contrast, saturation), from a `splitmix64` stream."""
    offset = [next(random) % (2 * pad + 1) - pad if pad else 0 for _ in range(2)]
    factors = [1 + jitter * (2 * next(random) / 2**64 - 1) if jitter else 1 for _ in range(3)]
    return offset, factors


def shift(image, dy, dx):
    pad = max(abs(dy), abs(dx))
    padded = np.pad(image, [(pad, pad), (pad, pad), (0, 0)], mode="edge")
    return padded[pad + dy :, pad + dx :][: image.shape[0], : image.shape[1]]


def recolour(image, brightness, contrast, saturation):
    image = image * float(brightness)
    mean = (image @ LUMA).mean()
    image = mean + contrast * (image - mean)
    grey = (image @ LUMA)[..., None]
    return np.clip(grey + saturation * (image - grey), 0, 255)


def augment(images, random, pad, jitter):
    draws = [draw(random, pad, jitter) for _ in images]
    pairs = zip(images, draws, strict=True)
    return np.stack(
        [shift(recolour(image, *factors), *offset) for image, (offset, factors) in pairs]
    )
