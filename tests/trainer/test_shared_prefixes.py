"""Running a common beginning once changes neither the loss nor a gradient."""

import numpy as np
import pytest
import torch

from pocketmind.dataset.batches import Sample, collate_fn
from pocketmind.model import LMConfig, Transformer
from pocketmind.trainer.objectives import log_probs
from pocketmind.trainer.speed.shared_prefixes import share_prefixes


@pytest.mark.parametrize("seed", range(6))
def test_it_equals_each_sequence_run_alone(seed):
    torch.manual_seed(seed)
    draw, model = (
        np.random.default_rng(seed),
        Transformer(LMConfig(50, 16, 2, 2, architecture=("minimind", "plus")[seed % 2])),
    )
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    model.gradient_checkpointing_enable(("ffn", "block", 1)[seed % 3])
    prompts = draw.integers(3, 50, (2, 60))
    rows = [np.append(prompts[i // 4], draw.integers(3, 5, draw.integers(1, 9))) for i in range(8)]
    samples = [Sample(i, [(ids, np.arange(len(ids)) >= 57)], group=i // 4) for i, ids in enumerate(rows)]
    (batch,) = collate_fn(samples, 2048)
    shared = share_prefixes(batch, model.config)
    assert len(shared.tokens) < len(batch.tokens) / 2

    alone = [torch.from_numpy(rows[i]) for i in batch.sample_ids]
    expected = torch.cat(
        [model(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])[56:, 0] for ids in alone]
    )
    found, weights = log_probs(model, shared), torch.randn(len(expected))
    torch.testing.assert_close(found, expected)
    gradients = (
        torch.autograd.grad(values @ weights, list(model.parameters())) for values in (found, expected)
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
