"""Whether a model can think, and keeping one from it."""

from collections.abc import Mapping, Sequence
from typing import Any

from pocketmind.model.tokenizer import Tokenizer

NEVER_LEARNED = (
    "This model never learned to think: its training data had no <think> blocks. It answers without one. "
    'To teach it, fine-tune on conversations with "reasoning_content".'
)


def learned_to_think(origin: Mapping[str, Any], think_block: bool = False) -> bool | None:
    """By what the runs that made it noted of their data. None if one of them did not say."""
    found = [True if think_block else origin.get("thinks")]
    found += [learned_to_think(origin[key]) for key in ("parent", "adapter") if origin.get(key)]
    return True if any(found) else None if None in found else False


def start_of_thought(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[int]:
    """The fewest ids that commit a reply to a <think> block. Forbidding the last of them turns it off."""
    think, call = tokenizer.encode("<think>\n"), tokenizer.encode("<tool_call>\n")
    if think[0] != call[0] or "<tool_call>" not in tokenizer.decode(prompt):
        return think[:1]
    # This tokenizer spells the tags out, and a call must still be able to begin.
    return think[: next(i for i, (a, b) in enumerate(zip(think, call, strict=False)) if a != b) + 1]
