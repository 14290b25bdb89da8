"""Every stage runs the model's own modules, so an ordinary edit works everywhere or is refused."""

import copy
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import pocketmind
from pocketmind.dataset.batches import Sample, collate_fn
from pocketmind.model import InputError, LMConfig, Sampling, Transformer, load_model, save_model, transformer
from pocketmind.model.generation import compiled
from pocketmind.model.generation.generator import Generator
from pocketmind.model.generation.texts import generate_replies
from pocketmind.model.kernels.grouped_attention import attend_in_groups
from pocketmind.model.store.building import skeleton
from pocketmind.model.transformer import Linear
from pocketmind.trainer.objectives import log_probs, next_token_loss, scored_logits
from pocketmind.trainer.optimizers import orthogonalize
from pocketmind.trainer.speed.compiling import compile_muon
from pocketmind.trainer.speed.plan import Plan
from pocketmind.trainer.stage import stages
from pocketmind.trainer.train_full_sft import STAGE as SFT
from tests.helpers import ROOT, run
from tests.model.formats.edited_tree import copy_source
from tests.test_tour import apply
from tests.trainer.interference import assert_identical, stop_at
from tests.trainer.one_step import bare_run, flat_gradient, one_step
from tests.trainer.test_gradients import CONFIG, all_logits, assert_same, make_model, make_samples, ours

KINDS = [
    {},
    {"use_moe": True, "shared_experts": 0, "qk_norm": True},
    {"architecture": "plus"},
    {"lora": True},
]


@pytest.fixture
def traced(monkeypatch):
    """The compiler's tracing, which decides graphs and hooks, without its slow C++."""
    torch._dynamo.reset()
    counters.clear()
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend="eager"))
    decode = torch.compile(compiled._compiled_decode.__wrapped__)
    monkeypatch.setattr(compiled, "_compiled_decode", decode)


def hook_every_leaf(model):
    """Returns the names of those that have not run yet, as a function."""
    ran = {}
    for name, module in model.named_modules():
        if not list(module.children()):
            ran[name] = torch.zeros(())
            module.register_forward_hook(lambda *_, count=ran[name]: (count.add_(1), None)[1])
    return lambda: [name for name, count in ran.items() if not count]


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("plan", [Plan(150), Plan(150, "ffn", int8=True), Plan(150, compiled=True)], ids=str)
def test_every_module_runs_in_a_training_step(traced, kind, plan):
    step = bare_run(make_model(**kind), CONFIG, plan)
    idle = hook_every_leaf(step.model)  # after it was compiled
    assert len(idle()) > 25
    one_step(step, make_samples())
    assert idle() == []


@pytest.mark.parametrize("how", ["plain", "int8", "compiled"])
@pytest.mark.parametrize("shape", [{}, {"architecture": "plus"}], ids=str)
def test_every_module_runs_for_each_token_of_a_chat(traced, toy, tmp_path, shape, how):
    model = Transformer(LMConfig(toy.tokenizer.vocab_size, 32, 2, 4, **shape))
    save_model(model, tmp_path / "a.pth", tokenizer_path=toy.folder)
    loaded = load_model(tmp_path / "a.pth", device="cpu", int8=how == "int8")
    if how == "compiled":
        loaded.compiled = compiled.compile_for_decoding(loaded.model, slots=1)
        assert loaded.compiled and not counters["graph_break"]
    generator = Generator(loaded, 1, 32)
    generator.start([1, 60, 70], Sampling(5, temperature=0))
    idle = hook_every_leaf(loaded.model)
    generator.step()
    assert idle() == []


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_the_blocks_are_one_graph_and_the_loss_another_whatever_the_batch(traced, kind):
    step = bare_run(make_model(**kind), CONFIG, Plan(150, compiled=True), stage=stages()["pretrain"])
    for plan in (Plan(150), Plan(1, "block"), Plan(4096)):
        step.execution.follow(plan)
        one_step(step, make_samples())
    assert counters["stats"]["unique_graphs"] == 2 and not counters["graph_break"]


def test_a_copy_of_a_compiled_model_runs_its_own_weights(traced):
    model, (batch,) = (
        bare_run(make_model(), CONFIG, Plan(512, compiled=True)).model,
        collate_fn(make_samples(), 512),
    )
    copied, expected = copy.deepcopy(model), log_probs(model, batch)
    model.model.layers[0].mlp.down_proj.weight.data.zero_()
    torch.testing.assert_close(log_probs(copied, batch), expected)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_muon_compiled_makes_the_same_update():
    updated = []
    for is_compiled in (False, True):
        step = bare_run(
            make_model(ffn_dim=32, kv_heads=4),
            replace(CONFIG, optimizer="muon", learning_rate=0.1),
            Plan(512),
        )
        if is_compiled:
            compile_muon(step.optimizer)
        assert (step.optimizer.parts["Muon"].orthogonalize is not orthogonalize) == is_compiled
        with torch.compiler.set_stance("fail_on_recompile"):
            one_step(step, make_samples())
        updated.append(step.model.state_dict())
    torch.testing.assert_close(*updated, atol=1e-4, rtol=0)


def test_the_grouped_kernel_stays_in_the_graph_and_gives_the_same_gradient():
    exact = [torch.randn(40, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    lengths, upstream = torch.tensor([20, 9, 8, 3, 0]), torch.randn(40, 4, 8)
    whole = torch.compile(attend_in_groups, backend="aot_eager", fullgraph=True)
    outputs = [attend(*exact, lengths) for attend in (whole, attend_in_groups)]
    torch.testing.assert_close(
        *[(output, *torch.autograd.grad(output, exact, upstream)) for output in outputs]
    )


def bitnet(self, x):
    scale = self.weight.abs().mean().clamp(min=1e-5)
    rounded = (self.weight / scale).round().clamp(-1, 1) * scale
    return self.matmul(x, self.weight + (rounded - self.weight).detach())


def capped(self, hidden):
    return 2 * torch.tanh(self.lm_head(hidden) / 2)


class NormWithNoGains(torch.nn.Module):
    def __init__(self, width, eps):
        super().__init__()

    def forward(self, x):
        return F.rms_norm(x, x.shape[-1:])


EDITS = {
    "BitNet": (Linear, "forward", bitnet),
    "a soft-cap": (Transformer, "logits", capped),
    "a norm with no gains": (transformer, "RMSNorm", NormWithNoGains),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_trains_resumes_and_chats_as_it_is_written(traced, train, monkeypatch, request, edit):
    stock = ours(make_model(), Plan(150))[0]["loss"]
    monkeypatch.setattr(*EDITS[edit])
    skeleton.cache_clear()
    request.addfinalizer(skeleton.cache_clear)
    model = make_model()
    loss = F.cross_entropy(*all_logits(model))
    loss.backward()
    for plan in (Plan(150), Plan(150, compiled=True)):
        metrics, gradient = ours(model, plan)
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5) and abs(metrics["loss"] - stock) > 1e-3
        assert_same(gradient, flat_gradient(model))

    whole = train("pretrain", "whole", "--recipe", "fast")
    train("pretrain", "parts", "--recipe", "fast", expect=143, before_step=stop_at(3))
    assert_identical(train("pretrain", "parts", "--recipe", "fast").weights, whole.weights)
    loaded = load_model(whole.path, device="cpu")
    (reply,) = generate_replies(loaded, [[1, 60, 70]], Sampling(8, temperature=1, seed=0))
    ids = np.array(reply.prompt + reply.tokens)
    (batch,) = collate_fn([Sample(0, [(ids, np.arange(len(ids)) > 2)])], 512)
    assert reply.log_probs == pytest.approx(log_probs(loaded.model, batch).tolist(), abs=1e-4)


def test_what_needs_a_plain_matmul_refuses_bitnet(train, monkeypatch):
    monkeypatch.setattr(*EDITS["BitNet"])
    base = train("pretrain", "a").path
    with pytest.raises(InputError, match="Leave it out of --lora_targets"):
        train("lora", "b", "--from_weight", base)
    with pytest.raises(InputError, match="Leave --int8 out"):
        load_model(base, device="cpu", int8=True)


def test_a_soft_cap_in_forward_is_refused_in_training_and_in_chat(train, toy, monkeypatch):
    forward = Transformer.forward
    monkeypatch.setattr(Transformer, "forward", lambda self, ids: 30 * torch.tanh(forward(self, ids) / 30))
    for use in (lambda: train("pretrain", "a"), lambda: load_model(toy.base)):
        with pytest.raises(InputError, match="Move the change into Transformer.logits"):
            use()


def leaky(model, batch, config):
    logits = model(batch.tokens[None])[0, batch.scored]
    return F.cross_entropy(logits, batch.targets, reduction="sum"), {}


@pytest.mark.parametrize("name", ["pretrain", "sft", "dpo"])
def test_a_loss_in_which_samples_see_each_other_is_refused(toy, tmp_path, name):
    stage = replace(stages()[name], objective=leaky)
    start = {"tokenizer_path": toy.folder, "preset": "tiny", "recipe": "fast"}  # whose blocks start at zero
    start = start if name == "pretrain" else {"from_weight": toy.base}
    data = {"pretrain": toy.text, "sft": toy.chats, "dpo": toy.pairs}[name]
    with pytest.raises(InputError, match=r"scored_logits\(model, batch\)"):
        pocketmind.train(stage, data_path=data, out_dir=tmp_path, max_steps=1, device="cpu", **start)


def test_a_loss_from_scored_logits_is_the_stock_one_and_a_random_one_is_not_judged(toy, tmp_path, capsys):
    def own(model, batch, config):
        return F.cross_entropy(scored_logits(model, batch), batch.targets, reduction="sum"), {}

    def by_step(model, batch, config):
        return own(model, batch, config)[0] / len(batch.step_samples), {}

    def noisy(model, batch, config):
        return -(log_probs(model, batch) * torch.rand(len(batch.targets))).sum(), {}

    losses = []
    for objective in (own, next_token_loss, by_step, noisy):
        assert "not checked" not in capsys.readouterr().err
        settings = {"from_weight": toy.base, "data_path": toy.chats, "out_dir": tmp_path / objective.__name__}
        result = pocketmind.train(replace(SFT, objective=objective), max_steps=3, dtype="float32", **settings)
        losses.append(result.metrics[-1]["val_loss"])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5) and "not checked" in capsys.readouterr().err


# In the edited tree.
USES_THE_FIELDS = """
import json, sys
from pocketmind.model import InputError, load_model
from pocketmind.trainer import train_pretrain

unset, given, wrong = json.loads(sys.argv[1])
for flags, window in ((unset, None), (given, 8)):
    result = train_pretrain.main(flags)
    assert load_model(result.weights).model.config.window == window
    assert train_pretrain.main(["--config", str(result.folder / "config.yaml")]) == result
try:
    train_pretrain.main(wrong)
except InputError as refusal:
    print(refusal)
"""


def test_a_field_that_may_be_none_is_a_flag_and_any_other_kind_is_no_traceback(stage_flags, tmp_path):
    tree = copy_source(tmp_path / "tree")
    fields = "+    window: int | None = None\n+    odd_layers: tuple[int, ...] = (1, 3)\n"
    apply("     qk_norm: bool = False\n" + fields, tree / "model/config.py")
    (tree / "use.py").write_text(USES_THE_FIELDS)
    more = {"a": [], "b": ["--window", 8], "c": ["--odd_layers", 1]}
    runs = [stage_flags("pretrain", tmp_path / name, *flags) for name, flags in more.items()]
    assert "Change the default in model/config.py" in run(tree / "use.py", json.dumps(runs)).stdout


COPIED = """
import sys
sys.modules["pocketmind"] = None
import torch
from mine.config import LMConfig
from mine.transformer import Transformer

model = Transformer(LMConfig(50, 32, 2, 4, use_moe=True, architecture="plus", yarn_factor=2))
model.load_state_dict(torch.load("weights.pth"))
model.gradient_checkpointing_enable()
print(model(torch.arange(9)[None])[0, -1].tolist())
"""


def test_the_models_files_work_in_another_package(tmp_path):
    (tmp_path / "mine").mkdir()
    for name in ("config", "transformer", "attention", "moe", "plus", "yarn", "recompute"):
        shutil.copy(ROOT / f"model/{name}.py", tmp_path / "mine")
    model = Transformer(LMConfig(50, 32, 2, 4, use_moe=True, architecture="plus", yarn_factor=2))
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    printed = subprocess.check_output([sys.executable, "-c", COPIED], cwd=tmp_path)
    assert json.loads(printed) == pytest.approx(model(torch.arange(9)[None])[0, -1].tolist(), abs=1e-5)
