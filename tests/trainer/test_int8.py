"""int8 training on a CPU. tests/test_gpu.py has CUDA's side, and its limits on shapes."""

import itertools
import shutil
import time

import pytest
import torch
import torch.nn.functional as F

from pocketmind.model import LMConfig
from pocketmind.model.kernels.int8 import int8_linear
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.distributed.processes import Processes
from pocketmind.trainer.speed.plan import Plan
from pocketmind.trainer.speed.planner import choose_int8, int8_pays
from tests.trainer.interference import assert_identical, stop_at
from tests.trainer.test_gradients import assert_same, make_model, ours

CPU = Processes(torch.device("cpu"))
EAGER = ["--int8", "--use_compile", 0]


@pytest.fixture
def cpu_with_int8(monkeypatch):
    """Any CPU can multiply integers, but one that does it slowly would be passed over."""
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: True)


def test_all_three_matmuls_are_near_float32s_even_when_rows_differ_in_size():
    torch.manual_seed(0)
    x = (torch.randn(70, 48) * torch.logspace(-3, 3, 70)[:, None]).index_fill(0, torch.tensor(5), 0)
    weight, upstream = torch.randn(40, 48, requires_grad=True), torch.randn(70, 40) * 1e-9
    found, expected = (f(x.requires_grad_(), weight) for f in (int8_linear, F.linear))
    assert ((found - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1)).all()
    for pair in zip(*(torch.autograd.grad(y, (x, weight), upstream) for y in (found, expected)), strict=True):
        assert 1e-3 < (pair[0] - pair[1]).norm() / pair[1].norm() < 0.02


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_rounding_does_not_hide_a_number_that_is_not_finite(bad):
    x = torch.ones(3, 8).index_put((torch.tensor(1), torch.tensor(2)), torch.tensor(bad))
    assert int8_linear(x, torch.ones(4, 8)).isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("kind", [{}, {"lora": True}], ids=str)
def test_a_steps_gradient_is_near_the_plain_one(kind):
    model = make_model(**kind)
    plain, rounded = (ours(model, Plan(150, int8=on))[1] for on in (False, True))
    assert 1e-3 < (rounded - plain).norm() / plain.norm() < 0.05
    assert_same(ours(model, Plan(150, "block", int8=True))[1], rounded)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_it_gives_the_same_for_any_size():
    torch._dynamo.reset()
    model = make_model()
    plain = ours(model, Plan(150))[1]
    assert 1e-3 < (ours(model, Plan(150, compiled=True, int8=True))[1] - plain).norm() / plain.norm() < 0.05
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(ours(model, Plan(1, compiled=True, int8=True))[1], plain, 0.05)


def test_the_integer_matmul_is_exact_for_every_layout_of_a_single_row():
    for m, k, n, *transposed in itertools.product([1, 2, 40], [1, 2, 33], [1, 2, 48], [0, 1], [0, 1]):
        a, b = (
            torch.randint(-64, 64, (k, rows), dtype=torch.int8).T
            if is_transposed
            else torch.randint(-64, 64, (rows, k), dtype=torch.int8)
            for rows, is_transposed in zip((m, n), transposed, strict=True)
        )
        assert torch.equal(torch.ops.pocketmind.integer_matmul(a, b), a.int() @ b.int().T), (
            m,
            k,
            n,
            transposed,
        )


def test_a_run_resumes_bit_for_bit_and_may_switch(train, cpu_with_int8):
    plain, whole = train("sft", "plain"), train("sft", "whole", *EAGER)
    assert whole.losses != plain.losses and whole.losses == pytest.approx(plain.losses, abs=0.02)
    train("sft", "parts", *EAGER, expect=143, before_step=stop_at(3))
    assert_identical(train("sft", "parts", *EAGER).weights, whole.weights)
    train("sft", "switched", expect=143, before_step=stop_at(3))
    switched = train("sft", "switched", *EAGER).losses
    assert switched[:3] == plain.losses[:3] and switched[3] != plain.losses[3]


def test_where_it_gains_nothing_the_run_says_so_and_goes_on(train, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: False)
    assert_identical(train("sft", "a", "--int8").weights, train("sft", "plain").weights)
    assert "without --int8: this CPU has no fast int8" in capsys.readouterr().err


def test_dpo_is_left_exact(train, cpu_with_int8, capsys):
    assert train("dpo", "a", "--int8").losses == train("dpo", "plain").losses
    assert "without --int8" in capsys.readouterr().err


def test_only_the_fast_recipe_on_a_wide_dense_model_considers_it_unasked(cpu_with_int8):
    def choice(shape, per_token=True, recipe="fast"):
        return choose_int8(TrainConfig(recipe=recipe), shape, per_token, CPU)

    assert choice(LMConfig()) is None
    assert choice(LMConfig(d_model=128)) is choice(LMConfig(use_moe=True)) is False
    assert choice(LMConfig(), recipe="classic") is choice(LMConfig(), per_token=False) is False


@pytest.mark.parametrize(("seconds", "pays"), [(0.8, True), (0.95, False), (1.3, False)])
def test_it_is_taken_if_it_times_faster(monkeypatch, seconds, pays):
    model, clock = make_model(), [0.0]
    layer = model.model.layers[0].mlp.down_proj
    layer.register_forward_hook(
        lambda *_: clock.append(clock[-1] + (seconds if "matmul" in vars(layer) else 1))
    )
    monkeypatch.setattr(time, "perf_counter", lambda: clock[-1])
    assert int8_pays(model, Plan(16), torch.float32, CPU) == pays
    assert all(parameter.grad is None for parameter in model.parameters())
