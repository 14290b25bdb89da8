"""Imports go one way: eval_model.py and scripts -> trainer -> dataset -> model, and form no circle."""

import ast
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

LAYERS = ("model", "dataset", "trainer", "scripts", "eval_model", "tests")  # each may import those before it


def wrong_imports(root: Path) -> Iterator[str]:
    """A line for each import that breaks the rule, those inside functions included."""
    sources = [file for layer in LAYERS[:4] for file in sorted((root / layer).rglob("*.py"))]
    imported_by: dict[str, set[str]] = {}
    for file in [*sources, *root.glob("eval_model.py")]:
        parts = file.relative_to(root).with_suffix("").parts
        layer, name = parts[0], ".".join(parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(file.read_bytes(), file)):
            if isinstance(node, ast.Import):
                modules = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                modules = [] if node.level else [node.module or ""]
            else:
                continue
            for target in _modules_named(node, parts):
                imported_by.setdefault(target, set()).add(name)
            where = f"{file.relative_to(root).as_posix()}:{node.lineno}"
            if isinstance(node, ast.ImportFrom) and node.level >= len(parts):
                yield f"{where}: a relative import must stay inside {layer}"
            for target in (module.split(".")[0] for module in modules):
                if target == "pocketmind" or target in LAYERS[LAYERS.index(layer) + 1 :]:
                    yield f"{where}: {layer} must not import {target}"
                elif target == layer == "model":  # installed, it is pocketmind.model
                    yield f"{where}: inside model, imports must be relative"
    try:
        TopologicalSorter({name: users - {name} for name, users in imported_by.items()}).prepare()
    except CycleError as error:
        yield f"a circle of imports: {' -> '.join(error.args[1])}"


def _modules_named(node: ast.Import | ast.ImportFrom, importer: tuple[str, ...]) -> list[str]:
    """Each full name that may be a module: in `from a import b`, both a and a.b."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    package = importer[: -node.level] if node.level else ()
    base = ".".join(filter(None, [*package, node.module]))
    return [base] * bool(node.module) + [f"{base}.{alias.name}" for alias in node.names]
