"""Ways to disturb a run, and to see that it came to no harm."""

from contextlib import contextmanager

import torch

from trainer.step import Stepper

STAGES = ["pretrain", "sft", "lora", "dpo", "distill"]


@contextmanager
def before_step(monkeypatch, wanted, action):
    take = Stepper.take

    def disturbed(stepper, step, share):
        if step == wanted:
            action(stepper)
        return take(stepper, step, share)

    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "take", disturbed)
        yield


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def snapshot(folder):
    """The contents of a run's files. The token cache and the lock are not the user's work."""
    files = (path for path in folder.rglob("*") if path.is_file() and "cache" not in path.parts)
    return {path: path.read_bytes() for path in files if path.name != ".lock"}
