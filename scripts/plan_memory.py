"""How much memory will it take? Answers for any stage and shape, without a GPU and without data.

Takes the stage's own flags as well (see `train_pretrain.py --help_all`), such as --preset, --batch_size,
--max_seq_len, --device, --dtype, --optimizer, --use_checkpoint, --use_fsdp and --max_memory.
"""

import argparse
import json
import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if __name__ == "__main__":  # so that a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pocketmind.errors import InputError
from pocketmind.model.config import PRESETS, LMConfig
from pocketmind.trainer.cli.command import Parser, run_command
from pocketmind.trainer.cli.flags import read_flags
from pocketmind.trainer.config import MB, TrainConfig, parse_memory
from pocketmind.trainer.stage import stages

if TYPE_CHECKING:
    from pocketmind.trainer.speed.memory_estimate import Workload

CUDA_CONTEXT_MB = 500  # the driver's and the kernels' own; it varies with the card and the build of torch


def main() -> None:
    answer, as_json = plan_memory(sys.argv[1:])
    if as_json:
        print(json.dumps(answer))
        return
    print(
        f"{answer['stage']}: {answer['parameters']:,} parameters on {answer['device']} in {answer['dtype']}"
    )
    for part in ("weights", "gradients", "optimizer", "activations", "loss", "peak_memory"):
        print(f"  {part.replace('_', ' '):<14}{answer[f'{part}_mb']:>10,.0f} MB")
    if answer["cuda_context_mb"]:
        print(f"  and about {answer['cuda_context_mb']} MB more for the CUDA context")
    if "flags" in answer:
        print(f"Micro-batches of up to {answer['token_budget']:,} tokens. Flags: {answer['flags']}")


def plan_memory(argv: list[str]) -> tuple[dict[str, Any], bool]:
    parser = Parser(__doc__)
    parser.add_argument("--stage", default="pretrain", choices=[*stages(), "inference"], help="what to plan")
    parser.add_argument("--gpus", type=int, default=1, help="processes under torchrun; figures are for each")
    parser.add_argument("--vocab_size", type=int, help="unless a file gives it (default: 6400)")
    parser.add_argument("--teacher_preset", default="base", choices=list(PRESETS), help="for distill")
    parser.add_switch("--json", help="print one JSON object")
    args, rest = parser.parse_known_args(argv)
    if args.gpus < 1:
        raise InputError("--gpus must be at least 1.")
    stage = stages().get(args.stage, stages()["pretrain"])
    config = read_flags(stage, None, rest)

    if config.preset == "auto" and "d_model" not in config.shape:
        raise InputError("--preset auto depends on the data, and keeps within memory itself. Name a preset.")

    from pocketmind.hardware import has_native_bfloat16, inference_dtype, pick_device, training_dtype
    from pocketmind.model.store.building import skeleton
    from pocketmind.trainer.speed.memory_estimate import Workload, estimate_inference
    from pocketmind.trainer.start.inputs import with_lora_targets

    # A GPU that is planned for need not be here. An NVIDIA card is taken to be Ampere or later.
    device = config.device.partition(":")[0]
    if device not in ("cuda", "mps"):
        device = pick_device(config.device).type
    native = config.device.startswith("cuda") or (
        device != "mps" and has_native_bfloat16(pick_device(config.device))
    )
    model, teacher = _shapes(config, args)
    if args.stage == "inference":
        dtype = inference_dtype(config.dtype, device, native)
        streams = (config.batch_size or 1) if "batch_size" in config.given else 1
        parts = estimate_inference(model, dtype.itemsize, streams, config.max_seq_len)
        plan: dict[str, Any] = {}
        if config.max_memory and sum(parts.values()) > parse_memory(config.max_memory):
            raise InputError(
                f"Inference needs --max_memory {math.ceil(sum(parts.values()) / MB)}MB. For less, use "
                "--dtype bfloat16, a shorter --max_seq_len or a smaller model."
            )
    else:
        dtype = training_dtype(config.dtype, device, native)[0]
        batch_size = config.batch_size or 128  # the most that `fast` derives
        config = replace(with_lora_targets(config, model), batch_size=batch_size)
        work = Workload(
            model, config, device, dtype.itemsize, args.gpus, teacher, has_critic=bool(stage.critic)
        )
        longest = config.longest_sequence(config.max_seq_len) * stage.encoder.sequences_per_sample
        parts, plan = _plan_training(work, longest)
    return {
        "stage": args.stage,
        "device": device,
        "dtype": str(dtype).removeprefix("torch."),
        "parameters": skeleton(model).count_parameters(),
        "peak_memory_mb": round(sum(parts.values()) / MB, 1),
        **{f"{name}_mb": round(size / MB, 1) for name, size in parts.items()},
        "cuda_context_mb": CUDA_CONTEXT_MB if device == "cuda" else 0,
        **plan,
    }, args.json


def _shapes(config: TrainConfig, args: argparse.Namespace) -> tuple[LMConfig, LMConfig | None]:
    """The model's shape and the teacher's: from the files, where they are named."""
    from pocketmind.model.builder import builder_of
    from pocketmind.model.loading import read_weights
    from pocketmind.model.store.adapter import is_adapter
    from pocketmind.model.store.building import with_builder
    from pocketmind.model.tokenizer import Tokenizer
    from pocketmind.trainer.cli.weight_flags import find_teacher, find_weights
    from pocketmind.trainer.start import inputs
    from pocketmind.trainer.start.from_adapter import base_of_adapter

    config = replace(config, builder=builder_of(config.idea))
    if "from_weight" in config.given and config.has_base:
        path = find_weights(config.from_weight, inputs.out_dir(config), inputs.expected_shape(config))
        model = inputs.read_base(config, base_of_adapter(config, path) if is_adapter(path) else path).config
    else:
        size = Tokenizer.load(config.tokenizer_path).vocab_size if config.tokenizer_path else args.vocab_size
        model = inputs.new_shape(config, size or config.shape.get("vocab_size", 6400))
    model = with_builder(model, config.builder)
    if teacher := find_teacher(config):
        return model, read_weights(teacher, inputs.tokenizer_path(config), builder=config.builder).config
    if args.stage == "distill":
        return model, LMConfig(model.vocab_size, **PRESETS[args.teacher_preset])
    return model, None


def _plan_training(work: "Workload", longest: int) -> tuple[dict[str, float], dict[str, Any]]:
    from pocketmind.trainer.speed.flops import flops_per_token
    from pocketmind.trainer.speed.memory_estimate import estimate_training, fit_plan
    from pocketmind.trainer.speed.plan import fastest_plan

    config = work.config
    # Without --max_steps the run's length is unknown, and uncompiled is the safe side.
    tokens = (config.max_steps or 0) * (config.batch_size or 1) * (config.accumulation_steps or 1) * longest
    plan = fastest_plan(config, work.device_type, longest, tokens * flops_per_token(work.model))
    flags = []
    if config.max_memory:
        plan = fit_plan(work, plan, longest, parse_memory(config.max_memory))
        flags.append(f"--max_memory {config.max_memory}")
    flags.append(f"--use_checkpoint {'0' if plan.checkpointing == 'off' else plan.checkpointing}")
    flags.append(f"--use_compile {int(plan.compiled)}")
    return estimate_training(work, plan), {"token_budget": plan.token_budget, "flags": " ".join(flags)}


if __name__ == "__main__":
    run_command(main)
