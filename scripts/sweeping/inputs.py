"""What a sweep's runs read. It is fixed when the sweep starts, so that they differ only in what is varied."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pocketmind.dataset.prepare.corpus import file_digests
from pocketmind.dataset.read.paths import find_files
from pocketmind.dataset.read.reader import ReadOptions
from pocketmind.errors import InputError
from pocketmind.files import atomic_write
from pocketmind.model.tokenizer import Tokenizer
from pocketmind.scripts.sweeping.trials import Trial
from pocketmind.trainer.cli.weight_flags import find_teacher, find_weights, shape_of
from pocketmind.trainer.start.own_tokenizer import tokenizer_for


class Inputs:
    """The data, the weights and the user's own code, by their content."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self.configs = [trial.config for trial in trials if trial.config.seed == trials[0].config.seed]
        self.out_dir = Path(str(trials[0].config.out_dir)).resolve()
        self.digests = self._digests()

    def check(self) -> None:
        if changed := self._digests().items() ^ self.digests.items():
            raise InputError(
                f"{min(changed)[0]} changed while the sweep ran, so its runs could not be compared. Run the "
                "command again with --restart: it trains again the runs that read something else."
            )

    def _digests(self) -> dict[Path, str]:
        data = dict.fromkeys(path for c in self.configs for path in (*c.data_path, *c.val_path))
        files = {*find_files(list(data), out_dir=self.out_dir)}
        for c in self.configs:
            named: list[str | Path | None] = [c.tokenizer_path, c.base_weight, c.reward_model_path]
            with suppress(InputError):  # each run says what it lacks
                if c.has_base:
                    named.append(find_weights(c.from_weight, self.out_dir, shape_of(c) | dict(c.shape)))
                named.append(find_teacher(c))
            for path in map(Path, filter(None, [*named, c.idea, c.map, *c.reward, *c.tools])):
                is_model = (path / "config.json").is_file()  # a transformers folder
                files |= {*path.iterdir()} if is_model else {path, path / "tokenizer.json"}
        found = sorted(filter(Path.is_file, files))
        return dict(zip(found, file_digests(found, self.out_dir / "cache/digests.json"), strict=True))


def share_tokenizer(trials: Sequence[Trial]) -> None:
    """New models get one, or one for each --vocab_size. Left alone, each run might train its own."""
    varied, new = trials[0].values, [t for t in trials if not (t.config.has_base or t.config.tokenizer_path)]
    for size in dict.fromkeys(trial.config.shape.get("vocab_size") for trial in new):
        sharing = [trial for trial in new if trial.config.shape.get("vocab_size") == size]
        config = sharing[0].config
        folder = Path(str(config.out_dir))
        if varied.keys() & {"vocab_size", "data_path"}:
            folder /= f"{config.save_weight}-tokenizer-{size or 'shared'}"
        if "data_path" in varied:  # from all the data, to favour none; and it stays when more is added
            paths = tuple(dict.fromkeys(path for trial in sharing for path in trial.config.data_path))
            config = replace(config, data_path=paths, data_weights=())
        path = folder / "tokenizer.json"
        if "data_path" in varied and path.exists():
            tokenizer = Tokenizer.load(path)
        else:
            tokenizer = tokenizer_for(replace(config, out_dir=str(folder)), ReadOptions.from_flags(config))
        # A copy, since pretraining on other data replaces that file.
        path = Path(str(config.out_dir), "cache", f"tokenizer-{tokenizer.fingerprint[:16]}.json")
        with atomic_write(path) as file:
            file.write(tokenizer.json.encode())
        for trial in sharing:
            shape = {**trial.config.shape, **({"vocab_size": tokenizer.vocab_size} if size else {})}
            given = trial.config.given | {"tokenizer_path"}
            trial.config = replace(trial.config, tokenizer_path=str(path), shape=shape, given=given)
