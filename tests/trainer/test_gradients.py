"""However a step is executed, its gradient is that of the plain formula."""

import copy
import math
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dataset.collate import collate_fn
from dataset.steps import Sample
from model import LMConfig, Transformer
from model.lora import TARGETS, add_lora
from trainer.config import TrainConfig
from trainer.engine import Engine
from trainer.objectives import Distillation, NextToken, Preference
from trainer.optimizers import Optimizer, orthogonalize
from trainer.speed.plan import Plan
from trainer.speed.processes import Processes

CONFIG = TrainConfig(grad_clip=0, balance_weight=0, alpha=0.3, temperature=2.0, beta=0.5)
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")


def make_model(seed=0, lora=False, **shape):
    torch.manual_seed(seed)
    model = Transformer(LMConfig(50, 32, 3, 4, **shape))
    if lora:
        add_lora(model, 2, 4, TARGETS)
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


def flat_gradient(model):
    return torch.cat(
        [(p.grad if p.grad is not None else 0 * p).flatten() for p in model.parameters() if p.requires_grad]
    )


def ours(model, plan, samples=None, objective=None, dtype=torch.float32):
    samples, objective = samples or make_samples(), objective or NextToken(CONFIG)
    engine = Engine(copy.deepcopy(model), objective, CONFIG, Processes(torch.device("cpu")), dtype, plan)
    assert engine.plan == plan
    torch.manual_seed(1)
    batches = collate_fn(samples, plan.token_budget)
    figures = engine.accumulate(batches, objective.count(samples), sum(s.length for s in samples))
    engine.reduce()
    return figures, flat_gradient(engine.model)


def logits_and_targets(model, sequence):
    ids, flags = map(torch.from_numpy, sequence)
    return model(ids[None, :-1])[0][flags[1:]], ids[1:][flags[1:]]


def all_logits(model):
    parts = [logits_and_targets(model, sample.sequences[0]) for sample in make_samples()]
    return [torch.cat(part) for part in zip(*parts, strict=True)]


def assert_same(found, expected, tolerance=1e-5):
    assert (found - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize("kind", [{}, {"use_moe": True}, {"lora": True}, {"tie_embeddings": False}], ids=str)
@pytest.mark.parametrize("plan", [Plan(1), Plan(150, "ffn"), Plan(200, "2"), Plan(4096, "block")], ids=str)
def test_every_plan_gives_the_plain_gradient(kind, plan):
    model = make_model(**kind)
    figures, gradient = ours(model, plan)
    loss = F.cross_entropy(*all_logits(model))
    loss.backward()
    assert figures["loss"].item() == pytest.approx(loss.item(), abs=1e-5)
    assert_same(gradient, flat_gradient(model))


@pytest.mark.parametrize("kind", [{}, {"use_moe": True}, {"lora": True}], ids=str)
@pytest.mark.parametrize("grain", ["ffn", "block", "2"])
def test_recomputation_draws_the_same_dropout(kind, grain):
    model = make_model(dropout=0.2, **kind)
    assert_same(ours(model, Plan(150, grain))[1], ours(model, Plan(150))[1])


@needs_compiler
@pytest.mark.parametrize("kind", [{}, {"use_moe": True, "lora": True}], ids=str)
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
    reference, model, pairs, objective = make_model(0), make_model(0), make_samples(2), Preference(CONFIG)
    objective.prepare(reference, collate_fn(pairs, 300), len(pairs))
    assert ours(model, Plan(budget), pairs, objective)[0]["loss"].item() == pytest.approx(
        math.log(2), abs=1e-4
    )

    def log_probs(model):
        sums = [
            [-F.cross_entropy(*logits_and_targets(model, s), reduction="sum") for s in p.sequences]
            for p in pairs
        ]
        return torch.stack([torch.stack(pair) for pair in sums])

    model.model.norm.weight.data.mul_(1.1)
    figures, gradient = ours(model, Plan(budget), pairs, objective)
    ratio = log_probs(model) - log_probs(reference).detach()
    margin = CONFIG.beta * (ratio[:, 0] - ratio[:, 1])
    loss = -F.logsigmoid(margin).mean()
    loss.backward()
    expected = {
        "loss": loss.item(),
        "margin": margin.mean().item(),
        "accuracy": (margin > 0).float().mean().item(),
    }
    assert {name: value.item() for name, value in figures.items()} == pytest.approx(expected, abs=1e-4)
    assert_same(gradient, flat_gradient(model), 1e-4)


def test_distillation_equals_torchs_kl():
    teacher, model = make_model(1), make_model(0)
    figures, gradient = ours(model, Plan(150), objective=Distillation(CONFIG, teacher))
    (logits, targets), taught = all_logits(model), all_logits(teacher)[0].detach()
    kl = F.kl_div((logits / 2).log_softmax(-1), (taught / 2).softmax(-1), reduction="batchmean")
    (0.3 * F.cross_entropy(logits, targets) + 0.7 * 4 * kl).backward()
    assert figures["kl"].item() == pytest.approx(kl.item(), abs=1e-5)
    assert_same(gradient, flat_gradient(model))


@pytest.mark.parametrize("shape", [(24, 64), (64, 24)])
def test_orthogonalize_keeps_the_directions_and_evens_their_sizes(shape):
    matrix = torch.randn(shape) * torch.logspace(0, -1, shape[1])
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    found = u.T @ orthogonalize(matrix[None])[0] @ vh.T
    assert found.diag().min() > 0.6 and found.diag().max() < 1.25
    assert (found - found.diag().diag()).abs().max() < 1e-3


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
        for update in optimizer.updates(1.0):
            update()
    assert_same(weight - start, twin - start, 3e-2)  # theirs is in bfloat16
