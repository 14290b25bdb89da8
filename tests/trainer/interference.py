"""Ways to disturb a run, and to see that it came to no harm."""

import signal
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from pocketmind.model.transformer import Decoder
from pocketmind.scripts.stages import SCRIPTS
from pocketmind.trainer.cli.flags import read_flags
from pocketmind.trainer.loop import train
from pocketmind.trainer.objectives import distillation_loss, dpo_loss, next_token_loss
from pocketmind.trainer.reference import PairsWithReference
from pocketmind.trainer.rl.grpo import GroupSource, grpo_loss
from pocketmind.trainer.rl.ppo import CriticSource, ppo_loss

STAGES = [name for name, script in SCRIPTS.items() if not script.STAGE.is_rl]
RL = {"grpo": (grpo_loss, GroupSource), "ppo": (ppo_loss, CriticSource), "agent": (grpo_loss, GroupSource)}
_PARTS = {"dpo": (dpo_loss, PairsWithReference), "distill": (distillation_loss, None), **RL}


def run_stage(name, flags, before_step=None):
    """Run a stage's script in this process. `before_step` maps a step's number to an `action(run)`."""
    flags, stage = [str(flag) for flag in flags], SCRIPTS[name].STAGE
    if not before_step:
        return SCRIPTS[name].main(flags)

    objective, own_source = _PARTS.get(name, (next_token_loss, None))

    def source(run):
        usual = own_source(run) if own_source else run.files

        def samples(step):
            if step in before_step:
                before_step[step](run)
            return usual.samples(step)

        return SimpleNamespace(samples=samples, held_out=usual.held_out)

    return train(stage, read_flags(stage, None, flags), objective, source)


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
