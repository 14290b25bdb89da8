"""Classical Chinese poems: make the training files, and judge the model. docs/poems.md has the whole run.

python examples/poems.py prepare chinese-poetry     writes three files into dataset/poems/
python examples/poems.py judge out/poems/full_sft_128.pth
"""

import argparse
import json
import random
import re
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it needs no install

# Each form's characters in a line, and its couplets (pairs of lines).
FORMS = {"五言絕句": (5, 2), "七言絕句": (7, 2), "五言律詩": (5, 4), "七言律詩": (7, 4)}
FOLDER = Path("dataset/poems")
TEST_TITLES, SFT_POEMS = 200, 60_000


def form_of(poem: str) -> str | None:
    """By the number and length of its lines. Rhyme and tones are not checked."""
    for form, (characters, couplets) in FORMS.items():
        line = f"[\u3400-\u9fff\U00020000-\U0003ffff]{{{characters}}}"
        if re.fullmatch("\n".join([f"{line}[，。？！]{line}[。？！]"] * couplets), poem):
            return form
    return None


def prepare(clone: Path) -> None:
    files = sorted(clone.glob("全唐诗/poet.*.json"))
    if not files:
        sys.exit(f"{clone} has no 全唐诗/poet.*.json. Give the folder that git cloned chinese-poetry into.")
    records = [record for file in files for record in json.loads(file.read_bytes())]
    titles = {"\n".join(record["paragraphs"]): record["title"] for record in records}  # each poem once
    poems = [poem for poem in titles if poem]
    random.Random(0).shuffle(poems)

    # Three parts that share no poem. The test's titles are in neither of the others.
    regular = [poem for poem in poems if form_of(poem) and 0 < len(titles[poem]) <= 12]
    unseen = list(dict.fromkeys(titles[poem] for poem in regular))[-TEST_TITLES:]
    left_out = set(unseen)
    for_sft = [poem for poem in regular if titles[poem] not in left_out][:SFT_POEMS]
    taken = set(for_sft)
    parts = {
        "pretrain": [{"text": poem} for poem in poems if poem not in taken and titles[poem] not in left_out],
        "sft": [{"question": f"{form_of(poem)}：{titles[poem]}", "answer": poem} for poem in for_sft],
        "test": [{"title": title, "form": list(FORMS)[i % 4]} for i, title in enumerate(unseen)],
    }
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, rows in parts.items():
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (FOLDER / f"{name}.jsonl").write_text(text, encoding="utf-8")
        print(f"{FOLDER / name}.jsonl: {len(rows):,} records")


def judge(weights: Path) -> None:
    """One try for each title, with chat's default sampling."""
    from pocketmind.model import Sampling, load_model, respond

    model, right = load_model(weights), 0
    tests = [json.loads(line) for line in (FOLDER / "test.jsonl").read_bytes().splitlines()]
    for seed, test in enumerate(tests):
        request = f"{test['form']}：{test['title']}"
        poem = respond(model, request, Sampling(max_new_tokens=200, seed=seed))
        right += (is_right := form_of(poem) == test["form"])
        if seed < len(FORMS) or not is_right:
            print(f"{request}{'' if is_right else '  (wrong form)'}\n{poem}\n")
    print(f"{right} of {len(tests)} poems have the form asked for ({right / len(tests):.1%}).")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["prepare", "judge"])
    parser.add_argument("path", type=Path, help="the clone of chinese-poetry, or the weights")
    args = parser.parse_args()
    {"prepare": prepare, "judge": judge}[args.job](args.path)
