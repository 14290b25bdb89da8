"""Ways to disturb a run, and to see that it came to no harm."""

import signal
from contextlib import contextmanager
from dataclasses import replace

import torch

from pocketmind.errors import Stopped
from pocketmind.model.transformer import Decoder
from pocketmind.trainer.library import command_of
from pocketmind.trainer.stage import stages

STAGES = ["pretrain", "sft", "lora", "dpo", "distill"]
RL = ["grpo", "ppo", "agent"]


def run_stage(name, flags, before_step=None):
    """Run a stage's script in this process, for its exit code.

    `before_step` maps a step's number to an `action(run)`.
    """
    stage = usual = stages()[name]

    def disturbed_source(run):
        source = usual.source(run)
        undisturbed = source.samples

        def samples(step):
            if step in before_step:
                before_step[step](run)
            return undisturbed(step)

        source.samples = samples
        return source

    if before_step:
        stage = replace(usual, source=disturbed_source)
    try:
        command_of(stage, None)([str(flag) for flag in flags])
    except Stopped as stop:
        return 128 + stop.signal
    return 0


def stop_at(step, number=signal.SIGTERM):
    return {step: lambda run: signal.raise_signal(number)}


def out_of_memory(*_):
    raise torch.OutOfMemoryError("injected")


@contextmanager
def after_decoder(change, training=True):
    """Pass the hidden states of every training pass, or else of every other one, through `change`."""

    def hook(module, inputs, hidden):
        if isinstance(module, Decoder) and hidden.requires_grad == training:
            return change(hidden)
        return None

    with torch.nn.modules.module.register_module_forward_hook(hook):
        yield


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def snapshot(folder):
    """The contents of a run's files. The token cache and the lock are not the user's work."""
    files = (path for path in folder.rglob("*") if path.is_file() and "cache" not in path.parts)
    return {path: path.read_bytes() for path in files if path.name != ".lock"}
