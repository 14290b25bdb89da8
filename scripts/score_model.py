"""Score one model, or several side by side.

python scripts/score_model.py --weight pretrain --data_path held_out.jsonl   loss and bits per byte
python scripts/score_model.py --weight full_sft mine --data_path chats.jsonl  does the adapter `mine` help?
python scripts/score_model.py --weight full_sft dpo --exam ceval/val         accuracy by subject
python scripts/score_model.py --weight full_sft                              how its replies end
python scripts/score_model.py --weight agent --data_path test.jsonl --answers --tools calculator
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.console import say
from pocketmind.dataset.encoding import DOCUMENTS, Encoder, detect_encoder
from pocketmind.dataset.prepare.cache import build_corpus
from pocketmind.dataset.prompts import Prompt
from pocketmind.dataset.read.reader import ReadOptions, add_read_flags
from pocketmind.errors import InputError, RunError, is_out_of_memory
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.generation.tools import Toolbox
from pocketmind.scripts.scoring.predictions import check_destination, write_predictions
from pocketmind.scripts.scoring.questions import Question, read_exam
from pocketmind.scripts.scoring.table import format_scores
from pocketmind.trainer.cli.command import Parser, run_command
from pocketmind.trainer.cli.weight_flags import (
    adapter_name,
    add_weight_flags,
    default_weight,
    find_base,
    find_model,
    open_model,
)
from pocketmind.trainer.config import LONGEST_SCORED

if TYPE_CHECKING:
    from pocketmind.model.loading import LoadedModel
    from pocketmind.scripts.scoring.gaps import Scored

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
        help=f"tokens read at once (default: the model's own, up to {LONGEST_SCORED})",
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
    add("--predictions", type=Path, metavar="FILE.jsonl", help="write each reply there, with its verdict")
    parser.add_switch("--json", help="print one JSON object")
    add_read_flags(parser)
    add_weight_flags(parser, several=True)
    args = parser.parse_args(argv)
    for flag, least in (("limit", 1), ("max_seq_len", 1), ("batch_size", 1), ("replies", 0)):
        if (value := getattr(args, flag)) is not None and value < least:
            raise InputError(f"--{flag} must be at least {least}, not {value}.")
    args.lora_name = adapter_name(args)
    args.weight = args.weight or [default_weight(args)]
    args.answers = args.answers or bool(args.tools)
    if args.answers and not args.data_path:
        raise InputError("--answers and --tools need --data_path: records with a question and its answer.")
    if args.temperature is None:
        args.temperature = 0 if args.answers else Sampling.temperature
    if args.predictions:
        check_destination(args.predictions)
    return args


def _with_bases(args: argparse.Namespace, paths: list[Path]) -> list[tuple[str, str | None]]:
    """For each --weight, the whole model to open and the adapter to apply."""
    from pocketmind.model.store.adapter import is_adapter

    found: list[tuple[str, str | None]] = []
    for number, (name, path) in enumerate(zip(args.weight, paths, strict=True)):
        if not is_adapter(path):
            found.append((name, args.lora_name))
            continue
        if args.lora_name:
            raise InputError(f"{name} is an adapter already. Leave --lora_name out, or list it in --weight.")
        nearest_first = [each for each in paths[number::-1] + paths[number:] if not is_adapter(each)]
        if not (base := find_base(path, args.out_dir, *nearest_first)):
            raise InputError(
                f"{name} is an adapter, and the weights that it was trained on are not in {args.out_dir}. "
                f"Name them too: --weight BASE {name}"
            )
        found.append((str(base), str(path)))
    return found


def _open(args: argparse.Namespace, base: str, adapter: str | None) -> "LoadedModel":
    flags = {**vars(args), "lora_name": adapter}
    if args.tokenizer_path and len(args.weight) > 1:
        # The flag is for MiniMind's files. Those beside them that carry a tokenizer use their own.
        with suppress(InputError):
            return open_model(argparse.Namespace(**{**flags, "tokenizer_path": None}), base)
    return open_model(argparse.Namespace(**flags), base)


def _score(
    args: argparse.Namespace,
    name: str,
    loaded: "LoadedModel",
    encoder: Encoder | None,
    exam: dict[str, list[Question]],
    questions: list[Prompt],
    sampling: Sampling,
    cache: Path,
) -> "Scored":
    from pocketmind.scripts.scoring.answers import attempt_all, score_answers
    from pocketmind.scripts.scoring.exam import score_exam
    from pocketmind.scripts.scoring.gaps import Scored
    from pocketmind.scripts.scoring.loss import score_loss
    from pocketmind.scripts.scoring.replies import built_in_prompts, prompts_of, score_replies

    weight = loaded.model.model.embed_tokens.weight
    length = args.max_seq_len or min(loaded.model.config.context_len, LONGEST_SCORED)
    say(f"{name}: {str(weight.dtype).removeprefix('torch.')} on {weight.device}, {length:,} tokens at a time")
    budget, parts, records = args.batch_size * _TOKENS_PER_ROW, [], None
    if encoder:
        reading = (loaded.tokenizer, loaded.chat_format, cache, ReadOptions.from_flags(args))
        corpus = build_corpus(args.data_path, encoder, *reading)
        loss, records = score_loss(loaded, corpus, length, budget, args.limit)
        parts.append((loss, list[dict[str, Any]]()))
    if exam:
        parts.append(score_exam(loaded, exam, length, budget))
    if questions:
        if not loaded.is_chat:
            raise InputError(f"{name} is only pretrained, and answers no questions. Leave --answers out.")
        tools = Toolbox(args.tools) if args.tools else None
        attempts = attempt_all(loaded, questions, tools, sampling, args.batch_size)
        parts.append(score_answers(attempts, ran_tools=bool(tools)))

    has_chats = encoder not in (None, DOCUMENTS)
    count = args.replies if args.replies is not None else 64 if has_chats or not parts else 0
    if count and loaded.is_chat:
        prompts = prompts_of(corpus, length, count) if has_chats else built_in_prompts(loaded)
        parts.append(score_replies(loaded, prompts, count, sampling, args.batch_size))
    elif count:
        say(f"{name} is only pretrained, so it has no replies to score.")
    if not parts:
        raise InputError(f"There is nothing to score for {name}. Give --data_path or --exam.")
    scores = {"weight": name, "max_seq_len": length} | {k: v for part, _ in parts for k, v in part.items()}
    predictions = [{"model": name, **line} for _, lines in parts for line in lines]
    return Scored(loaded.tokenizer.fingerprint, scores, records, predictions)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_flags(argv)
    # Everything that can be checked without a model is checked before the first one is loaded.
    paths = [find_model(args, name) for name in args.weight]
    options = ReadOptions.from_flags(args)
    sampling = Sampling(args.max_new_tokens, args.temperature, seed=args.seed)
    encoder = detect_encoder(args.data_path, options) if args.data_path and not args.answers else None
    exam = read_exam(args.exam, options, args.limit) if args.exam else {}

    from pocketmind.scripts.scoring.answers import read_prompts
    from pocketmind.scripts.scoring.gaps import gaps
    from pocketmind.trainer.rl.matching import check_libraries

    tools = Toolbox(args.tools) if args.tools else None
    questions = read_prompts(args.data_path, options, tools, args.limit) if args.answers else []
    if args.answers:
        check_libraries()
    scored: list[Scored] = []
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:  # --out_dir may be read-only
            tasks = encoder, exam, questions, sampling, Path(cache)
            for name, (base, adapter) in zip(args.weight, _with_bases(args, paths), strict=True):
                scored.append(_score(args, name, _open(args, base, adapter), *tasks))
                if adapter:
                    scored[-1].scores |= {"base": base, "adapter": adapter}
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise RunError("Out of memory. Lower --batch_size or --max_seq_len.") from error
    results = [scored[0].scores, *(each.scores | gaps(each, scored[0]) for each in scored[1:])]
    if args.json:
        print(json.dumps(results[0] if len(results) == 1 else {"models": results}))
    else:
        print(format_scores(results))
    if args.predictions:
        lines = [line for each in scored for line in each.predictions]
        write_predictions(args.predictions, lines)
        say(f"Wrote {len(lines):,} replies to {args.predictions}." + " A loss has none." * (not lines))


if __name__ == "__main__":
    run_command(main)
