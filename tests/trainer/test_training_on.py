"""Going further: --extend, starting from a weight or a checkpoint, best.pth and --patience."""

import shutil
import time

import pytest
import torch

from pocketmind.model import InputError, load_model
from pocketmind.model.formats.model_card import model_card
from pocketmind.model.loading import read_weights
from pocketmind.trainer.report.history import read_histories
from pocketmind.trainer.report.overview import figures
from pocketmind.trainer.run import validation
from pocketmind.trainer.run.checkpoints import note_validation
from tests.helpers import read_jsonl, run, write_jsonl
from tests.trainer.interference import STAGES, assert_identical, run_stage, snapshot, stop_at

FAST = ["--recipe", "fast"]


def recording(seen, steps):
    return {step: lambda run: seen.append(run.files.indices(run.step)) for step in steps}


@pytest.mark.parametrize("stage", STAGES)
def test_an_extended_run_is_one_curve_on_unseen_data_and_resumes_exactly(train, stage):
    seen, flags = [], [*FAST, "--batch_size", 4]
    first = train(stage, "a", *flags, "--max_steps", 4, before_step=recording(seen, range(1, 5)))
    train(stage, "b", *flags, "--max_steps", 4)
    longer = [*flags, "--max_steps", 8, "--extend"]
    whole = train(stage, "a", *longer, before_step=recording(seen, range(1, 9)))
    assert whole.losses[:4] == first.losses and [line["step"] for line in whole.lines] == list(range(1, 9))
    assert len({index for step in seen for index in step}) == 32 and list(whole.val_losses) == [0, 4, 8]
    assert (whole.status["state"], whole.status["total_steps"]) == ("finished", 8)
    train(stage, "b", *longer, expect=143, before_step=stop_at(6))
    assert_identical(train(stage, "b", *longer[:-1]).weights, whole.weights)


def test_the_rate_climbs_back_to_the_longer_schedule(train):
    flags = [*FAST, "--warmup_steps", 4, "--learning_rate", 0.01]
    planned = [line["lr"] for line in train("pretrain", "planned", *flags, "--max_steps", 30).lines]
    train("pretrain", "a", *flags, "--max_steps", 10)
    rates = [line["lr"] for line in train("pretrain", "a", *flags, "--max_steps", 30, "--extend").lines]
    assert rates[9] < rates[10] < rates[11] < planned[11] and rates[14:] == planned[14:]


@pytest.mark.parametrize(("optimizer", "share"), [("muon", 0.68), ("adamw", 1.0)])
def test_beside_muon_the_embeddings_rate_comes_back_only_in_part(train, optimizer, share):
    flags = [*FAST, "--optimizer", optimizer, "--warmup_steps", 1, "--decay_fraction", 0.5]
    rates = []
    note = {14: lambda run: rates.append(run.optimizer.param_groups[-1]["lr"])}
    train("pretrain", "planned", *flags, "--max_steps", 16, before_step=note)
    train("pretrain", "a", *flags, "--max_steps", 10)  # its last step is at a fifth of the peak
    train("pretrain", "a", *flags, "--max_steps", 16, "--extend", before_step=note)
    assert rates[1] == pytest.approx(share * rates[0])


@pytest.mark.parametrize("warmup_steps", [1, 4])
def test_extended_before_its_decay_it_is_the_run_planned_that_long(train, warmup_steps):
    flags = [*FAST, "--warmup_steps", warmup_steps, "--learning_rate", 0.01, "--decay_fraction", 0.5]
    planned = train("pretrain", "planned", *flags, "--max_steps", 14)
    train("pretrain", "a", *flags, "--max_steps", 10, expect=143, before_step=stop_at(3))
    assert_identical(train("pretrain", "a", *flags, "--max_steps", 14, "--extend").weights, planned.weights)


def test_dpos_new_pairs_are_scored_by_the_starting_weights(train):
    def reference(finished):
        return torch.load(finished.folder / "checkpoint_0000004.pt")["state"]["kept"]["reference"]

    flags = ["--learning_rate", 0.01, "--max_steps"]
    train("dpo", "a", *flags, 1)
    extended, planned = train("dpo", "a", *flags, 4, "--extend"), train("dpo", "b", *flags, 4)
    torch.testing.assert_close(reference(extended), reference(planned), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--max_steps 9", "add --extend"),
        ("--max_steps 5 --extend", "larger total"),
        ("--max_steps 9 --extend --seed 2", "seed"),
        ("--max_steps 9 --extend --restart", "one of them"),
        ("--max_steps 9 --extend --save_weight typo", "no run to extend"),
    ],
)
def test_what_cannot_be_extended_is_left_alone(train, tmp_path, flags, said):
    train("pretrain", "a")
    before = snapshot(tmp_path / "a")
    with pytest.raises(InputError, match=said):
        train("pretrain", "a", *flags.split())
    assert snapshot(tmp_path / "a") == before


def without_max_steps(flags):
    place = flags.index("--max_steps")
    return flags[:place] + flags[place + 2 :]


def test_minutes_are_filled_with_up_to_four_passes_and_can_be_extended(
    stage_flags, tmp_path, monkeypatch, capsys
):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[-1])
    three_seconds_each = dict.fromkeys(range(99), lambda run: clock.append(clock[-1] + 3))
    flags = without_max_steps(stage_flags("pretrain", tmp_path, *FAST))  # 8 steps are one pass
    for more, steps in [(["--max_minutes", 1], 19), (["--max_minutes", 10, "--extend"], 32)]:
        assert run_stage("pretrain", [*flags, *more], three_seconds_each) == 0
        assert read_jsonl(tmp_path / "run_32/metrics.jsonl")[-1]["step"] == steps
    said = capsys.readouterr().err
    assert "It saw the data 2.38 times" in said and said.count("past 4 passes") == 1


def test_a_run_says_how_much_of_the_data_it_sees(train, capsys):
    train("pretrain", "a", "--max_steps", 2)
    said = capsys.readouterr().err
    assert "It will see 25% of the data" in said and "It saw 25% of the data" in said


@pytest.mark.parametrize("stage", ["pretrain", "sft", "lora"])
def test_a_run_does_not_replay_its_parents_batches(train, stage):
    seen = []
    weights = train(stage, "0", before_step=recording(seen, [1])).path
    for child in "12":
        weights = train(stage, child, "--from_weight", weights, before_step=recording(seen, [1])).path
    assert len({tuple(step) for step in seen}) == 3


@pytest.fixture
def overfitting(toy, tmp_path):
    few = write_jsonl(tmp_path / "few.jsonl", read_jsonl(toy.text)[:3])
    other = write_jsonl(tmp_path / "other.jsonl", [{"text": "a dog likes 小鸟 . 猫 sees the bird"}])
    return [
        "--data_path",
        few,
        "--val_path",
        other,
        "--max_steps",
        60,
        "--learning_rate",
        0.03,
        "--eval_interval",
        4,
    ]


def test_the_best_weights_are_kept_and_named(train, overfitting, capsys):
    whole = train("pretrain", "a", *overfitting)
    step = min(whole.val_losses, key=whole.val_losses.get)
    assert 0 < step < 60 and not whole.events
    said = capsys.readouterr().err
    assert f"at step {step}, then" in said and f"give --from_weight {whole.folder / 'best.pth'}" in said
    then = train("pretrain", "b", *overfitting, expect=143, before_step=stop_at(step))
    assert_identical(torch.load(whole.folder / "best.pth"), then.weights)
    assert_identical(torch.load(train("pretrain", "b", *overfitting).folder / "best.pth"), then.weights)
    assert not (train("pretrain", "a", "--restart").folder / "best.pth").exists()  # now the last are the best


@pytest.mark.parametrize(
    ("how", "number"), [(["--extend", "--max_steps", 62], 2), (["--restart", "--max_steps", 2], 1)]
)
def test_the_best_weights_are_finished_and_a_copy_of_them_is_kept(train, overfitting, tmp_path, how, number):
    whole = train("pretrain", "a", *overfitting)
    best = torch.load(shutil.copy(whole.folder / "best.pth", whole.path))
    assert read_weights(whole.path).origin["ending"] == "steps"
    train("dpo", "a", "--from_weight", "run", "--save_weight", "run_dpo", "--max_steps", 1)
    assert run_stage("pretrain", ["--config", whole.folder / "config.yaml", *how]) == 0
    for name in ("run_32.1.pth", f"run_32.{number}.best.pth"):
        assert_identical(torch.load(tmp_path / "a/kept" / name), best)


@pytest.mark.parametrize("more", [[], ["--patience", 3]])
def test_the_best_weights_stay_the_best_through_an_extension(train, overfitting, capsys, more):
    first = train("pretrain", "a", *overfitting, *more)
    best = torch.load(first.folder / "best.pth")
    step, loss = min(first.val_losses.items(), key=lambda point: point[1])
    capsys.readouterr()
    longer = train("pretrain", "a", *overfitting, *more, "--max_steps", 68, "--extend")
    assert min(longer.val_losses.values()) == loss and longer.status["step"] > first.status["step"]
    assert_identical(longer.weights if more else torch.load(first.folder / "best.pth"), best)
    said = f"best weights, of step {step} " if more else f"give --from_weight {first.folder / 'best.pth'}"
    assert said in capsys.readouterr().err
    train("pretrain", "a", *overfitting, *more, "--max_steps", 68)  # a kill may have cut its last words off
    assert said in capsys.readouterr().err


def test_a_finished_best_that_the_last_step_beats_is_kept(train, overfitting, tmp_path, monkeypatch):
    best = torch.load(train("pretrain", "a", *overfitting).folder / "best.pth")
    monkeypatch.setattr(validation, "note_validation", lambda run, loss: note_validation(run, 0.5))
    longer = train("pretrain", "a", *overfitting, "--max_steps", 62, "--extend")
    assert not (longer.folder / "best.pth").exists()
    assert_identical(torch.load(tmp_path / "a/kept/run_32.2.best.pth"), best)


def test_after_patience_all_give_the_figures_of_the_weights_that_were_kept(train, overfitting, capsys):
    whole = train("pretrain", "a", *overfitting, "--patience", 3)
    step, loss = min(whole.val_losses.items(), key=lambda point: point[1])
    (history,), weights = read_histories([whole.folder]), read_weights(whole.path)
    assert (whole.status["outcome"]["step"], whole.status["outcome"]["val_loss"]) == (step, loss)
    assert whole.status["outcome"].items() <= weights.origin.items()
    assert float(figures(history)["Validation loss"]) == pytest.approx(loss, rel=1e-3)
    card = model_card(weights, "name", {"model_type": "llama"})
    for text in (capsys.readouterr().err, (whole.folder / "report.html").read_text("utf-8"), card):
        assert f"kept its best weights, of step {step} out of {step + 12}" in text
    whole.path.unlink()
    (whole.folder / "best.pth").unlink()  # so only the checkpoint's are left
    assert train("pretrain", "a", *overfitting, "--patience", 3).status["outcome"]["step"] == step + 12


def test_patience_ends_a_run_also_across_a_resume(train, overfitting):
    whole = train("pretrain", "a", *overfitting, "--patience", 3)
    best = min(whole.val_losses, key=whole.val_losses.get)
    assert (whole.status["state"], whole.status["step"]) == ("finished", best + 12) and best + 12 < 60
    train("pretrain", "b", *overfitting, "--patience", 3, expect=143, before_step=stop_at(best + 5))
    assert_identical(train("pretrain", "b", *overfitting, "--patience", 3).weights, whole.weights)


def test_step_0_is_the_starting_model_and_is_logged_once(train, toy, tmp_path):
    flags = ["--from_weight", toy.base, "--save_interval", 6]
    first = train("pretrain", "a", *flags)
    base = read_jsonl(toy.base.with_suffix("") / "metrics.jsonl")[-1]
    assert train("pretrain", "b", *flags, "--max_seq_len", 512).val_losses[0] == pytest.approx(
        base["val_loss"]
    )
    (first.folder / "checkpoint_0000006.pt").unlink()
    train("pretrain", "a", *flags)
    assert [line["step"] for line in read_jsonl(first.folder / "metrics.jsonl")].count(0) == 1


def test_a_checkpoint_serves_as_a_weight(train, toy, tmp_path):
    ids = torch.tensor([[1, 5, 9, 40]])
    tuned, adapter = train("sft", "a"), train("lora", "b")
    of_tuned, of_adapter = (found.folder / "checkpoint_0000006.pt" for found in (tuned, adapter))

    def logits(path, **options):
        return load_model(path, device="cpu", **options).model(ids)

    assert torch.equal(logits(of_tuned), logits(tuned.path))
    assert torch.equal(logits(of_adapter), logits(toy.base, lora_path=adapter.path))
    assert torch.equal(logits(toy.base, lora_path=of_adapter), logits(of_adapter))
    from_file = train("dpo", "c", "--from_weight", tuned.path)
    assert_identical(train("dpo", "d", "--from_weight", of_tuned).weights, from_file.weights)
    run("scripts/convert_model.py", "--weight", of_tuned, "--to", "pth", "--output", tmp_path / "taken.pth")
    with pytest.raises(InputError, match="starts from"):  # it would be deleted on the way
        train("sft", "a", "--from_weight", of_tuned, "--restart")
    damaged = torch.load(shutil.copy(of_tuned, tmp_path / "damaged.pt"))
    damaged["state"]["weights"]["model.norm.weight"][0] += 1
    torch.save(damaged, tmp_path / "damaged.pt")
    with pytest.raises(InputError, match="damaged"):
        logits(tmp_path / "damaged.pt")
