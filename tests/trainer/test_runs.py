"""Whole runs of every stage: what they write, and how they resume."""

import math
import shutil
import signal
import time

import pytest
import torch

from pocketmind.model import InputError, load_model
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.optimizers import lr_schedule
from tests.helpers import read_jsonl, write_jsonl
from tests.trainer.interference import STAGES, assert_identical, run_stage, snapshot, stop_at


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("recipe", ["classic", "fast"])
def test_a_stopped_run_resumes_bit_for_bit(train, stage, recipe):
    flags = ["--recipe", recipe, "--dropout", 0.1, "--max_steps", 11, "--eval_interval", 2]  # past an epoch
    whole = train(stage, "whole", *flags)
    assert len(train(stage, "parts", *flags, expect=143, before_step=stop_at(4)).lines) == 4
    parts = train(stage, "parts", *flags)
    assert_identical(parts.weights, whole.weights)
    assert (parts.losses, parts.validation) == (whole.losses, whole.validation)
    assert [event["kind"] for event in parts.events] == ["stop", "resume"]


@pytest.mark.parametrize("stage", STAGES)
def test_accumulation_and_execution_flags_leave_the_curve_alone(train, stage):
    expected = train(stage, "8x1", "--max_steps", 9).losses  # the epoch's short last step included
    for i, flags in enumerate(
        ["--batch_size 1 --accumulation_steps 8", "--max_batch_size 3 --use_checkpoint"]
    ):
        assert train(stage, str(i), "--max_steps", 9, *flags.split()).losses == pytest.approx(
            expected, abs=1e-4
        )


def test_what_a_run_writes(train, toy):
    run = train("sft", "a", "--max_steps", 3, "--learning_rate", 0.002)
    names = "step loss perplexity lr grad_norm tokens tokens_per_s tflops padding peak_memory_mb elapsed_s"
    assert set(run.lines[0]) == set(names.split())
    assert max(line["lr"] for line in run.lines) == 0.002
    assert [set(line) for line in run.validation] == [{"step", "val_loss", "val_bpb"}]
    assert (run.folder / "report.html").exists()
    final = torch.load(run.folder / "checkpoint_0000003.pt", weights_only=True)["state"]["weights"]
    assert_identical(run.weights, final)
    assert load_model(run.path).is_chat


def test_held_out_figures_are_those_of_the_saved_model(train, toy, tmp_path):
    text = "猫 likes the 小鸟"
    run = train("pretrain", "a", "--val_path", write_jsonl(tmp_path / "val.jsonl", [{"text": text}]))
    ids = torch.tensor([1, *toy.tokenizer.encode(text), 2])
    logits = load_model(run.path, device="cpu").model(ids[None, :-1])[0]
    loss = torch.nn.functional.cross_entropy(logits, ids[1:]).item()
    bits_per_byte = loss * (len(ids) - 1) / math.log(2) / len(text.encode())
    assert run.validation == [
        pytest.approx({"step": 6, "val_loss": loss, "val_bpb": bits_per_byte}, abs=1e-5)
    ]


def test_a_finished_run_is_untouched_and_its_config_names_it(train, tmp_path, capsys):
    run = train("sft", "a", "--recipe", "fast")
    before = snapshot(tmp_path / "a")
    assert run_stage("sft", ["--config", str(run.folder / "config.yaml"), "--log_interval", "3"]) == 0
    assert "already finished" in capsys.readouterr().err and snapshot(tmp_path / "a") == before
    run.path.unlink()
    assert_identical(train("sft", "a", "--recipe", "fast").weights, run.weights)


@pytest.mark.parametrize("stage", ["sft", "lora"])
@pytest.mark.parametrize("harm", ["cut", "flip", "empty"])
def test_a_finished_runs_damaged_weights_are_written_again(train, capsys, stage, harm):
    run = train(stage, "a")
    data = bytearray(run.path.read_bytes())
    data[data.index(next(iter(run.weights.values())).numpy().tobytes())] ^= 1
    run.path.write_bytes({"cut": data[:9000], "flip": data, "empty": b""}[harm])
    assert_identical(train(stage, "a").weights, run.weights)
    assert "written again" in capsys.readouterr().err


def test_other_weights_put_in_a_finished_runs_place_are_kept(train, toy):
    run = train("sft", "a")
    shutil.copy(toy.base, run.path)
    assert train("sft", "a").path.read_bytes() == toy.base.read_bytes()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--seed 1", "seed"),
        ("--batch_size 4", "batch_size"),
        ("--n_layers 1", "n_layers"),
        ("--max_steps 7", "max_steps"),
    ],
)
def test_a_changed_setting_is_named_and_nothing_is_lost(train, tmp_path, flags, named):
    first = train("pretrain", "a")
    before = snapshot(tmp_path / "a")
    with pytest.raises(InputError, match=f"{named} \\(was .*--restart"):
        train("pretrain", "a", *flags.split())
    assert snapshot(tmp_path / "a") == before
    assert train("pretrain", "a", *flags.split(), "--restart").losses != first.losses


def test_data_is_judged_by_content(train, toy, tmp_path):
    train("pretrain", "a")
    train("pretrain", "a", "--data_path", shutil.copy(toy.text, tmp_path / "另一个 name.jsonl"))
    with pytest.raises(InputError, match="training data"):
        train("pretrain", "a", "--data_path", write_jsonl(tmp_path / "less.jsonl", read_jsonl(toy.text)[1:]))


def test_weights_without_a_run_are_never_overwritten(train, toy, tmp_path):
    (tmp_path / "a").mkdir()
    shutil.copy(toy.base, tmp_path / "a/run_32.pth")
    with pytest.raises(InputError, match="differs from this command"):
        train("pretrain", "a")
    torch.save(dict(torch.load(toy.base)), tmp_path / "a/bare_32.pth")
    with pytest.raises(InputError, match="exists"):
        train("pretrain", "a", "--save_weight", "bare")
    with pytest.raises(InputError, match="starts from"):
        train("sft", "a", "--from_weight", "run", "--restart")
    assert (tmp_path / "a/run_32.pth").read_bytes() == toy.base.read_bytes()


@pytest.mark.parametrize("stage", ["sft", "lora", "dpo"])
def test_a_run_folder_alone_resumes_elsewhere(train, toy, tmp_path, stage):
    base = ["--from_weight", shutil.copy(toy.base, tmp_path / "base.pth")]
    whole = train(stage, "whole", *base)
    stopped = train(stage, "here", *base, expect=130, before_step=stop_at(3, signal.SIGINT))
    shutil.copytree(stopped.folder, tmp_path / "别处 there/run_32")
    (tmp_path / "base.pth").unlink()
    assert_identical(train(stage, "别处 there", *base).weights, whole.weights)


@pytest.mark.parametrize("harm", ["cut", "flip", "empty"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, capsys, harm):
    whole = train("pretrain", "whole", "--save_interval", 2)
    stopped = train("pretrain", "a", "--save_interval", 2, expect=143, before_step=stop_at(5))
    newest = stopped.folder / "checkpoint_0000005.pt"
    data = bytearray(newest.read_bytes())
    data[len(data) // 2] ^= 1
    newest.write_bytes({"cut": data[:9000], "flip": data, "empty": b""}[harm])
    with (stopped.folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    again = train("pretrain", "a", "--save_interval", 2)
    assert "Resuming from step 4" in capsys.readouterr().err
    assert_identical(again.weights, whole.weights)
    assert again.losses == whole.losses


def test_max_minutes_ends_the_schedule_in_time(train, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[-1])
    three_seconds_each = dict.fromkeys(range(99), lambda run: clock.append(3.0 * run.step))
    flags = ["--recipe", "fast", "--max_steps", 10**6, "--max_minutes", 1, "--learning_rate", 0.01]
    run = train("pretrain", "a", *flags, before_step=three_seconds_each)
    rates = [line["lr"] for line in run.lines]
    assert (len(rates), run.validation[-1]["step"]) == (19, 19)
    assert max(rates) == 0.01 and rates[-1] < 0.002


def test_schedules():
    cosine, hold = TrainConfig(warmup_steps=100), TrainConfig(schedule="hold_decay", warmup_steps=0)
    assert [lr_schedule(cosine, step, 1100) for step in (1, 100, 600, 1100)] == pytest.approx(
        [0.01, 1, 0.55, 0.1]
    )
    assert [lr_schedule(hold, step, 1000) for step in (1, 401, 701)] == pytest.approx([1, 1, 0.5])


def test_lora_starts_at_its_base_merges_exactly_and_knows_its_base(train, toy, tmp_path):
    from pocketmind.model.lora import add_lora

    ten = ["--data_path", write_jsonl(tmp_path / "ten.jsonl", read_jsonl(toy.chats)[:10])]
    run = train("lora", "a", *ten, "--lora_rank", 2, "--lora_alpha", 6, "--lora_targets", "v_proj,up_proj")
    tuned = train("sft", "b", *ten)
    assert run.losses[0] == pytest.approx(tuned.losses[0], abs=1e-5)
    assert len(run.weights) == 2 * 2 * 2
    unmerged, ids = load_model(toy.base, device="cpu").model, torch.tensor([[1, 5, 9, 40]])
    before = unmerged(ids)
    add_lora(unmerged, 2, 6, ["v_proj", "up_proj"])
    unmerged.load_state_dict(run.weights, strict=False)
    torch.testing.assert_close(
        load_model(toy.base, device="cpu", lora_path=run.path).model(ids), unmerged(ids)
    )
    assert not torch.allclose(before, unmerged(ids), atol=1e-3)
    with pytest.raises(InputError, match="other weights"):
        load_model(tuned.path, lora_path=run.path)


def test_dpo_starts_at_ln_2_and_learns_the_preference_at_its_default_rate(train):
    run = train("dpo", "a", "--max_steps", 125, "--max_seq_len", 1024)  # as an epoch of 1,000 pairs
    assert load_model(run.path).model.config.max_seq_len < 200  # the longest text, and not the flag
    assert run.losses[0] == pytest.approx(math.log(2), abs=1e-5) and "perplexity" not in run.lines[0]
    assert run.validation[-1]["val_accuracy"] == 1 and run.validation[-1]["val_loss"] < 0.68


def test_a_teacher_with_another_tokenizer_is_refused(train, toy, tmp_path):
    from pocketmind.dataset.bpe import train_tokenizer

    train_tokenizer([str(toy.pairs)], tmp_path / "other", 320)
    teacher = train("pretrain", "a", "--tokenizer_path", tmp_path / "other").path
    with pytest.raises(InputError, match="another tokenizer"):
        train("distill", "b", "--from_teacher_weight", teacher)


def test_moe_trains_with_muon_and_logs_its_load(train):
    run = train("pretrain", "a", "--use_moe", "--recipe", "fast", "--max_steps", 12)
    assert run.path.name == "run_32_moe.pth" and run.losses[-1] < run.losses[0] - 0.5
    assert sum(run.lines[-1]["expert_load"]) == pytest.approx(1, abs=1e-5)


def test_a_mistyped_base_is_not_taken_for_one_that_has_moved(train):
    train("sft", "a")
    with pytest.raises(InputError, match="No weights named"):
        train("sft", "a", "--from_weight", "pretrian")


@pytest.mark.parametrize(
    ("flags", "trained", "factor"), [([], 2048, 1), (["--inference_rope_scaling"], 512, 4)]
)
def test_a_model_trains_on_at_four_times_its_length(train, tmp_path, flags, trained, factor):
    book = write_jsonl(tmp_path / "book.jsonl", [{"text": "the cat sees a bird . " * 2000}])
    base = train("pretrain", "base", "--data_path", book, "--max_seq_len", 512, "--batch_size", 1).path
    longer = ["--from_weight", base, "--data_path", book, "--max_seq_len", 2048, "--batch_size", 1]
    run = train("pretrain", "a", *longer, "--drop_last", *flags)
    config = load_model(run.path).model.config
    assert (config.max_seq_len, config.yarn_factor, config.context_len) == (trained, factor, 2048)
    assert run.lines[-1]["tokens"] > 4 * 2048 and run.losses[-1] < run.losses[0]
