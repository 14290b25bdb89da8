"""A loss that blows up and stays finite, and healthy runs that only look as if it had."""

import itertools
import json
import random

import pytest

from pocketmind.errors import RunError
from tests.helpers import read_jsonl, run, write_jsonl
from tests.trainer.interference import STAGES, after_decoder


def magnified(is_spoilt):
    calls = itertools.count(1)
    return after_decoder(lambda hidden: hidden * (1000 if is_spoilt(next(calls)) else 1))


def test_a_lone_spike_is_skipped(train):
    with magnified(lambda call: call == 3):
        spiked = train("pretrain", "a")
    assert [(event["step"], "is usual" in event["message"]) for event in spiked.events] == [(3, True)]
    assert [line["step"] for line in spiked.lines] == [1, 2, 4, 5, 6] and spiked.status["state"] == "finished"


def test_a_spike_in_the_last_step_is_only_a_spike(train):
    with magnified(lambda call: call == 6):
        spiked = train("pretrain", "a", "--val_fraction", 0)
    assert [event["kind"] for event in spiked.events] == ["skipped"]


def test_a_lasting_blow_up_is_rolled_back(train):
    ruin = iter([1000.0])
    before_step = {6: lambda run: run.model.model.norm.weight.data.mul_(next(ruin, 1))}
    fixed = train("pretrain", "a", "--max_steps", 12, "--save_interval", 4, before_step=before_step)
    assert [event["kind"] for event in fixed.events] == ["skipped"] * 3 + ["rollback"]
    assert len(fixed.losses) == 12 and max(fixed.losses) < 6


def test_a_rate_of_five_ends_as_diverged(stage_flags, tmp_path):
    flags = stage_flags("pretrain", tmp_path, "--learning_rate", 5, "--d_model", 128)
    said = run("trainer/train_pretrain.py", *flags, expect=1)
    assert "diverged" in said.stderr and "--learning_rate" in said.stderr and "Finished" not in said.stderr
    assert json.loads((tmp_path / "run_128/status.json").read_text())["state"] == "diverged"
    assert "<b>Diverged</b>" in (tmp_path / "run_128/report.html").read_text(encoding="utf-8")


def test_a_run_that_only_rollbacks_saved_says_so(train, capsys):
    saved = train("pretrain", "a", "--learning_rate", 5)  # so narrow a model survives an eighth of that
    assert saved.val_losses[6] < saved.val_losses[0]
    assert "lowered the learning rate from 5 to 0.625" in capsys.readouterr().err
    assert all(line["tokens_per_s"] > 0 for line in saved.lines)


@pytest.fixture
def noisy_pairs(toy, tmp_path):
    """Like real preferences, and unlike the toy ones, no model can get them all right."""

    def flags(reversed_pairs):
        pairs = read_jsonl(toy.pairs)
        pairs += [{"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in pairs[:reversed_pairs]]
        return ["--data_path", write_jsonl(tmp_path / "noisy.jsonl", pairs), "--max_seq_len", 256]

    return flags


RUINED_AT_ONCE = itertools.product(  # the first update of DPO or LoRA does not ruin the loss
    ["pretrain", "sft", "distill"], ["--max_steps 1", "--max_steps 2 --val_fraction 0"]
)


@pytest.mark.parametrize(
    ("stage", "more"), [*((stage, "--max_steps 30") for stage in STAGES), *RUINED_AT_ONCE]
)
def test_no_ruined_run_finishes(train, noisy_pairs, stage, more):
    data = noisy_pairs(20) if stage == "dpo" else []
    with pytest.raises(RunError, match="diverged"):
        train(stage, "a", *data, "--learning_rate", 5000 if stage == "lora" else 50, *more.split())


def test_activations_that_overflow_into_zeros_are_a_bad_step(train):
    run = train("lora", "a", "--learning_rate", 500, "--max_steps", 30)
    assert "rollback" in [event["kind"] for event in run.events]
    assert all(line["grad_norm"] > 0 for line in run.lines)


@pytest.mark.parametrize("flags", ["--batch_size 1", "--batch_size 4", "--batch_size 16 --curriculum"])
def test_memorised_text_among_noise_is_healthy(train, tmp_path, flags):
    draw = random.Random(0)
    noise = [{"text": "".join(chr(draw.randrange(0x4E00, 0x9FFF)) for _ in range(30))} for _ in range(32)]
    easy = [{"text": "the cat sees a bird"}] * (1600 if "curriculum" in flags else 600)
    data = ["--data_path", write_jsonl(tmp_path / "mixed.jsonl", easy + noise), "--val_fraction", 0]
    healthy = train("pretrain", "a", *data, *flags.split(), "--max_steps", 110, "--learning_rate", 0.02)
    assert not healthy.events and min(healthy.losses) < 0.3 and max(healthy.losses[40:]) > 5


def test_dpo_on_contradictory_pairs_is_healthy(train, noisy_pairs):
    data = noisy_pairs(3)
    healthy = train(
        "dpo", "a", *data, "--batch_size", 1, "--max_steps", 80, "--learning_rate", 0.01, "--beta", 0.5
    )
    assert not healthy.events and max(healthy.losses) > 4
