"""--preset auto."""

import math

import pytest
import yaml

from pocketmind.model import InputError, load_model
from pocketmind.trainer.speed.flops import flops_per_token
from pocketmind.trainer.start import auto_shape, scaling
from tests.trainer.interference import assert_identical, run_stage, stop_at


def width_for(flops=math.inf, data=1e12):
    def in_time(width):
        return flops / flops_per_token(scaling.LMConfig(**scaling.SHAPES[width]))

    return scaling.best_width(scaling.SHAPES, data, data, in_time)[0]


def test_more_time_or_more_data_never_gives_a_smaller_model():
    by_time = [width_for(flops=10.0**power) for power in range(10, 20)]
    by_data = [width_for(data=10.0**power) for power in range(3, 11)]
    for widths in (by_time, by_data):
        assert widths == sorted(widths) and widths[0] <= 64 and widths[-1] >= 512


@pytest.fixture
def auto(toy):
    return ["--preset", "auto", "--data_path", toy.text, "--tokenizer_path", toy.folder, "--device", "cpu"]


@pytest.fixture
def on_ample_data(auto, tmp_path, monkeypatch):
    """The names of the weights that one step leaves."""
    monkeypatch.setattr(scaling, "fresh_worth", lambda tokens, _: tokens)

    def start(*more):
        long = ["--epochs", 10**6, "--batch_size", 1, "--use_compile", 0]
        assert run_stage("pretrain", [*auto, "--out_dir", tmp_path, *long, *more], stop_at(1)) == 143
        return [path.name for path in tmp_path.glob("*.pth")]

    return start


def test_it_says_its_choice_and_a_resume_keeps_it(auto, tmp_path, capsys, monkeypatch):
    def flags(name, *more):
        return [*auto, "--out_dir", tmp_path / name, "--recipe", "fast", "--dtype", "float32", *more]

    def weights(name):
        (path,) = (tmp_path / name).glob("*.pth")
        return load_model(path).model.state_dict()

    assert run_stage("pretrain", flags("whole")) == 0
    said = capsys.readouterr().err
    assert "auto chose 32 x 2" in said and "extrapolation" in said
    assert run_stage("pretrain", flags("parts"), stop_at(2)) == 143
    monkeypatch.setattr(scaling, "best_width", lambda *_: (96, 1e6))  # as after an update, or on another card
    assert run_stage("pretrain", flags("parts")) == 0
    assert_identical(weights("parts"), weights("whole"))
    assert run_stage("pretrain", ["--config", tmp_path / "parts/pretrain_32/config.yaml"]) == 0
    assert "already finished" in capsys.readouterr().err
    assert run_stage("pretrain", flags("parts", "--restart", "--max_steps", 1)) == 0
    assert yaml.safe_load((tmp_path / "parts/pretrain_96/config.yaml").read_text())["n_layers"] == 3
    with pytest.raises(InputError, match="chooses d_model itself"):
        run_stage("pretrain", flags("other", "--d_model", 64))


def test_a_slow_moment_does_not_change_the_choice(on_ample_data, monkeypatch):
    readings = {32: iter([1.3e6] * 9), 64: iter([0.5e6, 0.9e6, 0.9e6, 0.5e6]), 96: iter([0.6e6] * 9)}
    monkeypatch.setattr(auto_shape, "tokens_in_time", lambda _, shape, *__: next(readings[shape.d_model]))
    assert on_ample_data("--max_minutes", 2) == ["pretrain_64.pth"]


def test_it_keeps_within_a_memory_budget(on_ample_data):
    # At 16 bytes a parameter, width 128 takes 13 MB, and the next one 25.
    assert on_ample_data("--max_memory", "16MB") == ["pretrain_128.pth"]
