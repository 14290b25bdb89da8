"""wandb and SwanLab, offline; and stand-ins that fail or hang."""

import pytest

from pocketmind.trainer.report.tracker import Tracker


def test_swanlab_offline_gets_the_metrics(train, monkeypatch, tmp_path, capfd):
    pytest.importorskip("swanlab")
    monkeypatch.setenv("SWANLAB_MODE", "offline")
    monkeypatch.setenv("SWANLAB_SAVE_DIR", str(tmp_path / "home"))
    folder = train("pretrain", "a", "--use_wandb", "--tracker", "swanlab", "--use_moe").folder
    logged = b"".join(path.read_bytes() for path in folder.glob("swanlog/**/*.swanlab"))
    assert all(name in logged for name in (b"grad_norm", b"tokens_per_s", b"val_loss"))
    assert "swanlab failed" not in capfd.readouterr().err


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return (tmp_path / "wandb.py").write_text


def test_a_tracker_that_asks_for_a_login_never_holds_up_a_run(train, stand_in, capfd):
    train("pretrain", "without")
    assert "Warning: wandb" not in capfd.readouterr().err
    stand_in("def init(**_): input('Paste your key')")
    assert len(train("pretrain", "with", "--use_wandb").lines) == 6
    assert "run `wandb login`" in capfd.readouterr().err


@pytest.mark.parametrize("stuck", ["init", "finish"])
def test_a_tracker_that_hangs_is_left_behind(stand_in, stuck, capfd):
    stand_in(
        f"import time\ndef __getattr__(name): return lambda *_, **__: time.sleep(999 * (name == {stuck!r}))"
    )
    tracker = Tracker({"tracker": "wandb", **dict.fromkeys(("project", "name", "id", "config", "folder"))}, 1)
    for step in range(3000):  # more than a pipe holds
        tracker.log({"step": step, "loss": 1.0, "padding": "x" * 50})
    tracker.close()
    assert "did not finish within 1 seconds" in capfd.readouterr().err
