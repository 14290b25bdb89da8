"""Several processes on gloo, under torchrun or started by hand, against one process."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.helpers import ROOT, read_jsonl

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses gloo on loopback, and signals")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ENV = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
HALF_BATCH = ["--batch_size", 4]

# Runs several commands in one process, so that the test pays once for importing torch.
WORKER = """
import json, os, sys, torch
from tests.trainer.interference import after_decoder, run_stage
from pocketmind.trainer.cli.command import run_command

def trouble(hidden, calls=[]):
    calls.append(1)
    if os.environ["RANK"] == "1" and len(calls) == 2 and os.environ["TROUBLE"]:
        os._exit(9) if os.environ["TROUBLE"] == "death" else torch.empty(2**60, dtype=torch.uint8)

def main():
    for stage, port, flags in json.loads(sys.argv[1]):
        os.environ["MASTER_PORT"] = str(port)
        assert run_stage(stage, flags) == 0

with after_decoder(trouble):
    run_command(main)
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def together(commands_and_envs, **options):
    """Run commands side by side. Returns their exit codes, and all that they said."""
    with ExitStack() as stack:
        started = []
        for line, env in commands_and_envs:
            process = subprocess.Popen(line, env={**ENV, **env}, stderr=subprocess.PIPE, text=True, **options)
            stack.callback(process.kill)
            started.append(process)
        said = "".join(process.communicate(timeout=400)[1] for process in started)
        return [process.returncode for process in started], said


def two_workers(jobs, trouble=""):
    line = [sys.executable, "-c", WORKER, json.dumps([(stage, free_port(), flags) for stage, flags in jobs])]
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "TROUBLE": trouble}
    return together([(line, {**env, "RANK": str(rank)}) for rank in (0, 1)], cwd=ROOT)


def curve(out_dir):
    lines = read_jsonl(next(out_dir.glob("run_*/metrics.jsonl")))
    return [line.get("loss", line.get("val_loss")) for line in lines]


def report_of(out_dir):
    return re.sub(r"<.*?>", "", next(out_dir.glob("run_*/report.html")).read_text(encoding="utf-8"))


def test_every_stage_under_ddp_and_fsdp_follows_one_process(stage_flags, train, tmp_path):
    moe = ["--use_moe", "--balance_weight", 0, "--optimizer", "muon"]
    cases = [(stage, []) for stage in ("sft", "lora", "dpo", "distill")]
    cases += [
        (
            "pretrain",
            ["--recipe", "fast", "--use_checkpoint", "--max_batch_size", 3, "--architecture", "plus"],
        ),
        ("pretrain", moe),
    ]
    jobs = {
        f"{index}-{engine}": (
            stage,
            stage_flags(stage, tmp_path / f"{index}-{engine}", *flags, *HALF_BATCH, "--use_fsdp", engine),
        )
        for index, (stage, flags) in enumerate(cases)
        for engine in (0, 1)
    }
    codes, said = two_workers(jobs.values())
    assert codes == [0, 0], said
    assert said.count("Tokenizing") == len(jobs)  # each cache was built once
    for index, (stage, flags) in enumerate(cases):
        train(stage, str(index), *flags)
        for engine in (0, 1):
            assert curve(tmp_path / f"{index}-{engine}") == pytest.approx(
                curve(tmp_path / str(index)), abs=1e-4
            )
            assert "Finished at step 6 of 6" in report_of(tmp_path / f"{index}-{engine}")


def test_a_rank_with_no_samples_or_idle_experts_and_one_out_of_memory(stage_flags, train, tmp_path):
    # 59 samples in steps of 58: step 2 has a single sample, and two positions reach at most four experts.
    flags = [
        "--use_moe",
        "--balance_weight",
        0,
        "--max_seq_len",
        2,
        "--overlong",
        "truncate",
        "--max_steps",
        3,
    ]
    jobs = [
        (
            "pretrain",
            stage_flags("pretrain", tmp_path / str(fsdp), *flags, "--batch_size", 29, "--use_fsdp", fsdp),
        )
        for fsdp in (0, 1)
    ]
    codes, said = two_workers(jobs, trouble="memory")
    assert codes == [0, 0] and "Out of memory at step 3" in said, said
    train("pretrain", "one", *flags, "--batch_size", 58)
    for fsdp in "01":
        assert curve(tmp_path / fsdp) == pytest.approx(curve(tmp_path / "one"), abs=1e-4)


@pytest.mark.parametrize(("trouble", "fsdp", "expected"), [("death", 0, [1, 9]), ("memory", 1, [1, 1])])
def test_a_lost_rank_leaves_no_other_hanging(stage_flags, tmp_path, trouble, fsdp, expected):
    codes, said = two_workers([("pretrain", stage_flags("pretrain", tmp_path, "--use_fsdp", fsdp))], trouble)
    assert codes == expected and "Another process" in said and "Traceback" not in said, said


def test_two_nodes_with_no_shared_folder(stage_flags, train, tmp_path):
    launch = [
        *TORCHRUN,
        "--nnodes=2",
        "--nproc_per_node=1",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    nodes = [
        [
            *launch,
            f"--node_rank={n}",
            "trainer/train_full_sft.py",
            *stage_flags("sft", tmp_path / f"node{n}", *HALF_BATCH),
        ]
        for n in (0, 1)
    ]
    codes, said = together([(line, {}) for line in nodes], cwd=ROOT)
    assert codes == [0, 0], said
    train("sft", "one")
    assert curve(tmp_path / "node0") == pytest.approx(curve(tmp_path / "one"), abs=1e-4)


def test_sigterm_under_torchrun_saves_and_one_process_resumes(stage_flags, train, tmp_path):
    long = ["--max_steps", 60, "--optimizer", "muon"]
    flags = stage_flags("pretrain", tmp_path / "a", *long, *HALF_BATCH, "--use_fsdp")

    def torchrun(processes):
        return [
            *TORCHRUN,
            f"--nproc_per_node={processes}",
            "--master_addr=127.0.0.1",
            f"--master_port={free_port()}",
        ]

    line = [*torchrun(2), "trainer/train_pretrain.py", *flags]
    with subprocess.Popen(line, cwd=ROOT, env=ENV, stderr=subprocess.PIPE, text=True) as launcher:
        assert any(line.startswith("step 2/") for line in launcher.stderr)
        launcher.send_signal(signal.SIGTERM)
        (step,) = re.findall(r"Stopping at step (\d+)", launcher.stderr.read())
    assert f"Stopped at step {step} of 60" in report_of(tmp_path / "a")
    codes, said = together([([*torchrun(1), "train_pretrain.py", *flags], {})], cwd=ROOT / "trainer")
    assert codes == [0] and "Resuming" in said and "of 8 samples" in said, said
    train("pretrain", "one", *long)
    assert curve(tmp_path / "a") == pytest.approx(curve(tmp_path / "one"), abs=1e-4)
