"""Imports go one way: eval_model.py and scripts -> trainer -> dataset -> model."""

import ast
from collections.abc import Iterator
from pathlib import Path

LAYERS = ("model", "dataset", "trainer", "scripts", "eval_model", "tests")  # each may import those before it


def wrong_imports(root: Path) -> Iterator[str]:
    """A line for each import that breaks the rule, those inside functions included."""
    sources = [file for layer in LAYERS[:4] for file in sorted((root / layer).rglob("*.py"))]
    for file in [*sources, *root.glob("eval_model.py")]:
        parts = file.relative_to(root).with_suffix("").parts
        layer = parts[0]
        for node in ast.walk(ast.parse(file.read_bytes(), file)):
            if isinstance(node, ast.Import):
                modules = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                modules = [] if node.level else [node.module or ""]
            else:
                continue
            where = f"{file.relative_to(root).as_posix()}:{node.lineno}"
            if isinstance(node, ast.ImportFrom) and node.level >= len(parts):
                yield f"{where}: a relative import must stay inside {layer}"
            for target in (module.split(".")[0] for module in modules):
                if target == "pocketmind" or target in LAYERS[LAYERS.index(layer) + 1 :]:
                    yield f"{where}: {layer} must not import {target}"
                elif target == layer == "model":  # installed, it is pocketmind.model
                    yield f"{where}: inside model, imports must be relative"
