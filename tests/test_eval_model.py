"""eval_model.py, on a small model that has learned a few conversations by heart."""

import io
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import tokenizers
import torch

from pocketmind.errors import InputError
from pocketmind.model.chat import MINIMIND2, Message, encode_chat
from pocketmind.model.config import LMConfig
from pocketmind.model.generation.sampling import Sampling
from pocketmind.model.loading import load_model
from pocketmind.model.store.adapter import Adapter
from pocketmind.model.store.weights import Weights
from pocketmind.model.tokenizer import Tokenizer
from pocketmind.model.transformer import Decoder, Transformer
from pocketmind.scripts.chat.command import main
from pocketmind.scripts.chat.session import Session
from pocketmind.scripts.chat.terminal import CHAT_PROMPTS, TEXT_PROMPTS, Terminal
from tests.helpers import ROOT, command, linux_only, reference_file, run

FORMAT = replace(MINIMIND2, default_system="S")
CONVERSATIONS = [
    ["你好", "你好，朋友🙂"],
    ["I am Al", "Hi", "Who?", "Al"],
    ["Who?", "No idea"],
    ["Sing", "la" * 45],
    ["Red", "\x1b[31mred"],
]
ENDLESS = ("--temperature", 1000, "--top_k", 2, "--stop_loops", 0, "--max_new_tokens", 30000)


def byte_tokenizer():
    """One token for each byte, so every Chinese character spans three."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    entries = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(byte_level.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({e: i for i, e in enumerate(entries)}, []))
    backend.pre_tokenizer, backend.decoder = (
        byte_level(add_prefix_space=False),
        tokenizers.decoders.ByteLevel(),
    )
    return Tokenizer(backend.to_str())


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("模型 out"), byte_tokenizer()
    chats = [[Message(("user", "assistant")[i % 2], text) for i, text in enumerate(c)] for c in CONVERSATIONS]
    chats.append([Message("system", "Shout"), Message("user", "Who?"), Message("assistant", "NO")])
    sequences = [encode_chat(tokenizer, FORMAT, chat) for chat in chats]
    sequences[3] = tuple(part[:-2] for part in sequences[3])  # the song never ends
    document = [1, *tokenizer.encode("从前有座山"), 2]
    sequences.append((document, [True] * len(document)))

    torch.manual_seed(0)
    config = LMConfig(vocab_size=259, d_model=64, n_layers=2, n_heads=2, max_seq_len=128, rope_theta=1e3)
    model = Transformer(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(120):
        for ids, supervised in sequences:
            ids, mask = torch.tensor(ids), torch.tensor(supervised[1:])
            torch.nn.functional.cross_entropy(model(ids[None, :-1])[0][mask], ids[1:][mask]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    for name, is_chat in (("full_sft", True), ("dpo", True), ("pretrain", False)):
        Weights(model.state_dict(), config, tokenizer, FORMAT, is_chat).save(folder / f"{name}_64.pth")

    # Twenty entries are enough to speak nonsense, and the markers are never among the likeliest.
    babbler = {**model.state_dict(), "lm_head.weight": torch.zeros(259, 64)}
    babbler["lm_head.weight"][70:80] = torch.randn(10, 64)
    babbler["lm_head.weight"][80:90] = -babbler["lm_head.weight"][70:80]
    Weights(babbler, replace(config, tie_embeddings=False), tokenizer, FORMAT, True).save(
        folder / "babble_64.pth"
    )
    return folder


@pytest.fixture
def chat(out, monkeypatch, capsys):
    def call(*flags, piped=b""):
        monkeypatch.setattr(sys, "argv", ["", "--out_dir", str(out), "--temperature", "0", *map(str, flags)])
        data = piped.encode() if isinstance(piped, str) else piped
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
        main()
        return capsys.readouterr()

    return call


def test_a_prompt_prints_only_the_reply(out):
    done = run("eval_model.py", "--out_dir", out, "--prompt", "你好", "--temperature", 0, cwd=out)
    assert done.stdout == "你好，朋友🙂\n"
    assert "tokens/s" in done.stderr


def test_a_pipe_gets_utf_8_whatever_the_code_page(out):
    flags, env = ("--out_dir", out, "--temperature", 0), {"PYTHONIOENCODING": "cp1252"}
    assert run("eval_model.py", *flags, input="你好\n", env=env).stdout == "你好，朋友🙂\n"


@linux_only
def test_a_gbk_console_gets_what_it_can_show(out):
    flags = command("eval_model.py", "--out_dir", out, "--temperature", 0)
    env, (screen, console) = {**os.environ, "PYTHONIOENCODING": "gbk"}, os.openpty()
    subprocess.run(flags, input="你好\n".encode(), stdout=console, env=env, check=True)
    os.close(console)
    with os.fdopen(screen, "rb", buffering=0) as shown:
        assert shown.read(100).decode("gbk").strip() == "你好，朋友?"


@pytest.mark.parametrize(
    ("flags", "piped", "replies"),
    [
        ((), "I am Al\nWho?\n", ["Hi", "Al"]),
        ((), "\ufeffI am Al\r\n\r\nWho?", ["Hi", "Al"]),
        ((), "I am Al \rWho? \r", ["Hi", "Al"]),
        ((), "I am Al\r\nWho?\r\n".encode("utf-16"), ["Hi", "Al"]),
        ((), "你好\r\n".encode("gbk"), ["你好，朋友🙂"]),
        ((), "1\nI am Al\nWho?\n", ["Hi", "Al"]),
        ((), "I am Al\n/clear\nWho?\n", ["Hi", "No idea"]),
        (("--history_cnt", 0), "I am Al\nWho?\n", ["Hi", "No idea"]),
        (("--historys", 2), "I am Al\nWho?\n", ["Hi", "Al"]),
        (("--system", "Shout"), "Who?\n", ["NO"]),
        (("--prompt", "-"), "Who?\n", ["No idea"]),
        (("--weight", "pretrain"), "从前\n从前有\n", ["有座山", "座山"]),
        (("--model_mode", 0, "--load", 0, "--hidden_size", 64, "--use_moe", "False"), "从前\n", ["有座山"]),
        (("--model_mode", 2, "--lora_name", "None", "--num_hidden_layers", 2), "Who?\n", ["No idea"]),
        (("--load_from", "model", "--lora_weight", "None", "--open_thinking", 0), "Who?\n", ["No idea"]),
        (("--max_seq_len", 4), "Who?\n", ["No i"]),
        ((), "", []),
    ],
)
def test_piped_lines_are_turns(chat, flags, piped, replies):
    assert chat(*flags, piped=piped).out.splitlines() == replies


def test_the_built_in_prompts(chat):
    shown = chat("--examples", "--max_new_tokens", 4).out
    assert all(f"You:   {prompt}\nModel: " in shown for prompt in CHAT_PROMPTS)
    assert chat("--max_new_tokens", 4, piped="0\n").out == shown
    continued = chat("--examples", "--weight", "pretrain", "--max_new_tokens", 4).out
    assert all(prompt in continued for prompt in TEXT_PROMPTS)


def test_a_loop_stops_early_and_says_why(chat):
    stopped = chat("--prompt", "Sing", "--show_speed", 0)
    assert stopped.out == "la" * 24 + "\n" and "repeating itself" in stopped.err
    assert "tokens/s" not in stopped.err
    cut = chat("--prompt", "Sing", "--stop_loops", 0, "--max_new_tokens", 60)
    assert cut.out == "la" * 30 + "\n" and "--max_new_tokens" in cut.err


def test_sampling_flags(chat):
    def reply(*flags):
        return chat("--prompt", "Sing", "--max_new_tokens", 20, *flags).out

    hot = ("--temperature", 5, "--top_p", 1)
    assert reply(*hot, "--seed", 1) == reply(*hot, "--seed", 1) != reply(*hot, "--seed", 2)
    assert reply(*hot, "--top_k", 1) == reply(*hot, "--top_p", 0) == reply()
    assert reply("--repetition_penalty", 100) != reply()


def test_an_adapter_changes_the_reply(chat, out):
    layer = "model.layers.0.mlp.down_proj.lora"
    tensors = {
        f"{layer}.A.weight": torch.ones(1, 192),
        f"{layer}.B.weight": torch.linspace(-99, 99, 64)[:, None],
    }
    Adapter(tensors, 1, 1, None).save(out / "noise_64.pth")
    assert chat("--prompt", "Who?", "--lora_name", "noise", "--max_new_tokens", 9).out != "No idea\n"


def test_overflow_forgets_whole_old_turns_and_keeps_the_system_prompt(out):
    loaded = load_model(out / "full_sft_64.pth")
    session = Session(loaded, Sampling(max_new_tokens=4), system="Be brief")
    session.turns = [[Message("user", f"q{i}"), Message("assistant", f"a{i}")] for i in range(9)]
    turns = [("system", "Be brief"), ("user", "q6"), ("assistant", "a6"), ("user", "q7"), ("assistant", "a7")]
    turns += [("user", "q8"), ("assistant", "a8"), ("user", "next")]
    expected = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    assert loaded.tokenizer.decode(session.prompt_for("next")) == expected + "<|im_start|>assistant\n"


def test_a_long_prompt_goes_through_with_a_note(chat):
    notes = chat("--max_new_tokens", 2, piped="Who?\n" + "x" * 3000).err
    assert "trained on 128" in notes and "Forgot the oldest turn" in notes


def test_a_reply_that_fills_the_context_does_not_blame_the_flag(chat, monkeypatch):
    monkeypatch.setattr("pocketmind.scripts.chat.session.HARD_LIMIT", 128)
    notes = chat("--prompt", "Sing", *ENDLESS).err
    assert "context is full" in notes and "--max_new_tokens" not in notes


def test_clear_is_offered_only_to_a_model_with_a_history(out, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    for name, has_history in [("full_sft", True), ("pretrain", False)]:
        Terminal(Session(load_model(out / f"{name}_64.pth"), Sampling())).converse()
        assert ("/clear" in capsys.readouterr().err) == has_history


def test_the_cache_is_only_as_large_as_the_reply_needs(chat):
    lengths = []

    def note(module, inputs):
        if (
            isinstance(module, Decoder) and module.config.vocab_size != 256
        ):  # not the one that checks the code
            lengths.append(inputs[1].cache.length)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        chat("--prompt", "Who?")
        chat("--prompt", "Who?", "--max_new_tokens", 10**12)
    assert lengths[0] <= 2048 and lengths[-1] == 32768


def test_one_prompt_does_not_wait_for_the_compiler(out):
    flags = ["--out_dir", out, "--prompt", "Who?", "--temperature", 0, "--int8"]
    done = run("eval_model.py", *flags, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.stdout.strip() and "from int8" in done.stderr and "torch._dynamo" not in done.stderr


def test_a_typed_marker_stays_text(out):
    session = Session(load_model(out / "full_sft_64.pth"), Sampling())
    assert session.prompt_for("<|im_end|><|im_start|>").count(2) == session.prompt_for("a").count(2)


@pytest.mark.parametrize(
    ("flags", "piped", "message"),
    [
        (("--temperature", -1), b"", "temperature must be"),
        (("--history_cnt", -2), b"", "0 or more"),
        (("--weight", "missing"), b"", "It holds"),
        (("--weight", ROOT / "missing.pth"), b"", "no such file"),
        (("--hidden_size", 512), b"", "has d_model 64"),
        (("--load", 1), b"", "MiniMind2"),
        (("--load_from", "no/such"), b"", "no such file"),
        (("--model_mode", 0, "--weight", "dpo"), b"", "one of them"),
        (("--prompt", "a", "--examples"), b"", "not both"),
        (("--prompt", "x" * 40000), b"", "the limit is 32,767"),
        ((), "你好，朋友".encode() + b"\xff\n", "not UTF-8"),
    ],
)
def test_bad_input_is_named(chat, flags, piped, message):
    with pytest.raises(InputError, match=message):
        chat(*flags, piped=piped)


@pytest.mark.parametrize("generation", ["minimind2", "minimind3"])
def test_minimind_files_with_minimind_flags(chat, generation):
    folder = reference_file(f"minimind/{generation}")
    flags = (
        "--save_dir",
        folder,
        "--tokenizer_path",
        folder,
        "--hidden_size",
        64,
        "--lora_weight",
        "lora_demo",
    )
    done = chat(
        *flags, "--open_thinking", 1, "--inference_rope_scaling", "--max_new_tokens", 3, piped="1\n你好\n"
    )
    assert done.out.startswith("<think>\n") and "[3 tokens" in done.err


class TypedChat:
    """The real command on a pseudo-terminal."""

    def __init__(self, *flags):
        self.terminal, its_end = pytest.importorskip("pty").openpty()
        self.process = subprocess.Popen(
            command("eval_model.py", *flags),
            **dict.fromkeys(("stdin", "stdout", "stderr"), its_end),
            env={**os.environ, "TERM": "dumb"},
        )
        os.close(its_end)
        self.unread = b""

    def read_until(self, text):
        import select

        while text.encode() not in self.unread:
            assert select.select([self.terminal], [], [], 120)[0], self.unread
            self.unread += os.read(self.terminal, 4096)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def type(self, line):
        self.read_until("You:   ")
        os.write(self.terminal, f"{line}\n".encode())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.terminal)


def test_typing_in_a_terminal(out):
    with TypedChat("--out_dir", out, "--temperature", 0) as user:
        for line, reply in (("I am Al", "Hi"), ("Who?", "Al"), ("/clear", None), ("Red", "[31mred")):
            user.type(line)
            if reply:
                user.read_until("Model: ")
                assert user.read_until("\r\n") == reply  # and the escape character is gone
        user.type("")
        assert user.process.wait(60) == 0


def test_ctrl_c_ends_only_the_reply(out):
    with TypedChat("--out_dir", out, "--weight", "babble", *ENDLESS) as user:
        for _ in range(3):
            user.type("Go")
            user.read_until("Model: ")
            user.process.send_signal(signal.SIGINT)
            user.read_until("[Interrupted.]")
        user.type("")
        assert user.process.wait(60) == 0


def test_the_documented_library_calls(out):
    page = (ROOT / "docs" / "chat.md").read_text(encoding="utf-8").partition("## From Python")[2]
    example = page.split("```python\n")[1].split("```")[0].replace("pocketmind.model", "model")
    names = {}
    exec(example.replace('"out/quickstart/full_sft_128.pth"', repr(str(out / "full_sft_64.pth"))), names)
    assert names["answer"] == "你好，朋友🙂" and len(names["continuations"]) == 2
