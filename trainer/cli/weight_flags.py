"""The flags that name a weight file, and how a name such as `full_sft` becomes one."""

import argparse
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from pocketmind.console import say
from pocketmind.errors import InputError
from pocketmind.hub_paths import hub_model, is_hub_path, looks_like_hub_model, pinned
from pocketmind.model.config import PRESETS, LMConfig
from pocketmind.model.store.origin import remarks
from pocketmind.trainer.cli.command import DTYPES, Parser, home
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.report.status import read_status

MODEL_MODES = ("pretrain", "full_sft", "rlhf", "reason", "ppo_actor", "grpo")  # MiniMind2's --model_mode


if TYPE_CHECKING:
    from pocketmind.model.loading import LoadedModel
    from pocketmind.model.store.adapter import Adapter
    from pocketmind.model.store.weights import Weights

KEPT = "kept"  # the folder in --out_dir for weights that others have replaced


def weight_name(name: str, config: LMConfig) -> str:
    """MiniMind's naming: `pretrain_512`, `full_sft_640_moe`."""
    return f"{name}_{config.d_model}{'_moe' if config.use_moe else ''}"


def shape_in_name(path: Path) -> dict[str, Any]:
    width = re.search(r"_(\d+)(_moe)?$", path.stem)
    return {"d_model": int(width[1]), "use_moe": bool(width[2])} if width else {}


def find_weights(
    name: str, out_dir: Path, shape: Mapping[str, Any], shape_flags: str = "--d_model and --use_moe"
) -> Path:
    """`name` is a path, or is looked up in `out_dir`, where the `shape` flags choose among several."""
    if is_hub_path(name):
        return hub_model(name)
    for path in (Path(name), out_dir / name, out_dir / f"{name}.pth"):
        if path.is_file() or (path / "config.json").is_file():
            return path
    pattern = re.compile(re.escape(name) + r"_(\d+)(_moe)?\.pth")
    files = sorted([*out_dir.glob("*.pth"), *out_dir.glob("lora/*.pth")])
    named = {path: shape_in_name(path) for path in files if pattern.fullmatch(path.name)}
    if not named and looks_like_hub_model(name):
        raise InputError(
            f"No weights named {name!r}: there is no such file or transformers folder. "
            f"For the model of that name on Hugging Face, write hf://{name}"
        )
    if not named:
        there = f"It holds {', '.join(path.name for path in files)}." if files else "It holds no weights."
        raise InputError(
            f"No weights named {name!r}: there is no such file or transformers folder, and no "
            f"{Path(name).name}_WIDTH.pth in {out_dir}. {there} "
            "Train that stage first, or give --out_dir or a path."
        )
    fitting = [path for path, says in named.items() if all(shape.get(k, v) == v for k, v in says.items())]
    if len(fitting) > 1 and "d_model" in shape and "use_moe" not in shape:
        # As in MiniMind: dense unless asked.
        fitting = [path for path in fitting if not named[path]["use_moe"]]
    if len(named) > 1 and len(fitting) != 1:
        raise InputError(
            f"{name!r} matches {', '.join(path.name for path in named)} in {out_dir}. "
            f"Choose one with {shape_flags}, or give its path."
        )
    return fitting[0] if fitting else next(iter(named))


def find_teacher(config: TrainConfig) -> Path | None:
    """With only its shape flags, the teacher is `full_sft`, as in MiniMind."""
    if not config.from_teacher_weight and not config.teacher_shape:
        return None
    name, flags = config.from_teacher_weight or "full_sft", "--teacher_hidden_size and --teacher_use_moe"
    return find_weights(name, Path(str(config.out_dir)), config.teacher_shape, flags)


def unfinished_state(origin: Mapping[str, Any], path: Path) -> str | None:
    """What to say of a run that had not finished when it wrote these weights. None for any others."""
    if "run" not in origin or origin.get("ending", "unfinished") != "unfinished":
        return None
    status = read_status(path.with_suffix("")) if path.stem == origin["run"] else None
    if status:
        if status.state == "finished":  # such as a copy of its best.pth, made before it ended
            return None
        state = {"running": "is still running,", "stale": "was killed"}.get(status.state, status.state)
        return f"is not finished: it {state} at step {status.step:,} of {status.total_steps:,}"
    if "ending" in origin:
        return f"had only reached step {origin['step']:,} of {origin['total_steps']:,} when it wrote them"
    return None  # an older file, which only its run's status.json can tell on


def tell_state(origin: Mapping[str, Any], name: str, path: Path, must_be_finished: bool) -> None:
    """`name` is what the user gave. A path is a choice of that very file; a name means the run's result."""
    state = unfinished_state(origin, path)
    if state and must_be_finished and not Path(name).exists():
        raise InputError(
            f"The run that makes the weights {name} {state}. Run its command again to finish it. "
            f"To use its weights as they are, give their path in place of the name: {path}"
        )
    if notes := ([state] if state else []) + remarks(origin):
        say(f"Note: the run that made the weights {path} {'; and '.join(notes)}.")


def find_base(adapter_path: Path, out_dir: Path, *first: Path) -> Path | None:
    """The weights that an adapter was trained on, known by their hash, wherever they may be by now."""
    from pocketmind.model.loading import identity_of
    from pocketmind.model.store.adapter import Adapter
    from pocketmind.model.store.weights import stored_base

    adapter, shape = Adapter.read(adapter_path), shape_in_name(adapter_path)
    run = (
        adapter_path.parent
        if adapter_path.stem.startswith(("checkpoint_", "best"))
        else adapter_path.with_suffix("")
    )
    folders = dict.fromkeys([adapter_path.parent, out_dir, *(path.parent for path in first)])
    names = [adapter.base_name or "full_sft"]  # MiniMind's adapters do not say
    with suppress(OSError, yaml.YAMLError, RecursionError, AttributeError):  # its run knows the whole path
        settings = yaml.safe_load((run / "config.yaml").read_bytes())
        names.insert(0, str(settings.get("base_weight") or settings.get("from_weight")))

    def places() -> Iterator[Path]:
        yield from first
        for name, folder in product(names, folders):
            with suppress(InputError):
                yield from () if is_hub_path(name) else [find_weights(name, folder, shape)]
        for folder in folders:
            yield from sorted((folder / KEPT).glob("*.pth"), reverse=True)
        yield stored_base(run, adapter.base_identity)
        if "hub_base" in adapter.origin:
            yield hub_model(adapter.origin["hub_base"])

    for path in filter(Path.exists, places()):
        with suppress(InputError):
            if adapter.base_identity is None or identity_of(path) == adapter.base_identity:
                if path.parent.name == KEPT:
                    say(f"The weights that {adapter_path} was trained on are now {path}.")
                return path
    return None


def shape_of(flags: object) -> dict[str, Any]:
    """The LMConfig fields that the user has set, through --preset or one by one."""
    names = ("d_model", "n_layers", "n_heads", "kv_heads", "use_moe")
    given = {name: value for name in names if (value := getattr(flags, name, None)) is not None}
    preset = getattr(flags, "preset", "")
    of_preset = (
        {name: getattr(LMConfig(**PRESETS[preset]), name) for name in names} if preset in PRESETS else {}
    )
    return {**of_preset, **given}


def check_shape(path: Path, config: LMConfig, shape: Mapping[str, Any]) -> None:
    for name, value in shape.items():
        if getattr(config, name) != value:
            raise InputError(
                f"{path} has {name} {getattr(config, name)}, but the flags ask for {value}. "
                "Leave the shape flags out: the shape comes from the file."
            )


def add_weight_flags(parser: Parser, several: bool = False, runs: bool = True) -> None:
    """The flags of a command that reads one model or `several`, and perhaps `runs` them."""
    add = parser.add_argument
    about = "a name in --out_dir, a .pth file, a checkpoint, a transformers folder, or hf://OWNER/NAME"
    add(
        "--weight",
        nargs="+" if several else None,
        help=f"{about} (default: full_sft, or the base of --lora_name)",
    )
    add("--out_dir", "--save_dir", type=Path, default=home() / "out", help="where names are looked up")
    add("--lora_name", "--lora_weight", help="a LoRA adapter to apply: its name or its path")
    add("--idea", metavar="FILE.py", help="the file that builds the model, for weights that need one")
    add("--tokenizer_path", type=Path, help="tokenizer.json or its folder; only MiniMind's files need it")
    add("--preset", choices=list(PRESETS), help="chooses among files of one name")
    add("--d_model", "--hidden_size", type=int, help="chooses among files of one name")
    add("--n_layers", "--num_hidden_layers", type=int, help="checked against the file")
    add("--n_heads", type=int, help="for a bare state dict whose heads are not MiniMind's; else checked")
    parser.add_switch("--use_moe", default=None, help="chooses among files of one name")
    parser.add_switch("--inference_rope_scaling", help="YaRN: read four times the trained length")
    if runs:
        add("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N")
        add("--dtype", default="auto", choices=DTYPES, help="auto is float32 on a CPU, else half precision")
        parser.add_switch("--int8", help="on a CPU: round the weights to 8 bits, for speed")


def adapter_name(args: argparse.Namespace) -> str | None:
    return None if args.lora_name in ("None", "none") else args.lora_name  # MiniMind's words for no adapter


def default_weight(args: argparse.Namespace) -> str:
    """What --weight is, when it is not given."""
    if not (name := adapter_name(args)):
        return "full_sft"
    shape = shape_of(args)
    with suppress(InputError):  # of several adapters of one name, that for full_sft's width
        shape = shape_in_name(find_weights("full_sft", args.out_dir, shape)) | shape
    base = find_base(find_weights(name, args.out_dir, shape), args.out_dir)
    return "full_sft" if base is None else pinned(base) or str(base)


def find_model(args: argparse.Namespace, name: str) -> Path:
    """For a command that only reads it. Many a first one comes straight after the quick start."""
    try:
        return find_weights(name, args.out_dir, shape_of(args))
    except InputError as error:
        folder = args.out_dir / "quickstart"
        is_there = any(path.name.startswith(f"{name}_") for path in folder.glob("*.pth"))
        if not str(error).startswith("No weights") or not is_there:
            raise
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    raise InputError(
        f"No weights named {name!r} in {args.out_dir}. The quick start keeps its own apart. For those, run:\n"
        f"  {shlex.join([Path(sys.executable).as_posix(), *sys.argv, '--out_dir', shown.as_posix()])}"
    )


def open_weights(
    args: argparse.Namespace, name: str | None = None, must_be_finished: bool = False
) -> tuple["Weights", "Adapter | None"]:
    """The base weights that the flags (or `name`, one of several) point at, and the adapter, if any."""
    shape, name = shape_of(args), name or args.weight
    path, adapter = find_model(args, name), None

    from pocketmind.model.builder import builder_of
    from pocketmind.model.loading import read_weights
    from pocketmind.model.store.adapter import Adapter

    builder = builder_of(args.idea)
    weights = read_weights(path, args.tokenizer_path, shape.get("n_heads"), builder)
    if adapter_name(args):
        of_base = {"d_model": weights.config.d_model, "use_moe": weights.config.use_moe}
        adapter = Adapter.load(adapter_path := find_weights(args.lora_name, args.out_dir, of_base), builder)
        tell_state(adapter.origin, args.lora_name, adapter_path, must_be_finished)
        if adapter.base_identity not in (None, weights.identity) and adapter.was_trained_on(path):
            path = find_base(adapter_path, args.out_dir, path) or path
            weights = read_weights(path, args.tokenizer_path, builder=builder)
    if builder and not (weights.config.builder or (adapter and adapter.builder)):
        say(f"{path} was trained without a model of your own, so {args.idea} is not used for it.")
    check_shape(path, weights.config, shape)
    tell_state(weights.origin, name, path, must_be_finished)
    return weights, adapter


def open_model(args: argparse.Namespace, name: str | None = None) -> "LoadedModel":
    """The model that the flags point at, with its adapter merged, ready to run."""
    weights, adapter = open_weights(args, name)

    import torch

    from pocketmind.model.loading import prepare_model
    from pocketmind.torch_builds import find_card, remedy

    merged = adapter.merged_into(weights) if adapter else weights
    loaded = prepare_model(merged, args.device, args.dtype, args.inference_rope_scaling, args.int8)
    if args.device == "auto" and loaded.model.device.type == "cpu" and (card := find_card()):
        say(f"This torch cannot use the GPU, so the model runs on the CPU. {remedy(card, torch.__version__)}")
    return loaded


def add_minimind_flags(parser: Parser) -> None:
    """MiniMind's other ways to choose weights, which its chat script and its server share."""
    add, modes = parser.add_argument, ", ".join(MODEL_MODES)
    add("--model_mode", type=int, choices=range(len(MODEL_MODES)), help=f"--weight by number: {modes}")
    add("--load", type=int, choices=(0, 1), help="1 is --weight MiniMind2, a transformers folder")
    add("--load_from", help="a transformers folder; `model` means --weight")


def apply_minimind_flags(args: argparse.Namespace) -> None:
    """Set `args.weight` to what those flags ask for."""
    if args.load_from and args.load_from.replace("\\", "/").strip("./") != "model":
        args.weight = args.load_from
    elif args.load == 1:
        args.weight = "MiniMind2"
    elif args.model_mode is not None:
        if args.weight not in (None, "full_sft", MODEL_MODES[args.model_mode]):
            raise InputError("--model_mode and --weight both choose the weights. Give one of them.")
        args.weight = MODEL_MODES[args.model_mode]
        if args.weight == "rlhf" and not any(args.out_dir.glob("rlhf_*.pth")):
            args.weight = "dpo"  # our name for that stage
    args.weight = args.weight or default_weight(args)
