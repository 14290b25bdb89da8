"""Whether a run's code is still the one that it began with, and the usual mistakes in a user's objective."""

import ast
import hashlib
import inspect
import textwrap
from contextlib import suppress
from pathlib import Path

import torch

import pocketmind
from pocketmind.dataset.batches import collate_fn
from pocketmind.errors import InputError
from pocketmind.storage import checksum
from pocketmind.trainer.cli.command import ROOT
from pocketmind.trainer.config import TrainConfig
from pocketmind.trainer.run.state import Run
from pocketmind.trainer.stage import Stage

_OURS = [
    *Path(pocketmind.__file__).parent.glob("*.py"),
    *(
        file
        for pattern in ("model/**/*.py", "dataset/*.py", "dataset/*/*.py", "trainer/**/*.py")
        for file in ROOT.glob(pattern)
    ),
]
# Read on import, so that this is the code that runs, even if a file is edited a minute later.
_OUR_HASH = hashlib.sha256(b"\0".join(file.read_bytes() for file in sorted(_OURS))).digest()


def code_hash(stage: Stage, config: TrainConfig) -> str:
    """Of ours, the user's reward and tools, and the files or notebook cells of the stage's own functions.

    While it is the same, --restart could only repeat the run.
    """
    parts = [Path(name).read_bytes() for name in (*config.reward, *config.tools) if name.endswith(".py")]
    for function in (stage.objective, stage.source, stage.encoder.render):
        with suppress(TypeError, OSError):
            parts.append("".join(inspect.findsource(getattr(function, "func", function))[0]).encode())
    return hashlib.sha256(b"\0".join([_OUR_HASH, *parts])).hexdigest()


def objective_hash(stage: Stage) -> str:
    """Of its own function alone, comments aside. Ours are not compared, since a release may reword them."""
    try:
        source = textwrap.dedent(inspect.getsource(getattr(stage.objective, "func", stage.objective)))
        return checksum(ast.unparse(ast.parse(source))) if stage.has_own_objective else "ours"
    except (TypeError, OSError, SyntaxError):
        return "unknown"


def check_objective(run: Run) -> None:
    """A sum doubles when its sample is given twice. A mean does not, and the loop would divide it again."""
    sample = run.files.samples(1)[0]
    losses = []
    for samples in ([sample], [sample, sample]):
        with torch.no_grad():
            result = run.objective(run.model.eval(), collate_fn(samples, 2**30)[0].to(run.device), run.config)
        match result:
            case (torch.Tensor(ndim=0) as loss, dict(metrics)) if all(map(torch.is_tensor, metrics.values())):
                losses.append(float(loss))
            case _:
                raise InputError("An objective must return (loss, {name: metric}), all summed tensors.")
    if abs(losses[1] - losses[0]) < 0.01 * abs(losses[0]):
        raise InputError(
            "This objective returns a mean. Return the sum: the loop divides once, for the step."
        )
