"""Writing one GGUF file for llama.cpp, and the Modelfile with which Ollama imports it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from pocketmind.errors import InputError, import_extra
from pocketmind.model.config import LMConfig
from pocketmind.model.formats.architectures import model_type_of
from pocketmind.model.formats.chat_template import write_template
from pocketmind.model.formats.tensors import PROJECTIONS, routed_experts, shared_expert, to_half
from pocketmind.model.generation.answer import learned_to_think
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.store.weights import EMBEDDING, HEAD, Weights
from pocketmind.model.tokenizer import Tokenizer

_ARCHITECTURES = {
    "llama": "llama",
    "qwen3": "qwen3",
    "granitemoeshared": "granitemoe",
    "qwen3_moe": "qwen3moe",
}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
}
_Q8_BLOCK = 32  # Q8_0 keeps one scale for this many values of a row


def write_gguf(weights: Weights, path: Path, quantize: str) -> None:
    """`quantize` is "f16" or "q8_0"."""
    gguf = import_extra("gguf", "--to gguf")
    writer = gguf.GGUFWriter(path, _ARCHITECTURES[model_type_of(weights.config)])
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantize.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(gguf, writer, weights.config)
    _add_vocabulary(gguf, writer, weights.tokenizer, weights.config.vocab_size)
    writer.add_add_bos_token(not weights.is_chat)  # every document began so. A chat template writes it itself
    if weights.is_chat:  # llama.cpp starts a conversation with any model that has a template
        thinks = bool(learned_to_think(weights.origin, weights.chat_format.think_block))
        writer.add_chat_template(
            write_template(weights.chat_format, weights.tokenizer, marked=False, may_think=thinks)
        )

    for name, tensor in _named_tensors(weights):
        key, half = f"{name}.weight", to_half(name, tensor)
        if tensor.dim() == 1 or name.endswith("ffn_gate_inp"):  # norms and routers are small, and sensitive
            writer.add_tensor(key, tensor.float().numpy())
        elif quantize == "q8_0" and tensor.shape[-1] % _Q8_BLOCK == 0:
            q8_0 = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(key, gguf.quantize(tensor.float().numpy(), q8_0), raw_dtype=q8_0)
        else:
            writer.add_tensor(key, half.numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_shape(gguf: Any, writer: Any, config: LMConfig) -> None:
    writer.add_context_length(config.context_len)
    writer.add_embedding_length(config.d_model)
    writer.add_block_count(config.n_layers)
    writer.add_feed_forward_length(config.ffn_dim)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    if config.yarn_factor > 1:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(config.yarn_factor)
        writer.add_rope_scaling_orig_ctx_len(config.max_seq_len)
    if not config.use_moe:
        return
    writer.add_expert_count(config.n_experts)
    writer.add_expert_used_count(config.active_experts)
    writer.add_expert_feed_forward_length(config.ffn_dim)
    if not config.qk_norm:  # Granite's own settings, at the values that make it our model
        writer.add_expert_shared_feed_forward_length(config.shared_experts * config.ffn_dim)
        writer.add_attention_scale(config.head_dim**-0.5)
        writer.add_logit_scale(1.0)
        writer.add_embedding_scale(1.0)
        writer.add_residual_scale(1.0)


def _named_tensors(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    tensors, config = weights.tensors, weights.config
    yield "token_embd", tensors[EMBEDDING]
    yield "output_norm", tensors["model.norm.weight"]
    if not config.tie_embeddings:
        yield "output", tensors[HEAD]
    for layer in range(config.n_layers):
        for ours, theirs in _LAYER_NAMES.items():
            tensor = tensors.get(f"model.layers.{layer}.{ours}.weight")
            if tensor is None:
                continue
            if theirs in ("attn_q", "attn_k") and not config.qk_norm:
                # Our RoPE pairs row i of a head with row i + head_dim/2. Except for Qwen3, llama.cpp
                # pairs neighbours, so the two halves are interleaved.
                tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            yield f"blk.{layer}.{theirs}", tensor
        groups = {"exps": routed_experts(tensors, config, layer)} if config.use_moe else {}
        if config.use_moe and config.shared_experts:
            groups["shexp"] = shared_expert(tensors, config, layer)
        for group, matrices in groups.items():
            for name, matrix in zip(PROJECTIONS, matrices, strict=True):
                yield f"blk.{layer}.ffn_{name}_{group}", matrix


def _add_vocabulary(gguf: Any, writer: Any, tokenizer: Tokenizer, size: int) -> None:
    spec = json.loads(tokenizer.json)
    writer.add_tokenizer_model("gpt2")  # llama.cpp's name for byte-level BPE
    writer.add_tokenizer_pre(_splitting_rule(spec))
    tokens, kinds = [f"[PAD{i}]" for i in range(size)], [gguf.TokenType.UNUSED] * size
    for token, i in spec["model"]["vocab"].items():
        tokens[i], kinds[i] = token, gguf.TokenType.NORMAL
    for added in spec.get("added_tokens") or []:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    kinds[tokenizer.start_id] = kinds[tokenizer.end_id] = gguf.TokenType.CONTROL
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.start_id)
    writer.add_eos_token_id(tokenizer.end_id)
    writer.add_pad_token_id(tokenizer.pad_id)


_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# llama.cpp has its rules for splitting text built in, by name. A wrong name loads, and gives other ids.
_SPLITTING_RULES: dict[str, list[dict[str, Any]]] = {
    "gpt-2": [{"type": "ByteLevel"}],
    "smollm": [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}],
    "qwen2": [
        {"type": "Split", "pattern": {"Regex": _QWEN_PATTERN}, "behavior": "Isolated"},
        {"type": "ByteLevel", "use_regex": False},
    ],
}


def _splitting_rule(spec: dict[str, Any]) -> str:
    split = spec.get("pre_tokenizer") or {}
    usual = {"add_prefix_space": False, "use_regex": True, "invert": False}
    steps = [
        {key: value for key, value in step.items() if key != "trim_offsets" and usual.get(key) != value}
        for step in split.get("pretokenizers", [split])
    ]
    name = next((name for name, rule in _SPLITTING_RULES.items() if rule == steps), None)
    model = spec["model"]
    options = ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
    plain_bpe = model.get("type") == "BPE" and model.get("merges") and not any(map(model.get, options))
    # Qwen's tokenizer composes accents (NFC) first. Nearly all text already is.
    normalizers = (None, {"type": "NFC"}) if name == "qwen2" else (None,)
    if name is None or not plain_bpe or spec.get("normalizer") not in normalizers:
        raise InputError(
            "llama.cpp would give other ids than this tokenizer. GGUF export takes byte-level BPE with at "
            "least one merge, no normalizer, and the pre_tokenizer of PocketMind, MiniMind, SmolLM or "
            "Qwen. --to transformers keeps any tokenizer."
        )
    return name


def ollama_warning(weights: Weights) -> str | None:
    if not weights.config.qk_norm or _splitting_rule(json.loads(weights.tokenizer.json)) == "qwen2":
        return None
    return (
        "Warning: Ollama 0.24 splits text by Qwen's rule for any model with QK-norm, so this one gets other "
        "tokens there, above all for numbers. Use llama.cpp, or Ollama 0.30 or later, which runs it."
    )


def modelfile(weights: Weights, gguf_name: str) -> str:
    """Ollama has a template language of its own (Go's), and other sampling defaults than ours."""
    start, end = weights.tokenizer.start_token, weights.tokenizer.end_token
    chat_format, sampling = weights.chat_format, Sampling()
    template = "{{ .Prompt }}"
    if weights.is_chat:
        block = "<think>\n\n</think>\n\n" if chat_format.think_block else ""
        template = "{{ range $i, $_ := .Messages }}"
        if chat_format.default_system is not None:  # as a string literal, so that it stays text
            turn = json.dumps(f"{start}system\n{chat_format.default_system}{end}\n", ensure_ascii=False)
            template += '{{ if and (eq $i 0) (ne .Role "system") }}{{ ' + turn + " }}{{ end }}"
        template += start + "{{ .Role }}\n"
        thought = opening = block
        # Once Ollama finds tags around .Thinking, it thinks by default. So only a model that can gets them.
        if learned_to_think(weights.origin, chat_format.think_block):
            thought = (
                "{{ if .Thinking }}<think>\n{{ .Thinking }}\n</think>\n\n{{ else }}" + block + "{{ end }}"
            )
            opening = "{{ if .Think }}<think>\n{{ else }}" + block + "{{ end }}"
        template += '{{ if eq .Role "assistant" }}' + thought + "{{ end }}" if thought else ""
        template += "{{ .Content }}" + end + "\n{{ end }}" + start + "assistant\n" + opening
    parameters = {
        "stop": f'"{end}"',
        "num_ctx": min(weights.config.context_len, 8192),
        "num_predict": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "repeat_penalty": sampling.repetition_penalty,
    }
    lines = [f'FROM "./{gguf_name}"', f'TEMPLATE """{template}"""']
    return "\n".join(lines + [f"PARAMETER {name} {value}" for name, value in parameters.items()]) + "\n"
