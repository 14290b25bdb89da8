"""GGUF files, as unpatched llama.cpp and Ollama run them."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F

from pocketmind.dataset.bpe import _learn_merges
from pocketmind.model import InputError, LMConfig, Transformer
from pocketmind.model.chat import MINIMIND2, MINIMIND3, encode_chat, parse_messages
from pocketmind.model.formats.llama_cpp import _QWEN_PATTERN
from pocketmind.model.store.weights import Weights
from pocketmind.model.tokenizer import Tokenizer
from tests.dataset.corpora import TEXTS, assistant, small_tokenizer, user
from tests.helpers import read_jsonl, reference_file
from tests.model.formats.conversations import AWKWARD, CONVERSATIONS
from tests.model.formats.models import SHAPES, export, greedy, logits_of, prompt_ids, random_weights, smollm2
from tests.scripts.parrot import parrot

ANSWERS = {"你好": "你好！我是一个小模型。", "Who are you?": "A small model, 2 layers deep."}
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    found = shutil.which(name, path=os.environ.get("LLAMA_CPP_BIN")) or shutil.which(name)
    return found or pytest.skip(f"{name} is not installed: put llama.cpp on PATH, or set LLAMA_CPP_BIN")


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, ready, env=None):
    """Start a server of our own, and yield a function that posts to it."""

    def post(route, **body):
        data = json.dumps(body).encode() if body else None
        with LOCAL.open(f"http://127.0.0.1:{port}{route}", data, timeout=120) as response:
            return json.load(response)

    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(1200):
                assert server.poll() is None, f"{command} ended"
                try:
                    post(ready)
                    break
                except OSError:
                    time.sleep(0.05)
            yield post
        finally:
            server.terminate()


def llama_server(file):
    port = free_port()
    flags = ["-m", str(file), "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-np", "1", "--jinja"]
    return serving([program("llama-server"), *flags], port, "/health")


@pytest.fixture(scope="module", params=[MINIMIND2, MINIMIND3], ids=["plain", "think_block"])
def talker(request):
    """A model that has learnt two answers by heart, and to stop after them."""
    tokenizer = _learn_merges([*TEXTS, *ANSWERS.values()] * 2, vocab_size=400, min_frequency=2)
    torch.manual_seed(0)
    model = Transformer(LMConfig(tokenizer.vocab_size, 64, n_layers=2, n_heads=2, kv_heads=1))
    chats = [parse_messages([user(question), assistant(answer)]) for question, answer in ANSWERS.items()]
    rows = [torch.tensor(encode_chat(tokenizer, request.param, chat)[0]) for chat in chats]
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    for _ in range(120):
        sum(F.cross_entropy(model(row[None, :-1])[0], row[1:]) for row in rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    return Weights(dict(model.state_dict()), model.config, tokenizer, request.param, is_chat=True)


@pytest.mark.parametrize("quantize", ["f16", "q8_0"])
def test_llama_cpp_gives_our_reply_and_stops(tmp_path, talker, quantize):
    # llama.cpp turns thinking on by itself, and only a model that can think may follow it.
    off = {"chat_template_kwargs": {"enable_thinking": False}} if talker.chat_format.think_block else {}
    with llama_server(export(talker, tmp_path, "gguf", "--quantize", quantize)) as post:
        for question, answer in ANSWERS.items():
            prompt = prompt_ids(talker, [user(question)])
            ours = greedy(talker, prompt, 64)
            assert (ours.text, ours.finish_reason) == (answer, "end")
            raw = post("/completion", prompt=prompt, temperature=0, n_predict=64, return_tokens=True)
            assert (raw["tokens"], raw["stop_type"]) == (ours.tokens, "eos")
            chat = post(
                "/v1/chat/completions", messages=[user(question)], temperature=0, max_tokens=64, **off
            )
            assert chat["usage"]["prompt_tokens"] == len(prompt)
            assert chat["choices"][0]["message"]["content"] == answer
            assert chat["choices"][0]["finish_reason"] == "stop"
        for messages, tools in CONVERSATIONS[:-1]:  # the last has calls that are not in OpenAI's shape
            rendered = post("/apply-template", messages=messages, tools=tools or [], **off)["prompt"]
            assert rendered == talker.tokenizer.decode(prompt_ids(talker, messages, tools))


@pytest.fixture
def ollama(tmp_path):
    """Import weights into a private Ollama, and get a way to ask them."""
    binary = shutil.which("ollama", path=os.environ.get("OLLAMA_BIN", ""))
    if not binary:
        pytest.skip("set OLLAMA_BIN to the folder that holds ollama")
    port, folders = free_port(), (tmp_path / str(number) for number in range(9))
    private = {"HOME": str(tmp_path), "OLLAMA_MODELS": str(tmp_path / "models"), "OLLAMA_NO_CLOUD": "1"}
    env = {**os.environ, **private, "OLLAMA_HOST": f"127.0.0.1:{port}"}
    with serving([binary, "serve"], port, "/api/version", env) as post:

        def load(weights, **options):
            export(weights, folder := next(folders), "gguf", output="我的 model.gguf")
            output_of(binary, "create", "ours", "-f", folder / "Modelfile", env=env)
            return partial(
                post, model="ours", stream=False, options={"temperature": 0, "num_thread": 1, **options}
            )

        yield load


def test_ollama_renders_our_prompt_and_gives_our_reply(ollama, talker):
    post = ollama(talker)
    for question, answer in ANSWERS.items():
        reply = post("/api/chat", messages=[user(question)], think=False)
        assert (reply["message"]["content"], reply["done_reason"]) == (answer, "stop")
        assert reply["prompt_eval_count"] == len(prompt_ids(talker, [user(question)]))
    awkward = replace(talker, chat_format=replace(AWKWARD, think_block=talker.chat_format.think_block))
    post = ollama(awkward)
    for messages, _ in CONVERSATIONS[:2]:
        shown = post("/api/chat", messages=messages, think=False, _debug_render_only=True)["_debug_info"]
        assert shown["rendered_template"] == talker.tokenizer.decode(prompt_ids(awkward, messages))


def test_ollama_thinks(ollama):
    post = ollama(replace(parrot(), origin={"thinks": True}))
    message = post("/api/chat", messages=[user("Why?")], think=True)["message"]
    assert (message["thinking"].strip(), message["content"]) == ("Let me see.", "Because.")


@pytest.mark.parametrize(
    "name", [name for name, shape in SHAPES.items() if {"qk_norm", "use_moe"} & {*shape}]
)
def test_ollama_runs_qk_norm_and_moe(ollama, capsys, name):
    weights = random_weights(**SHAPES[name])
    tokenizer = weights.tokenizer

    def next_log_probs(text):
        return logits_of(weights, torch.tensor([tokenizer.encode(text)]))[0, -1].log_softmax(-1)

    # Ollama holds back a marker or part of a character, and its log-probability with it.
    texts = ("She said", "He said", "They went", "It was", "We had", "So she", "She was", "He went")
    text = next(t for t in texts if tokenizer.decode([int(next_log_probs(t).argmax())]).strip().isalnum())
    reply = ollama(weights, num_predict=1)("/api/generate", prompt=text, raw=True, logprobs=True)
    assert reply["logprobs"][0]["logprob"] == pytest.approx(next_log_probs(text).max().item(), abs=0.03)
    assert ("splits text by Qwen's rule" in capsys.readouterr().err) == weights.config.qk_norm


@pytest.mark.parametrize(("name", "quantize"), [*((name, "f16") for name in SHAPES), ("moe", "q8_0")])
def test_llama_cpp_gives_our_logits(tmp_path, name, quantize):
    weights = random_weights(**SHAPES[name])
    text = "A small model can learn to talk, given time."
    file = export(weights, tmp_path, "gguf", "--quantize", quantize)
    flags = ["-p", text, "-t", 1, "--save-logits", "--logits-output-dir", tmp_path]
    output_of(program("llama-debug"), "-m", file, *flags)
    theirs = np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)
    ours = logits_of(weights, torch.tensor([weights.tokenizer.encode(text)]))[0, -1].numpy()
    # These logits spread over about ±4, and one misplaced tensor moves them by more than 1.
    assert np.abs(theirs - ours).max() < {"f16": 0.03, "q8_0": 0.3}[quantize]


def real_lines():
    documents = [record["text"] for record in read_jsonl(reference_file("data/pretrain_val.jsonl"))]
    chats = read_jsonl(reference_file("data/sft_val.jsonl"))
    turns = [turn["content"] for chat in chats for turn in chat["conversations"]]
    lines = [line for text in documents + turns for line in text.splitlines(keepends=True) if line.strip()]
    english, chinese = ([line for line in lines if line.isascii() == wanted] for wanted in (True, False))
    return [line for group in (english, chinese) for line in group[:: len(group) // 500][:500]]


def with_qwens_split(tokenizer):
    backend, split = tokenizers.Tokenizer.from_str(tokenizer.json), tokenizers.pre_tokenizers
    steps = [
        split.Split(tokenizers.Regex(_QWEN_PATTERN), "isolated"),
        split.ByteLevel(False, use_regex=False),
    ]
    backend.pre_tokenizer, backend.normalizer = split.Sequence(steps), tokenizers.normalizers.NFC()
    return Tokenizer(backend.to_str())


@pytest.mark.parametrize("source", ["trained here", "minimind2", "minimind3", "smollm2", "qwen's split"])
def test_llama_cpp_gives_our_ids_on_1000_real_lines(tmp_path, source):
    lines = real_lines()
    assert len(lines) == 1000
    if source.startswith("minimind"):
        tokenizer = Tokenizer.load(reference_file(f"minimind/{source}"))
    elif source == "smollm2":
        tokenizer = Tokenizer.load(smollm2())
    else:
        tokenizer = _learn_merges(lines, vocab_size=6400, min_frequency=2)
        tokenizer = tokenizer if source == "trained here" else with_qwens_split(tokenizer)
    lines += ["<think>\n\n</think> it's WE'LL  12345 \t\r\n\n  x", "😀👩‍👩‍👧 ｆｕｌｌ\u3000width\u00a0 ", " "]
    file = export(random_weights(tokenizer, vocab_size=tokenizer.vocab_size + 5), tmp_path, "gguf")
    (tmp_path / "lines.txt").write_bytes("".join(line + tokenizer.end_token for line in lines).encode())
    flags = ["-f", tmp_path / "lines.txt", "--ids", "--log-disable", "--no-escape"]
    theirs = json.loads(output_of(program("llama-tokenize"), "-m", file, *flags))
    assert theirs == [i for ids in tokenizer.encode_batch(lines) for i in [*ids, tokenizer.end_id]]


def test_q8_0_leaves_rows_that_it_cannot_divide_in_f16(tmp_path):
    file = export(random_weights(ffn_dim=80), tmp_path, "gguf", "--quantize", "Q8_0")
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert [kinds[f"blk.0.ffn_{name}.weight"] for name in ("norm", "up", "down")] == ["F32", "Q8_0", "F16"]


def test_a_base_model_gets_no_chat_template(tmp_path):
    file = export(replace(random_weights(), is_chat=False), tmp_path, "gguf")
    assert "tokenizer.chat_template" not in gguf.GGUFReader(file).fields
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.add_bos_token"].contents() is True
    assert 'TEMPLATE """{{ .Prompt }}"""' in (tmp_path / "Modelfile").read_text("utf-8")


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": {"type": "Lowercase"}},
        {"pre_tokenizer": {"type": "Whitespace"}},
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}},
    ],
)
def test_a_tokenizer_that_llama_cpp_would_misread_is_refused(tmp_path, change):
    tokenizer = Tokenizer(json.dumps({**json.loads(small_tokenizer().json), **change}))
    with pytest.raises(InputError, match="other ids"):
        export(random_weights(tokenizer), tmp_path, "gguf")
