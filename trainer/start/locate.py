"""Finding the run that a command names: its folder, its starting weights and its checkpoint."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pocketmind.console import say
from pocketmind.errors import InputError
from pocketmind.model.lora import is_adapter
from pocketmind.model.weights import Weights
from pocketmind.trainer.cli.weight_flags import check_shape, find_weights, weight_name
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.run.folder import RunFolder
from pocketmind.trainer.start import inputs
from pocketmind.trainer.start.compare import read_checkpoint
from pocketmind.trainer.start.from_adapter import find_base, start_from_adapter


def find_start(config: TrainConfig, held: ExitStack) -> tuple[RunFolder, inputs.Start, dict[str, Any] | None]:
    """The run's folder, locked for as long as `held`; the model to start from; and any checkpoint."""
    assert config.save_weight is not None
    out_dir, start, paths, missing = inputs.out_dir(config), None, [], None
    if config.has_base:
        try:
            paths = [find_weights(config.from_weight, out_dir, inputs.expected_shape(config))]
            paths += [find_base(config, paths[0])] if is_adapter(paths[0]) else []
        except InputError as error:
            # A checkpoint holds the whole model, so a run copied elsewhere resumes without its base.
            pattern = re.escape(config.save_weight) + r"_\d+(_moe)?"
            names = {path.parent.name for path in out_dir.glob("*/checkpoint_*.pt")}
            runs = [name for name in names if re.fullmatch(pattern, name)]
            if config.restart or len(runs) != 1:
                raise
            name, missing = runs[0], error
        else:
            start = _read_start(config, *paths)
            name = weight_name(config.save_weight, start.weights.config)
    else:
        name = weight_name(config.save_weight, inputs.new_shape(config))

    folder = RunFolder(out_dir, name)
    for path in paths:
        if path.resolve() == folder.weights_path.resolve() or path.resolve().parent == folder.path.resolve():
            raise InputError(
                f"This run would overwrite {path}, which it starts from. Give a new --save_weight. "
                "To train the same run for longer, leave --from_weight as it was, and add --extend."
            )
    stored = read_checkpoint(config, folder, held)
    if start:
        return folder, start, stored
    resumed = Weights.from_description({}, stored["model"]) if stored else None
    if stored and resumed and missing:
        if resumed.origin["from_weight"] != Path(config.from_weight).name:
            raise missing
        say(f"{config.from_weight} or its base is not here, and is not needed: the checkpoint has it all.")
        check_shape(folder.path, resumed.config, inputs.expected_shape(config))
        identity = stored["identity"]
        return folder, inputs.Start(resumed, identity["base"], adapter_hash=identity["adapter"]), stored
    known = resumed.tokenizer if stored and resumed and stored["progress"]["step"] else None
    return folder, inputs.Start(inputs.blank_weights(config, known)), stored


def _read_start(config: TrainConfig, path: Path, base_of_adapter: Path | None = None) -> inputs.Start:
    if base_of_adapter:
        start = start_from_adapter(config, path, base_of_adapter)
    else:
        base = inputs.read_base(config, path)
        start = inputs.Start(base, base.identity)
    start.weights.config = inputs.with_changed_settings(start.weights.config, config)
    return start
