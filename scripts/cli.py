"""The installed `pocketmind` command: `pocketmind NAME FLAGS` runs that entry script.

It imports none of the project, since each script puts the project's root on sys.path by itself.
"""

import difflib
import os
import runpy
import sys
from importlib import metadata
from pathlib import Path

COMMANDS = {
    "quickstart": ("scripts/quickstart.py", "tokenizer, pretraining, SFT and chat, in one go"),
    "download": ("scripts/download_data.py", "fetch MiniMind's public data sets"),
    "inspect": ("scripts/inspect_data.py", "show what a data file would train"),
    "plan": ("scripts/plan_memory.py", "work out the memory that a run needs"),
    "tokenizer": ("trainer/train_tokenizer.py", "train a tokenizer"),
    "pretrain": ("trainer/train_pretrain.py", "train a model on plain text"),
    "sft": ("trainer/train_full_sft.py", "teach a pretrained model to chat"),
    "lora": ("trainer/train_lora.py", "train a small adapter"),
    "dpo": ("trainer/train_dpo.py", "train on preference pairs"),
    "distill": ("trainer/train_distillation.py", "train a student on a teacher's logits"),
    "grpo": ("trainer/train_grpo.py", "learn from rewards, by comparing replies to one prompt"),
    "ppo": ("trainer/train_ppo.py", "learn from rewards, with a critic"),
    "agent": ("trainer/train_agent.py", "learn from rewards to call tools"),
    "chat": ("eval_model.py", "chat with a model"),
    "score": ("scripts/score_model.py", "measure loss or exam accuracy"),
    "report": ("scripts/report.py", "draw the report of one or several runs"),
    "convert": ("scripts/convert_model.py", "export to transformers, GGUF, PEFT or MiniMind"),
    "serve": ("scripts/serve_openai_api.py", "serve an OpenAI-compatible API and a chat page"),
    "benchmark": ("scripts/benchmark.py", "measure speed and memory beside the baselines"),
}


def main() -> int:
    name, *flags = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print("usage: pocketmind NAME [flags]    (pocketmind NAME --help lists the flags)\n")
        print("\n".join(f"  {name:12}{job}" for name, (_, job) in COMMANDS.items()))
    elif name == "--version":
        print(metadata.version("pocketmind"))
    elif name in COMMANDS:
        os.environ["POCKETMIND_INSTALLED"] = (
            "1"  # out/ is in the current folder, even for an editable install
        )
        script = str(Path(__file__).resolve().parents[1] / COMMANDS[name][0])
        sys.argv = [script, *flags]
        runpy.run_path(script, run_name="__main__")
    else:
        hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, COMMANDS, n=1))
        print(f"error: no command {name!r}.{hint} (pocketmind --help lists them)", file=sys.stderr)
        return 2
    return 0
