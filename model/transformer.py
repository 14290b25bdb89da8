"""The model: a pre-norm decoder. Its attribute names are MiniMind's, and so are the saved keys."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import Attention, Layout, Packed
from .config import LMConfig
from .errors import InputError
from .layers import FeedForward, Linear, RMSNorm
from .moe import MixtureOfExperts
from .rope import Rotation, rotation_at


class Block(nn.Module):
    """Attention, then the feed-forward, each added to the stream x [tokens, d_model].

    What comes before and after `attend` are methods of their own because the trainer compiles them:
    they see nothing but a number of tokens, so one compiled version serves every batch and layer.
    """

    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.recompute_ffn = False
        self.input_layernorm = RMSNorm(config.d_model, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.d_model, config.norm_eps)
        self.mlp = MixtureOfExperts(config) if config.use_moe else FeedForward(config)

    def forward(self, x: Tensor, rotation: Rotation, layout: Layout) -> tuple[Tensor, Tensor | None]:
        q, k, v = self.before_attention(x, rotation)
        attended = layout.attend(q, k, v, self.dropout if self.training else 0.0).flatten(1)
        real = layout.real if isinstance(self.mlp, MixtureOfExperts) else None
        if self.recompute_ffn and torch.is_grad_enabled():
            x, routing = checkpoint(self.after_attention, x, attended, real, use_reentrant=False)
            return x, routing
        return self.after_attention(x, attended, real)

    def before_attention(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        return self.self_attn.project(self.input_layernorm(x), rotation)

    def after_attention(
        self, x: Tensor, attended: Tensor, real: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        x = x + F.dropout(self.self_attn.o_proj(attended), self.dropout, self.training)
        normed = self.post_attention_layernorm(x)
        update, routing = (
            self.mlp(normed, real) if isinstance(self.mlp, MixtureOfExperts) else (self.mlp(normed), None)
        )
        return x + F.dropout(update, self.dropout, self.training), routing


class Decoder(nn.Module):
    """Everything but the output layer."""

    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.config = config
        self.segment = 0  # with activation checkpointing, how many layers are recomputed together
        self.embed_tokens = nn.Embedding(config.vocab_size, config.d_model)
        nn.init.normal_(self.embed_tokens.weight, std=0.02)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = RMSNorm(config.d_model, config.norm_eps)

    @property
    def blocks(self) -> list[Block]:
        return [layer for layer in self.layers if isinstance(layer, Block)]

    def forward(self, tokens: Tensor, layout: Layout) -> tuple[Tensor, Tensor | None]:
        """tokens [tokens] -> hidden states [tokens, d_model], and for MoE, routing [layers, 2, experts]."""
        x = F.dropout(self.embed_tokens(tokens), self.config.dropout, self.training)
        rotation = rotation_at(layout.positions, self.config)
        if self.segment and torch.is_grad_enabled():
            routing = []
            for first in range(0, len(self.layers), self.segment):
                segment = self.blocks[first : first + self.segment]
                # Keep only the segment's input. The backward pass reruns it, with the same dropout.
                x, found = checkpoint(_run_blocks, segment, x, rotation, layout, use_reentrant=False)
                routing += found
        else:
            x, routing = _run_blocks(self.blocks, x, rotation, layout)
        return self.norm(x), torch.stack(routing) if routing else None


def _run_blocks(
    blocks: Sequence[Block], x: Tensor, rotation: Rotation, layout: Layout
) -> tuple[Tensor, list[Tensor]]:
    routing = []
    for block in blocks:
        x, found = block(x, rotation, layout)
        if found is not None:
            routing.append(found)
    return x, routing


class Transformer(nn.Module):
    """A GPT. Call it on token ids [batch, length] for logits [batch, length, vocab_size]."""

    def __init__(self, config: LMConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or LMConfig()
        self.model = Decoder(config)
        self.lm_head = Linear(config.d_model, config.vocab_size)
        if config.tie_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, input_ids: Tensor) -> Tensor:
        batch, length = input_ids.shape
        hidden, _ = self.model(input_ids.flatten(), Packed([length] * batch, input_ids.device))
        logits: Tensor = self.lm_head(hidden)
        return logits.view(batch, length, -1)

    def gradient_checkpointing_enable(self, grain: str | int = "block") -> None:
        """Recompute activations in the backward pass instead of keeping them.

        `grain` is "ffn" (the feed-forward half of each block), "block", or a number of segments.
        """
        if isinstance(grain, int) and grain > 0:
            self.model.segment = math.ceil(self.config.n_layers / grain)
        elif grain in ("ffn", "block"):
            self.model.segment = 1 if grain == "block" else 0
        else:
            raise InputError(f'grain must be "ffn", "block" or a number of segments, not {grain!r}.')
        for block in self.model.blocks:
            block.recompute_ffn = grain == "ffn"

    def gradient_checkpointing_disable(self) -> None:
        self.model.segment = 0
        for block in self.model.blocks:
            block.recompute_ffn = False
