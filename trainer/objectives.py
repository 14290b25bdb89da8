"""What each stage minimises. An objective returns sums; the step divides them once, by its count."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dataset.collate import MicroBatch
from dataset.steps import Sample
from model.hardware import send
from model.transformer import Transformer
from trainer.config import TrainConfig
from trainer.evaluation import scored_hidden, sequence_log_probs, summed_log_probs
from trainer.loss import chunked_loss, cross_entropy, product_dtype

Figures = dict[str, Tensor]  # sums to report, with no gradient


class NextToken:
    """Cross-entropy of each supervised token."""

    per_token = True  # the loss is a mean over tokens: it has a perplexity, and samples can be shortened

    def __init__(self, config: TrainConfig, teacher: Transformer | None = None) -> None:
        self.config, self.teacher = config, teacher
        self.kernel: Callable[..., Any] = cross_entropy  # the engine may compile it
        self.saved: Tensor | None = None  # whatever `prepare` computed; checkpoints keep it

    def prepare(self, model: Transformer, batches: Iterable[MicroBatch], samples: int) -> None:
        """A look at all the data, with the starting weights, before step 1."""

    def count(self, samples: Sequence[Sample]) -> int:
        return sum(int(np.count_nonzero(flags[1:])) for sample in samples for _, flags in sample.sequences)

    def __call__(
        self, hidden: Tensor, weight: Tensor, batch: MicroBatch, chunk_rows: int
    ) -> tuple[Tensor, Figures]:
        """hidden [targets, d_model] and the output layer -> what to differentiate, and what to report."""
        targets = send(batch.targets, hidden.device)
        loss = chunked_loss(
            hidden, weight, lambda logits, rows: self.kernel(logits, targets[rows]), chunk_rows
        )
        return loss, {"loss": loss.detach()}


class Preference(NextToken):
    """DPO: -log sigmoid(beta * margin), for each pair.

    The margin is how much more the chosen answer has gained in log-probability than the rejected one,
    since the starting weights. Those never change, so they are scored once and need no second model.
    """

    per_token = False

    def prepare(self, model: Transformer, batches: Iterable[MicroBatch], samples: int) -> None:
        self.saved = torch.zeros(samples, 2)
        for sample_id, pair in sequence_log_probs(model, batches, model.lm_head.weight.device).items():
            self.saved[sample_id] = torch.tensor(pair)

    def count(self, samples: Sequence[Sample]) -> int:
        return len(samples)

    def __call__(
        self, hidden: Tensor, weight: Tensor, batch: MicroBatch, chunk_rows: int
    ) -> tuple[Tensor, Figures]:
        assert self.saved is not None
        device, beta = hidden.device, self.config.beta
        log_probs = summed_log_probs(hidden, weight, batch, chunk_rows)[: 2 * len(batch.sample_ids)].view(
            -1, 2
        )
        gain = log_probs - send(self.saved.numpy()[batch.sample_ids], device)  # [pairs, chosen and rejected]
        margin = beta * (gain[:, 0] - gain[:, 1])

        # By the chain rule, DPO's gradient is cross-entropy's with a weight on each sequence: towards
        # the chosen answer and away from the rejected one, the harder the more wrong the pair still is.
        pull = beta * torch.sigmoid(-margin)
        weights = torch.stack([pull, -pull], dim=1).flatten()[send(batch.sequence_of_target, device)]
        targets = send(batch.targets, device)

        def weighted(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            losses, gradient = self.kernel(logits, targets[rows])
            return losses * weights[rows], gradient.mul_(weights[rows, None])

        figures = {
            "loss": -F.logsigmoid(margin).sum(),
            "accuracy": (margin > 0).sum(),
            "margin": margin.sum(),
        }
        return chunked_loss(hidden, weight, weighted, chunk_rows), figures


class Distillation(NextToken):
    """alpha * cross-entropy + (1 - alpha) * T^2 * KL(teacher || student), both softened by T."""

    def __call__(
        self, hidden: Tensor, weight: Tensor, batch: MicroBatch, chunk_rows: int
    ) -> tuple[Tensor, Figures]:
        assert self.teacher is not None
        device, alpha, temperature = hidden.device, self.config.alpha, self.config.temperature
        with torch.no_grad():
            teacher_hidden, _ = scored_hidden(self.teacher, batch, device)
            teacher_weight = self.teacher.lm_head.weight.to(product_dtype(hidden))
        targets = send(batch.targets, device)
        figures = {name: torch.zeros((), device=device) for name in ("loss", "kl")}

        def mixed(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            taught = (teacher_hidden[rows] @ teacher_weight.T).float().div_(temperature).log_softmax(-1)
            learned = (logits.float() / temperature).log_softmax(-1)
            kl = (taught - learned).mul_(taught.exp_()).sum(-1)
            kl_gradient = learned.exp_().sub_(taught)  # the student's probabilities minus the teacher's
            losses, gradient = self.kernel(logits, targets[rows])
            figures["loss"] += losses.sum()
            figures["kl"] += kl.sum()
            gradient.mul_(alpha).add_(kl_gradient, alpha=(1 - alpha) * temperature)
            return alpha * losses + (1 - alpha) * temperature**2 * kl, gradient

        return chunked_loss(hidden, weight, mixed, chunk_rows), figures
