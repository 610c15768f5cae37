"""Running a trainer in the test's own process, where it can be watched and is quick to start."""

import tempfile
from pathlib import Path
from unittest import mock

from fakes.commands import SMALLEST


def parse(trainer, *flags):
    """The smallest run's flags, and then these."""
    return trainer.parse_flags([*SMALLEST[f"{trainer.__name__}.py"], *map(str, flags)])


def train_unscored(trainer, args):
    """Train, and give the policy in place of the final scores and pictures."""
    policies = []

    def finish(folder, curve, *_):
        policies.append(trainer.as_saved(curve.policy))
        folder.write_json("result.json", {})

    with mock.patch.object(trainer, "score_and_finish", finish):
        trainer.train(args)
    return policies[0]


def train_tiny(trainer, *flags):
    with tempfile.TemporaryDirectory() as folder:
        args = parse(trainer, "--evals", 0, "--run-dir", Path(folder), *flags)
        return train_unscored(trainer, args)


def spy_on(monkeypatch, owner, name, note):
    """Call `note` with a method's arguments before each call of it."""
    original = getattr(owner, name)

    def spied(*args, **kwargs):
        note(*args, **kwargs)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, spied)
