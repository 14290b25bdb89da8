"""The CUDA paths with no GPU. A pretend card changes torch for good, so each has a pytest of its own."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT, linux_only

pytestmark = [
    linux_only,
    pytest.mark.skipif(bool(torch.version.cuda), reason="needs a CPU build of torch"),
    pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler"),
]


def passed_on(card, *files, **variables):
    line = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "tests.pretend_gpu.card", *files]
    env = {**os.environ, "PRETEND_GPU": card, **variables}
    done = subprocess.run(line, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    return int(re.findall(r"(\d+) passed", done.stdout)[-1])


CHECKS = ["tests/test_gpu.py", "tests/pretend_gpu/checks.py"]


def test_everything_on_a_3090():
    assert passed_on("3090", *CHECKS) >= 30


@pytest.mark.parametrize("card", ["T4", "bare-3090"])
def test_every_stage_and_decoding_on_lesser_set_ups(card):
    assert passed_on(card, *CHECKS, "-k", "every_stage or a_step_waits or generation or one_replay") == 9


@pytest.mark.skipif(not os.environ.get("TRITON_PATH"), reason="set TRITON_PATH to a folder with triton 3.7")
def test_the_step_compiles_for_a_3090():
    assert passed_on("3090", "tests/pretend_gpu/compile_checks.py", PYTHONPATH=os.environ["TRITON_PATH"]) == 2
