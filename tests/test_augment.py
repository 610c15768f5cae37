"""`viewdistill.replay.augment` against the NumPy model."""

import os
import subprocess
import sys

import augment_model as model
import numpy as np
import pytest
from viewdistill.replay import augment


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def error_against_model(images, pad, jitter, seed):
    expected = model.augment(images, model.splitmix64(seed), pad, jitter)
    return augment(images, pad=pad, jitter=jitter, seed=seed) - expected


@pytest.mark.parametrize("jitter", [0, 0.1, 0.4, 1])
def test_matches_the_model_at_any_size(jitter):
    rng = np.random.default_rng(1)
    # One row of 1 to 200 pixels ends at every place in a block; 150x150 overflows a 16-bit sum of bytes.
    sizes = [(1, width) for width in range(1, 200)] + [(84, 84), (83, 84), (150, 150), (9, 1)]
    for seed, size in enumerate(sizes + rng.integers(1, 40, (40, 2)).tolist()):
        error = error_against_model(
            noise(2, *size, 3, seed=seed), int(rng.integers(0, 7)), jitter, seed
        )
        assert np.abs(error).max() <= (model.TOLERANCE if jitter else 0), size


def test_extreme_colours_do_not_overflow_at_the_largest_jitter():
    corners = 255 * np.indices((2, 2, 2), dtype=np.uint8).reshape(3, 8).T
    for background in (0, 255):
        images = np.full((1500, 1, 72, 3), background, np.uint8)
        images[:, 0, :8] = corners
        assert np.abs(error_against_model(images, 0, 1.0, background)).max() <= model.TOLERANCE


def test_the_mean_of_a_large_white_image_does_not_overflow():
    images = np.full((8, 200, 200, 3), 255, np.uint8)
    assert np.abs(error_against_model(images, 0, 0.5, 0)).max() <= model.TOLERANCE


def test_rounding_has_no_bias():
    assert abs(error_against_model(noise(200, 16, 16, 3), 0, 0.3, 0).mean()) < 0.1


@pytest.mark.parametrize("jitter", [0, 1e-9])
def test_nothing_to_do_gives_an_exact_copy(jitter):
    images = noise(3, 20, 30, 3)
    result = augment(images, pad=0, jitter=jitter, seed=0)
    assert np.array_equal(result, images)
    assert not np.shares_memory(result, images)


def test_every_shift_is_equally_likely():
    images = np.zeros((8100, 9, 9, 3), np.uint8)
    images[:, 4, 4] = 255
    counts = (augment(images, pad=4, jitter=0, seed=0)[..., 0] == 255).sum(axis=0)
    assert counts.min() > 60 and counts.max() < 140  # 100 expected, standard deviation 10


def test_bright_pixels_saturate_and_do_not_wrap():
    result = augment(np.full((500, 12, 12, 3), 250, np.uint8), pad=0, jitter=0.2, seed=0)
    random = model.splitmix64(0)
    brightness = np.array([model.draw(random, 0, 0.2)[1][0] for _ in result])
    assert brightness.max() > 1.19
    assert (result[brightness > 1.025] == 255).all()
    assert 199 <= result.min() <= 202


def test_strided_views_are_read_correctly():
    rgba = noise(4, 20, 20, 4)
    for view in (rgba[..., :3], rgba[::-2, ::-1, :, 2::-1], rgba[..., 1:].transpose(0, 2, 1, 3)):
        assert np.abs(error_against_model(view, 3, 0.3, 5)).max() <= model.TOLERANCE


def test_read_only_images_give_a_result_that_can_be_changed():
    images = noise(2, 8, 8, 3)
    images.flags.writeable = False
    augment(images, pad=0, jitter=0, seed=0)[:] = 0
    assert np.array_equal(augment(images, pad=0, jitter=0, seed=0), noise(2, 8, 8, 3))


def test_torch_tensors_are_read_correctly():
    torch = pytest.importorskip("torch")
    channels_last = torch.from_numpy(noise(2, 3, 8, 9)).permute(0, 2, 3, 1)
    expected = augment(channels_last.numpy().copy(), pad=2, jitter=0.3, seed=0)
    assert np.array_equal(augment(channels_last, pad=2, jitter=0.3, seed=0), expected)


def test_no_images_give_no_images():
    assert augment(noise(0, 8, 8, 3), pad=4, jitter=0.3, seed=0).shape == (0, 8, 8, 3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"images": np.ones((1, 8, 8, 3), np.float32)}, TypeError, "images.*uint8.*float32"),
        ({"images": noise(1, 8, 8, 4)}, ValueError, r"images.*\(1, 8, 8, 4\)"),
        ({"images": noise(8, 8, 3)}, ValueError, r"images.*\(8, 8, 3\)"),
        ({"images": noise(1, 0, 8, 3)}, ValueError, "height"),
        ({"images": np.broadcast_to(np.uint8(0), (10**13, 8, 8, 3))}, MemoryError, "images needs"),
        ({"pad": -1}, ValueError, "pad"),
        ({"pad": 2**62}, ValueError, "pad"),
        ({"jitter": 1.5}, ValueError, "jitter"),
        ({"jitter": float("nan")}, ValueError, "jitter"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        augment(**{"images": noise(1, 8, 8, 3), "pad": 1, "jitter": 0.1, "seed": 0} | change)


def run_with_instruction_set(name):
    # The widths end a run at every place in a step, and start the images at every alignment.
    code = """
import hashlib
import numpy as np
from viewdistill import replay
digest = hashlib.sha256()
for height, width in [(37, 41), (84, 84), *((1, width) for width in range(1, 200))]:
    images = np.random.default_rng(0).integers(0, 256, (32, height, width, 3), dtype=np.uint8)
    digest.update(replay.augment(images, pad=4, jitter=1, seed=width))
print(replay.instruction_set, digest.hexdigest())
"""
    env = os.environ | {"VIEWDISTILL_ISA": name}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_every_instruction_set_gives_the_same_bytes(name):
    used, digest = run_with_instruction_set(name).stdout.split()
    assert used in (name, "avx2", "baseline")
    assert run_with_instruction_set("baseline").stdout.split() == ["baseline", digest]


def test_an_unknown_instruction_set_is_refused():
    assert "VIEWDISTILL_ISA must be" in run_with_instruction_set("avx3").stderr
