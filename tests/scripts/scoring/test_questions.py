import pytest

from pocketmind.dataset.read.reader import DEFAULT_OPTIONS, ReadOptions
from pocketmind.errors import InputError
from pocketmind.scripts.scoring.questions import Question, read_exam
from tests.helpers import reference_file, write_jsonl

CEVAL = 'id,question,A,B,C,D,answer\n0,"一年有几个季节，\n""季""指什么？ ",一,二,None,四,D\n'
CMMLU = ",Question,A,B,C,D,Answer\n0,一加一等于几,1,2,3,4,B\n"


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def read(*paths, limit=None, options=DEFAULT_OPTIONS):
    return read_exam([str(path) for path in paths], options, limit)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gb18030", "utf-16"])
def test_ceval_as_a_spreadsheet_saves_it(tmp_path, encoding):
    path = write(tmp_path / "law_val.csv", CEVAL.replace("\n", "\r\n") + ",,,,,,\r\n", encoding)
    prompt = (
        "以下是中国关于法学的单项选择题，请选出其中的正确答案。\n\n"
        '一年有几个季节，\n"季"指什么？\nA. 一\nB. 二\nC. None\nD. 四\n答案：'
    )
    assert read(path) == {"law": [Question(prompt, tuple("ABCD"), 3)]}


def test_cmmlu_and_ones_own_tables(tmp_path):
    write(tmp_path / "education.csv", CMMLU)
    write(tmp_path / "mine.csv", "question;A;B;C;answer\nIs ice cold?;yes;no;; ｂ\n")
    exam = read(tmp_path)
    assert exam["education"][0].prompt.startswith(
        "以下是关于教育学的单项选择题，请直接给出正确答案的选项。\n\n一加一"
    )
    assert exam["mine"] == [Question("Is ice cold?\nA. yes\nB. no\nAnswer:", ("A", "B"), 1)]


def test_written_choices(tmp_path):
    queries = ["Question: Why?\n", "Question: Why?\nAnswer: ", "The sky is", "left out"]
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"query": q, "choices": ["blue", 7], "gold": 1} for q in queries]
    )
    prompts = ["Question: Why?\nAnswer:", "Question: Why?\nAnswer:", "The sky is"]
    assert read(path, limit=3) == {"a": [Question(prompt, ("blue", "7"), 1) for prompt in prompts]}


def test_a_whole_download_is_scored_on_its_usual_split(tmp_path):
    write(tmp_path / "ceval/val/high_school_biology_val.csv", CEVAL)
    write(tmp_path / "ceval/dev/high_school_biology_dev.csv", CEVAL)
    write(tmp_path / "ceval/test/high_school_biology_test.csv", "id,question,A,B,C,D\n0,q,1,2,3,4\n")
    write(tmp_path / "cmmlu/dev/high_school_biology.csv", CMMLU)
    write(tmp_path / "cmmlu/test/high_school_biology.csv", CMMLU)
    assert list(read(tmp_path)) == [
        "ceval/val/high_school_biology_val.csv",
        "cmmlu/test/high_school_biology.csv",
    ]
    assert list(read(tmp_path / "ceval/dev")) == ["high_school_biology"]
    with pytest.raises(InputError, match="line 2: a question has no answer.*val folder"):
        read(tmp_path / "ceval/test")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *(({"gold": gold}, "gold") for gold in (2, -1, True, 0.5, None, "A")),
        *(({"choices": choices}, "choices") for choices in ("ab", ["a"], ["a", None])),
        ({"query": " "}, "query"),
        ({"query": None, "text": "prose"}, "not a multiple-choice question"),
        ({"query": None, "question": "q", "A": "x", "B": "y", "answer": "AB"}, "one of A, B"),
    ],
)
def test_a_bad_question_is_named_or_skipped(tmp_path, capsys, change, cause):
    good = {"query": "q", "choices": ["a", "b"], "gold": 0}
    path = write_jsonl(tmp_path / "bad.jsonl", [good, {**good, **change}])
    with pytest.raises(InputError, match=f"bad.jsonl, line 2: .*{cause}"):
        read(path)
    assert len(read(path, options=ReadOptions(skip_bad_records=True))["bad"]) == 1
    assert "Skipped 1" in capsys.readouterr().err


def test_the_real_exams_are_read_whole():
    for name, subjects, questions in (("ceval", 52, 1346), ("cmmlu", 8, 1507), ("en", 2, 4214)):
        exam = read(reference_file(f"data/eval/{name}"))
        assert (len(exam), sum(map(len, exam.values()))) == (subjects, questions)
        assert all(q.prompt.startswith(("以下是", "Question:")) for some in exam.values() for q in some)
