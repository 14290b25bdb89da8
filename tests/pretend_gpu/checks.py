"""What only the pretend card can count. tests/test_pretend_gpu.py runs these."""

import importlib.util
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from pocketmind.allocator import within_the_card
from pocketmind.dataset.batches import Sample, collate_fn
from pocketmind.hardware import has_flash_attention, has_native_bfloat16, mixed_precision, training_dtype
from pocketmind.model import LMConfig, Sampling, Transformer
from pocketmind.model.chat import MINIMIND2
from pocketmind.model.generation.generator import Generator
from pocketmind.model.generation.texts import generate_replies
from pocketmind.model.loading import LoadedModel
from pocketmind.scripts.chat.session import Session
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.objectives import next_token_loss
from pocketmind.trainer.speed.plan import Plan
from tests.pretend_gpu import card
from tests.pretend_gpu.kernels import Graph, State, counting
from tests.test_gpu import run_for, samples
from tests.trainer.one_step import flat_gradient, one_step

CUDA = torch.device("cuda:0")
DTYPE = training_dtype("auto", "cuda", has_native_bfloat16(CUDA))[0]
EIGHT_LAYERS = LMConfig(500, 32, 8, 4)  # launches depend on the depth, and not on the width


def counts_of_a_step(model, count=6):
    run = run_for(model, CUDA, DTYPE, Plan(4096))
    one_step(run, samples(0, 2))
    with counting() as counts:
        assert one_step(run, samples(1, count))
    return counts


def test_a_step_waits_only_for_its_metrics_and_launches_few_kernels():
    counts = counts_of_a_step(Transformer(EIGHT_LAYERS))
    assert len(counts.waits) == 2, counts.waits
    assert counts.launches.total() < (1800 if has_flash_attention(CUDA) else 4000)
    for kernel in ("_flash_attention_forward", "_flash_attention_backward"):
        assert counts.launches[kernel] == 8 * has_flash_attention(CUDA)


@pytest.mark.skipif(not has_flash_attention(CUDA), reason="without it, each batch has kernels of its own")
def test_a_micro_batch_recorded_as_a_cuda_graph_replays_on_another():
    def batch_of(*lengths):
        each = [Sample(n, [(np.arange(n + 1) * n % 500, np.ones(n + 1, bool))]) for n in lengths]
        batch = collate_fn(each, 256)[0].to(CUDA)
        return batch, [batch.tokens, batch.scored, batch.targets, batch.layout.positions, batch.layout.starts]

    def gradient(batch):
        optimizer.zero_grad()
        with mixed_precision(CUDA, DTYPE):
            loss, _ = next_token_loss(model, batch, TrainConfig())
        loss.backward()

    run = run_for(Transformer(LMConfig(500, 32, 2, 4)), CUDA, DTYPE, Plan(256))
    model, optimizer, graph = run.model, run.optimizer, Graph()
    (first, recorded), (second, inputs) = batch_of(100, 90, 40, 21), batch_of(120, 70, 58, 3)
    gradient(second)
    expected = flat_gradient(model)
    gradient(first)
    with torch.cuda.graph(graph):
        gradient(first)
    assert not torch.allclose(flat_gradient(model), expected)
    for place, values in zip(recorded, inputs, strict=True):
        place.copy_(values)
    graph.replay()
    torch.testing.assert_close(flat_gradient(model), expected)


def test_a_mixture_of_experts_adds_one_wait_a_layer():
    dense, moe = (counts_of_a_step(Transformer(LMConfig(500, 32, 3, 4, use_moe=on))) for on in (False, True))
    assert len(moe.waits) == len(dense.waits) + 3 + 2  # and its two metrics


def with_fault(fault):
    model = Transformer(LMConfig(500, 32, 1, 4))
    model.model.norm.register_forward_hook(lambda module, given, x: fault(x))
    return model


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x * (x.sum().item() * 0 + 1),
        lambda x: x + torch.zeros(32).to(x.device),
        lambda x: x + x[x > 1e9].sum(),
    ],
    ids=["item", "a blocking upload", "indexing by a mask"],
)
def test_a_planted_wait_is_counted(fault):
    assert len(counts_of_a_step(with_fault(fault)).waits) > len(
        counts_of_a_step(with_fault(lambda x: x)).waits
    )


def test_a_planted_tensor_on_the_wrong_device_is_an_error():
    with pytest.raises(RuntimeError, match="same device"):
        counts_of_a_step(with_fault(lambda x: x + torch.zeros(32)))


@pytest.mark.skipif(bool(importlib.util.find_spec("triton")), reason="Triton is installed")
def test_without_triton_training_goes_on_uncompiled(train, capsys):
    assert len(train("pretrain", "a", "--device", "cuda", "--use_compile").lines) == 6
    assert "torch.compile cannot run here" in capsys.readouterr().err


def test_a_run_leaves_other_programs_their_memory(train, monkeypatch):
    monkeypatch.setattr(State, "others_bytes", 6 << 30)
    caps = []
    watch = {1: lambda run: caps.append(State.most_bytes / 2**30)}
    train("pretrain", "a", "--device", "cuda", "--max_steps", 1, before_step=watch)
    assert caps == [pytest.approx(0.95 * 24 - 6)]


@pytest.mark.parametrize("driver_can", [True, False])
def test_segments_expand_during_a_run_if_the_driver_can(monkeypatch, driver_can):
    def refuse(*args, **options):
        raise RuntimeError("CUDA driver error: operation not supported")

    settings = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", settings.append)
    monkeypatch.setattr("pocketmind.allocator.may_expand_segments", card.always(True))
    monkeypatch.setattr(torch, "empty", torch.empty if driver_can else refuse)
    with within_the_card(CUDA):
        assert settings[-1] == f"expandable_segments:{driver_can}"
    assert settings[-1] == "expandable_segments:False"


def loaded_on_card(toy, change=None, **shape):
    torch.manual_seed(0)
    model = Transformer(LMConfig(toy.tokenizer.vocab_size, 32, 2, 4, **shape)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4)
    if change:
        model.model.layers[0].register_forward_hook(lambda module, given, x: change(x, given[2]))
    return LoadedModel(model.to(CUDA), toy.tokenizer, MINIMIND2)


@pytest.mark.parametrize(
    "shape", [{}, {"use_moe": True, "architecture": "plus"}], ids=["stock", "moe and plus"]
)
def test_a_token_is_one_replay_and_one_wait(toy, shape):
    generator = Generator(loaded_on_card(toy, **shape), slots=4, length=64)
    for length in (3, 9, 5):
        generator.start(range(3, 3 + length), Sampling(9, temperature=0))
    generator.step()
    with counting() as counts:
        for _ in range(5):
            generator.step()
    assert (counts.replays, counts.waits, counts.launches) == (5, ["download"] * 5, {"copy_": 10})


def greedy_equals_a_whole_pass(loaded):
    for reply in generate_replies(loaded, [[1, 70, 80], [1, 60], [1, 50, 40, 9]], Sampling(8, temperature=0)):
        logits = loaded.model(torch.tensor([reply.prompt + reply.tokens[:-1]], device=CUDA))[0]
        assert logits[len(reply.prompt) - 1 :].argmax(-1).tolist() == reply.tokens


def test_a_layer_with_a_memory_is_not_disturbed_by_the_recording(toy, capsys):
    greedy_equals_a_whole_pass(loaded_on_card(toy, lambda x, layout: x + layout.previous(layout.previous(x))))
    assert "Warning" not in capsys.readouterr().err


def test_a_layer_that_cannot_be_recorded_falls_back(toy, capsys):
    greedy_equals_a_whole_pass(loaded_on_card(toy, lambda x, layout: x + layout.previous(x) * bool(x.any())))
    assert capsys.readouterr().err.count("stream is capturing") == 1


def test_a_graph_that_replays_wrongly_falls_back(toy, capsys):
    def differs_when_recorded(x, layout):
        return x + layout.previous(x) * (-9 if State.capture else 1)

    greedy_equals_a_whole_pass(loaded_on_card(toy, differs_when_recorded))
    assert capsys.readouterr().err.count("it gave other logits") == 1


def test_a_graph_that_recorded_nothing_falls_back(toy, capsys, monkeypatch):
    """As when the kernels go to another stream than the one being captured."""
    monkeypatch.setattr(torch.cuda, "graph", lambda *args, **options: nullcontext())
    greedy_equals_a_whole_pass(loaded_on_card(toy))
    assert capsys.readouterr().err.count("it gave other logits") == 1


def test_a_chat_records_its_graph_once(toy):
    session = Session(loaded_on_card(toy), Sampling(4, temperature=0), max_turns=0)
    list(session.stream("the cat sees"))
    with counting() as counts:
        reply = list(session.stream("a dog"))[-1]
    assert counts.replays == len(reply.tokens) - 1 == len(counts.waits) - 1


def test_the_pretend_graph_bakes_in_numbers_and_reads_tensors_anew():
    x, graph, factor = torch.ones(2, device=CUDA), Graph(), 2
    with torch.cuda.graph(graph):
        y = x.add_(1) * factor
    factor = 3
    assert x.tolist() == [1, 1]
    x.fill_(4)
    graph.replay()
    assert (x.tolist(), y.tolist()) == ([5, 5], [10, 10])


def test_a_build_with_no_kernels_for_the_card_is_refused(monkeypatch):
    from pocketmind.hardware import pick_device
    from pocketmind.model import InputError

    monkeypatch.setattr(torch.cuda, "get_device_capability", card.always((7, 0)))
    with pytest.raises(InputError, match="has no kernels for the"):
        pick_device("auto")
