"""DPO's source: the files' pairs, each with the log-probabilities that the starting weights gave it.

They are worked out before step 1 and kept in the checkpoints, so the run needs no second model. But it is not
known how many pairs --max_minutes will reach. Such a run keeps that model, and scores pairs as they come.
"""

import time
from dataclasses import replace
from functools import partial
from itertools import chain

import torch

from pocketmind.dataset.batches import Batch, Sample
from pocketmind.model.transformer import Transformer
from pocketmind.progress_bar import ProgressBar
from pocketmind.trainer.objectives import log_probs
from pocketmind.trainer.rl.models import has_reference, make_reference
from pocketmind.trainer.run.state import Run
from pocketmind.trainer.run.validation import evaluate
from pocketmind.trainer.speed.shared_prefixes import with_shared_prefixes

_PAIRS_AT_ONCE = 1024


class PairsWithReference:
    def __init__(self, run: Run) -> None:
        self.run, self.files, self.model = run, run.files, None
        must_score = "reference" not in run.kept or run.config.extend
        if has_reference(run) or (must_score and run.config.max_minutes):
            self.model = make_reference(run)
            run.execution.meter.also_resident["reference"] = list(self.model.parameters())
            run.kept.setdefault("reference", torch.zeros(len(run.files.train) + len(run.files.validation), 2))
        elif must_score:
            run.kept["reference"] = _score_pairs(run)

    def samples(self, step: int) -> list[Sample]:
        return self._with_reference(self.files.samples(step))

    def held_out(self) -> list[Sample]:
        return self._with_reference(self.files.held_out())

    def _with_reference(self, pairs: list[Sample]) -> list[Sample]:
        reference = self.run.kept["reference"]  # [samples, chosen and rejected]; zeros until it is scored
        if self.model and (new := [pair for pair in pairs if not reference[pair.id].any()]):
            self.run.kept["reference"] = reference = reference.clone()  # a checkpoint may be on its way out
            scored = evaluate(self.run, new, partial(_score, self.model), runs_model=False)
            for sample_ids, sums in chain(*self.run.processes.gather(scored)):
                reference[sample_ids] = sums
        return [replace(pair, extras={"reference": reference[pair.id].numpy()}) for pair in pairs]


def _score(model: Transformer, batch: Batch) -> tuple[list[int], torch.Tensor]:
    sums = batch.sum_by_sequence(with_shared_prefixes(log_probs)(model, batch))
    return batch.sample_ids, sums.view(-1, 2).cpu()


def _score_pairs(run: Run) -> torch.Tensor:
    """Only the pairs that the run will reach: a short trial on a large file starts at once."""
    files, held_out = run.files, run.files.held_out()
    reached: set[int] = set()
    for step in range(1, run.total_steps + 1):
        if len(reached) < len(files.train):
            reached.update(files.indices(step))
    reference = torch.zeros(len(files.train) + len(held_out), 2)
    known = run.kept.get("reference", reference.clone())  # an extended run has scored a part already
    is_known = known.any(1).tolist()
    ids = [i for i in sorted(reached) if not is_known[i]]
    held_out = [pair for pair in held_out if not is_known[pair.id]]
    if not (total := len(ids) + len(held_out)):
        return known

    score = partial(_score, run.model)
    run.processes.say(f"Scoring {total:,} pairs with the starting weights, once. They are DPO's reference.")
    said_at = time.monotonic()
    with ProgressBar(
        desc="Reference", total=total, leave=False, disable=None if run.processes.is_main else True
    ) as bar:
        for first in range(0, len(ids), _PAIRS_AT_ONCE):
            pairs = [Sample(i, files.train[i]) for i in ids[first : first + _PAIRS_AT_ONCE]]
            for sample_ids, sums in evaluate(run, pairs if first else pairs + held_out, score, bar):
                reference[sample_ids] = sums
            if bar.disable and time.monotonic() - said_at > 30:  # a log file shows no bar
                run.processes.say(f"Scored {first + len(pairs) + len(held_out):,} of {total:,} pairs.")
                said_at = time.monotonic()
    return known + torch.stack(run.processes.gather(reference)).sum(0)  # each process scored its part
