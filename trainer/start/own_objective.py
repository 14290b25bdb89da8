"""A user's own objective: the usual mistakes in one, and whether a run began with the same."""

import ast
import inspect
import textwrap

import torch

from pocketmind.dataset.batches import collate_fn
from pocketmind.errors import InputError
from pocketmind.storage import checksum
from pocketmind.trainer.run.state import Run
from pocketmind.trainer.stage import Stage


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
