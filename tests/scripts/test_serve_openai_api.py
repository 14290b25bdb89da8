"""The server as a command."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys

import httpx
import openai
import pytest

from pocketmind.errors import InputError
from pocketmind.scripts.benchmarks.serving import endure, running_server
from pocketmind.scripts.serve_openai_api import parse_flags
from pocketmind.scripts.server.listener import exposure_warning, host_names
from tests.dataset.corpora import chat
from tests.helpers import command, run
from tests.scripts.parrot import GREETING, parrot

SCRIPT = "scripts/serve_openai_api.py"


@pytest.fixture(scope="module")
def out_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("模型 out")
    parrot().save(folder / "full_sft_64.pth")
    return folder


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_minimind_flags_a_key_and_ctrl_c_in_mid_reply(out_dir):
    flags = ["--out_dir", out_dir, "--hidden_size", 64, "--num_hidden_layers", 2, "--use_moe", "False"]
    flags += ["--lora_name", "None", "--load", 0, "--model_mode", 1, "--max_seq_len", 8192, "--port", 0]
    with subprocess.Popen(
        command(SCRIPT, *flags),
        stderr=subprocess.PIPE,
        encoding="utf-8",
        cwd=out_dir,
        env={**os.environ, "POCKETMIND_API_KEY": "secret"},
    ) as server:
        try:
            url = next(
                found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+/v1", line))
            )
            client = openai.OpenAI(base_url=url, api_key="secret", max_retries=0)
            reply = client.chat.completions.create(model="minimind", messages=chat("你好"), temperature=0)
            assert (reply.model, reply.choices[0].message.content) == ("full_sft_64", GREETING)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()

            endless = {"temperature": 0, "n": 32, "stream": True, "extra_body": {"stop_loops": False}}
            stream = client.chat.completions.create(model="minimind", messages=chat("Echo"), **endless)
            server.send_signal(signal.SIGINT)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            assert (server.stderr.read(), server.wait()) == ("", 130)
        finally:
            server.kill()


def test_mixed_requests_leave_it_answering(out_dir):
    with running_server("--out_dir", str(out_dir)) as (pid, port):
        result = endure(pid, port, 300)
    assert (result["wrong_answers"], result["still_answering"]) == (0, True)
    assert min(result[kind] for kind in ("whole", "streamed", "malformed", "disconnected")) > 30
    if sys.platform == "linux":
        assert result["memory_mb_at_100_percent"] < result["memory_mb_at_40_percent"] + 10


def test_the_command_answers_only_to_the_names_it_is_given(out_dir):
    with running_server("--out_dir", str(out_dir), "--allowed_host", "Chat.Example") as (_, port):
        for name, status in (("chat.example", 200), ("other.example", 403)):
            assert httpx.get(f"http://127.0.0.1:{port}/", headers={"Host": name}).status_code == status


def test_the_benchmark_runs_at_the_26m_shape(tmp_path):
    (tmp_path / "tokenizer.json").write_text(parrot().tokenizer.json, encoding="utf-8")
    flags = ["--tokenizer_path", tmp_path, "--device", "cpu", "--reply_tokens", 2, "--requests", 10, "--json"]
    result = json.loads(run("scripts/benchmark.py", "--suite", "serving", *flags).stdout)
    assert [(row["streams"], row["tokens_per_s"] > 0) for row in result["rows"]] == [(1, True), (8, True)]
    assert (result["requests"], result["wrong_answers"]) == (10, 0)


def test_a_port_in_use_and_missing_weights(out_dir, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run(SCRIPT, "--out_dir", out_dir, "--port", taken.getsockname()[1], expect=2)
    assert "--port" in done.stderr
    assert "No weights" in run(SCRIPT, "--out_dir", tmp_path, "--port", 0, expect=2).stderr


def test_it_is_private_by_default_and_warns_when_not():
    args = parse_flags([])
    assert (args.host, args.port) == ("127.0.0.1", 8998)
    for address in ("0.0.0.0", "::", "192.0.2.1"):
        assert "--api_key" in exposure_warning(address, None)
        assert exposure_warning(address, "secret") is None
        assert host_names(address, []) == ["*"]
    assert exposure_warning("127.0.0.1", None) is exposure_warning("::1", None) is None


@pytest.mark.parametrize(
    "flag",
    [
        "--api_key=",
        "--api_key=密钥",
        "--port=70000",
        "--allowed_host=http://chat.example",
        "--allowed_host=chat.example:80",
        "--max_batch_size=0",
        "--max_queue=-1",
        "--max_seq_len=1",
    ],
)
def test_bad_flags(flag):
    with pytest.raises(InputError, match="must be"):
        parse_flags([flag])


def test_after_the_quick_start_the_error_names_a_command_that_works(tmp_path):
    (tmp_path / "out/quickstart").mkdir(parents=True)
    parrot().save(tmp_path / "out/quickstart/full_sft_64.pth")
    here = {"cwd": tmp_path, "env": {"POCKETMIND_INSTALLED": "1"}, "expect": 2}
    assert run(SCRIPT, **here).stderr.rstrip().endswith("serve_openai_api.py --out_dir out/quickstart")
    said = run("eval_model.py", "--prompt", "你好", "--top_k", 1, **here).stderr
    _, *again = shlex.split(said.splitlines()[-1])
    assert run(*again, cwd=tmp_path).stdout == GREETING + "\n"
