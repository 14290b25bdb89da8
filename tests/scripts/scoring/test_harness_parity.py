"""Exam scores beside lm-evaluation-harness's. It takes minutes, and skips unless lm-eval is installed.

The harness keeps its own task files, and so its own prompts. Only the data is swapped for local files.
"""

import csv
from pathlib import Path

import numpy as np
import pytest
import yaml

from pocketmind.dataset.read.reader import DEFAULT_OPTIONS
from pocketmind.model.formats.huggingface_export import write_tokenizer
from pocketmind.model.loading import load_model
from pocketmind.scripts.scoring.exam import choice_log_probs, score_exam
from pocketmind.scripts.scoring.questions import read_exam
from tests.helpers import read_jsonl, reference_file, write_jsonl
from tests.model.formats.models import smollm2
from tests.scripts.parrot import parrot
from tests.scripts.server.local_server import local_server

lm_eval = pytest.importorskip("lm_eval")

TASKS = {  # the harness's task file, our exam file, and how many of its first questions
    "arc/arc_easy.yaml": ("en/arc_easy.jsonl", 60),
    "piqa/piqa.yaml": ("en/piqa.jsonl", 40),
    "ceval/ceval-valid_middle_school_geography.yaml": ("ceval/val/middle_school_geography_val.csv", 10),
    "ceval/ceval-valid_computer_network.yaml": ("ceval/val/computer_network_val.csv", 10),
    "cmmlu/cmmlu_elementary_commonsense.yaml": ("cmmlu/test/elementary_commonsense.csv", 10),
    "cmmlu/cmmlu_elementary_mathematics.yaml": ("cmmlu/test/elementary_mathematics.csv", 10),
}


def as_on_the_hub(path):
    """The records with the fields that the harness's tasks expect."""
    if path.suffix == ".csv":
        with path.open(encoding="utf-8", newline="") as file:
            return [{key or "id": value for key, value in row.items()} for row in csv.DictReader(file)]
    records = []
    for line in read_jsonl(path):
        question, choices, gold = (
            line["query"].removeprefix("Question: ").rstrip(),
            line["choices"],
            line["gold"],
        )
        if path.stem == "piqa":
            records.append({"goal": question, "sol1": choices[0], "sol2": choices[1], "label": gold})
        else:
            labels = list("ABCDE"[: len(choices)])
            records.append(
                {
                    "question": question,
                    "choices": {"text": choices, "label": labels},
                    "answerKey": labels[gold],
                }
            )
    return records


@pytest.fixture(scope="module")
def models():
    from lm_eval.models.huggingface import HFLM
    from transformers import PreTrainedTokenizerFast

    # AutoTokenizer in transformers 5 drops this tokenizer.json's rule for digits; this class keeps it.
    folder = smollm2()
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="<|im_end|>")
    harness = HFLM(str(folder), tokenizer=tokenizer, device="cpu", dtype="float32", batch_size=8)
    return load_model(folder, device="cpu"), harness


def evaluate(theirs, task_file, tmp_path, monkeypatch):
    from lm_eval.tasks import TaskManager

    name, count = TASKS[task_file]
    path = reference_file(f"data/eval/{name}")
    data = str(write_jsonl(tmp_path / "data.jsonl", as_on_the_hub(path)[:count]))
    splits = dict.fromkeys(("train", "validation", "val", "dev", "test"), data)
    local = {
        "include": str(Path(lm_eval.__file__).parent / "tasks" / task_file),
        "task": "local",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": splits, "cache_dir": str(tmp_path / "cache")},
    }
    (tmp_path / "local.yaml").write_text(yaml.safe_dump(local), encoding="utf-8")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # it would call its makers
    tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
    return path, lm_eval.simple_evaluate(theirs, tasks=["local"], task_manager=tasks, bootstrap_iters=0)


def test_the_harness_gets_our_accuracy_through_the_server(tmp_path, monkeypatch):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    write_tokenizer(parrot(), tmp_path)
    with local_server(context=1024) as server:
        theirs = LocalCompletionsAPI(
            base_url=f"{server.url}/v1/completions", model="any", tokenizer=str(tmp_path)
        )
        path, result = evaluate(theirs, "arc/arc_easy.yaml", tmp_path, monkeypatch)
    scores, harness = (
        score_exam(server.loaded, read_exam([str(path)], DEFAULT_OPTIONS, 60), 1024, 2048)[0],
        result["results"]["local"],
    )
    assert (scores["accuracy"], scores["accuracy_norm"]) == pytest.approx(
        (harness["acc,none"], harness["acc_norm,none"])
    )


@pytest.mark.parametrize("task_file", TASKS)
def test_the_same_likelihoods_picks_and_accuracy(models, task_file, tmp_path, monkeypatch):
    (ours, theirs), (name, count) = models, TASKS[task_file]
    path, result = evaluate(theirs, task_file, tmp_path, monkeypatch)
    samples = sorted(result["samples"]["local"], key=lambda sample: sample["doc_id"])
    expected = [[float(log_prob) for log_prob, _ in sample["filtered_resps"]] for sample in samples]

    exam = read_exam([str(path)], DEFAULT_OPTIONS, count)
    (questions,) = exam.values()
    # A few questions hold Windows line ends. Our reader makes those plain, and the harness keeps them.
    prompts = [sample["arguments"][0][0] for sample in samples]
    assert [question.prompt for question in questions] == [text.replace("\r\n", "\n") for text in prompts]
    found = choice_log_probs(ours, questions, 2048, 2048)
    gap = max(
        np.abs(np.subtract(found[i], expected[i])).max() for i in range(count) if "\r" not in prompts[i]
    )
    scores, harness = score_exam(ours, exam, 2048, 2048)[0], result["results"]["local"]
    print(f"{name}: {scores['accuracy']}, {scores['accuracy_norm']}; {harness}; largest gap {gap:.1e}")
    assert gap < 2e-3
    assert list(map(np.argmax, found)) == list(map(np.argmax, expected))
    assert (scores["accuracy"], scores["accuracy_norm"]) == pytest.approx(
        (harness["acc,none"], harness["acc_norm,none"])
    )
