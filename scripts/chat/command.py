"""Chat with a model. Pretrained weights continue your text instead.

python eval_model.py                     type messages; the model sees the earlier turns
python eval_model.py --prompt "你好"     one reply, and only that, on stdout
python eval_model.py --examples          the built-in prompts
python eval_model.py --tools calculator  let it call tools
python eval_model.py < questions.txt     one turn a line
"""

import argparse
from dataclasses import replace

from pocketmind.console import say
from pocketmind.errors import InputError
from pocketmind.model.generation.answer import NEVER_LEARNED, learned_to_think
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.generation.tools import Toolbox
from pocketmind.scripts.chat.terminal import Terminal, piped_lines
from pocketmind.trainer.cli.command import Parser
from pocketmind.trainer.cli.weight_flags import (
    add_minimind_flags,
    add_weight_flags,
    apply_minimind_flags,
    open_model,
)


def parse_flags() -> argparse.Namespace:
    parser = Parser(__doc__)
    add, usual = parser.add_argument, Sampling()
    add("--prompt", help="answer this and exit; - reads all of standard input as the prompt")
    parser.add_switch("--examples", help="answer the built-in prompts and exit")
    add("--system", help="a system prompt in place of the model's own")
    add(
        "--history_cnt",
        "--historys",
        type=int,
        help="earlier messages to keep, two a turn (default: all that fit)",
    )
    add("--max_new_tokens", "--max_seq_len", type=int, default=1024, help="the longest reply")
    add("--temperature", type=float, default=usual.temperature, help="0 always takes the likeliest token")
    add("--top_p", type=float, default=usual.top_p, help="draw among tokens that together are this likely")
    add("--top_k", type=int, default=usual.top_k, help="and among this many at most; 0 is no limit")
    add(
        "--repetition_penalty",
        type=float,
        default=usual.repetition_penalty,
        help="above 1 discourages repeats",
    )
    add("--seed", type=int, help="makes replies repeatable")
    parser.add_switch("--stop_loops", default=True, help="end a reply that only repeats itself")
    parser.add_switch(
        "--open_thinking", default=None, help="1 starts each reply inside a <think> block, and 0 forbids one"
    )
    add("--tools", nargs="+", action="extend", help="calculator, or .py files whose functions it may call")
    parser.add_switch("--show_speed", default=True, help="print tokens/s on stderr")
    parser.add_switch("--use_compile", help="on a CPU: wait for the compiler once, then reply faster")
    add_weight_flags(parser)
    add_minimind_flags(parser)
    args = parser.parse_args()

    if args.prompt is not None and args.examples:
        raise InputError("Give --prompt or --examples, not both.")
    if (args.history_cnt or 0) < 0:
        raise InputError("--history_cnt must be 0 or more.")
    apply_minimind_flags(args)
    return args


def main() -> None:
    args = parse_flags()
    sampling = Sampling(
        max_new_tokens=args.max_new_tokens,
        temperature=args.temperature,
        top_p=args.top_p,
        top_k=args.top_k,
        repetition_penalty=args.repetition_penalty,
        seed=args.seed,
        stop_loops=args.stop_loops,
        may_think=args.open_thinking is not False,
    )
    tools = Toolbox(args.tools) if args.tools else None
    loaded = open_model(args)
    if loaded.cannot_reply:  # now, and not after the first question has been typed
        raise InputError(loaded.cannot_reply)
    if args.model_mode == 0:
        loaded = replace(loaded, is_chat=False)
    config = loaded.model.config

    from pocketmind.model.store.building import skeleton

    parameters = skeleton(config).count_parameters()
    size = f"{parameters / 1e6:.1f}M" if parameters >= 10**5 else f"{parameters:,}"
    say(f"{args.weight}: {size} parameters, {config.context_len:,} tokens of context, {loaded.runs_as}")
    if not loaded.is_chat:
        say("These weights are only pretrained: they continue your text, with no history or system prompt.")
        if tools:
            raise InputError("Only a chat model can call tools. Give such a --weight, or leave --tools out.")
    thinking = bool(args.open_thinking)
    if thinking and learned_to_think(loaded.origin, loaded.chat_format.think_block) is False:
        say(NEVER_LEARNED)
        thinking = False

    if args.use_compile:
        from pocketmind.model.generation.compiled import compile_for_decoding

        loaded = replace(loaded, compiled=compile_for_decoding(loaded.model, slots=1))

    from pocketmind.scripts.chat.session import Session

    max_turns = None if args.history_cnt is None else (args.history_cnt + 1) // 2
    terminal = Terminal(Session(loaded, sampling, args.system, max_turns, thinking, tools), args.show_speed)
    if args.prompt is not None:
        text = "".join(piped_lines()).rstrip("\n") if args.prompt == "-" else args.prompt
        if not terminal.answer(text):
            raise KeyboardInterrupt
    elif args.examples:
        terminal.run_examples()
    else:
        terminal.converse()
