"""What many tests need: the shared data, and a way to run a command as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.forked import run_forked

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits, signals or /proc")


def reference_file(name):
    """A file of third-party reference material. It is not in the repository, so the test may skip."""
    path = Path(os.environ.get("POCKETMIND_REFERENCE", ROOT.parent / "shared")) / name
    if not path.exists():
        pytest.skip(f"reference material {name} is not in POCKETMIND_REFERENCE")
    return path


def command(script, *flags):
    return [sys.executable, str(ROOT / script), *map(str, flags)]


def run(script, *flags, expect=0, env=None, timeout=600, fresh=False, **options):
    """Run an entry script in a process of its own, and check its exit code. A `fresh` one is never forked."""
    line, variables = command(script, *flags), {**os.environ, **(env or {})}
    fresh = fresh or any(not name.startswith("POCKETMIND_") for name in env or ())  # Python's or torch's
    if fresh or options.keys() - {"cwd"} or sys.platform != "linux" or "benchmark" in str(script):
        done = subprocess.run(
            line, capture_output=True, encoding="utf-8", env=variables, timeout=timeout, **options
        )
    else:
        done = run_forked(line, options.get("cwd"), variables, timeout)
    assert done.returncode == expect, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert "Traceback" not in done.stderr, done.stderr
    return done


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
