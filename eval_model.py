"""Chat with a model: `python eval_model.py --help`. The code is in scripts/chat/."""

from pocketmind.scripts.chat.command import main
from pocketmind.trainer.cli.command import run_command

if __name__ == "__main__":
    run_command(main)
