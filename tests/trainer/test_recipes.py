"""What the fast recipe derives, from a thousand records to a billion tokens."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pocketmind.model import LMConfig, Transformer
from pocketmind.trainer.recipes import FAST, derive_settings
from pocketmind.trainer.train_pretrain import STAGE


def derived(records, length=250, width=512, processes=1, token_limit=np.inf, **given):
    config = replace(STAGE.defaults, **{"recipe": "fast", **FAST, **given})
    lengths = np.broadcast_to(length, records)
    return derive_settings(config, STAGE, LMConfig(d_model=width), lengths, processes, token_limit)


def step_size(config):
    return config.batch_size * config.accumulation_steps


@pytest.mark.parametrize(
    ("records", "width", "samples", "muon", "adamw", "warmup"),
    [
        (1_000, 128, 7, 0.003, 0.018, 2),
        (1_000, 512, 7, 0.0015, 0.009, 2),
        (5_000, 128, 16, 0.0042, 0.018, 6),
        (4_000_000, 512, 444, 0.003, 0.009, 100),
    ],
)
def test_the_documented_rules(records, width, samples, muon, adamw, warmup):
    config = derived(records, width=width)
    assert (step_size(config), config.learning_rate, config.adamw_learning_rate) == (samples, muon, adamw)
    assert config.warmup_steps == warmup


@pytest.mark.parametrize("width", [128, 512])
def test_a_new_model_starts_with_logits_of_one_size_and_expects_no_repeat(width):
    torch.manual_seed(0)
    model, ids = Transformer(LMConfig(d_model=width, n_layers=1)), torch.arange(500)[None]
    model.zero_output_projections()
    assert (model(ids).argmax(-1) == ids).all()  # with equal gains
    model.alternate_final_gains(derived(1_000, width=width).final_gain)
    assert (model(ids).argmax(-1) == ids).float().mean() < 0.05
    assert model(ids).std().item() == pytest.approx(0.64, abs=0.03)


def test_more_processes_share_the_same_step():
    one, four = derived(4_000_000), derived(4_000_000, processes=4)
    assert (4 * step_size(four), four.learning_rate) == (step_size(one), one.learning_rate)


def test_a_time_budget_is_treated_as_a_shorter_run():
    assert derived(4_000_000, token_limit=5_000 * 250) == derived(5_000)


def test_given_values_stand():
    config = derived(1_000, batch_size=3, learning_rate=0.01)
    assert (step_size(config), config.learning_rate, config.adamw_learning_rate) == (3, 0.01, 0.06)
