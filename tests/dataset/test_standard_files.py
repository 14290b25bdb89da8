import pytest

from pocketmind.dataset.standard_files import PRETRAIN_FILE, SFT_FILE, default_file


@pytest.mark.parametrize(
    ("name", "older"), [(PRETRAIN_FILE, "pretrain_hq.jsonl"), (SFT_FILE, "sft_mini_512.jsonl")]
)
def test_the_older_generation_is_used_only_if_it_is_there(tmp_path, name, older):
    assert default_file(tmp_path, name) == tmp_path / name
    (tmp_path / name).touch()
    assert default_file(tmp_path, name) == tmp_path / name
    (tmp_path / older).touch()
    assert default_file(tmp_path, name) == tmp_path / older
    assert default_file(tmp_path, "dpo.jsonl") == tmp_path / "dpo.jsonl"
