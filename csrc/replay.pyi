"""A replay buffer for uint8 images that augments them as it samples."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

instruction_set: Literal["avx512", "avx2", "baseline"]
"""The kernel in use: the best that the CPU has, or less if VIEWDISTILL_ISA names less at import."""

def augment(images: NDArray[np.uint8], *, pad: int, jitter: float, seed: int) -> NDArray[np.uint8]:
    """Return a shifted and colour-jittered copy of uint8 (N, H, W, 3) images, each with its own draw.

    An image moves by up to `pad` pixels along each axis, with edge padding. Its brightness, contrast and
    saturation are scaled by factors within 1 ± `jitter` (0 to 1). `seed` is from 0 to 2**64 - 1.
    """

class ReplayBuffer:
    """A ring of rows. A row is an observation, its float fields, and the reward that its action earned.

    Threads may share a buffer. A forked child gets a copy of the rows, and a random stream of its own.
    Pickling and copying raise TypeError: use `state_dict`.
    """

    def __init__(
        self,
        capacity: int,
        *,
        image_shape: Sequence[int],
        fields: Mapping[str, int] = ...,
        n_step: int = 1,
        gamma: float = 0.99,
        pad: int = 0,
        jitter: float = 0.0,
        seed: int = 0,
        threads: int = 1,
    ) -> None:
        """Make room for `capacity` rows, or raise MemoryError if the machine cannot hold them.

        `image_shape` is (cameras, H, W, 3), and `fields` maps names to widths, such as {"action": 5}.
        `pad` and `jitter` are as in `augment`. `threads` changes how fast a batch comes, never what it holds.
        """

    def add(
        self,
        images: NDArray[np.uint8],
        *,
        reward: ArrayLike | None = None,
        final: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
        **fields: ArrayLike,
    ) -> None:
        """Store one row for each of N envs, over the oldest rows once the buffer is full.

        images: uint8 (N, cameras, H, W, 3).
        fields: each float (N, width), stored as float32.
        reward: (N,). Without it, the rows are standalone frames that belong to no transition.
        final: bool (N,), the last observation of an episode. Transitions end there and bootstrap from it.
        terminal: bool (N,), a final row with no future. Transitions that end there have discount 0.

        Row i follows row i of the previous call. A change of N, or no reward, cuts all open episodes short.
        A field or reward that is NaN or infinite as float32 raises ValueError, and nothing is stored.
        The reward of a final row is ignored, whatever it is.
        """

    def sample(self, batch_size: int, *, consecutive: int = 1) -> dict[str, NDArray[Any]]:
        """Draw B rows uniformly, with replacement.

        "images" is uint8 (B, cameras, H, W, 3), augmented, and each field is float32 (B, width).

        With `consecutive` = k, rows 0, k, 2k, ... of the batch are drawn, and each is followed by the rows that
        were stored right after it. The oldest row follows the newest, and the last run is cut to fit B.
        """

    def sample_transitions(self, batch_size: int) -> dict[str, NDArray[Any]]:
        """Draw B transitions uniformly, with replacement, from the rows that have a successor.

        Holds what `sample` gives; the same with the prefix "next_" for the row k steps later; "reward",
        float32 (B,), the discounted sum of those k rewards; and "discount", float32 (B,), gamma ** k or 0.
        k is `n_step`, or less where the episode ends or has not been played further.
        """

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Return the stored rows and the random state, as arrays that `torch.from_numpy` takes.

        "images" is a view of the buffer's memory, so writing to it changes the buffer. The rest are copies.
        Later calls never change a state: before overwriting frames that a state holds, the buffer copies them all.
        """

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state of a buffer of the same capacity, image shape and fields.

        Values are arrays or CPU tensors. A bad state raises and changes nothing. Episodes that were open at
        the save are not continued.
        """

    def __len__(self) -> int:
        """The number of rows stored."""

    @property
    def nbytes(self) -> int:
        """Bytes of memory that the buffer takes when full."""
