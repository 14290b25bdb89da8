"""The one chat format, ChatML, for training and for chat alike.

    <|im_start|>user\\nHello<|im_end|>\\n<|im_start|>assistant\\nHi!<|im_end|>\\n
                                                            ^^^^^^^^^^^^^ only this carries loss

On a first reading, skip all that concerns tools and thinking.
A conversation is first rendered as pieces, and each piece is tokenized alone. So the loss mask comes
from the structure, a marker typed in a message stays text, and no token straddles the start of an
answer: the prompt in chat is an exact prefix of the sequence in training.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from pocketmind.model.messages import Message, ToolCall, parse_messages
from pocketmind.model.tokenizer import Tokenizer

__all__ = [
    "MINIMIND2",
    "MINIMIND3",
    "ChatFormat",
    "Marker",
    "Message",
    "Piece",
    "ToolCall",
    "encode_chat",
    "encode_prompt",
    "parse_messages",
    "render_chat",
]


@dataclass(frozen=True)
class ChatFormat:
    """What differs between models. It is stored with the weights."""

    default_system: str | None = "You are a helpful assistant"  # used when a conversation has none
    think_block: bool = False  # whether every answer opens with <think>...</think>, even an empty one


MINIMIND2 = ChatFormat()
MINIMIND3 = ChatFormat(default_system=None, think_block=True)


class Marker(IntEnum):
    """<|im_start|> and <|im_end|>, before a tokenizer has given them their ids."""

    START = 1
    END = 2


Piece = tuple[str | Marker, bool]  # a text or a marker, and whether it carries loss

# Models trained by MiniMind and Qwen expect these words exactly.
TOOLS_BEFORE = (
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n"
)
TOOLS_AFTER = (
    "\n</tools>\n\nFor each function call, return a json object with function name and arguments within "
    '<tool_call></tool_call> XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": '
    "<args-json-object>}\n</tool_call>"
)
_OPEN_THINK, _CLOSE_THINK = "<think>\n", "\n</think>\n\n"
_START: Piece = (Marker.START, False)
_END: Piece = (Marker.END, False)
_NEWLINE: Piece = ("\n", False)


def encode_chat(
    tokenizer: Tokenizer, chat_format: ChatFormat, messages: Sequence[Message]
) -> tuple[list[int], list[bool]]:
    """A conversation's ids, and which of them carry loss: the answers and their end markers."""
    return _encode(tokenizer, render_chat(chat_format, messages))


def encode_prompt(
    tokenizer: Tokenizer, chat_format: ChatFormat, messages: Sequence[Message], open_thinking: bool = False
) -> list[int]:
    """The ids from which the model writes the next answer."""
    pieces = render_chat(chat_format, messages) + _answer_header(chat_format, open_thinking, trained=False)
    return _encode(tokenizer, pieces)[0]


def render_chat(chat_format: ChatFormat, messages: Sequence[Message]) -> list[Piece]:
    system = None
    tools = [tool for message in messages for tool in message.tools]
    if messages and messages[0].role == "system":
        system, messages = messages[0].content, messages[1:]
    if tools:
        system = ("" if system is None else f"{system}\n\n") + TOOLS_BEFORE + "\n".join(tools) + TOOLS_AFTER
    elif system is None:
        system = chat_format.default_system

    pieces = [] if system is None else _turn("system", system)
    results: list[str] = []
    for index, message in enumerate(messages):
        if message.role == "assistant":
            pieces += _answer(chat_format, message)
        elif message.role == "tool":  # consecutive results share one user turn
            results.append(f"<tool_response>\n{message.content}\n</tool_response>")
            if index + 1 == len(messages) or messages[index + 1].role != "tool":
                pieces += _turn("user", "\n".join(results))
                results = []
        else:
            pieces += _turn(message.role, message.content)
    return pieces


def _turn(role: str, content: str) -> list[Piece]:
    return [_START, (f"{role}\n{content}", False), _END, _NEWLINE]


def _answer_header(chat_format: ChatFormat, thinking: bool, trained: bool) -> list[Piece]:
    """The part of an assistant's turn that a prompt ends with."""
    if thinking:
        return [_START, ("assistant\n", False), (_OPEN_THINK, trained)]
    empty_block = _OPEN_THINK + _CLOSE_THINK if chat_format.think_block else ""
    return [_START, ("assistant\n" + empty_block, False)]


def _answer(chat_format: ChatFormat, message: Message) -> list[Piece]:
    reasoning, text = message.reasoning, message.content
    if chat_format.think_block and not reasoning and "</think>" in text:  # the content has its own block
        reasoning = text.partition("</think>")[0].rpartition("<think>")[2]
        text = text.rpartition("</think>")[2]
    reasoning = reasoning.strip("\n")
    if reasoning or chat_format.think_block:
        text = text.lstrip("\n")
    for call in message.tool_calls:
        text += "\n" if text else ""
        text += f'<tool_call>\n{{"name": "{call.name}", "arguments": {call.arguments}}}\n</tool_call>'
    if reasoning:
        text = reasoning + _CLOSE_THINK + text
    header = _answer_header(chat_format, bool(reasoning), message.trained)
    return [*header, (text, message.trained), (Marker.END, message.trained), _NEWLINE]


def _encode(tokenizer: Tokenizer, pieces: list[Piece]) -> tuple[list[int], list[bool]]:
    marker_ids = {Marker.START: tokenizer.start_id, Marker.END: tokenizer.end_id}
    ids: list[int] = []
    supervised: list[bool] = []
    for piece, carries_loss in pieces:
        piece_ids = tokenizer.encode(piece) if isinstance(piece, str) else [marker_ids[piece]]
        ids += piece_ids
        supervised += [carries_loss] * len(piece_ids)
    return ids, supervised
