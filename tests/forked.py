"""A script in a process of its own, forked from one that has imported torch and nothing of ours.

That import is half of a short command's time, and the tests run hundreds.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path


def start_server():
    """A process has only one. The benchmark's would preload libraries that read variables on import."""
    forkserver.set_forkserver_preload(["torch", "torch._dynamo"])
    forkserver.ensure_running()


def run_forked(line, cwd, variables, timeout):
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = context.Process(target=_main, args=(line[1:], cwd or Path.cwd(), variables, outputs))
        process.start()
        process.join(timeout)
        process.kill()
        process.join()
        return subprocess.CompletedProcess(line, process.exitcode, *(o.read_text("utf-8") for o in outputs))


def _main(argv, cwd, variables, outputs):
    import torch

    gc.freeze()
    torch.seed()
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    root = str(Path(__file__).resolve().parents[1])  # a script must find the package by itself
    sys.argv, sys.path = argv, [str(Path(argv[0]).parent), *(p for p in sys.path if p not in ("", root))]
    try:
        runpy.run_path(argv[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()
