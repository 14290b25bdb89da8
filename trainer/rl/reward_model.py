"""--reward_model_path: a transformers model that judges replies."""

from collections.abc import Sequence
from typing import Any

import torch

from pocketmind.errors import InputError, first_line, import_extra, is_out_of_memory
from pocketmind.hardware import has_native_bfloat16, inference_dtype
from pocketmind.model.chat import Message

LIMIT = 3.0  # either way, as in MiniMind, so that one odd score cannot outweigh the other rewards
_LONGEST = 4096  # tokens that it reads, from the end

Chat = list[dict[str, str]]


class RewardModel:
    def __init__(self, path: str, device: torch.device, trust_remote_code: bool) -> None:
        transformers = import_extra("transformers", "--reward_model_path")
        trust = {"trust_remote_code": trust_remote_code}
        try:
            about = transformers.PretrainedConfig.get_config_dict(path)[0]
            source_code = about.get("auto_map", {})
            if source_code and not trust_remote_code:
                raise InputError(
                    f"The reward model {path} comes with Python code, which would run as you. If you have "
                    "read it or trust its authors, add --trust_remote_code."
                )
            classifies = not source_code or "AutoModelForSequenceClassification" in source_code
            kind = transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModel
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(path, truncation_side="left", **trust)
            model, loading = kind.from_pretrained(path, output_loading_info=True, **trust)
        except InputError:
            raise
        except (OSError, ValueError, ImportError) as error:
            raise InputError(
                f"Cannot load --reward_model_path {path}: {first_line(error)} Give the folder or the name of "
                "a transformers model."
            ) from error
        self.scores_itself = hasattr(model, "get_score")  # InternLM's way
        if not self.scores_itself and (
            not classifies or loading["missing_keys"] or model.config.num_labels > 2
        ):
            raise InputError(
                f"{path} is not a reward model. It must be a trained sequence classifier with one score, or "
                "with two labels of which the second is the good one."
            )
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        if getattr(model.config, "pad_token_id", None) is None:
            model.config.pad_token_id = self.tokenizer.pad_token_id
        self.model = model.to(
            device, inference_dtype("auto", device.type, has_native_bfloat16(device))
        ).eval()
        self.device, self.batch_size = device, 16

    @torch.no_grad()
    def score(self, replies: Sequence[tuple[Sequence[Message], str]]) -> list[float]:
        chats = [
            [{"role": m.role, "content": m.content} for m in (*prompt, Message("assistant", reply))]
            for prompt, reply in replies
        ]
        scores: list[float] = []
        while batch := chats[len(scores) : len(scores) + self.batch_size]:
            try:
                scores += torch.as_tensor(self._score(batch)).float().clamp(-LIMIT, LIMIT).view(-1).tolist()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self.batch_size == 1:
                    raise
                self.batch_size //= 2
        return scores

    def _score(self, chats: list[Chat]) -> Any:
        if hasattr(self.model, "get_scores"):
            return self.model.get_scores(self.tokenizer, chats)
        if self.scores_itself:
            return [self.model.get_score(self.tokenizer, chat) for chat in chats]
        positions = getattr(self.model.config, "max_position_embeddings", _LONGEST)
        longest = min(_LONGEST, positions, self.tokenizer.model_max_length)
        options = {"padding": True, "truncation": True, "max_length": longest, "return_tensors": "pt"}
        if self.tokenizer.chat_template:
            texts = self.tokenizer.apply_chat_template(chats, tokenize=False)
            inputs = self.tokenizer(texts, add_special_tokens=False, **options)
        else:  # an encoder, which reads a question and its answer as a pair
            questions = ["\n".join(turn["content"] for turn in chat[:-1]) for chat in chats]
            inputs = self.tokenizer(questions, [chat[-1]["content"] for chat in chats], **options)
        logits = self.model(**inputs.to(self.device)).logits  # [chats, 1 or 2]
        return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
