"""Train a byte-level BPE tokenizer on a seeded sample of your data, and write OUT_DIR/tokenizer.json."""

import sys
from pathlib import Path

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.dataset.bpe import SAMPLE_MB, train_tokenizer
from pocketmind.dataset.read.reader import ReadOptions, add_read_flags
from pocketmind.dataset.standard_files import PRETRAIN_FILE, default_file
from pocketmind.trainer.cli.command import Parser, home, run_command


def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    standard = default_file(home() / "dataset", PRETRAIN_FILE)
    add("--data_path", nargs="+", default=[str(standard)], help="files, folders or patterns")
    add(
        "--data_weights", nargs="+", type=float, help="for each entry of --data_path, its share of the sample"
    )
    add("--out_dir", "--save_dir", type=Path, default=home() / "out", help="where tokenizer.json goes")
    add("--vocab_size", type=int, default=6400, help="entries, counting 256 bytes, 3 markers and 6 tags")
    add("--num_merges", type=int, help="a cap on the merges; the smaller of the two limits wins")
    add("--min_frequency", type=int, default=2, help="how often a pair must occur to be merged")
    add(
        "--sample_mb",
        type=float,
        default=SAMPLE_MB,
        help="text to train on; each MB takes up to 100 MB of memory",
    )
    add("--seed", type=int, default=1337, help="chooses the sample")
    add("--num_workers", type=int, default=0, help="processes that read the data; 0 is one for each core")
    parser.add_switch("--restart", help="replace a different tokenizer.json, keeping a copy of it")
    add_read_flags(parser)
    args = parser.parse_args()
    train_tokenizer(
        args.data_path,
        args.out_dir,
        args.vocab_size,
        options=ReadOptions.from_flags(args),
        seed=args.seed,
        num_merges=args.num_merges,
        min_frequency=args.min_frequency,
        sample_mb=args.sample_mb,
        weights=args.data_weights or (),
        num_workers=args.num_workers,
        restart=args.restart,
    )


if __name__ == "__main__":
    run_command(main)
