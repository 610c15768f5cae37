"""`viewdistill.replay.ReplayBuffer` against a list-based model, and the known mistakes of replay buffers."""

import copy
import gc
import hashlib
import math
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import augment_model
import numpy as np
import pytest
from viewdistill.replay import ReplayBuffer

SHAPE = (2, 5, 6, 3)


def make(capacity=64, **options):
    return ReplayBuffer(capacity, **{"image_shape": SHAPE, "fields": {"id": 1}} | options)


def add(buffer, ids, **options):
    """Adds flat frames that show their id, which is also stored as a field."""
    ids = np.atleast_1d(ids)
    images = np.broadcast_to(
        (ids % 256).astype(np.uint8).reshape(-1, 1, 1, 1, 1), (len(ids), *SHAPE)
    )
    buffer.add(images, id=ids[:, None].astype(np.float32), **options)


def play(buffer, ids, rewards=None, end="final"):
    """Adds one env's episode, whose last row is marked `end`, or left open if that is None."""
    for i, row in enumerate(ids):
        flags = {end: [i == len(ids) - 1]} if end else {}
        add(buffer, row, reward=[rewards[i] if rewards else 0], **flags)


def ids_of(batch, prefix=""):
    ids = batch[prefix + "id"][:, 0].astype(int)
    assert (batch[prefix + "images"].reshape(len(ids), -1) == ids[:, None] % 256).all()
    return ids.tolist()


def transitions(buffer, draws=2000):
    """Every distinct (id, next id, return, discount) that comes up."""
    batch = buffer.sample_transitions(draws)
    columns = (
        ids_of(batch),
        ids_of(batch, "next_"),
        batch["reward"].tolist(),
        batch["discount"].tolist(),
    )
    return set(zip(*columns, strict=True))


def pairs(buffer):
    return {transition[:2] for transition in transitions(buffer)}


def same(first, second):
    return first.keys() == second.keys() and all(
        np.array_equal(first[key], second[key]) for key in first
    )


def copied(state):
    return {key: array.copy() for key, array in state.items()}


def noisy(**options):
    """An augmenting buffer that has wrapped around, and the 50 frames that were added to it."""
    frames = np.random.default_rng(0).integers(0, 256, (50, 2, 12, 14, 3), dtype=np.uint8)
    frames //= (
        np.arange(100, dtype=np.uint8).reshape(50, 2, 1, 1, 1) % 7 + 1
    )  # so that their means differ
    buffer = make(32, image_shape=frames.shape[1:], n_step=3, pad=3, jitter=0.4, **options)
    for ids in np.arange(50).reshape(25, 2):
        buffer.add(frames[ids], id=ids[:, None] * 1.0, reward=ids, final=ids % 11 == 0)
    return buffer, frames


# ---- Episodes ----


class Model:
    """Keeps whole episodes for ever, as lists of (id, reward, terminal). Ids count the rows added."""

    def __init__(self, capacity, n_step, gamma):
        self.capacity, self.n_step, self.gamma = capacity, n_step, gamma
        self.episodes, self.playing, self.count = [], [], 0

    def add(self, reward, final, terminal):
        if len(reward) != len(self.playing):
            self.playing = [None] * len(reward)
        for env in range(len(reward)):
            if self.playing[env] is None:
                self.playing[env] = []
                self.episodes.append(self.playing[env])
            self.playing[env].append((self.count, reward[env], terminal[env]))
            self.count += 1
            if final[env] or terminal[env]:
                self.playing[env] = None

    def stored(self):
        return set(range(self.count)[-self.capacity :])

    def transitions(self):
        found = set()
        for episode in self.episodes:
            for start in range(len(episode) - 1):
                *steps, (last, _, terminal) = episode[start : start + self.n_step + 1]
                total = sum(self.gamma**k * reward for k, (_, reward, _) in enumerate(steps))
                if steps[0][0] in self.stored():
                    found.add(
                        (steps[0][0], last, total, 0 if terminal else self.gamma ** len(steps))
                    )
        return found


@pytest.mark.parametrize("seed", range(30))
def test_random_histories_match_the_model(seed):
    rng = np.random.default_rng(seed)
    capacity, n_step, envs = int(rng.integers(1, 25)), int(rng.integers(1, 5)), 1
    buffer, model = (
        make(capacity, n_step=n_step, gamma=0.5, seed=seed),
        Model(capacity, n_step, 0.5),
    )
    for _ in range(50):
        if rng.random() < 0.15:
            envs = int(rng.integers(1, min(capacity, 5) + 1))
        ids, reward = model.count + np.arange(envs), rng.integers(-8, 9, envs)
        final, terminal = rng.random((2, envs)) < 0.1
        if rng.random() < 0.05:
            add(buffer, ids)
            final[:], terminal[:] = True, False
            model.playing = []
        else:
            add(buffer, ids, reward=reward, final=final, terminal=terminal)
        model.add(reward, final, terminal)

        if rng.random() < 0.05:
            state, buffer = buffer.state_dict(), make(capacity, n_step=n_step, gamma=0.5)
            buffer.load_state_dict(state)
            model.playing = []

        assert len(buffer) == len(model.stored())
        assert set(ids_of(buffer.sample(500))) == model.stored()
        if expected := model.transitions():
            assert transitions(buffer, 500) == expected
        else:
            with pytest.raises(ValueError, match="no transition"):
                buffer.sample_transitions(1)


@pytest.mark.parametrize(("end", "discount"), [("final", 0.5), (None, 0.5), ("terminal", 0)])
def test_only_a_terminal_row_stops_the_bootstrap(end, discount):
    buffer = make(gamma=0.5)
    play(buffer, [1, 2, 3], [1, 2, float("nan") if end else 4], end)
    assert transitions(buffer) == {(1, 2, 1, 0.5), (2, 3, 2, discount)}


def test_no_transition_joins_two_episodes():
    buffer = make()
    play(buffer, [10, 11, 12])
    play(buffer, [200, 201])
    assert len(buffer) == 5
    assert pairs(buffer) == {(10, 11), (11, 12), (200, 201)}


def test_no_sample_crosses_the_write_head_or_shows_an_overwritten_frame():
    buffer = make(8, n_step=3)
    play(buffer, range(21), end=None)
    assert {row[:2] for row in transitions(buffer, 10_000)} == {
        (i, min(i + 3, 20)) for i in range(13, 20)
    }


def test_n_step_returns_stop_at_the_end_of_the_episode():
    buffer = make(n_step=3, gamma=0.5)
    play(buffer, [0, 1, 2, 3], [1, 2, 4, 50])
    play(buffer, [4, 5], [100, 50])
    assert transitions(buffer) == {
        (0, 3, 3, 0.125),
        (1, 3, 4, 0.25),
        (2, 3, 4, 0.5),
        (4, 5, 100, 0.5),
    }


def test_very_short_and_very_long_episodes():
    buffer = make(4)
    play(buffer, [1])
    play(buffer, [2, 3])
    assert pairs(buffer) == {(2, 3)}
    play(buffer, range(10, 30))
    assert pairs(buffer) == {(26, 27), (27, 28), (28, 29)}


def test_a_change_in_the_number_of_envs_cuts_open_episodes():
    buffer = make()
    for ids in ([1, 2], [3, 4], [5], [6], [], [7], [8, 9]):
        add(buffer, ids, reward=np.zeros(len(ids)))
    assert pairs(buffer) == {(1, 3), (2, 4), (5, 6), (6, 7)}


def test_a_standalone_frame_belongs_to_no_transition():
    buffer = make()
    play(buffer, [1, 2], end=None)
    add(buffer, 3)
    play(buffer, [4, 5])
    assert pairs(buffer) == {(1, 2), (4, 5)}


@pytest.mark.parametrize("method", ["sample", "sample_transitions"])
def test_an_empty_buffer_cannot_be_sampled(method):
    with pytest.raises(ValueError, match="empty"):
        getattr(make(), method)(1)


@pytest.mark.parametrize(("method", "choices"), [("sample", 10), ("sample_transitions", 8)])
def test_sampling_is_uniform(method, choices):
    buffer = make(10)
    play(buffer, range(7))
    play(buffer, range(7, 14))
    _, counts = np.unique(ids_of(getattr(buffer, method)(1000 * choices)), return_counts=True)
    assert len(counts) == choices
    assert np.abs(counts - 1000).max() < 130  # the standard deviation is 30


@pytest.mark.parametrize("added", [1, 7, 10, 14])
@pytest.mark.parametrize(("batch_size", "consecutive"), [(12, 3), (13, 4), (5, 2**62), (60, 25)])
def test_consecutive_rows_follow_a_drawn_one_in_the_order_of_storage(
    added, batch_size, consecutive
):
    buffer, twin = make(10), make(10)
    for row in range(added):
        add(buffer, row)
        add(twin, row)
    stored = list(range(added))[-10:]
    starts = ids_of(twin.sample(math.ceil(batch_size / consecutive)))
    expected = []
    for i in range(batch_size):
        run, offset = divmod(i, consecutive)
        expected.append(stored[(stored.index(starts[run]) + offset) % len(stored)])
    assert ids_of(buffer.sample(batch_size, consecutive=consecutive)) == expected


def test_consecutive_sampling_is_uniform():
    buffer = make(10)
    play(buffer, range(14))
    ids, counts = np.unique(ids_of(buffer.sample(10_000, consecutive=4)), return_counts=True)
    assert ids.tolist() == list(range(4, 14))
    assert np.abs(counts - 1000).max() < 130


def test_each_consecutive_row_gets_its_own_draw_of_the_augmentation():
    buffer, frames = noisy(seed=7)
    batch, random = buffer.sample(20, consecutive=3), augment_model.splitmix64(7)
    for i in range(20):
        if i % 3 == 0:
            next(random)  # this draw chose the run
        expected = augment_model.augment(frames[int(batch["id"][i, 0])], random, 3, 0.4)
        assert np.abs(batch["images"][i] - expected).max() <= augment_model.TOLERANCE


# ---- Batches ----


def test_keys_shapes_and_dtypes():
    buffer = make(fields={"joints": 7, "action": 5})
    joints, action = (
        np.arange(14, dtype=np.float32).reshape(2, 1, 7),
        -np.arange(10.0).reshape(2, 1, 5),
    )
    for i in range(2):
        buffer.add(np.zeros((1, *SHAPE), np.uint8), reward=[1], joints=joints[i], action=action[i])
    assert buffer.sample(3).keys() == {"images", "joints", "action"}
    batch = buffer.sample_transitions(3)
    for i, prefix in enumerate(["", "next_"]):
        images = batch.pop(prefix + "images")
        assert (images.shape, images.dtype) == ((3, *SHAPE), np.uint8)
        assert np.array_equal(batch[prefix + "joints"], joints[i].repeat(3, axis=0))
        assert np.array_equal(batch[prefix + "action"], action[i].repeat(3, axis=0))
    assert batch["reward"].shape == batch["discount"].shape == (3,)
    assert len(batch) == 6 and all(array.dtype == np.float32 for array in batch.values())


def test_every_image_gets_its_own_draw_of_the_augmentation():
    buffer, frames = noisy(seed=7)
    batch, random = buffer.sample_transitions(40), augment_model.splitmix64(7)
    for i in range(40):
        next(random)  # this draw chose the row
        for prefix in ("", "next_"):
            expected = augment_model.augment(
                frames[int(batch[prefix + "id"][i, 0])], random, 3, 0.4
            )
            assert np.abs(batch[prefix + "images"][i] - expected).max() <= augment_model.TOLERANCE


def test_without_augmentation_every_camera_comes_back_unchanged():
    frames = np.random.default_rng(0).integers(0, 256, (8, *SHAPE), dtype=np.uint8)
    buffer = make()
    buffer.add(frames, id=np.arange(8.0)[:, None])
    batch = buffer.sample(50)
    assert np.array_equal(batch["images"], frames[batch["id"][:, 0].astype(int)])


def test_one_frame_gets_many_shifts_and_others_on_the_next_call():
    frame = np.zeros((1, 1, 16, 16, 3), np.uint8)
    frame[0, 0, 8, 8] = 255
    buffer = ReplayBuffer(4, image_shape=frame.shape[1:], pad=4)
    buffer.add(frame)
    first, second = (buffer.sample(256)["images"].reshape(256, -1).argmax(axis=1) for _ in range(2))
    assert len(set(first)) > 65  # of 81
    assert (first != second).mean() > 0.9


def test_a_batch_is_never_changed_by_later_samples():
    buffer, _ = noisy()
    batch = buffer.sample_transitions(16)
    kept = {key: array[4:] for key, array in batch.items()}  # a view alone must keep the memory
    copies = copied(kept)
    del batch
    for _ in range(20):
        buffer.sample_transitions(16)
    del buffer
    assert same(kept, copies)


def test_changing_a_batch_or_an_input_leaves_the_buffer_alone():
    buffer, frames = noisy()
    before = copied(buffer.state_dict())
    frames[:] = 0
    for array in [*buffer.sample(8).values(), *buffer.sample_transitions(8).values()]:
        array[:] = 0
    after = buffer.state_dict()
    del before["random_state"], after["random_state"]
    assert same(after, before)


def test_a_seed_gives_the_batches_and_the_state_that_it_gave_in_the_first_release():
    random = augment_model.splitmix64(0)
    frames = np.array([next(random) % 256 for _ in range(12 * 2 * 21 * 23 * 3)], np.uint8).reshape(
        12, 2, 21, 23, 3
    )
    buffer = make(10, image_shape=frames.shape[1:], n_step=2, pad=4, jitter=1.0, seed=3)
    for ids in np.arange(12).reshape(6, 2):
        buffer.add(frames[ids], id=ids[:, None] * 1.0, reward=ids, final=ids == 7)
    digest = hashlib.sha256()
    for arrays in (buffer.sample(200), buffer.sample_transitions(200), buffer.state_dict()):
        for key, array in arrays.items():
            digest.update(f"{key} {array.dtype} {array.shape}".encode())
            digest.update(array.tobytes())
    assert digest.hexdigest()[:16] == "43d712ae8dcadc3b"  # from commit 2730640


def test_the_seed_decides_the_batch_and_the_thread_count_does_not():
    expected = noisy(seed=1)[0].sample_transitions(9)
    for threads in (1, 2, 5, 2**62):
        assert same(noisy(seed=1, threads=threads)[0].sample_transitions(9), expected)
    assert not same(noisy(seed=2)[0].sample_transitions(9), expected)


def test_python_threads_can_share_a_buffer():
    buffer = make(16, threads=2)
    play(buffer, range(2), end=None)
    with ThreadPoolExecutor(3) as pool:
        writer = pool.submit(play, buffer, range(2, 2000), end=None)
        seen = set().union(*pool.map(lambda _: transitions(buffer, 64), range(200)))
        writer.result()
    assert all(last == first + 1 for first, last, _, _ in seen)


def test_sampling_releases_the_gil():
    buffer, _ = noisy()
    go, ran = threading.Event(), []
    thread = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now the other thread runs only if this one lets go
    try:
        thread.start()
        go.set()
        for _ in range(5000):
            if not ran:
                buffer.sample_transitions(256)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_torch_shares_batches_and_saves_the_state(tmp_path):
    torch = pytest.importorskip("torch")
    buffer, _ = noisy()
    for array in buffer.sample_transitions(4).values():
        assert array.flags.writeable and torch.from_numpy(array).data_ptr() == array.ctypes.data
    torch.save(
        {key: torch.from_numpy(array) for key, array in buffer.state_dict().items()},
        tmp_path / "state",
    )
    restored, _ = noisy(seed=5)
    restored.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    assert same(restored.sample_transitions(8), buffer.sample_transitions(8))


# ---- Other processes ----

may_fork = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def in_forked_child(work):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=lambda: sender.send(work()), daemon=True)
    child.start()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def batches_of_a_family(seed, threads):
    """One batch from each of two children, two grandchildren and the parent, in that order."""
    buffer, _ = noisy(seed=seed, threads=threads)

    def batch():
        return buffer.sample(8)["images"].tobytes()

    def grandchild_batch():
        multiprocessing.current_process().daemon = False  # or it may have no children
        return in_forked_child(batch)

    return [
        in_forked_child(work) for work in (batch, batch, grandchild_batch, grandchild_batch)
    ] + [batch()]


@may_fork
def test_each_forked_process_has_its_own_stream_which_the_seed_decides():
    batches = batches_of_a_family(seed=1, threads=1)
    assert len({*batches, *batches_of_a_family(seed=2, threads=1)}) == 10
    assert batches_of_a_family(seed=1, threads=2) == batches
    assert batches[-1] == noisy(seed=1)[0].sample(8)["images"].tobytes()


@may_fork
def test_a_forked_process_can_restore_a_saved_stream():
    buffer, _ = noisy()
    state = buffer.state_dict()

    def restore_and_sample():
        buffer.load_state_dict(state)
        return buffer.sample(8)

    assert same(in_forked_child(restore_and_sample), buffer.sample(8))


@may_fork
@pytest.mark.skipif(
    "libasan" in os.environ.get("LD_PRELOAD", ""), reason="its malloc can hang after such a fork"
)
def test_a_fork_waits_for_a_call_in_another_thread():
    buffer, _ = noisy(threads=2)
    stop = threading.Event()

    def keep_sampling():
        while not stop.is_set():
            buffer.sample(4096)

    with ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(keep_sampling)
        try:
            sizes = [in_forked_child(lambda: len(buffer.sample(3)["id"])) for _ in range(10)]
        finally:
            stop.set()
        sampler.result()
    assert sizes == [3] * 10


@may_fork
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("persistent", [False, True])
def test_torch_data_loader_workers_give_distinct_batches_in_every_epoch(persistent):
    torch = pytest.importorskip("torch")
    buffer, _ = noisy()

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (buffer.sample(8) for _ in range(5))

    loader = torch.utils.data.DataLoader(
        Batches(),
        batch_size=None,
        num_workers=2,
        multiprocessing_context="fork",
        persistent_workers=persistent,
    )
    assert len({batch["images"].numpy().tobytes() for _ in range(3) for batch in loader}) == 30


@pytest.mark.parametrize(
    "call", ["buffer.sample(64)", "buffer.add(frames)", "augment(frames[0], **options)"]
)
def test_python_can_exit_while_a_daemon_thread_is_in_a_call(call):
    code = f"""
import threading
import numpy as np
from viewdistill.replay import ReplayBuffer, augment

frames, options = np.zeros((4, 2, 32, 32, 3), np.uint8), dict(pad=2, jitter=0.2, seed=0)
buffer, running = ReplayBuffer(8, image_shape=frames.shape[1:], **options), threading.Event()
buffer.add(frames)

def work():
    while True:
        {call}
        running.set()

threading.Thread(target=work, daemon=True).start()
assert running.wait(60)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


# ---- The buffer as a Python object ----


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, pickle.dumps, lambda buffer: pickle.dumps(buffer, protocol=0)],
)
def test_copying_and_pickling_are_refused_with_the_alternative(duplicate):
    with pytest.raises(TypeError, match="state_dict"):
        duplicate(make())


@pytest.mark.parametrize(
    "use",
    [
        len,
        lambda buffer: buffer.nbytes,
        lambda buffer: add(buffer, 1),
        lambda buffer: buffer.sample(1),
        lambda buffer: buffer.sample_transitions(1),
        lambda buffer: buffer.state_dict(),
        lambda buffer: buffer.load_state_dict(make().state_dict()),
    ],
)
def test_a_buffer_cannot_be_used_before_its_init(use):
    class Early(ReplayBuffer):
        def __init__(self):
            use(self)

    with pytest.raises(TypeError, match="__init__ has run"):
        use(ReplayBuffer.__new__(ReplayBuffer))
    with pytest.raises(TypeError, match="__init__ has run"):
        Early()


def test_a_method_refuses_another_object_as_self():
    with pytest.raises(TypeError, match="self must be a buffer"):
        ReplayBuffer.__len__(None)


def test_a_subclass_works_only_if_it_calls_init():
    class Careful(ReplayBuffer):
        def __init__(self):
            super().__init__(4, image_shape=SHAPE, fields={"id": 1})

    class Forgetful(ReplayBuffer):
        def __init__(self):
            pass

    buffer = Careful()
    play(buffer, [1, 2])
    assert pairs(buffer) == {(1, 2)}
    with pytest.raises(TypeError, match="__init__"):
        Forgetful()


def test_a_second_init_is_refused_and_changes_nothing():
    buffer = make()
    play(buffer, [1, 2])
    with pytest.raises(TypeError, match="already run"):
        buffer.__init__(4, image_shape=SHAPE)
    assert pairs(buffer) == {(1, 2)}


# ---- Input ----


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e39])
@pytest.mark.parametrize("name", ["action", "reward"])
def test_a_value_that_is_not_finite_is_refused_and_changes_nothing(name, value):
    buffer = make(4, fields={"action": 3})
    rows = {
        "images": np.ones((2, *SHAPE), np.uint8),
        "action": np.ones((2, 3)),
        "reward": np.ones(2),
    }
    buffer.add(**rows)
    before = copied(buffer.state_dict())
    spoiled = copied(rows)
    spoiled[name].flat[-1] = value
    with pytest.raises(ValueError, match=f"{name} must be finite.*row 1"):
        buffer.add(**spoiled)
    assert same(buffer.state_dict(), before)
    buffer.add(**rows)
    assert buffer.state_dict()["successor"].tolist() == [
        2,
        3,
        -1,
        -1,
    ]  # the episodes are still open


def test_torch_tensors_are_read_unless_they_need_a_gradient():
    torch = pytest.importorskip("torch")
    buffer = make()
    images = torch.full((1, 2, 3, 5, 6), 7, dtype=torch.uint8).permute(0, 1, 3, 4, 2)
    for final in (False, True):
        buffer.add(
            images, id=torch.tensor([[7.0]]), reward=torch.tensor([2]), final=torch.tensor([final])
        )
    with pytest.raises(TypeError, match="id must be an array"):
        buffer.add(images, id=torch.ones(1, 1, requires_grad=True))
    assert transitions(buffer) == {(7, 7, 2, np.float32(0.99).item())}


def test_read_only_misaligned_and_big_endian_arrays_are_read_correctly():
    images = np.frombuffer(bytes([7]) * math.prod(SHAPE), np.uint8).reshape(1, *SHAPE)
    misaligned = np.frombuffer(b"x" + np.float32(7).tobytes(), np.float32, offset=1)
    buffer = make()
    buffer.add(images, id=misaligned[None], reward=np.array([3], ">f4"))
    assert ids_of(buffer.sample(1)) == [7]
    assert buffer.state_dict()["reward"].tolist() == [3]


def test_strided_views_are_read_correctly():
    rgba = np.random.default_rng(0).integers(0, 256, (3, 2, 5, 6, 4), dtype=np.uint8)
    table = np.arange(12, dtype=np.float32).reshape(3, 4)
    buffer = make()
    buffer.add(rgba[..., :3], id=table[:, 2:3], reward=table[:, 1])
    state = buffer.state_dict()
    assert np.array_equal(state["images"], rgba[..., :3])
    assert np.array_equal(state["fields.id"], table[:, 2:3])
    assert np.array_equal(state["reward"], table[:, 1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"images": np.ones((2, 1, 84, 84, 3), np.float32)}, TypeError, "images.*uint8.*float32"),
        ({"images": np.ones((2, 1, 83, 84, 3), np.uint8)}, ValueError, "images.*84, 84.*83, 84"),
        ({"images": np.ones((2, 84, 84, 3), np.uint8)}, ValueError, "images must have shape"),
        ({"images": None}, TypeError, "images"),
        ({"action": np.ones((2, 4))}, ValueError, r"action.*\(2, 5\).*\(2, 4\)"),
        ({"action": np.ones((2, 5), bool)}, TypeError, "action.*bool"),
        ({"acton": np.ones((2, 5))}, TypeError, "no field 'acton'"),
        ({"reward": np.ones(3)}, ValueError, r"reward.*\(2,\).*\(3,\)"),
        ({"final": np.ones(2)}, TypeError, "final.*bool"),
        ({"final": [0, 1]}, TypeError, "final.*bool"),
        ({"final": True}, ValueError, "final must have shape"),
        ({"terminal": [True]}, ValueError, "terminal"),
        ({"reward": None, "final": [True, True]}, ValueError, "need a reward"),
    ],
)
def test_bad_rows_are_named_and_not_stored(change, error, message):
    buffer = make(image_shape=(1, 84, 84, 3), fields={"action": 5})
    rows = {
        "images": np.ones((2, 1, 84, 84, 3), np.uint8),
        "action": np.ones((2, 5)),
        "reward": np.ones(2),
    }
    with pytest.raises(error, match=message):
        buffer.add(**rows | change)
    assert len(buffer) == 0


def test_missing_fields_and_bad_sizes_are_named():
    buffer = make(2)
    with pytest.raises(TypeError, match="'id' is missing"):
        buffer.add(np.zeros((1, *SHAPE), np.uint8))
    with pytest.raises(ValueError, match=r"3 rows.*capacity 2"):
        add(buffer, [1, 2, 3])
    with pytest.raises(ValueError, match="batch_size"):
        buffer.sample(0)
    with pytest.raises(ValueError, match="consecutive must be at least 1, got 0"):
        buffer.sample(1, consecutive=0)
    with pytest.raises(MemoryError, match="batch needs"):
        buffer.sample(2**62)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity"),
        ({"image_shape": (84, 84, 3)}, "image_shape"),
        ({"image_shape": (1, 84, 84, 4)}, "image_shape"),
        ({"image_shape": (1, -84, -84, 3)}, "image_shape"),
        ({"fields": {"action": 0}}, "action"),
        ({"fields": {"reward": 1}}, "'reward' is reserved"),
        ({"fields": {"next_action": 1}}, "'next_action' is reserved"),
        ({"fields": {"self": 1}}, "'self' is reserved"),
        ({"n_step": 0}, "n_step"),
        ({"gamma": 1.1}, "gamma"),
        ({"pad": -1}, "pad"),
        ({"jitter": -0.1}, "jitter"),
        ({"threads": 0}, "threads"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


# ---- Memory ----


@pytest.mark.parametrize(("capacity", "needed"), [(10**9, r"63544\.0"), (2**62, r"\d+\.\d")])
def test_a_buffer_that_cannot_fit_is_refused_with_its_size(capacity, needed):
    with pytest.raises(MemoryError, match=rf"needs {needed} GB, but this machine has \d+\.\d GB$"):
        make(capacity, image_shape=(3, 84, 84, 3))


def test_the_size_of_a_batch_counts_its_fields():
    buffer = make(2, image_shape=(1, 1, 1, 3), fields={"wide": 10**6})
    for sample in (buffer.sample, buffer.sample_transitions):
        with pytest.raises(MemoryError, match="batch needs"):
            sample(10**8)


def test_a_vast_broadcast_view_is_refused_before_it_is_copied():
    with pytest.raises(MemoryError, match="images needs"):
        make().add(np.broadcast_to(np.uint8(0), (10**13, *SHAPE)))


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's /proc")
def test_frames_are_stored_once_and_memory_is_touched_lazily():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident()
    buffer = make(10_000, image_shape=(3, 84, 84, 3), fields={"action": 5, "joints": 7})
    assert resident() - before < buffer.nbytes / 4
    assert 1 < buffer.nbytes / (10_000 * 3 * 84 * 84 * 3) < 1.01


# ---- Saving and loading ----


def test_a_restored_buffer_gives_the_same_batches():
    buffer, frames = noisy(seed=3)
    buffer.sample(5)
    restored = make(32, image_shape=frames.shape[1:], n_step=3, pad=3, jitter=0.4)
    restored.load_state_dict(buffer.state_dict())
    buffer.load_state_dict(buffer.state_dict())  # from a view of itself
    assert same(restored.sample_transitions(50), buffer.sample_transitions(50))


def test_open_episodes_are_not_continued_after_a_load():
    buffer = make()
    play(buffer, [1, 2], end=None)
    buffer.load_state_dict(buffer.state_dict())
    play(buffer, [3, 4])
    assert pairs(buffer) == {(1, 2), (3, 4)}


def test_an_empty_state_empties_the_buffer():
    buffer = make()
    play(buffer, [1, 2])
    buffer.load_state_dict(make().state_dict())
    assert len(buffer) == 0


def test_saved_frames_take_no_memory_of_their_own_and_outlive_the_buffer():
    buffer = make()
    play(buffer, [1, 2, 3])
    images = buffer.state_dict()["images"]
    assert images.shape == (3, *SHAPE) and images.flags.writeable
    play(buffer, [4, 5])
    assert np.shares_memory(images, buffer.state_dict()["images"])
    del buffer
    gc.collect()
    assert (images[2] == 3).all()


def test_frames_stay_in_place_once_a_state_is_dropped():
    buffer = make(4)
    play(buffer, range(4))
    address = buffer.state_dict()["images"].ctypes.data
    add(buffer, 4)
    assert buffer.state_dict()["images"].ctypes.data == address


@pytest.mark.parametrize("rows", [3, 8, 11])
def test_a_held_state_is_not_changed_by_later_adds_or_loads(rows):
    buffer = make(8)
    play(buffer, range(rows))
    early = buffer.state_dict()
    early_copy = copied(early)
    play(buffer, range(100, 106))
    assert set(ids_of(buffer.sample(500))) == {rows - 2, rows - 1, *range(100, 106)}

    late = buffer.state_dict()
    late_copy = copied(late)
    buffer.load_state_dict(early)
    assert same(buffer.state_dict(), early_copy)
    assert same(early, early_copy)
    assert same(late, late_copy)


def test_a_buffer_can_be_given_its_own_frames():
    buffer = make(4)
    play(buffer, range(5))
    state = buffer.state_dict()
    buffer.add(state["images"], id=state["fields.id"])
    assert set(ids_of(buffer.sample(200))) == {1, 2, 3, 4}


def test_a_state_is_whole_while_another_thread_adds():
    buffer = make(4)
    play(buffer, range(4))
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(play, buffer, range(4, 1000))
        states = [buffer.state_dict() for _ in range(300)]
        writer.result()
    for state in states:
        assert (state["images"].reshape(4, -1) == state["fields.id"] % 256).all()


def test_a_state_with_nan_loads_because_the_first_release_could_save_one():
    source, buffer = make(), make()
    play(source, [1, 2, 3])
    state = source.state_dict()
    state["fields.id"][0] = np.nan
    buffer.load_state_dict(state)
    assert np.array_equal(buffer.state_dict()["fields.id"], state["fields.id"], equal_nan=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head": None}, "no 'head'"),
        ({"head": np.array([2])}, "head 2"),
        ({"head": np.array([-1])}, "head -1"),
        ({"capacity": np.array([9])}, "capacity 9"),
        ({"successor": np.array([1, 3, -1])}, "successor 3"),
        ({"successor": np.array([1, -2, -1])}, "successor -2"),
        ({"successor": np.array([1, 0, -1])}, "successor 0"),
        ({"successor": np.array([1.0, 2, -1])}, "successor.*int64"),
        ({"terminal": np.array([True, False, False])}, "row 0"),
        ({"reward": np.zeros(2, np.float32)}, "reward"),
        ({"images": np.zeros((3, 2, 5, 5, 3), np.uint8)}, "images"),
        ({"fields.id": np.zeros((3, 2), np.float32)}, "id"),
        ({"fields.other": np.zeros((3, 1), np.float32)}, "fields.other"),
    ],
)
def test_a_bad_state_is_named_and_changes_nothing(change, message):
    source, buffer = make(8), make(8)
    play(source, [1, 2, 3])
    play(buffer, [7, 8])
    state = {
        key: value for key, value in (source.state_dict() | change).items() if value is not None
    }
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.load_state_dict(state)
    assert pairs(buffer) == {(7, 8)}


def test_randomly_damaged_states_are_refused_or_stay_in_bounds():
    rng, refused = np.random.default_rng(0), 0
    source = make(8)
    play(source, range(13))
    for _ in range(300):
        state, buffer = source.state_dict(), make(8, n_step=4)
        damaged = state[rng.choice(["head", "successor"])]
        damaged[rng.integers(len(damaged))] = rng.choice([*range(-2, 10), -(2**63), 2**63 - 1])
        try:
            buffer.load_state_dict(state)
        except ValueError:
            refused += 1
            continue
        play(buffer, range(13, 16))
        assert all(8 <= first < last < 16 for first, last in pairs(buffer))
    assert 0 < refused < 300
