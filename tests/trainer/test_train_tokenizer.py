import json
import subprocess

import pytest
import tokenizers

from pocketmind.dataset.bpe import TAGS, _sample, learn_tokenizer, sample_passages, train_tokenizer
from pocketmind.dataset.read.reader import DEFAULT_OPTIONS
from pocketmind.errors import InputError
from pocketmind.model.tokenizer import Tokenizer
from tests.dataset.corpora import TEXTS, chat
from tests.helpers import reference_file, run, write_jsonl
from tests.model.formats.models import export, random_weights
from tests.model.formats.test_llama_cpp import program

SCRIPT = "trainer/train_tokenizer.py"
TAGGED = (
    '<think>\n想一想\n</think>\n\n a <tool_call>\n{"a": 1}</tool_call>'
    "<tool_response> 好 </tool_response><think"
)


@pytest.fixture
def data(tmp_path):
    return str(
        write_jsonl(tmp_path / "我的 数据.jsonl", [{"text": f"{n} {TEXTS[n % 4]}"} for n in range(100)])
    )


def test_the_command_writes_a_standard_tokenizer_and_never_silently_replaces_it(data, tmp_path):
    flags, path = ["--data_path", data, "--out_dir", tmp_path / "out"], tmp_path / "out" / "tokenizer.json"
    assert "bytes per token on held-out text" in run(SCRIPT, *flags, "--vocab_size", 300, cwd=tmp_path).stderr
    standard, first = tokenizers.Tokenizer.from_file(str(path)), path.read_bytes()
    assert standard.get_vocab_size() == 300
    assert [standard.id_to_token(i) for i in range(3)] == ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    unseen = " \0Ωμέγα\r\n𠀀  "
    assert standard.decode(standard.encode(unseen).ids) == unseen

    assert "untouched" in run(SCRIPT, *flags, "--vocab_size", 300).stderr
    (path.parent / "pretrain_512.pth").touch()
    refusal = run(SCRIPT, *flags, "--vocab_size", 310, expect=2).stderr
    assert "pretrain_512.pth" in refusal and "--restart" in refusal
    assert path.read_bytes() == first
    run(SCRIPT, *flags, "--vocab_size", 310, "--restart")
    assert Tokenizer.load(path).vocab_size == 310
    assert path.with_name("tokenizer.old1.json").read_bytes() == first


@pytest.mark.parametrize(
    ("vocab_size", "num_merges", "merges"), [(300, 10, 10), (300, 5000, 35), (300, 0, 0), (262, 5000, 3)]
)
def test_the_smaller_limit_wins(data, vocab_size, num_merges, merges):
    tokenizer = learn_tokenizer([data], vocab_size, num_merges=num_merges)
    assert len(json.loads(tokenizer.json)["model"]["merges"]) == merges


@pytest.mark.parametrize("name", ["pretrain_t2t_mini.jsonl", "pretrain_hq.jsonl"])
def test_the_command_finds_either_generation_of_the_standard_file(tmp_path, name):
    (tmp_path / "dataset").mkdir()
    write_jsonl(tmp_path / "dataset" / name, [{"text": TEXTS[0]}])
    run(SCRIPT, cwd=tmp_path, env={"POCKETMIND_INSTALLED": "1"})
    assert (tmp_path / "out/tokenizer.json").exists()


def test_a_pair_seen_once_is_not_merged_and_the_shortfall_is_said(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"conversations": chat("ab\nab", "xy")}])
    assert json.loads(learn_tokenizer([str(path)]).json)["model"]["merges"] == [["a", "b"]]
    assert "too small for 6,400" in capsys.readouterr().err


@pytest.mark.parametrize(
    "setting", [{"vocab_size": 258}, {"num_merges": -1}, {"min_frequency": -1}, {"sample_mb": 0}]
)
def test_bad_settings_write_nothing(data, tmp_path, setting):
    with pytest.raises(InputError, match=f"--{next(iter(setting))}"):
        train_tokenizer([data], tmp_path / "out", **setting)
    assert not (tmp_path / "out").exists()


def test_the_sample_is_capped_seeded_and_drawn_from_everywhere():
    texts = ["甲" * 99] * 2000 + ["b" * 297] * 2000 + ["c " * 297_000]  # a third of the bytes each
    sample = sample_passages(texts, 300_000, seed=1)
    assert 297_000 < len("".join(sample).encode()) <= 300_000
    for opening in ("甲", "b", "c"):
        assert 75_000 < sum(len(text.encode()) for text in sample if text.strip()[0] == opening) < 125_000
    assert sample == sample_passages(texts, 300_000, seed=1) != sample_passages(texts, 300_000, seed=2)


def test_the_defaults_give_6400_entries_on_real_text():
    tokenizer = learn_tokenizer([str(reference_file("data/pretrain_val.jsonl"))])
    assert (tokenizer.vocab_size, len(json.loads(tokenizer.json)["model"]["merges"])) == (6400, 6135)


@pytest.mark.parametrize("vocab_size", [259, 260, 264, 265, 266, 300])
def test_the_tags_fit_inside_the_size_or_are_left_out(data, vocab_size, capsys):
    tokenizer, has_room = learn_tokenizer([data], vocab_size), vocab_size >= 265
    assert tokenizer.vocab_size == vocab_size
    assert (tokenizer.pad_id, tokenizer.start_id, tokenizer.end_id) == (0, 1, 2)
    assert [len(tokenizer.encode(tag)) == 1 for tag in TAGS] == [has_room] * 6
    assert ("tags get no tokens" in capsys.readouterr().err) != has_room


def test_a_tag_is_one_token_of_ordinary_text(data):
    tokenizer = learn_tokenizer([data], 300)
    ids = tokenizer.encode(TAGGED)
    assert [i for i in ids if i >= 294] == list(range(294, 300))
    assert tokenizer.decode([1, *ids, 2], skip_markers=True) == TAGGED
    assert tokenizer.token_bytes()[ids].sum() == len(TAGGED.encode())
    flat, sizes = tokenizer.encode_flat([TAGGED, ">", TAGS[0]])  # the first two must not join into a tag
    assert (flat.tolist(), sizes.tolist()) == ([*ids, *tokenizer.encode(">"), 294], [len(ids), 1, 1])
    stream = tokenizer.stream(skip_markers=True)
    chunks = list(map(stream.push, ids))
    assert "".join(chunks) == TAGGED and set(TAGS) <= set(chunks)


def test_transformers_gives_our_ids_for_the_tags(data, tmp_path):
    from transformers import AutoTokenizer

    ours = learn_tokenizer([data], 300)
    theirs = AutoTokenizer.from_pretrained(export(random_weights(ours), tmp_path, "transformers"))
    assert theirs.encode(TAGGED) == ours.encode(TAGGED) and len(theirs) == 300
    assert theirs.decode(ours.encode(TAGGED), skip_special_tokens=True) == TAGGED


def test_llama_cpp_gives_our_ids_for_the_tags(data, tmp_path):
    command, ours = [program("llama-tokenize"), "--ids", "--log-disable"], learn_tokenizer([data], 300)
    (tmp_path / "text").write_bytes(TAGGED.encode())
    command += ["--no-escape", "-m", export(random_weights(ours), tmp_path, "gguf"), "-f", tmp_path / "text"]
    assert json.loads(subprocess.check_output(command, timeout=60)) == ours.encode(TAGGED)


def test_the_sample_of_a_large_corpus_is_even_and_the_same_on_any_number_of_cores(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"{n:05} " + "x" * 44} for n in range(20_000)])
    alone = _sample([str(path)], 50_000, DEFAULT_OPTIONS, seed=1, processes=0)
    assert len(alone) == 1000 and 450 < sum(int(text[:5]) < 10_000 for text in alone) < 550
    monkeypatch.setattr("pocketmind.dataset.read.reader._BYTES_PER_PROCESS", 1)
    monkeypatch.setattr("pocketmind.dataset.read.reader.usable_cores", lambda: 2)
    assert _sample([str(path)], 50_000, DEFAULT_OPTIONS, seed=1, processes=0) == alone
