"""The READMEs' commands, run as written, on toy data under MiniMind's file names."""

import re
import shlex
import shutil

import pytest

from tests.helpers import ROOT, run

# These are slow or need a network, so the test that is named runs them in its own setting.
RUN_ELSEWHERE = {
    "scripts/quickstart.py": "tests/test_quickstart.py",
    "scripts/download_data.py": "tests/scripts/test_download_data.py",
    "scripts/serve_openai_api.py": "tests/scripts/server",
    "scripts/check.py": ".ci/run",
}
SMALL = {
    "trainer/train_pretrain.py": ["--preset", "tiny", "--max_steps", 3],
    "trainer/train_full_sft.py": ["--max_steps", 3],
    "eval_model.py": ["--max_new_tokens", 8],
}


def commands(name):
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / name).read_text(encoding="utf-8"), re.DOTALL)
    return [
        words
        for block in blocks
        for line in block.replace("\\\n", " ").splitlines()
        if (words := shlex.split(line, comments=True))
    ]


def test_both_languages_give_the_same_commands():
    assert commands("README.md") == commands("README.zh-CN.md")


@pytest.mark.parametrize("page", sorted(path.name for path in ROOT.glob("docs/zh/*.md")))
def test_a_chinese_page_has_the_english_pages_commands_and_code(page):
    """A Chinese page may end sooner: measurements are given once, at the end of the English one."""
    chinese = commands(f"docs/zh/{page}")
    assert chinese == commands(f"docs/{page}")[: len(chinese)]
    code, translated = (
        re.findall(r"```(?:pycon|python|diff)\n.*?```", (ROOT / folder / page).read_text("utf-8"), re.DOTALL)
        for folder in ("docs", "docs/zh")
    )
    assert code == translated and (code or chinese)


def test_the_commands_run_in_order(toy, tmp_path):
    (tmp_path / "dataset").mkdir()
    shutil.copy(toy.text, tmp_path / "dataset/pretrain_t2t_mini.jsonl")
    shutil.copy(toy.chats, tmp_path / "dataset/sft_t2t_mini.jsonl")
    shutil.copy(toy.chats, tmp_path / "my_held_out.jsonl")
    for program, script, *flags in commands("README.md"):
        assert program == "python"
        if script in RUN_ELSEWHERE:
            assert (ROOT / RUN_ELSEWHERE[script]).exists()
            usage = run(script, "--help").stdout
            assert all(flag in usage for flag in flags if flag.startswith("--"))
        else:  # the variable keeps out/ and dataset/ in the current folder
            run(
                script,
                *flags,
                *SMALL.get(script, []),
                cwd=tmp_path,
                env={"POCKETMIND_INSTALLED": "1"},
                input="",
            )
    assert (tmp_path / "out/full_sft_128.pth").exists()


def test_every_link_in_the_docs_leads_somewhere():
    for page in [*ROOT.glob("README*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "out/README.md"]:
        for target, part in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            file = page.parent / (target or page.name)
            assert file.exists(), f"{page.name} links to {target}"
            if part:
                headings = re.findall(r"^#+ (.*)", file.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert part in anchors, f"{page.name} links to {target}#{part}"
