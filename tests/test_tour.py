"""The examples of docs/how-it-works.md, as they are written there."""

import doctest
import json
import re

import pytest
import torch

from tests.helpers import ROOT, read_jsonl, run
from tests.model.formats.edited_tree import copy_source

PAGE = (ROOT / "docs/how-it-works.md").read_text(encoding="utf-8")


def block(language):
    (text,) = re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)
    return text


def test_the_sentence_goes_through_as_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tour = doctest.DocTestParser().get_doctest(PAGE, {}, "how-it-works.md", None, 0)
    failed, tried = doctest.DocTestRunner().run(tour)
    assert not failed and tried > 30


def test_every_file_of_ours_that_it_names_exists():
    ours = PAGE.partition("## Coming from MiniMind")[0]
    ours += "".join(
        re.findall(r"^\|.*?\|(.*)\|$", PAGE.partition("## Coming from MiniMind")[2], re.MULTILINE)
    )
    named = set(re.findall(r"`((?:model|dataset|trainer)/[\w/.]*)`", ours)) - {"trainer/train_focal.py"}
    assert len(named) > 15 and [name for name in named if not (ROOT / name).exists()] == []


@pytest.fixture
def tree_with_layer(tmp_path):
    """A copy of the source with the page's diff applied, and perhaps a mistake made in it."""

    def make(right="", wrong=""):
        file = copy_source(tmp_path / "tree") / "model/transformer.py"
        source = file.read_text(encoding="utf-8")
        for hunk in block("diff").replace(right, wrong).split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            before = "".join(line[1:] for line in lines if line[0] == " ")
            assert source.count(before) == 1
            source = source.replace(before, "".join(line[1:] for line in lines))
        file.write_text(source, encoding="utf-8")
        return tmp_path / "tree"

    return make


# In the edited tree, and in one process: the layer is trained, adapted, planned, decoded and exported.
USES_THE_LAYER = """
import json, sys, torch
from pocketmind.model import InputError, Sampling, load_model
from pocketmind.model.generation.texts import generate_replies
from pocketmind.scripts import convert_model
from pocketmind.scripts.plan_memory import plan_memory
from pocketmind.trainer import train_lora, train_pretrain

pretrain, lora, weights = json.loads(sys.argv[1])
assert train_pretrain.main(pretrain).state == train_lora.main(lora).state == "finished"
loaded = load_model(weights, device="cpu")
prompts = [[1, 70, 80, 90], [1, 60], [1, 50, 40]]
for reply in generate_replies(loaded, prompts, Sampling(8, temperature=0), slots=2):
    logits = loaded.model(torch.tensor([reply.prompt + reply.tokens[:-1]]))[0, len(reply.prompt) - 1 :]
    assert logits.argmax(-1).tolist() == reply.tokens
print(plan_memory(["--from_weight", weights])[0]["parameters"])
try:
    convert_model.main(["--weight", weights, "--to", "transformers", "--output", weights + ".hf"])
except InputError as refusal:
    print(refusal)
"""


def test_the_new_layer_works_everywhere_after_edits_in_one_file(tree_with_layer, stage_flags, tmp_path):
    tree, weights = tree_with_layer(), str(tmp_path / "run_32.pth")
    pretrain = stage_flags("pretrain", tmp_path, "--recipe", "fast", "--use_checkpoint")
    lora = stage_flags("lora", tmp_path / "lora", "--from_weight", weights, "--lora_targets", "back_proj")
    (tree / "use.py").write_text(USES_THE_LAYER)
    done = run(tree / "use.py", json.dumps([pretrain, lora, weights]))

    trained = torch.load(weights, weights_only=True)
    count = sum(tensor.numel() for name, tensor in trained.items() if name != "lm_head.weight")
    assert f"Model: {count:,} parameters" in done.stderr and "WARNING: this model" not in done.stderr
    assert done.stdout.split()[0] == str(count) and "look_back" in done.stdout
    moments = torch.load(tmp_path / "run_32/checkpoint_0000006.pt")["state"]["optimizer"]
    assert moments["model.layers.1.look_back.back_proj.weight.momentum"].any()
    assert all("back_proj" in name for name in torch.load(tmp_path / "lora/run_32.pth"))


def test_a_layer_that_reads_the_row_itself_is_refused_before_anything_is_written(
    tree_with_layer, stage_flags, tmp_path
):
    tree = tree_with_layer("layout.previous(self.norm(x))", "F.pad(self.norm(x), (0, 0, 1, -1))")
    said = run(tree / "trainer/train_pretrain.py", *stage_flags("pretrain", tmp_path), expect=2).stderr
    assert "depend on its neighbours" in said and "layout.previous" in said
    assert not list(tmp_path.glob("run_32/checkpoint*"))


def test_chat_points_out_a_layer_that_cannot_decode(tree_with_layer, stage_flags, tmp_path):
    by_hand = "self.norm(x).roll(1, 0) * (layout.positions[:, None] > 0)"
    tree = tree_with_layer("layout.previous(self.norm(x))", by_hand)
    trained = run(tree / "trainer/train_pretrain.py", *stage_flags("pretrain", tmp_path))
    chatted = run(tree / "eval_model.py", "--weight", tmp_path / "run_32.pth", "--prompt", "the")
    assert "its replies are wrong" in trained.stderr and "its replies are wrong" in chatted.stderr


def test_the_new_stage_trains_and_logs_its_metric(stage_flags, train, tmp_path):
    script = copy_source(tmp_path / "tree") / "trainer/train_focal.py"
    script.write_text(block("python"), encoding="utf-8")
    run(script, *stage_flags("sft", tmp_path / "focal"))
    _, first, *_, last = read_jsonl(tmp_path / "focal/run_32/metrics.jsonl")
    assert first["loss"] < first["cross_entropy"] == pytest.approx(train("sft", "plain").losses[0], abs=1e-5)
    assert last["val_loss"] < last["val_cross_entropy"]
