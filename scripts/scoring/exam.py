"""Multiple choice by likelihood: a model's pick is the choice that it finds likeliest after the question."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from pocketmind.console import say
from pocketmind.dataset.batches import Sample, collate_fn
from pocketmind.errors import RunError
from pocketmind.model.loading import LoadedModel
from pocketmind.scripts.scoring.gaps import wilson_interval
from pocketmind.scripts.scoring.predictions import prediction
from pocketmind.scripts.scoring.questions import Question
from pocketmind.trainer.objectives import log_probs


def score_exam(
    loaded: LoadedModel, exam: Mapping[str, Sequence[Question]], max_seq_len: int, token_budget: int
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The scores, and a prediction for each question."""
    questions = [question for of_subject in exam.values() for question in of_subject]
    scores = choice_log_probs(loaded, questions, max_seq_len, token_budget)
    subjects, predictions, first = {}, [], 0
    for subject, of_subject in exam.items():
        found = scores[first : first + len(of_subject)]
        subjects[subject] = _mark(of_subject, found)
        for question, pick in zip(of_subject, (int(np.argmax(each)) for each in found), strict=True):
            reply, expected = question.choices[pick], [question.choices[question.answer]]
            verdict = pick == question.answer
            predictions.append(prediction("exam", question.prompt, reply, expected, verdict, subject=subject))
        first += len(of_subject)
    return {**_mark(questions, scores), "subjects": subjects}, predictions


def _mark(questions: Sequence[Question], each: Sequence[Sequence[float]]) -> dict[str, Any]:
    right = right_per_character = 0
    for question, scores in zip(questions, each, strict=True):
        # A long choice is less likely just for being long, which the second count corrects.
        lengths = [max(1, len(choice)) for choice in question.choices]
        right += int(np.argmax(scores)) == question.answer
        right_per_character += int(np.argmax(np.divide(scores, lengths))) == question.answer
    return {
        "accuracy": right / len(questions),
        "interval": wilson_interval(right, len(questions)),
        "chance": sum(1 / len(question.choices) for question in questions) / len(questions),
        "baseline": max(Counter(question.answer for question in questions).values()) / len(questions),
        "accuracy_norm": right_per_character / len(questions),
        "questions": len(questions),
    }


@torch.no_grad()
def choice_log_probs(
    loaded: LoadedModel, questions: Sequence[Question], max_seq_len: int, token_budget: int
) -> list[list[float]]:
    """log p(choice | prompt), for each choice of each question."""
    # A choice's last token is predicted but never read, so A, B, C and D can share one pass.
    readers: dict[tuple[int, ...], list[tuple[int, int, list[int]]]] = defaultdict(list)
    too_long = set()
    for number, question in enumerate(questions):
        texts = [question.prompt, *(f"{question.prompt} {choice}" for choice in question.choices)]
        prompt, *wholes = loaded.tokenizer.encode_batch(texts)
        for choice, whole in enumerate(wholes):
            if len(whole) > max_seq_len + 1:
                too_long.add(number)
            ids = whole[-max_seq_len - 1 :]
            targets = ids[1:][-max(1, len(whole) - len(prompt)) :]
            readers[tuple(ids[:-1])].append((number, choice, targets))
    if too_long:
        say(f"{len(too_long):,} questions are longer than {max_seq_len} tokens, and lose their beginning.")

    # collate_fn wants a last token and a mask. Both are stand-ins: the real targets are set below.
    samples = [
        Sample(i, [(np.array([*ids, 0]), np.zeros(len(ids) + 1, bool))]) for i, ids in enumerate(readers)
    ]
    choices_of_sample, device = list(readers.values()), loaded.model.device
    found = [[0.0] * len(question.choices) for question in questions]
    for batch in tqdm(collate_fn(samples, token_budget), "Exam", leave=False, disable=None):
        ends = zip(batch.sample_ids, np.cumsum(batch.lengths), strict=True)
        wanted = [(end, *choice) for sample_id, end in ends for choice in choices_of_sample[sample_id]]
        scored = torch.cat([torch.arange(end - len(tokens), end) for end, _, _, tokens in wanted])
        following = torch.tensor([token for *_, tokens in wanted for token in tokens])
        each = log_probs(loaded.model, replace(batch, scored=scored, targets=following).to(device)).cpu()
        if not each.isfinite().all():
            raise RunError("The model's output is not finite. In float16, try --dtype float32.")
        parts = each.split([len(targets) for *_, targets in wanted])
        for (_, number, choice, _), part in zip(wanted, parts, strict=True):
            found[number][choice] = float(part.sum())
    return found
