import pytest
import torch

from pocketmind.dataset.bpe import train_tokenizer
from pocketmind.model import InputError, LMConfig, Transformer, load_model
from pocketmind.model.loading import read_weights
from pocketmind.model.store.weights import save_described


def test_a_weight_file_is_a_plain_state_dict_that_needs_nothing_else(toy):
    state = torch.load(toy.base, weights_only=True)
    model = Transformer(LMConfig(toy.tokenizer.vocab_size, 32, 2, 4))
    model.load_state_dict(state, strict=True)
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}
    loaded, ids = load_model(toy.base, device="cpu"), torch.tensor([[1, 5, 9]])
    assert torch.equal(loaded.model(ids), model(ids))
    assert (loaded.is_chat, loaded.origin["step"]) == (False, 10)


def test_another_tokenizer_of_the_same_size_is_refused(toy, tmp_path):
    assert train_tokenizer([str(toy.pairs)], tmp_path, 320).fingerprint != toy.tokenizer.fingerprint
    with pytest.raises(InputError, match="another tokenizer"):
        load_model(toy.base, tokenizer_path=tmp_path)


@pytest.mark.parametrize(("harm", "words"), [("flip", "checksum"), ("cut", "cut short"), ("lfs", "LFS")])
def test_a_damaged_file_is_refused(toy, tmp_path, harm, words):
    data = bytearray(toy.base.read_bytes())
    data[len(data) // 2] ^= 4
    content = {"flip": data, "cut": data[:5000], "lfs": b"version https://git-lfs.github.com/spec/v1\n"}[harm]
    (tmp_path / "w.pth").write_bytes(content)
    with pytest.raises(InputError, match=words):
        load_model(tmp_path / "w.pth")


def test_code_in_a_file_never_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"model.norm.weight": Trap()}, tmp_path / "w.pth")
    with pytest.raises(InputError, match="more than tensors"):
        load_model(tmp_path / "w.pth")
    assert not (tmp_path / "sprung").exists()


def test_a_newer_format_says_to_update(toy, tmp_path):
    weights = read_weights(toy.base)
    save_described(weights.tensors, {"kind": "model", "format_version": 99}, tmp_path / "w.pth")
    with pytest.raises(InputError, match="version 99"):
        load_model(tmp_path / "w.pth")
