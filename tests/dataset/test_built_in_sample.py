"""The built-in sample. Its score means something only if the held-out prompts are truly unseen."""

import re

import pytest

from pocketmind.dataset.sample import world
from pocketmind.dataset.sample.generate import write_sample
from tests.helpers import ROOT, read_jsonl


def plain(text):
    """Letter case and punctuation do not make a prompt new."""
    return re.sub(r"[\W_]+", "", text.lower())


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return write_sample(tmp_path_factory.mktemp("sample"))


@pytest.fixture(scope="module")
def sentences(sample):
    """All the text that the model trains on, read back from the files."""
    lines = {line for record in read_jsonl(sample.pretrain) for line in record["text"].split("\n")}
    return lines | {m["content"] for record in read_jsonl(sample.sft) for m in record["conversations"]}


def test_no_held_out_prompt_occurs_in_any_training_text(sample, sentences):
    text = "\n".join(map(plain, [*sentences, *(record["text"] for record in read_jsonl(sample.words))]))
    assert [question.prompt for question in sample.held_out if plain(question.prompt) in text] == []


def test_held_out_phrases_occur_in_neither_language(sample, sentences):
    text = "\n".join(sentences)
    translations = [question for question in sample.held_out if question.task == "translation"]
    assert len(translations) == 40
    for question in translations:
        english = re.search(r"[a-z]+ (red|blue|green|yellow|black|white) [a-z]+", question.statement)[0]
        chinese = re.search(r"\w{3}色的\w+?(?=的英文|。)", question.statement)[0]
        assert english not in text and chinese not in text


def test_held_out_animals_never_meet(sample, sentences):
    def animals(text):
        words = re.findall("[a-z]+", text.lower())
        return frozenset(animal for animal in world.SIZES if animal.en in words or animal.zh in text)

    pairs = {animals(question.prompt) for question in sample.held_out if question.task == "comparison"}
    assert len(pairs) == 20 and all(len(pair) == 2 for pair in pairs)
    assert not pairs & set(map(animals, sentences))


def test_the_held_out_set_is_varied(sample):
    prompts = {question.prompt for question in sample.held_out}
    assert len(prompts) == 100 and len({question.answer for question in sample.held_out}) >= 75
    assert 30 <= sum(prompt.isascii() for prompt in prompts) <= 70


def test_it_is_small_and_the_same_every_time(sample, tmp_path):
    assert sum(file.stat().st_size for file in (ROOT / "dataset" / "sample").glob("*.py")) < 1_000_000
    again = write_sample(tmp_path)
    assert again.sft.read_bytes() == sample.sft.read_bytes()
    assert again.pretrain.read_bytes() == sample.pretrain.read_bytes()
