"""What a run is made from: starting weights, a tokenizer, data, and perhaps a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from dataset import encoding
from dataset.bpe import train_tokenizer
from dataset.cache import build_corpus
from dataset.fitting import FittedCorpus, fit_samples, hold_out
from dataset.read.reader import ReadOptions, find_files
from dataset.steps import Sample, load_samples
from model.chat import MINIMIND2, MINIMIND3
from model.config import PRESETS, LMConfig
from model.console import say
from model.errors import InputError
from model.loading import YARN_FACTOR, build_model, read_weights
from model.lora import TARGETS, add_lora
from model.tokenizer import Tokenizer
from model.transformer import Transformer
from model.weights import Weights
from trainer.cli.command import nearest
from trainer.cli.weight_flags import check_shape, find_weights, shape_of
from trainer.config import TrainConfig
from trainer.recipes import start_as_identity
from trainer.stage import Stage


@dataclass
class Data:
    train: FittedCorpus
    validation: FittedCorpus

    def fingerprint(self) -> list[str]:
        return [self.train.corpus.fingerprint, self.validation.corpus.fingerprint]

    def held_out(self, indices: Sequence[int]) -> list[Sample]:
        """Their ids follow the training samples', so that an id names one sample in the whole run."""
        return load_samples(self.validation, indices, first_id=len(self.train))


def out_dir(config: TrainConfig) -> Path:
    assert config.out_dir is not None
    return Path(config.out_dir).expanduser()


def read_options(config: TrainConfig) -> ReadOptions:
    return ReadOptions(config.text_key, config.encoding, config.skip_bad_records)


def tokenizer_path(config: TrainConfig) -> Path | None:
    return Path(config.tokenizer_path) if config.tokenizer_path else None


def has_base(config: TrainConfig) -> bool:
    return config.from_weight.lower() != "none"


def new_shape(config: TrainConfig, vocab_size: int = 6400) -> LMConfig:
    """The model that the flags describe."""
    names = ("d_model", "n_layers", "n_heads", "kv_heads", "use_moe", "rope_theta")
    given = {name: getattr(config, name) for name in names if getattr(config, name) is not None}
    preset = PRESETS[config.preset or "small"]
    return LMConfig(vocab_size, dropout=config.dropout, max_seq_len=config.max_seq_len, **{**preset, **given})


def read_base(config: TrainConfig, path: Path) -> Weights:
    """The starting weights, with the few settings that a later stage may change."""
    base = read_weights(path, tokenizer_path(config))
    check_shape(path, base.config, shape_of(config))
    shape = replace(
        base.config, dropout=config.dropout, rope_theta=config.rope_theta or base.config.rope_theta
    )
    if config.inference_rope_scaling and shape.yarn_factor == 1:
        shape = replace(shape, yarn_factor=YARN_FACTOR)
    base.config = shape
    return base


def with_trained_length(shape: LMConfig, train: FittedCorpus) -> LMConfig:
    """A model may claim a longer context only if its data really was that long."""
    if shape.yarn_factor > 1:  # max_seq_len is then the length that is being stretched
        return shape
    longest = min(train.max_seq_len, int(train.corpus.lengths.max()) - 1)
    return replace(shape, max_seq_len=max(shape.max_seq_len, longest))


def blank_weights(config: TrainConfig, known: Tokenizer | None) -> Weights:
    """A model still to be initialised. `known` is the tokenizer of the run being resumed."""
    path = tokenizer_path(config) or out_dir(config) / "tokenizer.json"
    if config.tokenizer_path or (path.exists() and not known):
        tokenizer = Tokenizer.load(path)
    elif known:
        tokenizer = known
    else:
        say(f"There is no tokenizer at {path} yet, so one is trained first, on the same data.")
        tokenizer = train_tokenizer(config.data_path, out_dir(config), options=read_options(config))
    chat_format = MINIMIND3 if (config.preset or "").startswith("minimind3") else MINIMIND2
    return Weights({}, new_shape(config, tokenizer.vocab_size), tokenizer, chat_format, is_chat=False)


def make_model(start: Weights, config: TrainConfig, device: torch.device) -> Transformer:
    torch.manual_seed(config.seed)
    if start.tensors:
        model = build_model(start.config, start.tensors, device)
    else:
        model = Transformer(start.config).to(device)  # made on the CPU, so every device starts alike
        if config.recipe == "fast":
            start_as_identity(model)
    if config.lora_rank:
        add_lora(model, config.lora_rank, config.lora_alpha or config.lora_rank, config.lora_targets)
    return model


def check_flags(stage: Stage, config: TrainConfig) -> TrainConfig:
    """Refuse what can be refused before any file is made."""
    if stage.defaults.lora_rank and not has_base(config):
        raise InputError("A LoRA adapter needs weights to adapt. Give --from_weight.")
    if config.overlong == "split" and not getattr(encoding, stage.encode).can_split:
        raise InputError("--overlong split would part answers from their questions. Use truncate or drop.")
    if stage.flag_group == "Distillation" and not config.from_teacher_weight:
        raise InputError("Distillation needs a teacher. Give --from_teacher_weight a name or a path.")
    find_files([*config.data_path, *config.val_path])
    return with_lora_targets(config)


def with_lora_targets(config: TrainConfig) -> TrainConfig:
    """Spell the targets one way, whether they came with commas, in another order, or as `all`."""
    named = {name.strip() for item in config.lora_targets for name in item.split(",")}
    for name in named - {*TARGETS, "all"}:
        raise InputError(
            f"--lora_targets takes all, or some of {', '.join(TARGETS)}; "
            f"not {name!r}.{nearest(name, TARGETS)}"
        )
    return replace(config, lora_targets=tuple(name for name in TARGETS if name in named or "all" in named))


def read_data(stage: Stage, config: TrainConfig, start: Weights) -> Data:
    def read(paths: Sequence[str]) -> FittedCorpus:
        encoder, cache = getattr(encoding, stage.encode), out_dir(config) / "cache"
        options = read_options(config)
        corpus = build_corpus(
            paths, encoder, start.tokenizer, start.chat_format, cache, options, config.num_workers
        )
        return fit_samples(corpus, config.max_seq_len, config.overlong)

    if config.val_path:
        return Data(read(config.data_path), read(config.val_path))
    return Data(*hold_out(read(config.data_path), config.val_fraction))


def read_teacher(config: TrainConfig, student: Weights) -> Weights | None:
    if not config.from_teacher_weight:
        return None
    path = find_weights(config.from_teacher_weight, out_dir(config), shape={})
    teacher = read_weights(path, tokenizer_path(config))
    same_ids = teacher.tokenizer.fingerprint == student.tokenizer.fingerprint
    if not same_ids or teacher.config.vocab_size != student.config.vocab_size:
        raise InputError(
            f"The teacher {path} has another tokenizer than the student, so their logits mean different "
            "things. Pretrain the student with the teacher's tokenizer (--tokenizer_path)."
        )
    return teacher
