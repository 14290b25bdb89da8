"""minimind-3's name for eval_model.py: the same program, with the same flags."""

from pocketmind.scripts.chat.command import main
from pocketmind.trainer.cli.command import run_command

if __name__ == "__main__":
    run_command(main)
