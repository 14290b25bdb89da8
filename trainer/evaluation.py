"""Running a model over a micro-batch: the hidden states that are scored, and sequences' likelihoods."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from dataset.collate import MicroBatch
from model.attention import Packed
from model.hardware import send
from model.transformer import Transformer
from trainer.loss import target_log_probs


def scored_hidden(
    model: Transformer, batch: MicroBatch, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Hidden states [targets, d_model] at the supervised positions only, and the MoE routing."""
    layout = Packed(batch.lengths, device, batch.filler)
    hidden, routing = model.model(send(batch.tokens, device), layout)
    return hidden.index_select(0, send(batch.scored, device)), routing


def summed_log_probs(hidden: Tensor, weight: Tensor, batch: MicroBatch, chunk_rows: int = 512) -> Tensor:
    """log p of each sequence's supervised tokens, [sequences]."""
    each = target_log_probs(hidden, weight, send(batch.targets, hidden.device), chunk_rows)
    counts = np.bincount(batch.sequence_of_target, minlength=len(batch.lengths))
    return torch.stack([part.sum() for part in each.split(counts.tolist())])


@torch.no_grad()
def sequence_log_probs(
    model: Transformer, micro_batches: Iterable[MicroBatch], device: torch.device
) -> dict[int, list[float]]:
    """For each sample id, the summed log-probability of each of its sequences."""
    found: dict[int, list[float]] = {}
    for batch in micro_batches:
        sums = summed_log_probs(scored_hidden(model, batch, device)[0], model.lm_head.weight, batch)
        found.update(zip(batch.sample_ids, sums.view(len(batch.sample_ids), -1).tolist(), strict=True))
    return found
