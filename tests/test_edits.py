"""An edit of the model takes effect everywhere, or is refused. test_tour.py has the tour's own edits."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F

from pocketmind.model import InputError, LMConfig, Transformer, attention, load_model, save_model
from pocketmind.model.config import PRESETS
from pocketmind.model.kernels import fast_attention
from pocketmind.model.kernels.fast_packed import FastPacked
from pocketmind.model.store import behaviour
from pocketmind.model.store.behaviour import has_changed, record_behaviour
from pocketmind.model.transformer import FeedForward, RMSNorm
from pocketmind.scripts import convert_model, score_model
from tests.helpers import FIXTURES
from tests.trainer.interference import assert_identical, snapshot, stop_at

CONFIG = LMConfig(50, 32, 2, 4)
PLAIN = attention.plain_attention


def windowed(size):
    def attend(q, k, v, positions, config, dropout=0.0):
        each = [(i, slice(max(0, p + 1 - size), p + 1)) for i, p in enumerate(positions.tolist())]
        return torch.cat([PLAIN(q[i, None], k[s], v[s], torch.tensor([size]), config) for i, s in each])

    return attend


def relu_squared(monkeypatch):
    monkeypatch.setattr(F, "silu", lambda x: F.relu(x) ** 2)


@pytest.mark.parametrize(
    "edited",
    [
        lambda q, k, v, *rest: PLAIN(q * 1.01, k, v, *rest),
        lambda q, k, v, *rest: PLAIN(q, k.detach() + 0 * k, v, *rest),
        lambda q, k, v, positions, *rest: PLAIN(q, k, v, positions.clamp(min=3), *rest),
        windowed(200),
    ],
    ids=["another scale", "only another gradient", "only the first tokens", "only far tokens"],
)
def test_the_kernels_give_way_to_an_edited_definition(monkeypatch, edited):
    assert fast_attention.can_use_kernels(CONFIG, 4096)
    monkeypatch.setattr(attention, "plain_attention", edited)
    assert not fast_attention.can_use_kernels(CONFIG, 201)
    q, k, v = (torch.randn(210, heads, 8) for heads in (4, 2, 2))
    found = FastPacked([210], q.device).attend(q, k, v, CONFIG, 0.0)
    assert torch.equal(found, edited(q, k, v, torch.arange(210), CONFIG))


def test_samples_that_fit_inside_a_window_keep_the_kernels(monkeypatch):
    monkeypatch.setattr(attention, "plain_attention", windowed(128))
    assert [fast_attention.can_use_kernels(CONFIG, length) for length in (128, 129)] == [True, False]


def test_an_edited_kernel_gives_way_to_the_definition(monkeypatch):
    fused = fast_attention.fused_attention
    monkeypatch.setattr(
        fast_attention, "fused_attention", lambda q, *rest, **more: fused(2 * q, *rest, **more)
    )
    assert not fast_attention.can_use_kernels(LMConfig(51, 32, 2, 4), 10)


@pytest.mark.parametrize("layout", [attention.Packed, FastPacked])
def test_a_window_in_one_layout_alone_is_refused_however_wide(train, monkeypatch, layout):
    def attend(self, q, k, v, config, dropout):
        each = zip(*(x.split(self.lengths) for x in (q, k, v, self.positions)), strict=True)
        return torch.cat([windowed(30)(*sequence, config) for sequence in each])

    monkeypatch.setattr(layout, "attend", attend)
    with pytest.raises(InputError, match="other logits in chat than in training.*plain_attention"):
        train("pretrain", "a")


def test_a_run_does_not_resume_under_another_model(train, tmp_path, monkeypatch):
    whole = train("pretrain", "whole")
    train("pretrain", "a", expect=143, before_step=stop_at(2))
    before = snapshot(tmp_path)
    with monkeypatch.context() as edit:
        relu_squared(edit)
        for name in ("a", "whole"):
            with pytest.raises(InputError, match="computed something else.*Undo the edit"):
                train("pretrain", name)
    assert snapshot(tmp_path) == before
    assert_identical(train("pretrain", "a").weights, whole.weights)


def test_every_use_of_weights_is_refused_under_another_model(train, toy, tmp_path, monkeypatch):
    run, old_base = train("pretrain", "a"), FIXTURES / "v1/pretrain_8.pth"
    adapter = train("lora", "lora", "--from_weight", old_base, "--max_seq_len", 256).path
    save_model(load_model(old_base), tmp_path / "saved.pth")
    relu_squared(monkeypatch)
    uses = [
        lambda: load_model(run.path),
        lambda: load_model(run.folder / "checkpoint_0000006.pt"),
        lambda: load_model(tmp_path / "saved.pth"),
        lambda: load_model(old_base, lora_path=adapter),
        lambda: score_model.main(["--weight", str(run.path), "--data_path", str(toy.text)]),
        lambda: convert_model.main(
            ["--weight", str(run.path), "--to", "transformers", "--out_dir", str(tmp_path)]
        ),
        lambda: train("sft", "b", "--from_weight", run.path),
    ]
    for use in uses:
        with pytest.raises(InputError, match=behaviour.OVERRIDE):
            use()
    load_model(old_base)  # it has no record
    with monkeypatch.context() as allowed:
        allowed.setenv(behaviour.OVERRIDE, "1")
        tuned = train("sft", "b", "--from_weight", run.path)
    load_model(tuned.path)  # which has the new code's


EDITS = {
    "GELU": (F, "silu", F.gelu),
    "another epsilon": (RMSNorm, "forward", lambda self, x: F.rms_norm(x, x.shape[-1:], self.weight, 1e-6)),
    "no gate": (FeedForward, "forward", lambda self, x: self.down_proj(F.silu(self.up_proj(x)))),
    "capped logits": (Transformer, "logits", lambda self, x: 30 * (self.lm_head(x) / 30).tanh()),
    "a window of 2,000": (attention, "plain_attention", windowed(2000)),
    "the least likely experts": (torch.Tensor, "topk", lambda self, k: torch.topk(self, k, largest=False)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_record_sees_an_edit(monkeypatch, edit):
    record = record_behaviour(LMConfig(50, 32, 2, 4, max_seq_len=2048, use_moe=True))
    assert not has_changed(record)
    monkeypatch.setattr(*EDITS[edit])
    assert has_changed(record)


@pytest.mark.parametrize("preset", PRESETS)
def test_rounding_is_far_from_tripping_the_record(monkeypatch, preset):
    record = record_behaviour(LMConfig(**PRESETS[preset]))
    monkeypatch.setattr(behaviour, "_TOLERANCE", 1e-4)
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    monkeypatch.setattr(Transformer, "float", Transformer.double)
    with torch.autocast("cpu", torch.bfloat16):
        assert not has_changed(record)


@pytest.mark.parametrize("record", json.loads((FIXTURES / "v3/behaviour.json").read_text()))
def test_released_records_still_hold(record):
    assert not has_changed(record)


def test_a_stored_file_with_a_record_opens(tmp_path, monkeypatch):
    path = shutil.copy(FIXTURES / "v3/recorded_8.pth", tmp_path)
    load_model(path)
    relu_squared(monkeypatch)
    with pytest.raises(InputError, match="computed something else"):
        load_model(path)
