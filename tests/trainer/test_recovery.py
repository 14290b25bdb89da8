"""Memory that runs out, and numbers that stop being finite."""

import itertools
import json

import pytest
import torch

from model.errors import InputError, RunError
from model.transformer import Decoder
from scripts.plan_memory import plan_memory
from tests.helpers import write_jsonl
from tests.trainer.interference import STAGES, assert_identical, before_step
from trainer import optimizers
from trainer.engine import Engine
from trainer.speed.memory_meter import MemoryMeter


def out_of_memory(*_):
    raise torch.OutOfMemoryError("injected")


def after_decoder(monkeypatch, change):
    """Pass the hidden states of every training pass through `change(hidden, decoder, layout)`."""
    forward = Decoder.forward

    def changed(decoder, tokens, layout):
        hidden, routing = forward(decoder, tokens, layout)
        return change(hidden, decoder, layout) if torch.is_grad_enabled() else hidden, routing

    monkeypatch.setattr(Decoder, "forward", changed)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_out_of_memory_redoes_the_step_in_halves(train, monkeypatch, stage, where):
    expected, calls = train(stage, "calm", "--max_batch_size", 4), itertools.count(1)

    def fail_once(hidden, *_):
        if next(calls) == 4:  # step 2's second micro-batch: a part of its gradient is already in
            out_of_memory() if where == "forward" else hidden.register_hook(out_of_memory)
        return hidden

    after_decoder(monkeypatch, fail_once)
    run = train(stage, "tight", "--max_batch_size", 4)
    assert [(event["step"], "halving" in event["message"]) for event in run.events] == [(2, True)]
    assert run.losses == pytest.approx(expected.losses, abs=1e-4)


@pytest.mark.parametrize(("owner", "name"), [(optimizers, "orthogonalize"), (torch.optim.AdamW, "step")])
def test_out_of_memory_in_the_optimizer_applies_the_update_once(train, monkeypatch, owner, name):
    expected, calls, real = (
        train("pretrain", "calm", "--recipe", "fast"),
        itertools.count(1),
        getattr(owner, name),
    )
    monkeypatch.setattr(owner, name, lambda x: out_of_memory() if next(calls) == 3 else real(x))
    run = train("pretrain", "tight", "--recipe", "fast")
    assert [event["kind"] for event in run.events] == ["out_of_memory"]
    assert_identical(run.weights, expected.weights)


def test_sequences_are_shortened_last_loudly_and_at_most_three_times(train, monkeypatch, tmp_path, capsys):
    limit = 70
    after_decoder(monkeypatch, lambda hidden, *_: out_of_memory() if len(hidden) > limit else hidden)
    long = [
        "--data_path",
        write_jsonl(tmp_path / "long.jsonl", [{"text": f"{i} cat" * 99} for i in range(9)]),
    ]
    stories = [event["message"].split(": ")[1].split()[0] for event in train("pretrain", "a", *long).events]
    assert [story for story, _ in itertools.groupby(stories)] == ["halving", "turning", "WARNING"]
    assert stories.count("WARNING") == 2 and "CHANGES THE RESULT" in capsys.readouterr().err
    limit = 40
    with pytest.raises(RunError, match="Out of memory"):
        train("pretrain", "b", *long)
    assert capsys.readouterr().err.count("CHANGES THE RESULT") == 3


def test_the_micro_batch_shrinks_under_pressure_and_grows_back(train, monkeypatch):
    shares = iter([0.9, 0.7, 0.3, 0.3, 0.3, 0.3])
    monkeypatch.setattr("trainer.loop.MEMORY_CHECK_INTERVAL", 1)
    monkeypatch.setattr(MemoryMeter, "used_share", lambda _: next(shares))
    events = train("pretrain", "a").events
    assert [(event["step"], event["message"].split()[-2]) for event in events] == [(1, "614"), (3, "768")]


@pytest.mark.parametrize("stage", STAGES)
def test_a_step_that_is_not_finite_changes_nothing(train, monkeypatch, stage):
    calls, states = itertools.count(1), []
    after_decoder(monkeypatch, lambda hidden, *_: hidden * (torch.nan if next(calls) == 3 else 1))

    def remember(stepper):
        state = stepper.engine.state()
        states.append({name: t.clone() for name, t in {**state["weights"], **state["optimizer"]}.items()})

    with before_step(monkeypatch, 3, remember), before_step(monkeypatch, 4, remember):
        run = train(stage, "a", "--batch_size", 4, "--max_seq_len", 256)
    assert_identical(*states)
    assert [event["kind"] for event in run.events] == ["skipped"]
    assert [line["step"] for line in run.lines] == [1, 2, 4, 5, 6]


def test_divergence_rolls_back_at_half_the_rate(train, monkeypatch):
    flags, calls = ["--max_steps", 12, "--save_interval", 4], itertools.count(1)
    calm = train("pretrain", "calm", *flags)
    after_decoder(monkeypatch, lambda hidden, *_: hidden * (torch.nan if next(calls) in (7, 8, 9) else 1))
    run = train("pretrain", "a", *flags)
    assert [event["kind"] for event in run.events] == ["skipped"] * 3 + ["rollback"]
    assert run.losses[:5] == calm.losses[:5] and [line["step"] for line in run.lines] == list(range(1, 13))
    assert [line["lr"] for line in run.lines[4:]] == [line["lr"] / 2 for line in calm.lines[4:]]


def test_lasting_divergence_fails_with_the_checkpoint_intact(train, monkeypatch, tmp_path):
    flags, calls = ["--max_steps", 12, "--save_interval", 2], itertools.count(1)
    calm = train("pretrain", "calm", *flags)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="step 4 is intact"):
        after_decoder(patch, lambda hidden, *_: hidden * (torch.nan if next(calls) > 4 else 1))
        train("pretrain", "a", *flags)
    assert_identical(train("pretrain", "a", *flags).weights, calm.weights)


def test_a_rate_that_really_overflows_never_reaches_the_weight_file(train, tmp_path):
    with pytest.raises(RunError, match="diverged"):
        train("pretrain", "a", "--learning_rate", "1e30", "--max_steps", 20)
    assert not (tmp_path / "a/run_32.pth").exists()


def test_float16s_scale_backing_off_is_not_divergence(train, monkeypatch):
    expected, start = train("pretrain", "plain"), Engine.__init__

    def overflowing(engine, *args):
        start(engine, *args)
        engine.scaler = torch.GradScaler("cpu", init_scale=2.0**26)

    monkeypatch.setattr("trainer.run.start.choose_dtype", lambda *_: torch.float16)
    monkeypatch.setattr(Engine, "__init__", overflowing)
    run = train("pretrain", "half")
    assert not run.events and run.losses == pytest.approx(expected.losses, abs=1e-2)
    assert torch.load(run.folder / "checkpoint_0000006.pt")["state"]["scaler"]["scale"] < 2**24


@pytest.fixture
def full(tmp_path):
    """Flags for samples that fill their length, and a model large enough to measure."""
    data = write_jsonl(tmp_path / "full.jsonl", [{"text": f"{i} cat" * 99} for i in range(20)])
    return ["--d_model", "128", "--n_layers", "4", "--max_seq_len", "128"], [
        "--data_path",
        data,
        "--overlong",
        "truncate",
        "--max_steps",
        2,
    ]


@pytest.mark.parametrize(
    "flags", ["", "--use_checkpoint ffn", "--use_checkpoint", "--use_moe", "--optimizer muon"]
)
def test_the_planner_is_within_a_tenth_of_the_measured_peak(train, toy, full, flags):
    shape = [*full[0], *flags.split()]
    measured = train("pretrain", "a", *shape, *full[1]).lines[-1]["peak_memory_mb"]
    given = f"--n_heads 4 --batch_size 8 --device cpu --dtype float32 --tokenizer_path {toy.folder}".split()
    assert plan_memory(shape + given)[0]["peak_memory_mb"] == pytest.approx(measured, rel=0.1)


def test_a_budget_is_kept_or_refused_with_the_smallest_that_can_be(train, full):
    flags = [*full[0], *full[1]]
    free = train("pretrain", "free", *flags)
    with pytest.raises(InputError, match="smallest budget") as refusal:
        train("pretrain", "a", *flags, "--max_memory", "1MB")
    smallest = int(str(refusal.value).split("--max_memory ")[1].split("MB")[0])
    for budget in (smallest, 2 * smallest):
        run = train("pretrain", str(budget), *flags, "--max_memory", f"{budget}MB")
        assert 0.75 * budget < run.lines[-1]["peak_memory_mb"] <= budget < free.lines[-1]["peak_memory_mb"]
        assert run.losses == pytest.approx(free.losses, abs=1e-4)


@pytest.mark.parametrize("stage", [*STAGES, "inference"])
def test_the_planner_needs_no_gpu_and_its_parts_add_up(stage):
    answer = json.loads(json.dumps(plan_memory(["--stage", stage, "--preset", "moe", "--device", "cuda"])[0]))
    parts = [answer[f"{part}_mb"] for part in ("weights", "gradients", "optimizer", "activations", "loss")]
    assert sum(parts) == pytest.approx(answer["peak_memory_mb"], abs=0.5) and answer["cuda_context_mb"] > 0


def test_a_checkpoint_whose_weights_overflow_gives_way_to_the_one_before(train, monkeypatch):
    poison = iter([1e30])

    def before_the_save(stepper):  # step 4 itself stays finite: this runs after its update
        updates = stepper.engine.optimizer.updates
        spoil = lambda: stepper.engine.model.model.layers[0].input_layernorm.weight.data.mul_(next(poison, 1))  # noqa: E731
        stepper.engine.optimizer.updates = lambda share: [*updates(share), spoil]

    with before_step(monkeypatch, 4, before_the_save):
        run = train("pretrain", "a", "--max_steps", 10, "--save_interval", 2)
    rollbacks = [event["message"] for event in run.events if event["kind"] == "rollback"]
    assert ["step 4," in rollbacks[0], "step 2," in rollbacks[1]] == [True, True] and len(run.lines) == 10


def test_a_skipped_step_leaves_float16s_scale_alone(train, monkeypatch):
    monkeypatch.setattr("trainer.run.start.choose_dtype", lambda *_: torch.float16)

    def spoil(stepper):
        stepper.engine.model.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan)

    with before_step(monkeypatch, 6, spoil):
        run = train("pretrain", "a")
    assert [event["kind"] for event in run.events] == ["skipped"]
    assert torch.load(run.folder / "checkpoint_0000006.pt")["state"]["scaler"]["scale"] == 2**16
