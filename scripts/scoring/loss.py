"""Loss, perplexity and bits per byte, on the same tokens that training would validate on."""

import math
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from pocketmind.console import say
from pocketmind.dataset.batches import Sample, collate_fn
from pocketmind.dataset.corpus import Corpus
from pocketmind.dataset.fitting import fit_samples
from pocketmind.errors import RunError
from pocketmind.model.loading import LoadedModel
from pocketmind.trainer.objectives import log_probs

_SAMPLES_IN_MEMORY = 256


@torch.no_grad()
def score_loss(
    loaded: LoadedModel, corpus: Corpus, max_seq_len: int, token_budget: int, limit: int | None
) -> dict[str, Any]:
    samples = fit_samples(corpus, max_seq_len, "split" if corpus.can_split else "truncate")
    say(samples.summary())
    if limit and limit < samples.record_count():
        samples = samples.take(samples.records < np.unique(samples.records)[limit])

    model, sizes = loaded.model, loaded.tokenizer.token_bytes()
    nats, tokens, text_bytes = 0.0, 0, 0
    with tqdm(desc="Loss", total=len(samples), leave=False, disable=None) as bar:
        for first in range(0, len(samples), _SAMPLES_IN_MEMORY):
            indices = range(first, min(first + _SAMPLES_IN_MEMORY, len(samples)))
            # Of a preference pair, the first sequence is the chosen one.
            for batch in collate_fn([Sample(i, samples[i][:1]) for i in indices], token_budget):
                nats -= float(log_probs(model, batch.to(model.lm_head.weight.device)).sum())
                tokens += len(batch.targets)
                text_bytes += int(sizes[batch.targets.numpy()].sum())
                bar.update(len(batch.sample_ids))
                if not math.isfinite(nats):
                    raise RunError("The loss is not finite. In float16, try --dtype float32.")
    return {
        "loss": nats / tokens,
        "perplexity": math.exp(min(nats / tokens, 700)),  # more would overflow
        "bits_per_byte": nats / math.log(2) / max(1, text_bytes),
        "records": samples.record_count(),
        "tokens": tokens,
        "bytes": text_bytes,
    }
