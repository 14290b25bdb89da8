from dataclasses import replace

import pytest
import torch

from pocketmind.model import InputError, LMConfig, Transformer, load_model, save_model
from pocketmind.model.chat import MINIMIND3
from tests.dataset.corpora import small_tokenizer
from tests.model.formats.models import MOE3, random_weights, randomize, some_ids


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tokenizer.json").write_text(small_tokenizer().json, "utf-8")
    return tmp_path


def new_model(**shape):
    return randomize(Transformer(LMConfig(small_tokenizer().vocab_size, 64, 2, 4, **shape)))


@pytest.mark.parametrize("shape", [{"kv_heads": 1, "rope_theta": 500.0}, {"tie_embeddings": False}, MOE3])
def test_a_transformer_comes_back_the_same(folder, shape):
    model = new_model(**shape)
    save_model(model, str(folder / "new" / "model.pth"), tokenizer_path=str(folder))
    back = load_model(folder / "new" / "model.pth", device="cpu")
    assert (back.model.config, back.is_chat) == (model.config, False)
    assert torch.equal(back.model(some_ids()), model(some_ids()))


def test_a_loaded_model_keeps_its_description_and_its_changes(folder):
    replace(random_weights(chat_format=MINIMIND3), origin={"step": 3}).save(folder / "model.pth")
    loaded = load_model(folder / "model.pth", device="cpu", rope_scaling=True)
    loaded.model.model.norm.weight.data *= 2
    save_model(loaded, folder / "model.pth")
    back = load_model(folder / "model.pth", device="cpu")
    assert (back.chat_format, back.is_chat, back.origin) == (MINIMIND3, True, {"step": 3})
    assert back.model.config == loaded.model.config
    assert torch.equal(back.model(some_ids()), loaded.model(some_ids()))


def test_a_wrapped_model_that_was_untied_by_hand(folder):
    model, wrapper = new_model(), torch.nn.Module()
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)
    wrapper.module = model  # as DDP holds it
    save_model(wrapper, folder / "model.pth", tokenizer_path=folder, is_chat=True)
    back = load_model(folder / "model.pth", device="cpu")
    assert back.is_chat and torch.equal(back.model(some_ids()), model(some_ids()))


def test_what_could_not_be_loaded_again_is_not_saved(folder):
    changed = new_model()
    changed.extra = torch.nn.Linear(2, 2)
    for model, tokenizer_path, message in [
        (new_model(), None, "Give tokenizer_path"),
        (new_model().state_dict(), folder, "not OrderedDict"),
        (Transformer(LMConfig(100, 64, 1)), folder, "vocab_size is 100"),
        (changed, folder, "extra.weight is extra"),
    ]:
        with pytest.raises(InputError, match=message):
            save_model(model, folder / "model.pth", tokenizer_path=tokenizer_path)
    assert not (folder / "model.pth").exists()


def test_a_loaded_model_refuses_another_tokenizer(toy, folder):
    with pytest.raises(InputError, match="another tokenizer"):
        save_model(load_model(toy.base, device="cpu"), folder / "model.pth", tokenizer_path=folder)
