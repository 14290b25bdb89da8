"""Download MiniMind's public data sets into dataset/. An interrupted download goes on where it stopped.

Hugging Face is reached through HF_ENDPOINT, if that is set. In China, --source modelscope is often faster.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.dataset.standard_files import PRETRAIN_FILE, SFT_FILE
from pocketmind.trainer.cli.command import Parser, home, run_command

SOURCES = ("huggingface", "modelscope")
DEFAULT_FILES = (PRETRAIN_FILE, SFT_FILE)  # the 26M recipe
DEFAULT_GB = 2.8  # their size as MiniMind publishes it: enough to plan disk space before asking a hub


def download(
    names: Sequence[str],
    folder: Path,
    *,
    source: str = "huggingface",
    revision: str | None = None,
    restart: bool = False,
) -> list[Path]:
    """Bring these files into `folder`, and return their paths. A name that is gone raises InputError."""
    from pocketmind.scripts import hub

    names = [name if "." in name else f"{name}.jsonl" for name in names]
    return hub.fetch_files(hub.SOURCES[source](revision), names, folder, restart)


def main() -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=list(DEFAULT_FILES), help="files to fetch; .jsonl may be left off")
    add("--data_dir", "--out_dir", type=Path, default=home() / "dataset", help="where the files go")
    add("--source", choices=SOURCES, default=SOURCES[0], help="which hub to ask")
    add("--revision", help="a branch, tag or commit (default: the newest); files have changed over time")
    add("--list", action="store_true", help="show what the repository has, and download nothing")
    parser.add_switch("--restart", help="replace a local file that differs from the hub's")
    args = parser.parse_args()
    if args.list:
        from pocketmind.scripts import hub

        print(hub.list_files(hub.SOURCES[args.source](args.revision)))
        return
    for path in download(
        args.names, args.data_dir, source=args.source, revision=args.revision, restart=args.restart
    ):
        print(path)


if __name__ == "__main__":
    run_command(main)
