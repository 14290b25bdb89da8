"""The model: embeddings, a stack of blocks, and an output layer that scores every possible next token.

Its attribute names are MiniMind's, and so are the saved keys. To change the model, edit this file:
the trainer finds whatever weights it has. docs/how-it-works.md has worked examples.

There is no batch dimension. Sequences lie end to end in one row, so shapes start with [tokens], and a
`Layout` (attention.py) knows where each sequence begins.
"""

import math
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pocketmind.errors import InputError
from pocketmind.model import yarn
from pocketmind.model.attention import Layout, Packed
from pocketmind.model.config import LMConfig
from pocketmind.model.kernels.matmul import (  # Linear: nn.Linear with no bias, starting at N(0, 0.02)
    Linear,
    matmul_together,
)
from pocketmind.model.kernels.output_layer import OutputLayer
from pocketmind.model.moe import MixtureOfExperts, Router

Rotation = tuple[Tensor, Tensor]  # RoPE's cosines and sines, each [tokens, 1, head_dim]


class RMSNorm(nn.Module):
    """x / sqrt(mean(x^2) + eps) * weight. It keeps a layer's input at one scale, however deep the model."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:  # [..., width] in and out
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """RoPE: turn each pair (x[i], x[i + head_dim/2]) of x [tokens, heads, head_dim] by its token's position.

    The dot product of a query and a key then depends on how far apart they are, and not on where.
    """
    cos, sin = rotation
    partner = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)  # the two halves, swapped
    return torch.addcmul(x * cos, partner, sin).to(x.dtype)  # x cos + partner sin


def rotation_at(positions: Tensor, config: LMConfig) -> Rotation:
    """How far to turn the queries and keys of tokens at `positions` [tokens]. Every block uses the same."""
    angles = positions[:, None, None] * _frequencies(config, positions.device)  # [tokens, 1, head_dim]
    # Both of yarn's calls do nothing, unless the context is being stretched.
    return yarn.sharpen(angles.cos(), config), yarn.sharpen(angles.sin(), config)


@cache  # not a buffer, which `model.half()` would round
@torch.inference_mode(False)  # chat may fill the cache, and training then reads it
def _frequencies(config: LMConfig, device: torch.device) -> Tensor:
    """Radians per position, [head_dim]. Fast pairs tell near tokens apart, and slow pairs far ones."""
    pairs = torch.arange(config.head_dim // 2, dtype=torch.float32, device="cpu")
    frequencies = yarn.stretch(1.0 / config.rope_theta ** (2 * pairs / config.head_dim), config)
    # (a, b) turns to (a cos - b sin, b cos + a sin): the first half's minus sign goes in its angle.
    return torch.cat([-frequencies, frequencies]).to(device)


class Attention(nn.Module):
    """The only place where one token learns of another. Its formula is `plain_attention`, in attention.py.

    Several query heads share each key and value head, which shrinks the KV cache.
    """

    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.config = config
        self.q_proj = Linear(config.d_model, config.n_heads * config.head_dim)
        self.k_proj = Linear(config.d_model, config.kv_heads * config.head_dim)
        self.v_proj = Linear(config.d_model, config.kv_heads * config.head_dim)
        self.o_proj = Linear(config.n_heads * config.head_dim, config.d_model)
        self.q_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else None

    def forward(self, x: Tensor, rotation: Rotation, layout: Layout, *more: Any) -> Tensor:
        """[tokens, d_model] in and out. Here and below, `more` is whatever a subclass passes down."""
        q, k, v = self.project(x, rotation, *more)
        dropout = self.config.dropout if self.training else 0.0
        attended = layout.attend(q, k, v, self.config, dropout)  # [tokens, n_heads, head_dim]
        output: Tensor = self.o_proj(attended.flatten(1))
        return output

    def project(self, x: Tensor, rotation: Rotation, *more: Any) -> tuple[Tensor, Tensor, Tensor]:
        """x [tokens, d_model] -> what each token looks for (q), is found by (k), and passes on (v)."""
        q, k, v = matmul_together(x, self.q_proj, self.k_proj, self.v_proj)  # q_proj(x), k_proj(x), v_proj(x)
        q = q.unflatten(-1, (self.config.n_heads, -1))  # [tokens, n_heads, head_dim]
        k = k.unflatten(-1, (self.config.kv_heads, -1))  # [tokens, kv_heads, head_dim]
        v = v.unflatten(-1, (self.config.kv_heads, -1))
        if self.q_norm is not None and self.k_norm is not None:  # keeps the scores from growing without bound
            q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
        return rotate(q, rotation), rotate(k, rotation), v.contiguous()


class FeedForward(nn.Module):
    """SwiGLU, on each token alone: one projection decides how much of the other gets through."""

    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.d_model, config.ffn_dim)
        self.up_proj = Linear(config.d_model, config.ffn_dim)
        self.down_proj = Linear(config.ffn_dim, config.d_model)

    def forward(self, x: Tensor) -> Tensor:  # [tokens, d_model] in and out
        gate, up = matmul_together(x, self.gate_proj, self.up_proj)  # each [tokens, ffn_dim]
        output: Tensor = self.down_proj(F.silu(gate) * up)
        return output


class Block(nn.Module):
    """x += attention(norm(x)), then x += feed_forward(norm(x)), on x [tokens, d_model].

    Each layer only adds to x, the residual stream, so gradients have a straight way back to the start.
    The second half is a method of its own so that the trainer can compile it, or recompute it.
    """

    attention_class = Attention

    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.recompute_ffn = False  # see gradient_checkpointing_enable
        self.input_layernorm = RMSNorm(config.d_model, config.norm_eps)
        self.self_attn = self.attention_class(config)
        self.post_attention_layernorm = RMSNorm(config.d_model, config.norm_eps)
        self.mlp = MixtureOfExperts(config, FeedForward) if config.use_moe else FeedForward(config)

    def forward(self, x: Tensor, rotation: Rotation, layout: Layout, *more: Any) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), rotation, layout, *more)
        if self.recompute_ffn and torch.is_grad_enabled():
            x = checkpoint(self.after_attention, x, attended, layout, use_reentrant=False)
        else:
            x = self.after_attention(x, attended, layout)
        return x

    def after_attention(self, x: Tensor, attended: Tensor, layout: Layout) -> Tensor:
        x = x + F.dropout(attended, self.dropout, self.training)
        update = self.feed_forward(self.post_attention_layernorm(x), layout)
        return x + F.dropout(update, self.dropout, self.training)

    def feed_forward(self, x: Tensor, layout: Layout) -> Tensor:
        output: Tensor = self.mlp(x, layout) if isinstance(self.mlp, MixtureOfExperts) else self.mlp(x)
        return output


class Decoder(nn.Module):
    """Everything but the output layer: token ids [tokens] -> hidden states [tokens, d_model]."""

    block_class = Block

    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.config = config
        self.recompute_layers = 0  # see gradient_checkpointing_enable
        self.embed_tokens = nn.Embedding(config.vocab_size, config.d_model)
        nn.init.normal_(self.embed_tokens.weight, std=0.02)
        self.layers = nn.ModuleList(self.block_class(config) for _ in range(config.n_layers))
        self.norm = RMSNorm(config.d_model, config.norm_eps)

    def forward(self, tokens: Tensor, layout: Layout, *more: Any) -> Tensor:
        x = F.dropout(self.embed_tokens(tokens), self.config.dropout, self.training)  # [tokens, d_model]
        rotation = rotation_at(layout.positions, self.config)
        if self.recompute_layers and torch.is_grad_enabled():
            for first in range(0, len(self.layers), self.recompute_layers):
                segment = list(self.layers)[first : first + self.recompute_layers]
                x = checkpoint(_run_layers, segment, x, rotation, layout, *more, use_reentrant=False)
        else:
            x = _run_layers(self.layers, x, rotation, layout, *more)
        hidden: Tensor = self.norm(x)
        return hidden


def _run_layers(layers: Iterable[nn.Module], x: Tensor, *shared: Any) -> Tensor:
    for layer in layers:
        x = layer(x, *shared)
    return x


class Transformer(nn.Module):
    """A GPT. Call it on token ids [batch, length] for logits [batch, length, vocab_size].

    Training calls the two halves itself, `hidden_states` and then `lm_head`, so that it never holds
    every position's logits at once.
    """

    def __init__(self, config: LMConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or LMConfig()
        self.model = _decoder_class(config.architecture)(config)
        self.lm_head = OutputLayer(config.d_model, config.vocab_size)  # a Linear, with fast forms of the loss
        if config.tie_embeddings:  # one matrix both reads tokens and scores them
            self.lm_head.weight = self.model.embed_tokens.weight
        self.register_state_dict_post_hook(_record_head_count)  # type: ignore[no-untyped-call]

    def forward(self, input_ids: Tensor) -> Tensor:
        batch, length = input_ids.shape
        hidden = self.hidden_states(input_ids.flatten(), Packed([length] * batch, input_ids.device))
        logits: Tensor = self.lm_head(hidden)
        return logits.view(batch, length, -1)

    def hidden_states(self, tokens: Tensor, layout: Layout) -> Tensor:  # [tokens] -> [tokens, d_model]
        hidden: Tensor = self.model(tokens, layout)
        return hidden

    # What follows is how the trainer asks about the model. None of it is part of a forward pass.

    def hidden_linears(self) -> dict[str, nn.Linear]:
        """The layers from hidden states to hidden states, by name. Muon trains these; LoRA adapts them."""
        inside = self.model.layers.named_modules(prefix="model.layers")
        return {name: m for name, m in inside if isinstance(m, nn.Linear) and not isinstance(m, Router)}

    def count_parameters(self, active_only: bool = False) -> int:
        """All the parameters, or those that one token passes through."""
        idle = sum(m.idle_parameters() for m in self.modules() if isinstance(m, MixtureOfExperts))
        return sum(parameter.numel() for parameter in self.parameters()) - (idle if active_only else 0)

    def zero_output_projections(self) -> None:
        """--zero_init: a block then starts by adding nothing, so the first steps have no noise to undo."""
        for name, linear in self.hidden_linears().items():
            if name.endswith((".o_proj", ".down_proj")):
                nn.init.zeros_(linear.weight)

    @torch.no_grad()
    def alternate_final_gains(self, size: float) -> None:
        """--final_gain: start the last norm's gains at size, -size, size, ...

        Early on, a token's hidden state is about its own embedding. With tied weights and equal gains, the
        model must then expect each token to repeat, and score "a b" as it does "b a". Mixed signs free it.
        """
        self.model.norm.weight[0::2], self.model.norm.weight[1::2] = size, -size

    def gradient_checkpointing_enable(self, grain: str | int = "block") -> None:
        """Save memory by keeping only a part's input, and running the part again in the backward pass.

        `grain` is that part: "ffn" (the feed-forward half of each block), "block", or a number of segments.
        """
        if isinstance(grain, int) and grain > 0:
            self._recompute(layers=math.ceil(len(self.model.layers) / grain))
        elif grain in ("ffn", "block"):
            self._recompute(layers=int(grain == "block"), ffn=grain == "ffn")
        else:
            raise InputError(f'grain must be "ffn", "block" or a number of segments, not {grain!r}.')

    def gradient_checkpointing_disable(self) -> None:
        self._recompute()

    def _recompute(self, layers: int = 0, ffn: bool = False) -> None:
        self.model.recompute_layers = layers
        for block in self.modules():
            if isinstance(block, Block):
                block.recompute_ffn = ffn


def _decoder_class(architecture: str) -> type[Decoder]:
    """Another --architecture is a file of that name beside this one, with a Decoder of its own."""
    return (
        Decoder if architecture == "minimind" else import_module(f"pocketmind.model.{architecture}").Decoder
    )


def _record_head_count(model: Transformer, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """No tensor's shape shows it, and `load_model` must not guess it wrongly for a bare state dict."""
    metadata["n_heads"] = model.config.n_heads
