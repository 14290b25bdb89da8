"""The README.md of an export: what it is, how to load it, and the run that made it."""

import json
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

import yaml

from pocketmind.model.formats.architectures import model_type_of
from pocketmind.model.formats.tensors import HEAD
from pocketmind.model.lora import Adapter
from pocketmind.model.weights import Weights

_CHAT = """messages = [{"role": "user", "content": "你好"}]
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
)"""
_CONTINUE = """# Every training document began with the start marker.
inputs = tokenizer(tokenizer.bos_token + "Once upon a time", return_tensors="pt", add_special_tokens=False)"""


def model_card(weights: Weights, name: str) -> str:
    config = weights.config
    kind = "A chat model" if weights.is_chat else "A base model (it continues text, and does not chat)"
    total, used = _count_parameters(weights)
    active = f", {used:,} of them active" if config.use_moe else ""
    return f"""---
library_name: transformers
pipeline_tag: text-generation
tags: [pocketmind]
---

# {_code(name)}

{kind} with {total:,} parameters{active}, exported from PocketMind.
It has {config.n_layers} layers of width {config.d_model} and reads {config.context_len:,} tokens.
It uses the stock `{model_type_of(config)}` architecture, so it needs no remote code.
A small model often states false things with confidence.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = {json.dumps(name, ensure_ascii=False)}
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
{_CHAT if weights.is_chat else _CONTINUE}
output = model.generate(**inputs, max_new_tokens=64)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```

{_origin(weights.origin)}"""


def adapter_card(adapter: Adapter, name: str) -> str:
    base = (
        _code(_without_folders(adapter.base_name)) if adapter.base_name else "a model that it does not name"
    )
    return f"""---
library_name: peft
tags: [pocketmind, lora]
---

# {_code(name)}

A LoRA adapter of rank {adapter.rank} and alpha {adapter.alpha:g}, exported from PocketMind.
Its base is {base}, as a transformers folder.

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM

base = AutoModelForCausalLM.from_pretrained("the base's folder")
model = PeftModel.from_pretrained(base, {json.dumps(name, ensure_ascii=False)})
```

{_origin(adapter.origin)}"""


def _count_parameters(weights: Weights) -> tuple[int, int]:
    """All of them, a tied matrix once, and those that one token passes through."""
    config = weights.config
    sizes = {key: t.numel() for key, t in weights.tensors.items() if key != HEAD or not config.tie_embeddings}
    total, routed = sum(sizes.values()), sum(size for key, size in sizes.items() if ".experts." in key)
    return total, total - routed + routed * config.active_experts // config.n_experts


def _origin(origin: Mapping[str, Any]) -> str:
    if not origin:
        return "## Origin\n\nThe weight file does not say which run made it.\n"
    text = yaml.safe_dump(_without_folders(origin), allow_unicode=True, sort_keys=False)
    fence = "`" * max(3, _longest_backticks(text) + 1)
    return f"## Origin\n\n{fence}yaml\n{text}{fence}\n"


def _without_folders(value: Any) -> Any:
    """A card gets published, and an absolute path would publish the user's name and folders with it."""
    if isinstance(value, Mapping):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_folders(item) for item in value]
    if isinstance(value, str):
        path = PureWindowsPath(value)  # which understands both kinds of slash
        return path.name if path.root else str(value)
    return value


def _code(text: str) -> str:
    """A code span, inside which a name is not Markdown."""
    ticks = "`" * (_longest_backticks(text) + 1)
    return f"{ticks} {' '.join(text.split())} {ticks}"


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
