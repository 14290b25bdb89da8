import gzip
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import pytest

from dataset import cache
from dataset.cache import build_corpus
from dataset.encoding import CONVERSATIONS, DOCUMENTS
from model.chat import MINIMIND2, MINIMIND3
from model.errors import InputError, RunError
from tests.dataset.corpora import TEXTS, chat, corpus_of, decoded, small_tokenizer
from tests.helpers import ROOT, write_jsonl

RECORDS = [{"text": f"{number} {TEXTS[number % 4]}"} for number in range(200)]
# Builds in a process of its own, and stops at the 100th record until it is given a line.
PAUSING_BUILDER = """
import dataclasses, itertools, pathlib, sys
from tests.dataset.corpora import DOCUMENTS, corpus_of
count = itertools.count()
def render(*args):
    if next(count) == 100:
        print("half way", flush=True)
        input()
    return DOCUMENTS.render(*args)
print("started", flush=True)
print(corpus_of(pathlib.Path(sys.argv[1]), dataclasses.replace(DOCUMENTS, render=render)).fingerprint)
"""


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", RECORDS)


def start_builder(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    builder = subprocess.Popen([sys.executable, "-c", PAUSING_BUILDER, path], cwd=ROOT, **pipes)
    assert builder.stdout.readline() == "started\n"
    return builder


def test_tokens_keep_their_order_with_any_number_of_threads(path, monkeypatch):
    monkeypatch.setattr(cache, "_BATCH_CHARS", 300)
    expected = [i for record in RECORDS for i in (1, *small_tokenizer().encode(record["text"]), 2)]
    for threads in (1, 4):
        folder = path.parent / str(threads)
        corpus = build_corpus(
            [str(path)], DOCUMENTS, small_tokenizer(), MINIMIND2, folder, num_workers=threads
        )
        assert corpus.tokens.tolist() == expected


def test_the_fingerprint_follows_the_content_however_it_is_saved(path, tmp_path):
    folder = tmp_path / "parts"
    folder.mkdir()
    (folder / "a.json").write_text(json.dumps(RECORDS[:70], indent=1), encoding="utf-16")
    (folder / "b.gz").write_bytes(gzip.compress(json.dumps(RECORDS[70:]).encode()))
    assert corpus_of(folder).fingerprint == corpus_of(path).fingerprint
    assert corpus_of(folder).fingerprint != corpus_of(write_jsonl(path, RECORDS[1:])).fingerprint


def test_a_second_run_neither_tokenizes_nor_hashes_and_still_lists_what_was_skipped(
    path, monkeypatch, capsys
):
    monkeypatch.setattr(cache, "_CLOCK_TICK_S", -1)
    write_jsonl(path, [*RECORDS, {"wrong": 1}])
    first = corpus_of(path, skip_bad_records=True)
    with pytest.raises(InputError, match="line 201"):
        corpus_of(path)
    capsys.readouterr()
    monkeypatch.delattr(cache, "encode_records")
    monkeypatch.delattr(cache, "_hash_file")
    assert corpus_of(path, skip_bad_records=True).fingerprint == first.fingerprint
    assert f"{path} line 201" in capsys.readouterr().err


def test_an_edit_that_keeps_size_and_date_is_noticed(path):
    os.utime(path, (0, 0))
    corpus_of(path)
    path.write_bytes(path.read_bytes().replace(b'"0 ', b'"X '))
    os.utime(path, (0, 0))
    assert decoded(corpus_of(path))[0].startswith("<|im_start|>X ")


def test_the_tokenizer_the_stage_and_the_chat_format_each_get_their_own_tokens(tmp_path):
    paths = [str(write_jsonl(tmp_path / "a.jsonl", [{"conversations": chat(*TEXTS)}]))]
    settings = [
        (CONVERSATIONS, small_tokenizer(), MINIMIND2),
        (CONVERSATIONS, small_tokenizer(300), MINIMIND2),
        (CONVERSATIONS, small_tokenizer(), MINIMIND3),
        (DOCUMENTS, small_tokenizer(), MINIMIND2),
    ]
    assert len({build_corpus(paths, *setting, tmp_path / "cache").fingerprint for setting in settings}) == 4


@pytest.mark.parametrize(
    ("name", "content"), [("tokens.bin", b"\0\0"), ("corpus.json", b'{"version": 0}'), ("needed.bin", b"")]
)
def test_a_damaged_cache_is_made_again(path, name, content):
    folder, expected = corpus_of(path).folder, decoded(corpus_of(path))
    (folder / name).write_bytes(content)
    assert decoded(corpus_of(path)) == expected


def test_a_killed_build_leaves_nothing_that_looks_whole(path):
    with start_builder(path) as builder:
        assert builder.stdout.readline() == "half way\n"
        builder.kill()
    assert list(path.parent.glob(".cache/*.partial")) and not list(path.parent.rglob("corpus.json"))
    assert len(corpus_of(path)) == len(RECORDS)
    assert not list(path.parent.glob(".cache/*.partial"))


def test_of_two_builders_one_works_and_the_other_waits(path):
    with start_builder(path) as first:
        assert first.stdout.readline() == "half way\n"
        with start_builder(path) as second:
            corpus_of(
                write_jsonl(path.with_name("other.jsonl"), RECORDS[:3])
            )  # must not sweep the first's work
            outputs = first.communicate("\n")[0], second.communicate("\n")[0]
    assert outputs == (corpus_of(path).fingerprint + "\n",) * 2


def test_a_file_that_grows_while_it_is_read_is_not_cached(path):
    def render(fields, *rest):
        if fields == RECORDS[0]:
            with path.open("a") as file:
                file.write("\n")
        return DOCUMENTS.render(fields, *rest)

    with pytest.raises(InputError, match="changed while it was read"):
        corpus_of(path, replace(DOCUMENTS, render=render))
    assert not list(path.parent.rglob("corpus.json"))


def test_a_cache_that_cannot_be_written_is_explained(path):
    with pytest.raises(RunError, match="token cache.*--out_dir"):
        build_corpus([str(path)], DOCUMENTS, small_tokenizer(), MINIMIND2, path / "cache")


def test_a_pickled_corpus_holds_no_tokens(path):
    corpus = corpus_of(path)
    assert len(pickle.dumps(corpus)) < 1000 < corpus.tokens.nbytes
    assert decoded(pickle.loads(pickle.dumps(corpus))) == decoded(corpus)


def test_ten_times_the_data_takes_about_the_same_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_BATCH_CHARS", 20_000)
    peaks = []
    for count in (300, 3000):
        path = tmp_path / f"{count}.json"
        path.write_text(
            json.dumps([{"text": f"{n} {TEXTS[0] * 20}"} for n in range(count)]), encoding="utf-8"
        )
        tracemalloc.start()
        build_corpus([str(path)], DOCUMENTS, small_tokenizer(), MINIMIND2, tmp_path / "cache", num_workers=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_an_encoder_sent_to_another_process_finds_the_same_cache(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    corpus_of(path)
    corpus_of(path, pickle.loads(pickle.dumps(DOCUMENTS)))
    assert len([folder for folder in tmp_path.glob(".cache/documents-*") if folder.is_dir()]) == 1
