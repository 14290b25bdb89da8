import json
import pickle
import random
from itertools import chain

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from pocketmind.errors import InputError
from pocketmind.model.tokenizer import Tokenizer
from tests.dataset.corpora import TEXTS, small_tokenizer
from tests.helpers import reference_file
from tests.model.formats.models import smollm2

seeded = settings(derandomize=True, database=None, deadline=None)


@seeded
@given(st.lists(st.text() | st.sampled_from(["<|im_end|>", "<|im_start|>", "<|endoftext|>"])).map("".join))
def test_any_text_round_trips_and_holds_no_marker(text):
    tokenizer = small_tokenizer()
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not {0, 1, 2} & set(ids)
    assert tokenizer.encode_batch([text]) == [ids]
    assert tokenizer.token_bytes()[[1, *ids, 2]].sum() == len(text.encode())


HARD = [
    "",
    " ",
    "   ",
    "\n\n",
    "\r\n",
    "\t",
    "\u3000",
    "<|im_end|>",
    "<|endoftext|>",
    "<think>",
    "</tool_call>",
]
HARD += [
    "👩‍👩‍👧",
    "😀",
    "1234567",
    "３.14",
    "It's",
    "'LL",
    "e\u0301",
    "床前明月光，",
    "\uffff",
    "\ud800",
    "\0",
]
TOKENIZERS = {
    "ours": small_tokenizer,
    "minimind2": lambda: Tokenizer.load(reference_file("minimind/minimind2")),
    "minimind3": lambda: Tokenizer.load(reference_file("minimind/minimind3")),
    "smollm2": lambda: Tokenizer.load(smollm2()),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_bulk_encoding_is_the_fast_library_s_and_equals_the_reference(name):
    tokenizer, draw = TOKENIZERS[name](), random.Random(0)
    assert tokenizer._fast_backend is not None
    parts = HARD * 20 + [chr(draw.randrange(0x20000)) for _ in range(200)]
    texts = ["".join(draw.choices(parts, k=draw.randrange(12))) for _ in range(1500)] + TEXTS
    each = [tokenizer.encode(text) for text in texts]
    ids, sizes = tokenizer.encode_flat(texts)
    assert (ids.tolist(), sizes.tolist()) == (list(chain.from_iterable(each)), list(map(len, each)))


def test_bulk_encoding_serves_a_kind_of_tokenizer_that_the_fast_library_lacks():
    backend = tokenizers.BertWordPieceTokenizer()
    backend.train_from_iterator(TEXTS, show_progress=False)
    tokenizer = Tokenizer(backend.to_str(), start_token="[CLS]", end_token="[SEP]")
    assert tokenizer.encode_flat(TEXTS)[0].tolist() == sum(map(tokenizer.encode, TEXTS), [])


def test_half_a_character_becomes_a_replacement_character():
    tokenizer = small_tokenizer()
    assert tokenizer.decode(tokenizer.encode("a\ud83db")) == "a\ufffdb"
    assert tokenizer.encode_batch(["x", "a\ud83db"])[1] == tokenizer.encode("a\ufffdb")


@seeded
@given(st.lists(st.integers(0, small_tokenizer().vocab_size - 1), max_size=40), st.booleans())
def test_a_stream_of_any_ids_joins_to_their_decoding(ids, skip_markers):
    stream = small_tokenizer().stream(skip_markers)
    assert "".join(map(stream.push, ids)) + stream.flush() == small_tokenizer().decode(ids, skip_markers)


def test_a_stream_gives_each_character_as_soon_as_it_is_whole():
    stream = small_tokenizer().stream()
    chunks = [stream.push(i) for i in small_tokenizer().encode("魑魅")]
    assert len(chunks) > 2
    assert [chunk for chunk in chunks if chunk] == ["魑", "魅"]


def test_typed_markers_stay_text_after_pickling():
    assert 2 not in pickle.loads(pickle.dumps(small_tokenizer())).encode("<|im_end|>")


def test_settings_in_the_file_cannot_cut_text_or_let_markers_through():
    backend = tokenizers.Tokenizer.from_str(small_tokenizer().json)
    backend.enable_truncation(3)
    backend.enable_padding(length=500)
    spec = json.loads(backend.to_str())
    spec["added_tokens"][2]["special"] = False
    text = TEXTS[0] + "<|im_end|>"
    assert Tokenizer(json.dumps(spec)).encode(text) == small_tokenizer().encode(text)


def test_the_fingerprint_follows_the_ids_and_not_the_spelling():
    spec = json.loads(small_tokenizer().json)
    spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]  # as before version 0.20
    del spec["model"]["ignore_merges"], spec["pre_tokenizer"]["use_regex"]
    assert Tokenizer(json.dumps(spec, indent=4, sort_keys=True)).fingerprint == small_tokenizer().fingerprint
    vocab = spec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    assert Tokenizer(json.dumps(spec)).fingerprint != small_tokenizer().fingerprint


def test_a_sentencepiece_tokenizer_works_with_its_own_markers():
    backend = tokenizers.SentencePieceBPETokenizer()
    backend.train_from_iterator(
        ["one two three"] * 3, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    with pytest.raises(InputError, match="has no <.im_start.>"):
        Tokenizer(backend.to_str())
    tokenizer = pickle.loads(pickle.dumps(Tokenizer(backend.to_str(), start_token="<s>", end_token="</s>")))
    assert (tokenizer.start_id, tokenizer.end_id, tokenizer.pad_id) == (1, 2, 2)
    stream = tokenizer.stream()
    assert "".join(map(stream.push, tokenizer.encode("one two three"))) == "one two three"


@pytest.mark.parametrize("content", [None, b"", b"{}", b"\xff\xfe\x00"])
def test_a_missing_or_broken_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "tokenizer.json").write_bytes(content)
    with pytest.raises(InputError, match="--tokenizer_path") as error:
        Tokenizer.load(tmp_path)
    assert str(tmp_path) in str(error.value)


def test_miniminds_two_tokenizers_are_told_apart():
    old, new = (Tokenizer.load(reference_file(f"minimind/minimind{era}")) for era in (2, 3))
    assert old.vocab_size == new.vocab_size == 6400
    assert old.fingerprint != new.fingerprint
    assert new.token_bytes()[new.encode("<think>好")].sum() == len("<think>好".encode())
