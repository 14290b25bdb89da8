import argparse

import pytest

from pocketmind.scripts.benchmarks import data
from tests.dataset.corpora import TEXTS, chat, corpus_of, small_tokenizer
from tests.helpers import write_jsonl


@pytest.mark.parametrize("kind", ["text", "conversations"])
def test_the_data_benchmark_prepares_a_grown_corpus_of_distinct_records(tmp_path, kind):
    (tmp_path / "tokenizer.json").write_text(small_tokenizer().json, encoding="utf-8")
    path = write_jsonl(
        tmp_path / "a.jsonl", [{kind: text if kind == "text" else chat(text, "a")} for text in TEXTS]
    )
    args = argparse.Namespace(data_path=[path], tokenizer_path=tmp_path, sizes_mb=[0.1], keep_dir=tmp_path)
    (row,) = data.measure(args)["rows"]
    grown = tmp_path / "corpus_0.1mb.jsonl"
    corpus = corpus_of(grown, data.detect_encoder([str(grown)]))
    assert (row["size_mb"], row["tokens"]) == (0.1, len(corpus.tokens))
    assert len(set(corpus.content_hash)) == len(corpus)
