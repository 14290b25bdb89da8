import json
import re

import pytest

from pocketmind.dataset.bpe import learn_tokenizer
from pocketmind.dataset.standard_files import PRETRAIN_FILE, SFT_FILE, advised_length, default_file
from pocketmind.model.chat import MINIMIND2, encode_chat, parse_messages
from tests.dataset.corpora import assistant, user
from tests.helpers import read_jsonl, reference_file, write_jsonl

# MiniMind's six tools, with model-written descriptions.
TOOLS = {
    "calculate_math": ("计算一个数学表达式的值", {"expression": "数学表达式，如 12*7"}),
    "unit_converter": ("在两种单位之间换算", {"value": "数值", "from_unit": "原单位", "to_unit": "目标单位"}),
    "get_current_weather": ("查询某地现在的天气", {"location": "城市名称"}),
    "get_exchange_rate": ("查询两种货币的汇率", {"from_currency": "原货币", "to_currency": "目标货币"}),
    "get_current_time": ("查询某个时区的当前时间", {"timezone": "时区名称"}),
    "translate_text": ("把文本翻译成另一种语言", {"text": "要翻译的文本", "target_language": "目标语言"}),
}


def schema(name, description, arguments):
    properties = {key: {"type": "string", "description": about} for key, about in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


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


def test_only_the_files_with_tools_get_a_length():
    assert advised_length([f"dataset/{SFT_FILE}"]) == advised_length(["mine.jsonl", "sft_t2t.jsonl"]) == 1536
    for paths in ([], [PRETRAIN_FILE], ["sft_mini_512.jsonl"], [f"my_{SFT_FILE}"]):
        assert advised_length(paths) is None


def test_that_length_keeps_a_row_with_every_tool_under_a_mostly_chinese_tokenizer(tmp_path):
    records = read_jsonl(reference_file("data/pretrain_val.jsonl"))
    chinese = [r for r in records if len(re.findall("[一-鿿]", r["text"])) > 0.3 * len(r["text"])]
    tokenizer = learn_tokenizer([str(write_jsonl(tmp_path / "a.jsonl", chinese))])
    tools = json.dumps([schema(name, *about) for name, about in TOOLS.items()], ensure_ascii=False)
    row = [
        {"role": "system", "content": "", "tools": tools},
        user("帮我算一下347乘以29等于多少？"),
        assistant("", tool_calls=[{"name": "calculate_math", "arguments": {"expression": "347*29"}}]),
        {"role": "tool", "content": '{"result": "10063"}'},
        assistant("347乘以29等于10063。"),
    ]
    ids, supervised = encode_chat(tokenizer, MINIMIND2, parse_messages(row))
    end_of_call = ids.index(tokenizer.end_id, supervised.index(True))
    assert 1024 < end_of_call <= advised_length([SFT_FILE])
