"""Imports go one way, scripts -> trainer -> dataset -> model, with no circle of files or subfolders."""

import ast
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

FOLDERS = ("model", "dataset", "trainer", "scripts")  # each may import those before it


def wrong_imports(root: Path) -> Iterator[str]:
    """A line for each import that breaks a rule, those inside functions included."""
    files: dict[str, set[str]] = {}  # each -> those that it imports
    subfolders: dict[str, set[str]] = {}
    for index, folder in enumerate(FOLDERS):
        for file in sorted((root / folder).rglob("*.py")):
            parts = file.relative_to(root).with_suffix("").parts
            name = ".".join(parts).removesuffix(".__init__")
            for line, module in _imports(file):
                where = f"{file.relative_to(root).as_posix()}:{line}"
                if module.startswith(".") and parts[:-1] == (
                    "model",
                ):  # so that its files can be copied away
                    module = f"pocketmind.model{module}"
                top, *target = module.split(".")
                if top in ("", "tests", *FOLDERS):  # under a second name, a module would be loaded twice
                    yield f"{where}: import the project's modules by their full names, from pocketmind"
                elif top == "pocketmind" and target:
                    if target[0] in FOLDERS[index + 1 :]:
                        yield f"{where}: {folder} must not import {target[0]}"
                    is_file = root.joinpath(*target).with_suffix(".py").exists()  # or else a name in one
                    files.setdefault(name, set()).add(".".join(target if is_file else target[:-1]))
                    if len(parts) > 2 and len(target) > 2 and root.joinpath(*target[:2]).is_dir():
                        subfolders.setdefault("/".join(parts[:2]), set()).add("/".join(target[:2]))
    for graph in (files, subfolders):
        try:
            TopologicalSorter({name: imported - {name} for name, imported in graph.items()}).prepare()
        except CycleError as error:
            yield f"a circle of imports: {' -> '.join(reversed(error.args[1]))}"


def _imports(file: Path) -> Iterator[tuple[int, str]]:
    """Each import's line and full name: a.b for `from a import b`. A relative one starts with a dot."""
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{'.' * node.level}{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((node.lineno, prefix + alias.name) for alias in node.names)
