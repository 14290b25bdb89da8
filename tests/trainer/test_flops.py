import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pocketmind.model import LMConfig, Transformer
from pocketmind.trainer.speed.flops import peak_tflops, sequence_flops


@pytest.mark.parametrize(
    "shape", [{}, {"tie_embeddings": False}, {"use_moe": True}, {"architecture": "plus"}], ids=str
)
def test_the_count_is_torchs_but_for_the_masked_half_of_attention(shape):
    config, length = LMConfig(300, 64, 2, 4, **shape), 90
    model = Transformer(config)
    with FlopCounterMode(display=False) as counter:
        model(torch.randint(300, (1, length))).sum().backward()
    masked = 6 * config.n_layers * config.d_model * length**2
    assert sequence_flops(config, length, length) == pytest.approx(
        counter.get_total_flops() - masked, rel=0.01
    )


def test_a_training_line_gives_the_arithmetic_a_second(train):
    lines = train("pretrain", "a", "--max_seq_len", 2, "--overlong", "truncate").lines
    per_token = sequence_flops(LMConfig(320, 32, 2, 4), 2, 2) / 2
    for line in lines:
        assert line["tflops"] * 1e12 == pytest.approx(line["tokens_per_s"] * per_token, rel=0.01)
        assert "mfu" not in line  # a CPU's peak is not known


@pytest.mark.parametrize(
    ("card", "peak"),
    [
        ("NVIDIA GeForce RTX 3090", 71),
        ("NVIDIA GeForce RTX 3090 Ti", 80),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10", 125),
        ("Tesla T4", 65),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_peak_is_known_only_for_the_very_card(card, peak):
    assert peak_tflops(card) == peak
