"""Copies, near-copies and leaks, in both languages."""

import gzip
import json
import random

import pytest

from pocketmind.dataset.encoding import CONVERSATIONS, DOCUMENTS, PAIRS
from pocketmind.dataset.prepare.preparing import Request, prepare
from pocketmind.dataset.read.reader import DEFAULT_OPTIONS
from pocketmind.errors import InputError
from pocketmind.model.chat import MINIMIND2
from tests.dataset.corpora import chat, small_tokenizer
from tests.helpers import run, write_jsonl


def texts(count, seed=0):
    draw = random.Random(seed)
    words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 7))) + " " for _ in range(300)]
    characters = [chr(0x4E00 + number) for number in range(300)]
    return ["".join(draw.choices((words, characters)[i % 2], k=draw.randint(60, 200))) for i in range(count)]


@pytest.fixture
def prepared(tmp_path):
    def make(records, dedup, held_out=(), encoder=DOCUMENTS):
        paths = [
            [str(write_jsonl(tmp_path / f"{n}.jsonl", r))] if r else []
            for n, r in (("a", records), ("b", held_out))
        ]
        request = Request(paths[0], (), paths[1], 0, 4096, "truncate", dedup, 1)
        return prepare(request, encoder, small_tokenizer(), MINIMIND2, tmp_path / "cache", DEFAULT_OPTIONS)

    return make


def test_each_mode_removes_its_kind_of_copy_and_keeps_the_first(prepared):
    own = texts(200)
    spaced = [f" {text[:9]}\u3000{text[9:]}\r\n" for text in own[:50]]
    near = [
        new for t in own[50:100] for new in (f"{t[:30]}#{t[31:]}", f"首页 > Home\n{t}", f"{t}\n(c) 版权所有")
    ]
    halves = [a[: len(a) // 2] + b[len(b) // 2 :] for a, b in zip(own[100:150], own[150:], strict=True)]
    records = own + halves + near + spaced
    for mode, left in {"off": 450, "exact": 400, "near": 250}.items():
        assert prepared(records, mode).train.records.tolist() == list(range(left))


def test_a_shared_system_prompt_makes_no_two_chats_alike(prepared):
    system = {"role": "system", "content": texts(1)[0] * 3}
    chats = [{"messages": [system, *chat(text[:9], text[9:20])]} for text in texts(40, seed=1)]
    assert len(prepared([*chats, chats[0]], "near", encoder=CONVERSATIONS).train) == 40


def test_a_shared_instruction_or_passage_makes_no_copies(prepared):
    instruction, *passages = texts(9)
    inputs = [text[:30] for text in texts(60, seed=1)]
    records = [{"instruction": instruction, "input": text, "output": "yes"} for text in inputs[:20]]
    records += [
        {"context": passages[i // 5], "question": t[:9], "answer": t[9:]} for i, t in enumerate(inputs[20:])
    ]
    near = [{**records[0], "input": inputs[0] + "!"}, {**records[-1], "context": passages[-1][1:]}]
    assert prepared(records + near, "near", encoder=CONVERSATIONS).train.records.tolist() == list(range(60))


def test_what_matches_the_held_out_data_is_counted_or_removed(prepared):
    own = texts(60)
    held_out = [*own[:10], *(text + " " for text in own[10:20]), *(text + "!" for text in own[20:30])]
    for mode, first in {"off": 20, "exact": 20, "near": 30}.items():
        data = prepared(own, mode, held_out)
        assert data.train.records.tolist() == list(range(first, 60)) and len(data.validation) == 30
    with pytest.raises(InputError, match="Nothing is left"):
        prepared(own[:5], "exact", held_out)

    pairs = [{"prompt": prompt, "chosen": "a", "rejected": "b"} for prompt in own[:3]]
    other_answers = [{"prompt": own[0] + "\n", "chosen": "c", "rejected": "d"}]
    assert prepared(pairs, "exact", other_answers, PAIRS).train.records.tolist() == [1, 2]


def test_damaged_signatures_are_made_again(prepared, tmp_path):
    prepared(texts(20), "near")
    (path,) = tmp_path.glob("cache/*/minhash*.bin")
    path.write_bytes(bytes(path.stat().st_size))
    assert len(prepared(texts(20), "near").train) == 20


def test_inspect_names_the_largest_groups_and_reads_datatroves_output(toy, tmp_path):
    a, b, c = texts(3)
    (tmp_path / "data").mkdir()
    for name, part in (("00000.jsonl.gz", [a, b, c]), ("00001.jsonl.gz", [b + " ", a + "!", b])):
        lines = [json.dumps({"text": text, "id": "x/0", "metadata": {"file_path": "x"}}) for text in part]
        (tmp_path / "data" / name).write_bytes(gzip.compress("\n".join(lines).encode()))
    flags = ["--data_path", tmp_path / "data", "--out_dir", tmp_path, "--tokenizer_path", toy.folder]
    facts = json.loads(run("scripts/inspect_data.py", *flags, "--dedup", "near", "--json").stdout)
    assert (facts["records"], facts["duplicates"], facts["dropped_records"]) == (3, 3, 0)
    places = [[place[-18:] for place in group["places"]] for group in facts["largest_groups"]]
    assert places == [
        ["0.jsonl.gz, line 2", "1.jsonl.gz, line 1", "1.jsonl.gz, line 3"],
        ["0.jsonl.gz, line 1", "1.jsonl.gz, line 2"],
    ]


def test_training_says_what_it_leaves_out(train, toy, capsys):
    lines = toy.text.read_text(encoding="utf-8").splitlines()
    held_out = write_jsonl(toy.folder / "leaky.jsonl", [json.loads(line)["text"] + " " for line in lines[:5]])
    train("pretrain", "a", "--val_path", held_out, "--max_steps", 1)
    assert "5 are in the held-out data too, and are left out" in capsys.readouterr().err
    train("pretrain", "b", "--val_path", held_out, "--max_steps", 1, "--dedup", "exact")
    said = capsys.readouterr().err
    assert "in the training data" not in said and "5 were copies" in said
