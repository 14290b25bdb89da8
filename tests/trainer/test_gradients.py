"""However a step is executed, its gradient is that of the plain formula."""

import math
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pocketmind.dataset.batches import Sample, collate_fn
from pocketmind.model import LMConfig, Transformer
from pocketmind.model.lora import add_lora, target_names
from pocketmind.trainer import train_dpo
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.loop import train_step
from pocketmind.trainer.objectives import distillation_loss, dpo_loss, log_probs
from pocketmind.trainer.optimizers import Optimizer, orthogonalize
from pocketmind.trainer.speed.plan import Plan
from tests.trainer.one_step import bare_run, flat_gradient

CONFIG = TrainConfig(grad_clip=0, balance_weight=0, alpha=0.3, temperature=2.0, beta=0.5)
PLUS = {"architecture": "plus"}
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")


def make_model(seed=0, lora=False, **shape):
    torch.manual_seed(seed)
    model = Transformer(LMConfig(50, 32, 3, 4, **shape))
    if lora:
        add_lora(model, 2, 4, target_names(model))
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    return model


def make_samples(sequences=1):
    draw = np.random.default_rng(0)

    def sequence(n):
        return draw.integers(50, size=n), np.arange(n) > n // 3

    return [
        Sample(i, [sequence(n + j) for j in range(sequences)])
        for i, n in enumerate([90, 7, 33, 120, 2, 64, 15])
    ]


def ours(model, plan, samples=None, **options):
    run = bare_run(model, CONFIG, plan, **options)
    return train_step(run, samples or make_samples()), flat_gradient(run.model)


def logits_and_targets(model, sequence):
    ids, flags = map(torch.from_numpy, sequence)
    return model(ids[None, :-1])[0][flags[1:]], ids[1:][flags[1:]]


def all_logits(model):
    parts = [logits_and_targets(model, sample.sequences[0]) for sample in make_samples()]
    return [torch.cat(part) for part in zip(*parts, strict=True)]


def assert_same(found, expected, tolerance=1e-5):
    assert (found - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize(
    "kind", [{}, {"use_moe": True}, {"lora": True}, {"tie_embeddings": False}, PLUS], ids=str
)
@pytest.mark.parametrize(
    "plan", [Plan(1), Plan(150, "ffn"), Plan(200, "block"), Plan(4096, "block")], ids=str
)
def test_every_plan_gives_the_plain_gradient(kind, plan):
    model = make_model(**kind)
    metrics, gradient = ours(model, plan)
    loss = F.cross_entropy(*all_logits(model))
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same(gradient, flat_gradient(model))


@pytest.mark.parametrize("kind", [{}, {"use_moe": True}, {"lora": True}], ids=str)
@pytest.mark.parametrize("grain", ["ffn", "block"])
def test_recomputation_draws_the_same_dropout(kind, grain):
    model = make_model(dropout=0.2, **kind)
    assert_same(ours(model, Plan(150, grain))[1], ours(model, Plan(150))[1])


@needs_compiler
@pytest.mark.parametrize("kind", [{}, {"use_moe": True, "lora": True}, PLUS], ids=str)
def test_compiled_gives_the_plain_gradient(kind):
    torch._dynamo.reset()
    model = make_model(**kind)
    plain = ours(model, Plan(150))[1]
    for grain in ("off", "ffn", "block"):
        assert_same(ours(model, Plan(150, grain, compiled=True))[1], plain, 1e-4)


@needs_compiler
def test_compiled_recomputation_draws_the_same_dropout_and_new_sizes_do_not_recompile():
    torch._dynamo.reset()
    model = make_model(dropout=0.2)
    expected = ours(model, Plan(150, compiled=True))[1]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(ours(model, Plan(150, "block", compiled=True))[1], expected, 1e-4)
        assert ours(model, Plan(256, compiled=True))[1].isfinite().all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float16, 5e-3)])
def test_mixed_precision_runs_in_the_format_that_it_names(dtype, tolerance):
    model, seen = make_model(), set()
    plain = ours(model, Plan(150))[1]
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, x, output: seen.add(output.dtype))
    assert_same(ours(model, Plan(150), dtype=dtype)[1], plain, tolerance)
    assert seen == {dtype}


@pytest.mark.parametrize("budget", [1, 4096])
def test_dpo_equals_the_papers_formula(budget):
    reference, model, pairs = make_model(0), make_model(0), make_samples(2)

    def plain_log_probs(model):
        sums = [
            [-F.cross_entropy(*logits_and_targets(model, s), reduction="sum") for s in p.sequences]
            for p in pairs
        ]
        return torch.stack([torch.stack(pair) for pair in sums])

    scores = plain_log_probs(reference).detach()
    pairs = [replace(pair, extras={"reference": scores[pair.id].numpy()}) for pair in pairs]
    dpo = {"objective": dpo_loss, "stage": train_dpo.STAGE}
    assert ours(model, Plan(budget), pairs, **dpo)[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)

    model.model.norm.weight.data.mul_(1.1)
    metrics, gradient = ours(model, Plan(budget), pairs, **dpo)
    ratio = plain_log_probs(model) - scores
    margin = CONFIG.beta * (ratio[:, 0] - ratio[:, 1])
    loss = -F.logsigmoid(margin).mean()
    loss.backward()
    expected = {"loss": loss, "margin": margin.mean(), "accuracy": (margin > 0).float().mean()}
    for name, value in expected.items():
        assert metrics[name] == pytest.approx(value.item(), abs=1e-4)
    assert_same(gradient, flat_gradient(model), 1e-4)
    returned = sum(dpo_loss(model, batch, CONFIG)[0].item() for batch in collate_fn(pairs, budget))
    assert returned == pytest.approx(len(pairs) * loss.item(), rel=1e-4)  # the real loss, not a stand-in


@pytest.mark.parametrize("budget", [1, 150, 4096])
def test_a_value_for_each_target_reaches_its_token_however_the_step_is_cut(budget):
    def weighted(model, batch, config):
        return -(log_probs(model, batch) * batch.extras["advantage"]).sum(), {}

    model, draw = make_model(), np.random.default_rng(1)
    samples = [
        replace(s, extras={"advantage": draw.standard_normal(s.n_targets, "f")}) for s in make_samples()
    ]
    metrics, gradient = ours(model, Plan(budget), samples, objective=weighted)
    advantages = torch.from_numpy(np.concatenate([sample.extras["advantage"] for sample in samples]))
    loss = (F.cross_entropy(*all_logits(model), reduction="none") * advantages).mean()
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same(gradient, flat_gradient(model))


def test_distillation_equals_torchs_kl():
    teacher, model = make_model(1), make_model(0)
    metrics, gradient = ours(
        model, Plan(150), objective=partial(distillation_loss, teacher=teacher.requires_grad_(False))
    )
    (logits, targets), taught = all_logits(model), all_logits(teacher)[0].detach()
    kl = F.kl_div((logits / 2).log_softmax(-1), (taught / 2).softmax(-1), reduction="batchmean")
    (0.3 * F.cross_entropy(logits, targets) + 0.7 * 4 * kl).backward()
    assert metrics["kl"] == pytest.approx(kl.item(), abs=1e-5)
    assert_same(gradient, flat_gradient(model))


@pytest.mark.parametrize("shape", [(24, 64), (64, 24)])
def test_orthogonalize_keeps_the_directions_and_evens_their_sizes(shape):
    matrix = torch.randn(shape) * torch.logspace(0, -1, shape[1])
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    found = u.T @ orthogonalize(matrix[None])[0] @ vh.T
    assert found.diag().min() > 0.6 and found.diag().max() < 1.25
    assert (found - found.diag().diag()).abs().max() < 1e-3


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e6])  # float16 holds from 6e-8 to 65,504
def test_orthogonalize_in_float16_takes_gradients_of_any_size(size):
    matrices = torch.stack([torch.randn(96, 256), torch.ones(96, 256) + torch.randn(96, 256) / 10]) * size
    assert_same(orthogonalize(matrices, torch.float16).float(), orthogonalize(matrices), 2e-2)


def test_muon_follows_torchs():
    model, config = make_model(), TrainConfig(optimizer="muon", learning_rate=0.01, weight_decay=0.1)
    weight = model.model.layers[1].mlp.up_proj.weight
    start, twin = weight.detach().clone(), torch.nn.Parameter(weight.detach().clone())
    optimizer = Optimizer(model, config, torch.float32)
    theirs = torch.optim.Muon([twin], 0.01, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        twin.grad = weight.grad.clone()
        theirs.step()
        optimizer.set_lr(1.0)
        optimizer.step()
    assert_same(weight - start, twin - start, 3e-2)  # theirs is in bfloat16
