"""How a step is executed. A plan decides speed and memory, and the result only up to rounding."""

from dataclasses import dataclass, replace

from pocketmind.dataset.batches import Sample
from pocketmind.model.kernels.int8 import int8_in_training
from pocketmind.model.recompute import recompute
from pocketmind.model.transformer import Linear, Transformer
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.speed.flops import typical_flops

# Larger micro-batches gain a few percent at most, and the freed memory that allocators keep grows with them.
MOST_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 32768}
MUON_GROUP_ELEMENTS = 6_000_000  # matrices of one shape are stacked up to this: few kernels, bounded memory


@dataclass(frozen=True)
class Plan:
    """Checkpoints store these fields by name: never rename one."""

    token_budget: int  # most positions in a micro-batch
    checkpointing: str = "off"  # "off", "ffn" or "block"
    compiled: bool = False
    shortened: int = 0  # the one exception: times that sequences were cut by a fifth, as a last resort
    int8: bool = False

    def apply(self, model: Transformer) -> None:
        vars(model)["chunk_rows"] = self.loss_rows(model.device.type, model.config.vocab_size)
        for layer in model.model.layers.modules():
            if isinstance(layer, Linear):
                vars(layer).pop("matmul", None)
                if self.int8:
                    vars(layer)["matmul"] = int8_in_training
        recompute(model.model.layers, self.checkpointing)

    def fit(self, samples: list[Sample], max_seq_len: int) -> list[Sample]:
        """The samples as they are, unless they have had to be shortened."""
        if not self.shortened:
            return samples
        end = max(1, int(max_seq_len * 0.8**self.shortened)) + 1
        return [replace(s, sequences=[(ids[:end], mask[:end]) for ids, mask in s.sequences]) for s in samples]

    def loss_rows(self, device_type: str, vocab_size: int) -> int:
        """Rows of logits held at once: few enough for a CPU's cache, many enough to keep a GPU busy."""
        most = (512 if device_type == "cpu" else 8192) * 6400 // vocab_size
        return max(64, min(most, self.token_budget // 2))

    def slots(self, config: TrainConfig, length: int) -> int:
        """In RL, the replies written at once. Keys and values are far smaller than activations."""
        replies = (config.batch_size or 1) * (config.accumulation_steps or 1) * config.num_generations
        return max(1, min(replies, config.max_batch_size or replies, 16 * self.token_budget // length))

    def after_out_of_memory(self, largest: int, may_shorten: bool) -> tuple["Plan", str] | None:
        """What to try next, and its story. `largest` is the largest micro-batch of several samples, or 0."""
        if largest:
            budget = max(1, min(self.token_budget, largest) // 2)
            return replace(self, token_budget=budget), f"halving the micro-batch to {budget} tokens"
        if self.checkpointing != "block":
            return replace(self, checkpointing="block"), "turning on activation checkpointing"
        if may_shorten and self.shortened < 3:
            story = "WARNING: cutting every sequence by a fifth. THIS CHANGES THE RESULT: their ends are lost"
            return replace(self, shortened=self.shortened + 1), story
        return None

    def after_memory_check(self, used: float, threshold: float, floor: int, first: "Plan") -> "Plan":
        """Shrink the micro-batch by a fifth when memory is tight. With room, step back towards `first`."""
        if used > threshold:
            return replace(self, token_budget=min(self.token_budget, max(floor, self.token_budget * 4 // 5)))
        if used * 1.25 >= threshold:
            return self
        if self.shortened:  # the last resort is the first to be undone
            return replace(self, shortened=0)
        if self.checkpointing != first.checkpointing:
            return replace(self, checkpointing=first.checkpointing)
        grown = min(first.token_budget, -(-self.token_budget * 5 // 4))
        return replace(self, token_budget=max(self.token_budget, grown))


def fastest_plan(config: TrainConfig, device_type: str, longest_sample: int, run_flops: float) -> Plan:
    """The plan when memory is no object."""
    assert config.batch_size is not None
    positions = config.batch_size * config.num_generations * config.longest_sequence(config.max_seq_len)
    budget = min(positions, (config.max_batch_size or 2**31) * longest_sample)
    compiled = config.use_compile
    if compiled is None:
        compiled = config.int8 or compile_pays(device_type, run_flops, config.max_minutes)
    doubled = compiled and device_type == "cpu"  # which gains 5% there
    budget = min(budget, MOST_TOKENS[device_type] * (2 if doubled else 1))
    return Plan(max(budget, longest_sample), config.use_checkpoint or "off", compiled, int8=bool(config.int8))


def compile_pays(device_type: str, run_flops: float, max_minutes: float | None) -> bool:
    """Compiling takes up to a minute, and then saves a tenth on a CPU; a GPU should gain more."""
    if device_type == "mps":
        return False
    seconds = run_flops / typical_flops(device_type)
    return bool(min(seconds, 60 * (max_minutes or seconds)) > (600 if device_type == "cpu" else 300))
