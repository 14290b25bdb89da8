"""Show what would be trained: the format, counts, lengths, what is cut, duplicates, and a few samples.

The tokens are cached in OUT_DIR/cache, where training finds them.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections import Counter
from dataclasses import fields, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.console import say
from pocketmind.dataset.bpe import learn_tokenizer
from pocketmind.dataset.encoding import DOCUMENTS, Encoder, detect_encoder, holds_documents
from pocketmind.dataset.prepare.dedup import DEDUP
from pocketmind.dataset.prepare.fitting import OVERLONG
from pocketmind.dataset.prepare.mixing import Mixture
from pocketmind.dataset.prepare.preparing import Request, parts_of, prepare
from pocketmind.dataset.prepare.summary import describe, examples, spread
from pocketmind.dataset.prompts import PROMPTS, read_prompt
from pocketmind.dataset.read.reader import Reader, ReadOptions, add_read_flags
from pocketmind.dataset.standard_files import default_file
from pocketmind.errors import InputError
from pocketmind.model.chat import MINIMIND2, MINIMIND3
from pocketmind.model.generation.tools import Toolbox
from pocketmind.model.tokenizer import Tokenizer
from pocketmind.trainer.cli.command import Parser, home, run_command
from pocketmind.trainer.config import LONGEST_UNASKED
from pocketmind.trainer.stage import stages

CHAT_FORMATS = {"minimind2": MINIMIND2, "minimind3": MINIMIND3}
_FATES = {
    "off": "are exact copies of another, white space aside (--dedup removes them)",
    "exact": "were copies, and are removed",
    "near": "were copies or near-copies, and are removed",
}
_SHOWN_CHARS = 400  # of each stretch of a sample
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def parse_flags() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--data_path", nargs="+", help="files, folders or patterns (default: the stage's, or pretraining's)")
    add(
        "--data_weights",
        nargs="+",
        type=float,
        help="for each entry of --data_path, its fraction of the tokens",
    )
    add("--dedup", choices=DEDUP, default="off", help="remove copies")
    add("--val_path", nargs="+", help="validation files (default: a part of the data is held out)")
    add("--tokenizer_path", help="a tokenizer.json or its folder (default: the one in OUT_DIR)")
    add(
        "--out_dir", "--save_dir", type=Path, default=home() / "out", help="holds the tokenizer and the cache"
    )
    add("--tools", nargs="+", help="with --stage agent: as there (default: calculator)")
    add("--stage", choices=stages(), help="read the data as this stage does (default: the one that it suits)")
    add("--chat_format", choices=CHAT_FORMATS, default="minimind2", help="how conversations are rendered")
    add("--max_seq_len", type=int, help="the length to train at (default: what the stage would take)")
    add("--val_fraction", type=float, help="fraction of the records held out (default: the stage's)")
    add("--overlong", choices=OVERLONG, help="for longer records (default: the stage's)")
    add("--samples", type=int, default=3, help="how many samples to show")
    add("--num_workers", type=int, default=0, help="processes that tokenize; 0 is one for each core")
    add("--json", action="store_true", help="print one JSON object")
    add_read_flags(parser)
    args = parser.parse_args()
    if args.samples < 0 or args.num_workers < 0:
        raise InputError("--samples and --num_workers must be 0 or more.")
    args.data_weights, args.val_path = args.data_weights or (), args.val_path or ()
    if args.val_fraction is not None and not 0 <= args.val_fraction < 1:
        raise InputError(f"--val_fraction must be at least 0 and under 1, not {args.val_fraction}.")
    return args


def fill_in_defaults(args: argparse.Namespace, options: ReadOptions) -> None:
    """Settle the stage, and take what the flags leave open from that stage, as training does."""
    if not args.data_path:
        (standard,) = stages()[args.stage or "pretrain"].defaults.data_path
        args.data_path = [str(default_file(home() / "dataset", standard))]
    if not args.stage:
        suited = detect_encoder(args.data_path, options)
        args.stage = next(name for name, stage in stages().items() if stage.encoder == suited)
    for name in ("max_seq_len", "overlong", "val_fraction"):
        if getattr(args, name) is None:
            setattr(args, name, getattr(stages()[args.stage].defaults, name))


def temporary_tokenizer(
    args: argparse.Namespace, encoder: Encoder, options: ReadOptions, scratch: Path
) -> Tokenizer:
    """From the text that the stage reads, so that it takes and refuses the records that the stage does."""
    if encoder == DOCUMENTS:
        return learn_tokenizer(args.data_path, options=options, sample_mb=4, weights=args.data_weights)
    chat_format, texts = CHAT_FORMATS[args.chat_format], []
    for path in args.data_path:
        records = Reader(options.files([path]), options).records(
            lambda f: encoder.render(f, options, chat_format)
        )
        for record in islice(records, 4000):
            texts += [piece for pieces in record.sequences for piece, _ in pieces if isinstance(piece, str)]
    (sample := scratch / "sample.json").write_text(json.dumps([text for text in texts if text.strip()]))
    return learn_tokenizer([str(sample)], sample_mb=4)


def inspect(args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    options, cache_dir = ReadOptions.from_flags(args), args.out_dir / "cache"
    may_lengthen = partial(min, LONGEST_UNASKED) if args.max_seq_len is None else None
    fill_in_defaults(args, options)
    is_documents = args.stage == "lora" and holds_documents(args.data_path, options)
    encoder = DOCUMENTS if is_documents else stages()[args.stage].encoder
    if tools := args.tools or stages()[args.stage].defaults.tools:
        options = replace(options, tools=Toolbox(tools).schemas)
    if args.tokenizer_path or (args.out_dir / "tokenizer.json").exists():
        tokenizer = Tokenizer.load(args.tokenizer_path or args.out_dir)
    else:
        say(f"There is no tokenizer in {args.out_dir}, so token counts are estimates, from a temporary one.")
        tokenizer, cache_dir = temporary_tokenizer(args, encoder, options, scratch), scratch

    request = Request(**{field.name: getattr(args, field.name) for field in fields(Request)})
    reading = tokenizer, CHAT_FORMATS[args.chat_format], cache_dir, options
    may_lengthen = None if stages()[args.stage].defaults.max_gen_len else may_lengthen
    data = prepare(request, encoder, *reading, may_lengthen=may_lengthen)
    for part in [*data.whole, *(parts_of(data.validation)[-1:] if args.val_path else ())]:
        for warning in part.warnings(tokenizer):
            say(warning)
    whole = Mixture(data.whole, (), ())
    shown = examples(whole, tokenizer, args.samples)
    facts = {**describe(data), "overlong": args.overlong, "dedup": args.dedup, "examples": shown}
    if encoder == PROMPTS:
        of_shown, of_many = (
            [read_prompt(*whole.record_of(index), options).expected for index in spread(whole, count)]
            for count in (args.samples, 1000)
        )
        facts |= {"expected": of_shown, "checkable_share": sum(map(bool, of_many)) / len(of_many)}
    if isinstance(mixture := data.train, Mixture):
        facts["sources"] = [
            {"name": name, "tokens": part.token_count(), "share": share, "passes": passes}
            for name, part, share, passes in zip(
                mixture.names, data.whole, mixture.shares, mixture.passes(1), strict=True
            )
        ]
    return facts


def format_report(facts: dict[str, Any], colour: bool) -> str:
    fate = {"split": "split", "truncate": "truncated", "drop": "dropped"}[facts["overlong"]]
    formats = Counter(facts["formats"].values())
    rows = [
        *(("Format", name + (f", {count} files" if count > 1 else "")) for name, count in formats.items()),
        ("Read as", facts["kind"]),
        ("Records", f"{facts['records']:,}, and {facts['skipped']:,} skipped"),
        *(("", f"{count:,}: {cause}") for cause, count in facts["skipped_by_cause"].items()),
        ("Samples", f"{facts['samples']:,}"),
        ("Tokens", f"{facts['tokens']:,}"),
        ("Supervised", f"{facts['supervised_tokens']:,} tokens ({facts['supervised_share']:.1%})"),
        (
            f"Over {facts['max_seq_len']}",
            f"{facts['overlong_records']:,} records ({facts['overlong_share']:.1%}) are {fate}: "
            f"{facts['lost_tokens']:,} tokens and {facts['dropped_records']:,} whole records are lost",
        ),
        *(
            (
                "Source",
                "{name}: {tokens:,} tokens, a share of {share:.1%}, {passes:.3g} passes an epoch".format(**s),
            )
            for s in facts.get("sources", ())
        ),
        ("Duplicates", f"{facts['duplicates']:,} records {_FATES[facts['dedup']]}"),
        *(
            ("", f"{group['records']:,} alike: {'; '.join(group['places'])}")
            for group in facts["largest_groups"]
        ),
        (
            "Validation",
            f"{facts['validation_records']:,} records; {facts['validation_overlap']:,} overlap with the data",
        ),
        ("Length", f"median {facts['median_length']:,} tokens, longest {facts['longest']:,}"),
    ]
    if "expected" in facts:
        rows.insert(
            -1, ("Checkable", f"{facts['checkable_share']:.0%} of the prompts have an expected answer")
        )
    tallest = max(row["records"] for row in facts["histogram"])
    for row in facts["histogram"]:
        bar = "#" * -(-40 * row["records"] // tallest)
        rows.append((f"  <= {row['up_to']:,}", f"{row['records']:>9,} {bar}"))
    lines = [f"{label:12} {text}" for label, text in rows]

    on, off = ("\033[1;32m", "\033[0m") if colour else ("[[", "]]")
    for number, sequences in enumerate(facts["examples"], 1):
        if "expected" in facts:
            values = (" or ".join(f'"{form}"' for form in forms) for forms in facts["expected"][number - 1])
            prompt = "".join(_shown(run["text"]) for run in sequences[0] if not run["supervised"])
            expected = _shown(", and ".join(values)) or "none. --fields answer=KEY says where it is"
            lines += [f"\n--- Sample {number} ---", prompt, f"Expected: {expected}"]
            continue
        for side, runs in zip(
            [", chosen", ", rejected"] if len(sequences) == 2 else [""], sequences, strict=True
        ):
            lines.append(f"\n--- Sample {number}{side}: {on}this{off} carries loss ---")
            lines.append(
                "".join(
                    f"{on}{_shown(r['text'])}{off}" if r["supervised"] else _shown(r["text"]) for r in runs
                )
            )
    return "\n".join(lines)


def _shown(text: str) -> str:
    """Shortened, and with nothing left in it that a terminal would obey."""
    if len(text) > _SHOWN_CHARS:
        text = f"{text[: _SHOWN_CHARS // 2]} ... {text[-_SHOWN_CHARS // 2 :]}"
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def main() -> None:
    args = parse_flags()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        facts = inspect(args, Path(scratch))
    colour = (
        sys.stdout.isatty()
        and "NO_COLOR" not in os.environ
        and (os.name != "nt" or "WT_SESSION" in os.environ)
    )
    print(json.dumps(facts) if args.json else format_report(facts, colour))


if __name__ == "__main__":
    run_command(main)
