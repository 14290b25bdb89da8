"""Score one model, or several side by side.

python scripts/score_model.py --weight pretrain --data_path held_out.jsonl   loss and bits per byte
python scripts/score_model.py --weight full_sft dpo --exam ceval/val         accuracy by subject
python scripts/score_model.py --weight full_sft                              how its replies end
python scripts/score_model.py --weight agent --data_path test.jsonl --answers --tools calculator
"""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.console import say
from pocketmind.dataset.cache import build_corpus
from pocketmind.dataset.encoding import DOCUMENTS, Encoder, detect_encoder
from pocketmind.dataset.prompts import Prompt
from pocketmind.dataset.read.reader import ReadOptions, add_read_flags
from pocketmind.errors import InputError, RunError
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.generation.tools import Toolbox
from pocketmind.scripts.scoring.questions import Question, read_exam
from pocketmind.scripts.scoring.table import format_scores
from pocketmind.trainer.cli.command import Parser, run_command
from pocketmind.trainer.cli.weight_flags import add_weight_flags, find_model, open_model

if TYPE_CHECKING:
    from pocketmind.model.loading import LoadedModel

_LONGEST_DEFAULT = 8192  # some models claim 32,768 positions and more
_TOKENS_PER_ROW = 512


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--data_path", nargs="+", action="extend", help="files, folders or patterns to measure the loss on")
    add("--exam", nargs="+", action="extend", help="multiple-choice files or folders: CSV or JSONL")
    parser.add_switch(
        "--answers", help="answer --data_path's questions, and check the answers and tool calls"
    )
    add("--tools", nargs="+", action="extend", help="to run for those answers: calculator, or .py files")
    add("--limit", type=int, help="only the first records of the data, and questions of each subject")
    add(
        "--max_seq_len",
        type=int,
        help=f"tokens read at once (default: the model's own, up to {_LONGEST_DEFAULT})",
    )
    add(
        "--batch_size",
        type=int,
        default=16,
        help=f"replies at once; a pass reads this x {_TOKENS_PER_ROW} tokens",
    )
    add(
        "--replies",
        type=int,
        help="replies to write (default: 64 from a chat model, unless only text or an exam is given)",
    )
    add("--max_new_tokens", type=int, default=Sampling.max_new_tokens, help="the longest reply")
    add(
        "--temperature", type=float, help=f"of the replies (default: {Sampling.temperature}; 0 for --answers)"
    )
    add("--seed", type=int, default=0, help="of the replies")
    parser.add_switch("--json", help="print one JSON object")
    add_read_flags(parser)
    add_weight_flags(parser, several=True)
    args = parser.parse_args(argv)
    for flag, least in (("limit", 1), ("max_seq_len", 1), ("batch_size", 1), ("replies", 0)):
        if (value := getattr(args, flag)) is not None and value < least:
            raise InputError(f"--{flag} must be at least {least}, not {value}.")
    args.answers = args.answers or bool(args.tools)
    if args.answers and not args.data_path:
        raise InputError("--answers and --tools need --data_path: records with a question and its answer.")
    if args.temperature is None:
        args.temperature = 0 if args.answers else Sampling.temperature
    return args


def _open(args: argparse.Namespace, name: str) -> "LoadedModel":
    if args.tokenizer_path and len(args.weight) > 1:
        # The flag is for MiniMind's files. Those beside them that carry a tokenizer use their own.
        with suppress(InputError):
            return open_model(argparse.Namespace(**{**vars(args), "tokenizer_path": None}), name)
    return open_model(args, name)


def _score(
    args: argparse.Namespace,
    name: str,
    encoder: Encoder | None,
    exam: dict[str, list[Question]],
    questions: list[Prompt],
    sampling: Sampling,
) -> dict[str, Any]:
    from pocketmind.scripts.scoring.answers import attempt_all, score_answers
    from pocketmind.scripts.scoring.exam import score_exam
    from pocketmind.scripts.scoring.loss import score_loss
    from pocketmind.scripts.scoring.replies import built_in_prompts, prompts_of, score_replies

    loaded = _open(args, name)
    weight = loaded.model.lm_head.weight
    length = args.max_seq_len or min(loaded.model.config.context_len, _LONGEST_DEFAULT)
    say(f"{name}: {str(weight.dtype).removeprefix('torch.')} on {weight.device}, {length:,} tokens at a time")
    budget, scores = args.batch_size * _TOKENS_PER_ROW, {}
    if encoder:
        reading = (loaded.tokenizer, loaded.chat_format, args.out_dir / "cache", ReadOptions.from_flags(args))
        corpus = build_corpus(args.data_path, encoder, *reading)
        scores.update(score_loss(loaded, corpus, length, budget, args.limit))
    if exam:
        scores.update(score_exam(loaded, exam, length, budget))
    if questions:
        if not loaded.is_chat:
            raise InputError(f"{name} is only pretrained, and answers no questions. Leave --answers out.")
        tools = Toolbox(args.tools) if args.tools else None
        scores.update(
            score_answers(attempt_all(loaded, questions, tools, sampling, args.batch_size), bool(tools))
        )

    has_chats = encoder not in (None, DOCUMENTS)
    count = args.replies if args.replies is not None else 64 if has_chats or not scores else 0
    if count and loaded.is_chat:
        prompts = prompts_of(corpus, length, count) if has_chats else built_in_prompts(loaded)
        scores.update(score_replies(loaded, prompts, count, sampling, args.batch_size))
    elif count:
        say(f"{name} is only pretrained, so it has no replies to score.")
    if not scores:
        raise InputError(f"There is nothing to score for {name}. Give --data_path or --exam.")
    return {"weight": name, "max_seq_len": length, **scores}


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    # Everything that can be checked without a model is checked before the first one is loaded.
    for name in args.weight:
        find_model(args, name)
    options = ReadOptions.from_flags(args)
    sampling = Sampling(args.max_new_tokens, args.temperature, seed=args.seed)
    encoder = detect_encoder(args.data_path, options) if args.data_path and not args.answers else None
    exam = read_exam(args.exam, options, args.limit) if args.exam else {}

    import torch

    from pocketmind.scripts.scoring.answers import read_prompts

    tools = Toolbox(args.tools) if args.tools else None
    questions = read_prompts(args.data_path, options, tools, args.limit) if args.answers else []
    try:
        results = [_score(args, name, encoder, exam, questions, sampling) for name in args.weight]
    except torch.OutOfMemoryError as error:
        raise RunError("Out of memory. Lower --batch_size or --max_seq_len.") from error
    if args.json:
        print(json.dumps(results[0] if len(results) == 1 else {"models": results}))
    else:
        print(format_scores(results))


if __name__ == "__main__":
    run_command(main)
