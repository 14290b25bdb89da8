"""Every training setting, once: its default, its help, and whether it changes the result."""
# ruff: noqa: E501 - one setting a line reads as a table

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_type_hints

from pocketmind.model.builder import Builder
from pocketmind.model.config import ARCHITECTURES, PRESETS, LMConfig
from pocketmind.trainer.cli.command import DTYPES, switch

MB = 2**20
MOST_PASSES = 4  # up to here, repeated text is worth nearly as much as new (Muennighoff et al., 2023)
LONGEST = 2**20  # tokens in a sequence
LONGEST_UNASKED = 4096  # a run lengthens its samples to keep their answers, up to this or the model's context
LONGEST_SCORED = 8192  # by default. Some models claim 32,768 positions and more
LENGTH_SETTINGS = ("epochs", "max_steps", "max_minutes")


def parse_memory(value: object) -> int:
    """`0.8GB` or `800MB`, in powers of 1024, as bytes."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([KMGT])(?:I?B)?\s*", str(value).upper())
    if not match or not float(match[1]):
        raise ValueError("expected a size such as 0.8GB or 800MB")
    return int(float(match[1]) * 1024 ** ("KMGT".index(match[2]) + 1))


def _memory(value: object) -> str:
    parse_memory(value)
    return str(value)


def _checkpointing(value: object) -> str:
    word = str(value).lower()
    word = {"0": "off", "false": "off", "true": "block"}.get(word, word)
    if word not in ("off", "ffn", "block") and not word.isdigit():
        raise ValueError("expected 0, 1, ffn or block")
    return "block" if word.isdigit() else word  # a number of segments too: see gradient_checkpointing_enable


def _setting(role: str, group: str, default: Any, kind: Any, help: str, **about: Any) -> Any:
    """`about` may hold: alias, stored_as, choices, many, and the bounds least, above, most, below."""
    return field(
        default=default, metadata={"role": role, "group": group, "kind": kind, "help": help, **about}
    )


# Each setting says what a change of it does to a run that is under way. Its group only places it in --help.
_result = partial(_setting, "result")  # it would change the result, so it is refused
_input = partial(_setting, "input")  # it finds data or weights, and those are compared by their content
_execution = partial(
    _setting, "execution"
)  # it changes speed, memory and rounding, so the plan is made again
_free = partial(_setting, "free")  # nothing


@dataclass(frozen=True)
class TrainConfig:
    """None means "work it out": from the preset, the starting weights, the recipe or the device."""

    # fmt: off
    data_path: tuple[str, ...] = _input("Files", (), str, "files, folders or patterns", many=True)
    val_path: tuple[str, ...] = _input("Files", (), str, "held-out data, instead of a split", many=True)
    tokenizer_path: str | None = _input("Files", None, str, "tokenizer.json or its folder")
    out_dir: str | None = _free("Files", None, str, "where all is written (default: out/)", alias="save_dir")
    save_weight: str | None = _free("Files", None, str, "the run's name")
    from_weight: str = _input("Files", "none", str, "weights to start from: a name, a path, hf://OWNER/NAME, or none")
    base_weight: str | None = _input("Files", None, str, "if that is an adapter, its base (default: the one that it names)")
    text_key: str = _input("Files", "text", str, "the field that holds a document's text")
    fields: tuple[str, ...] = _input("Files", (), str, "which keys hold what, such as question=ask answer=reply", many=True)
    map: str | None = _input("Files", None, str, "a .py file whose convert(record) gives a layout that we know")
    encoding: str | None = _input("Files", None, str, "of the files, such as gb18030 (default: detected)")
    skip_bad_records: bool = _input("Files", False, switch, "count and list bad records, and go on")

    preset: str | None = _input("Model", None, str, "a named shape (default: small); auto suits it to the data and the time", choices=(*PRESETS, "auto"))
    idea: str | None = _input("Model", None, str, "a .py file with a model or a loss of your own: see examples/ideas/")
    inference_rope_scaling: bool = _input("Model", False, switch, "extend the starting weights with YaRN")
    dropout: float = _result("Model", 0.0, float, "fraction of activations dropped", least=0, below=1)

    epochs: int = _result("Length of run", 1, int, "passes over the data", least=1)
    max_steps: int | None = _result("Length of run", None, int, "overrides --epochs", least=1)
    max_minutes: float | None = _result("Length of run", None, float, "fit the schedule into this time; alone, it fills it, with up to 4 passes", above=0)
    patience: int | None = _free("Length of run", None, int, "end after this many validations with no gain, and keep the best weights", least=1)

    batch_size: int | None = _result("Batches", 32, int, "samples at once, on each process; by default fewer, if a run would have under 100 steps", least=1)
    accumulation_steps: int | None = _result("Batches", 8, int, "batches in one step", least=1)
    max_seq_len: int = _result("Batches", 512, int, "positions in a sample; by default more, if the answers need it", least=2, most=LONGEST)
    overlong: str = _result("Batches", "split", str, "longer records", choices=("split", "truncate", "drop"))
    data_weights: tuple[float, ...] = _result("Batches", (), float, "for each entry of --data_path, its fraction of the tokens", many=True, above=0)
    dedup: str = _result("Batches", "off", str, "remove copies", choices=("off", "exact", "near"))
    val_fraction: float = _result("Batches", 0.02, float, "fraction of the records held out", least=0, below=1)
    drop_last: bool = _result("Batches", False, switch, "leave out an epoch's short last step")
    curriculum: bool = _result("Batches", False, switch, "order the first epoch from short to long")

    recipe: str = _result("Optimizer", "classic", str, "fast: Muon, and derived batch size and learning rates", choices=("classic", "fast"))
    optimizer: str = _result("Optimizer", "adamw", str, "muon covers the hidden matrices", choices=("adamw", "muon"))
    learning_rate: float | None = _result("Optimizer", 5e-4, float, "at its peak", above=0)
    adamw_learning_rate: float | None = _result("Optimizer", None, float, "with muon, that of the other weights", above=0, stored_as="adamw_rate")
    adam_beta1: float = _result("Optimizer", 0.9, float, "how long AdamW remembers a gradient", least=0, below=1)
    adam_beta2: float = _result("Optimizer", 0.999, float, "how long AdamW remembers a gradient's size", least=0, below=1)
    muon_momentum: float = _result("Optimizer", 0.9, float, "how long Muon remembers a gradient", least=0, below=1)
    schedule: str = _result("Optimizer", "cosine", str, "after warm-up", choices=("cosine", "hold_decay"))
    decay_fraction: float = _result("Optimizer", 0.6, float, "the part of the run in which hold_decay decays", above=0, most=1)
    warmup_steps: int | None = _result("Optimizer", None, int, "(default: 100, or a tenth of a short run)", alias="warmup_iters", least=0)
    weight_decay: float = _result("Optimizer", 0.01, float, "decoupled weight decay", least=0)
    table_decay: float | None = _result("Optimizer", None, float, "that of added embedding tables, as in --architecture plus (default: a new model's forget within a pass)", least=0)
    grad_clip: float = _result("Optimizer", 1.0, float, "largest gradient norm; 0 is no limit", least=0)
    balance_weight: float = _result("Optimizer", 0.01, float, "weight of the MoE balance loss", least=0)
    zero_init: bool = _result("Optimizer", False, switch, "start each block's output projections at zero")
    final_gain: float | None = _result("Optimizer", 0.0, float, "start the last norm's gains at plus and minus this; 0 leaves them at 1", least=0)
    seed: int = _result("Optimizer", 1337, int, "for weights, order and dropout", least=0, below=2**32)

    lora_rank: int = _result("LoRA", 0, int, "rank of the correction; in RL, 0 trains the whole model", least=0)
    lora_alpha: float | None = _result("LoRA", None, float, "its scale times the rank (default: the rank)", above=0)
    lora_targets: tuple[str, ...] = _result("LoRA", (), str, "the matrices to correct", many=True)

    beta: float = _result("DPO", 0.1, float, "higher keeps closer to the starting weights", above=0)

    from_teacher_weight: str | None = _input("Distillation", None, str, "the teacher: a name or a path")
    teacher_d_model: int | None = _input("Distillation", None, int, "chooses among teachers of one name", alias="teacher_hidden_size", least=2)
    teacher_n_layers: int | None = _input("Distillation", None, int, "checked against the teacher's file", alias="teacher_num_layers", least=1)
    teacher_use_moe: bool | None = _input("Distillation", None, switch, "chooses among teachers of one name")
    on_policy: bool = _result("Distillation", False, switch, "the student writes the replies that it learns on")
    alpha: float = _result("Distillation", 0.5, float, "weight of cross-entropy; the rest is KL", least=0, most=1)
    temperature: float = _result("Distillation", 1.0, float, "softens both distributions", above=0)

    reward: tuple[str, ...] = _result("RL", (), str, "answer, format, length, repetition or FILE.py; several add up (default: what suits the data)", many=True)
    reward_model_path: str | None = _result("RL", None, str, "a transformers model whose score is added")
    reward_timeout: float = _free("RL", 300.0, float, "seconds that your own reward may take for one reply", above=0)
    trust_remote_code: bool = _free("RL", False, switch, "let that model run its own code")
    num_generations: int = _result("RL", 1, int, "replies to each prompt", least=1, most=4096)
    max_gen_len: int = _result("RL", 0, int, "tokens in a reply; --max_seq_len is the prompt's", least=1, most=LONGEST)
    sampling_temperature: float = _result("RL", 0.8, float, "of the replies", above=0)
    thinking_ratio: float | None = _result("RL", 0.0, float, "fraction of prompts that open a <think> block (default: MiniMind's, if the model has learned to think)", least=0, most=1)
    kl_coef: float = _result("RL", 0.1, float, "higher keeps closer to the starting weights", least=0)
    epsilon: float = _result("RL", 0.2, float, "how far a token's probability ratio may leave 1", above=0, alias="clip_epsilon")
    update_iters: int = _result("RL", 1, int, "passes over a step's replies", least=1, alias="ppo_update_iters")
    mini_batch_size: int | None = _result("RL", None, int, "replies in one update (default: all of the step's)", least=1)
    early_stop_kl: float = _result("RL", 0.25, float, "end a step's updates once the policy has moved this far", above=0)
    rollout_engine: str = _free("RL", "torch", str, "what writes the replies", choices=("torch", "sglang"))
    debug_mode: bool = _free("RL", False, switch, "print a step's best and worst reply")
    debug_interval: int = _free("RL", 20, int, "steps between those", least=1)

    loss_type: str = _result("GRPO", "cispo", str, "grpo clips a token's update, and cispo only its weight", choices=("cispo", "grpo"))
    epsilon_high: float = _result("GRPO", 5.0, float, "cispo's cap on the ratio", above=0)

    critic_learning_rate: float | None = _result("PPO", None, float, "(default: the policy's)", above=0)
    vf_coef: float = _result("PPO", 0.5, float, "weight of the critic's loss", least=0)
    cliprange_value: float = _result("PPO", 0.2, float, "how far a value may move in one step", above=0)
    gamma: float = _result("PPO", 1.0, float, "the discount for each token", least=0, most=1)
    lam: float = _result("PPO", 0.95, float, "GAE's lambda: 1 trusts the rewards, and 0 the critic", least=0, most=1)

    tools: tuple[str, ...] = _result("Agent", (), str, "calculator, or .py files of functions", many=True)
    max_turns: int = _result("Agent", 1, int, "replies in an episode", least=1)
    max_total_len: int | None = _result("Agent", None, int, "tokens in an episode, its prompt and results included", least=3, most=LONGEST)

    device: str = _execution("Execution", "auto", str, "auto, cpu, mps, cuda or cuda:N")
    dtype: str = _execution("Execution", "auto", str, "format of the matmuls", choices=DTYPES)
    use_compile: bool | None = _execution("Execution", None, switch, "(default: if the run is long enough to gain)")
    int8: bool | None = _execution("Execution", None, switch, "the blocks' matmuls in int8 (default: with --recipe fast, if it times faster)")
    use_checkpoint: str | None = _execution("Execution", None, _checkpointing, "recompute activations: ffn, or block (1) (default: if memory needs it)", bare="block")
    max_memory: str | None = _execution("Execution", None, _memory, "most tensor memory, such as 0.8GB")
    memory_threshold: float = _execution("Execution", 0.8, float, "fraction of the device to stay under", above=0, most=1)
    max_batch_size: int | None = _execution("Execution", None, int, "most samples in a micro-batch", least=1)
    use_fsdp: bool = _execution("Execution", False, switch, "under torchrun, shard the model over the processes")
    num_workers: int = _free("Execution", 0, int, "tokenizing processes; 0 is one a core", least=0)

    log_interval: int = _free("Reporting", 10, int, "steps between training lines", least=1)
    eval_interval: int | None = _free("Reporting", None, int, "(default: 100, or more if it would cost over 5%)", least=1)
    save_interval: int = _free("Reporting", 100, int, "steps between checkpoints", least=1)
    save_minutes: float = _free("Reporting", 3.0, float, "and the longest time between them", above=0)
    use_wandb: bool = _free("Reporting", False, switch, "also log to the --tracker")
    tracker: str = _free("Reporting", "wandb", str, "Weights & Biases, or SwanLab, which is easier to reach from China", choices=("wandb", "swanlab"))
    wandb_project: str = _free("Reporting", "PocketMind", str, "its project")
    # fmt: on

    shape: Mapping[str, Any] = field(default_factory=dict)  # those fields of LMConfig that were set
    given: frozenset[str] = frozenset()  # the settings that the user chose, by flag or by --config
    restart: bool = False
    extend: bool = False
    builder: Builder | None = None  # from `model=`, or the --idea
    on_log: Callable[[dict[str, Any]], object] | None = None

    @property
    def has_base(self) -> bool:
        return self.from_weight.lower() != "none"

    @property
    def teacher_shape(self) -> dict[str, Any]:
        shape = {name: getattr(self, f"teacher_{name}") for name in ("d_model", "n_layers", "use_moe")}
        return {name: value for name, value in shape.items() if value is not None}

    def longest_sequence(self, longest_record: int) -> int:
        """In RL a record is only a prompt, and the model writes on from it."""
        return self.max_total_len or longest_record + self.max_gen_len + 8 * bool(self.max_gen_len)

    def settings(self) -> dict[str, Any]:
        """Every setting by its flag's name."""
        return {name: self.shape.get(name) if name in SHAPE else getattr(self, name) for name in SETTINGS}


_SHAPE_FLAGS: dict[str, dict[str, Any]] = {
    "vocab_size": {"help": "of the tokenizer, if one is trained first", "least": 1},
    "d_model": {"help": "width", "alias": "hidden_size", "least": 2},
    "n_layers": {"help": "depth", "alias": "num_hidden_layers", "least": 1, "most": 1024},
    "n_heads": {"help": "query heads", "least": 1},
    "kv_heads": {"help": "key and value heads", "least": 1},
    "ffn_dim": {"help": "the feed-forward's width; 0 is 8/3 of d_model", "least": 0},
    "head_dim": {"help": "a head's width; 0 is d_model / n_heads", "least": 0},
    "norm_eps": {"help": "RMSNorm's epsilon", "above": 0},
    "qk_norm": {"help": "RMSNorm on each head's queries and keys"},
    "tie_embeddings": {"help": "one matrix for the embeddings and the output layer"},
    "rope_theta": {"help": "RoPE's base", "above": 1},
    "yarn_factor": {"help": "stretch the starting weights' context this many times", "least": 1},
    "use_moe": {"help": "a mixture of experts in each block"},
    "n_experts": {"help": "routed experts in each mixture", "least": 1, "most": 1024},
    "active_experts": {"help": "those that a token goes through", "least": 1},
    "shared_experts": {"help": "more, that every token goes through", "least": 0, "most": 1024},
    "architecture": {
        "help": "plus learns from fewer tokens, but has no GGUF export",
        "choices": ARCHITECTURES,
    },
}


def _not_a_flag(value: object) -> None:
    raise ValueError(
        "a flag can only set a bool, an int, a float or a str. Change the default in model/config.py"
    )


def _shape_setting(name: str, default: Any) -> dict[str, Any]:
    """Every field of LMConfig is a flag, also one that you add."""
    about = {"help": "see model/config.py", **_SHAPE_FLAGS.get(name, {})}
    hint = get_type_hints(LMConfig)[name]
    is_optional = hint == hint | None  # the flag of an `int | None` takes an int
    kinds = [kind for kind in (get_args(hint) if is_optional else [hint]) if kind is not NoneType]
    kind = kinds[0] if default is None or (kinds == [float] and isinstance(default, int)) else type(default)
    return {
        **about,
        "role": "input",
        "group": "Model",
        "kind": {bool: switch, int: int, float: float, str: str}.get(kind, _not_a_flag),
        "help": f"{about['help']} (small: {default})",
    }


_OWN = {setting.name: setting.metadata for setting in fields(TrainConfig) if setting.metadata}
SHAPE = {f.name: _shape_setting(f.name, f.default) for f in fields(LMConfig) if f.name not in _OWN}
ADDED_TO_SHAPE = [name for name in SHAPE if name not in _SHAPE_FLAGS]  # by you
SETTINGS: dict[str, Mapping[str, Any]] = {**_OWN, **SHAPE}
# Each with its key in checkpoints.
RESULT_SETTINGS = {
    name: about.get("stored_as", name) for name, about in _OWN.items() if about["role"] == "result"
}


def settings_in(*groups: str) -> tuple[str, ...]:
    return tuple(name for name, about in SETTINGS.items() if about["group"] in groups)


# See Stage.settings.
OPTIONAL_SETTINGS = settings_in("LoRA", "DPO", "Distillation", "RL", "GRPO", "PPO", "Agent")


def result_settings(config: TrainConfig) -> dict[str, Any]:
    """A user's code counts by its file's name alone, so that a run which it stopped resumes once it is fixed."""
    names = {name: tuple(Path(path).name for path in getattr(config, name)) for name in ("reward", "tools")}
    model = {"reward_model_path": config.reward_model_path and Path(config.reward_model_path).name}
    return {key: getattr(config, name) for name, key in RESULT_SETTINGS.items()} | names | model
