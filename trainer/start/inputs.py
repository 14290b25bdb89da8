"""What a run is made from: a new model or starting weights, a tokenizer, data, and perhaps a teacher."""

import re
from dataclasses import dataclass, fields, replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from pocketmind.allocator import unless_out_of_memory
from pocketmind.dataset.prepare.mixing import Samples
from pocketmind.dataset.prepare.preparing import Request, check_weights, prepare
from pocketmind.dataset.read.problems import RULES
from pocketmind.dataset.read.reader import ReadOptions
from pocketmind.errors import InputError, import_extra, nearest
from pocketmind.model.chat import MINIMIND2, MINIMIND3
from pocketmind.model.checks import check_model
from pocketmind.model.config import PRESETS, LMConfig
from pocketmind.model.generation.tools import Toolbox
from pocketmind.model.loading import YARN_FACTOR, read_weights
from pocketmind.model.lora import add_lora, target_names
from pocketmind.model.store.adapter import Adapter
from pocketmind.model.store.building import (
    build_model,
    empty_model,
    misfit_with,
    new_keys,
    new_model,
    skeleton,
)
from pocketmind.model.store.weights import Weights
from pocketmind.model.tokenizer import Tokenizer
from pocketmind.model.transformer import Transformer
from pocketmind.trainer.cli.weight_flags import check_shape, find_teacher, shape_of, tell_state
from pocketmind.trainer.config import ADDED_TO_SHAPE, TrainConfig
from pocketmind.trainer.distributed.processes import Processes
from pocketmind.trainer.stage import Stage
from pocketmind.trainer.start.own_tokenizer import tokenizer_for

_MAY_CHANGE = ("rope_theta", "yarn_factor", "architecture", *ADDED_TO_SHAPE)  # of a trained model's shape


@dataclass
class Start:
    """The model as it is before step 1."""

    weights: Weights  # with no tensors if it is new, or if the run's checkpoint has them
    base_hash: str | None = None
    base_path: Path | None = None
    adapter: Adapter | None = None  # one that is to be trained further
    adapter_hash: str | None = None
    hub_base: str | None = None  # hf://OWNER/NAME@COMMIT, if the base can be fetched again
    base_is_gone: bool = False  # only the run's own folder has the model


def out_dir(config: TrainConfig) -> Path:
    assert config.out_dir is not None
    return Path(config.out_dir)


def read_options(config: TrainConfig, rules: int = RULES) -> ReadOptions:
    tools = Toolbox(config.tools).schemas if config.tools else None
    return replace(ReadOptions.from_flags(config), tools=tools, rules=rules)


def tokenizer_path(config: TrainConfig) -> Path | None:
    return Path(config.tokenizer_path) if config.tokenizer_path else None


def check_flags(stage: Stage, config: TrainConfig) -> None:
    """Refuse what can be refused before any file is made."""
    stage.check(config)
    ReadOptions.from_flags(config).files([*config.data_path, *config.val_path])  # it checks them
    if config.overlong == "split" and not stage.encoder.can_split:
        raise InputError("--overlong split would part answers from their questions. Use truncate or drop.")
    if config.extend and config.restart:
        raise InputError("--extend goes on with a run, and --restart discards it. Give one of them.")
    if config.data_weights and config.curriculum:
        raise InputError("--curriculum would undo the mixing of --data_weights. Give one of them.")
    check_weights(config.data_path, config.data_weights)
    if config.tracker == "swanlab" and not find_spec("swanlab"):
        raise InputError("--tracker swanlab needs swanlab. Install it with: pip install swanlab")
    if config.dedup == "near":
        import_extra("rensa", "--dedup near")


def new_shape(config: TrainConfig, vocab_size: int = 6400) -> LMConfig:
    """The model that the flags describe."""
    shape = {**PRESETS.get(config.preset or "small", {}), **config.shape, "vocab_size": vocab_size}
    return LMConfig(dropout=config.dropout, max_seq_len=config.max_seq_len, builder=config.builder, **shape)


def blank_weights(config: TrainConfig, known: Tokenizer | None) -> Weights:
    """A model still to be initialised. `known` is the tokenizer of the run being resumed."""
    tokenizer = known if known and not config.tokenizer_path else tokenizer_for(config, read_options(config))
    chat_format = MINIMIND3 if (config.preset or "").startswith("minimind3") else MINIMIND2
    return Weights({}, new_shape(config, tokenizer.vocab_size), tokenizer, chat_format, is_chat=False)


def expected_shape(config: TrainConfig) -> dict[str, Any]:
    """What the flags say of the starting weights. It chooses among files, and is checked against the one."""
    asked = {**shape_of(SimpleNamespace(preset=config.preset)), **config.shape}
    return {name: value for name, value in asked.items() if name not in _MAY_CHANGE}


def read_base(config: TrainConfig, path: Path) -> Weights:
    base = read_weights(
        path, tokenizer_path(config), config.shape.get("n_heads"), config.builder, may_grow=True
    )
    check_shape(path, base.config, expected_shape(config))
    return base


def with_changed_settings(shape: LMConfig, config: TrainConfig) -> LMConfig:
    """The few settings that a later stage may change in a trained model."""
    changes = {name: config.shape[name] for name in _MAY_CHANGE if name in config.shape}
    shape = replace(shape, dropout=config.dropout, **changes)
    stretch = config.inference_rope_scaling and shape.yarn_factor == 1
    return replace(shape, yarn_factor=YARN_FACTOR) if stretch else shape


def with_trained_length(shape: LMConfig, train: Samples, is_new: bool) -> LMConfig:
    """A model may claim a context only if its data really was that long."""
    if shape.yarn_factor > 1:  # max_seq_len is then the length that is being stretched
        return shape
    longest = train.longest_sequence()
    return replace(shape, max_seq_len=longest if is_new else max(shape.max_seq_len, longest))


def came_from_elsewhere(origin: dict[str, Any]) -> bool:
    """Whether these weights, or any that they were tuned from, were trained outside PocketMind."""
    return bool(origin) and ("imported_from" in origin or came_from_elsewhere(origin.get("parent", {})))


def has_thoughts(data: Samples, tokenizer: Tokenizer) -> bool:
    """Whether it teaches a model to think. What is in under a thousandth of the samples does not."""
    chosen = range(0, len(data), max(1, len(data) // 1000))
    return any("</think>" in tokenizer.decode(ids[mask]) for i in chosen for ids, mask in data[i])


def shuffle_after(stage: Stage, config: TrainConfig, base: Weights) -> int:
    """How many runs made these weights. Any of them may have had this data and this seed."""

    def runs(origin: dict[str, Any]) -> int:
        return 1 + runs(origin.get("adapter") or origin.get("parent", {})) if origin else 0

    first_to_chat = stage.makes_chat_model and not base.is_chat
    return runs(base.origin) if config.has_base and not first_to_chat else 0


def with_lora_targets(config: TrainConfig, shape: LMConfig) -> TrainConfig:
    """Spell the targets one way, whether they came with commas, in another order, or as `all`."""
    named = {name.strip() for item in config.lora_targets for name in item.split(",") if config.lora_rank}
    known = target_names(skeleton(shape)) if named else []
    for name in named - {*known, "all"}:
        raise InputError(
            f"--lora_targets takes all, or some of {', '.join(known)}; not {name!r}.{nearest(name, known)}"
        )
    return replace(config, lora_targets=tuple(name for name in known if name in named or "all" in named))


def check_fit(weights: Weights, config: TrainConfig) -> list[str]:
    """The model may have more than its starting weights, and nothing less. Returns a note that names it."""
    model = empty_model(weights.config)
    if misfit := misfit_with(model, weights.tensors, may_grow=True):
        raise InputError(
            f"This model cannot start from {config.from_weight}, in which {misfit}. A model may add "
            "parameters to its starting weights, but not drop or reshape any. Keep those as they were, or "
            "pretrain this model."
        )
    if not (fresh := new_keys(model, weights.tensors)):
        return []
    names = ", ".join(
        dict.fromkeys(re.sub(r"\.\d+\.", ".N.", key) if len(fresh) > 8 else key for key in fresh)
    )
    if config.lora_rank:
        raise InputError(
            f"This model has parameters that {config.from_weight} lacks, and LoRA would neither train nor "
            f"save them: {names}. Fine-tune the whole model first."
        )
    return [f"New in this model, so they start fresh and not from {config.from_weight}: {names}"]


def make_model(start: Start, config: TrainConfig, length: int, processes: Processes) -> Transformer:
    """`length` is that of the longest sequence that it will meet."""
    device = processes.device
    torch.manual_seed(config.seed)
    shape, tensors = start.weights.config, start.weights.tensors
    if not tensors or new_keys(empty_model(shape), tensors):
        model = new_model(shape)  # made on the CPU, so every device starts alike
        if config.zero_init:
            model.zero_output_projections()
        if config.final_gain:
            model.alternate_final_gains(config.final_gain)
            if not list(model.model.norm.parameters()):
                processes.say("This model's last norm has no gains, so --final_gain does nothing.")
        model.load_state_dict(tensors, strict=False)
        model.to(device)
    else:
        model = build_model(shape, tensors, device)
    with unless_out_of_memory():  # training may still fit, by shorter samples
        if cannot_reply := check_model(model, max(2, length)):
            if config.max_gen_len:  # RL learns from its replies
                raise InputError(cannot_reply)
            processes.say(f"WARNING: it can be trained, but chat will refuse it. {cannot_reply}")
    if config.lora_rank:
        add_lora(model, config.lora_rank, config.lora_alpha or config.lora_rank, config.lora_targets)
        if start.adapter:
            model.load_state_dict(start.adapter.tensors, strict=False)
    return model


def read_data(
    stage: Stage, config: TrainConfig, start: Weights, rules: int = RULES, **choices: Any
) -> tuple[Samples, Samples]:
    """The samples to train on, and those held out. `choices` go to `prepare`."""
    request = Request(**{field.name: getattr(config, field.name) for field in fields(Request)})
    options = read_options(config, rules)
    reading = start.tokenizer, start.chat_format, out_dir(config) / "cache", options
    data = prepare(request, stage.encoder, *reading, stage.most_held_out, **choices)
    return data.train, data.validation


def read_teacher(config: TrainConfig, student: Weights, is_new: bool) -> Weights | None:
    if (path := find_teacher(config)) is None:
        return None
    teacher = read_weights(path, tokenizer_path(config), builder=config.builder)
    check_shape(path, teacher.config, config.teacher_shape)
    if is_new:
        tell_state(teacher.origin, config.from_teacher_weight or "full_sft", path, must_be_finished=True)
    same_ids = teacher.tokenizer.fingerprint == student.tokenizer.fingerprint
    if not same_ids or teacher.config.vocab_size != student.config.vocab_size:
        raise InputError(
            f"The teacher {path} has another tokenizer than the student, so their logits mean different "
            "things. Pretrain the student with the teacher's tokenizer (--tokenizer_path)."
        )
    return teacher
