"""What a request's JSON may hold."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from model.generation.sampling import Sampling

from .api_error import ApiError

MAX_CHOICES = 32

# Fields that would change the answer, and that this server does not honour. Clients often send them
# with a value that changes nothing, so only the other values are refused.
_ONLY_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "functions": ([],),
    "tool_choice": ("auto", "none"),
    "best_of": (1,),
    "suffix": ("",),
}

_StopText = Annotated[str, Field(max_length=200)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class _TemplateOptions(_Strict):
    open_thinking: bool | None = None
    enable_thinking: bool | None = None


class Body(_Strict):
    """What both kinds of request share. The sampling defaults are those of MiniMind's server."""

    model: str = ""  # any name will do: there is one model
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(0.7, ge=0, le=2)
    top_p: float = Field(0.92, ge=0, le=1)
    top_k: int = Field(0, ge=-1, le=2**31)
    repetition_penalty: float = Field(1.0, ge=0.1, le=10)
    seed: int | None = None
    stop: _StopText | Annotated[list[_StopText], Field(max_length=16)] = []
    stop_loops: bool = True

    def sampling(self, context: int, choice: int = 0) -> Sampling:
        return Sampling(
            max_new_tokens=self.max_completion_tokens or self.max_tokens or context,
            temperature=self.temperature if self.temperature > 1e-6 else 0.0,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),  # vLLM's clients say -1 for no limit
            repetition_penalty=self.repetition_penalty,
            seed=None if self.seed is None else self.seed + choice,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            stop_loops=self.stop_loops,
        )


class ChatBody(Body):
    messages: list[Any]
    tools: list[dict[str, Any]] = []
    tool_choice: str = "auto"
    open_thinking: bool | None = None
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    truncation: Literal["auto", "disabled"] = "disabled"

    @property
    def thinking(self) -> bool | None:
        """None leaves it to the model."""
        options = self.chat_template_kwargs
        asked = [self.open_thinking, options.open_thinking, options.enable_thinking]
        return max((choice for choice in asked if choice is not None), default=None)

    def sampling(self, context: int, choice: int = 0) -> Sampling:
        return replace(super().sampling(context, choice), may_think=self.thinking is not False)

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else self.tools


class TextBody(Body):
    prompt: Any
    max_tokens: int | None = Field(16, ge=1)  # OpenAI's default on this route
    echo: bool = False


_B = TypeVar("_B", bound=Body)


def parse_body(data: bytes, kind: type[_B]) -> _B:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.", "invalid_json") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.", "invalid_json")
    fields = {name: value for name, value in fields.items() if value is not None}  # null asks for the default

    refused = [name for name, neutral in _ONLY_NEUTRAL.items() if fields.get(name, neutral[0]) not in neutral]
    if fields.get("logprobs", False) is not False:
        refused.append("logprobs")
    if refused:
        remedy = "Use repetition_penalty instead." if "penalty" in refused[0] else "Leave it out."
        message = f"This server does not support that value of {refused[0]}. {remedy}"
        raise ApiError(400, message, "unsupported_parameter", refused[0])
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problems = error.errors(include_input=False)
        name = str(problems[0]["loc"][0]) if problems[0]["loc"] else None
        # A field that takes several types has a complaint for each.
        causes = dict.fromkeys(p["msg"] for p in problems if p["loc"][:1] == problems[0]["loc"][:1])
        raise ApiError(400, f"{name}: {', or: '.join(causes)}.", "invalid_value", name) from None
