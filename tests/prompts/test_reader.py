import json
import sys

import datasets
import pytest

from hf_specsample.prompts import Example, read_examples
from tests import toys

PROMPTS = ["Café, please; now", 'Say "hi"']
CSV = 'id,prompt\n1,"Café, please; now"\n2,"Say ""hi"""\n'
JSONL = "".join(json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS)
CLEAN = {"a.csv": CSV, "a.jsonl": JSONL, "a.txt": "\n".join(PROMPTS), "a.json": json.dumps(PROMPTS, indent=1)}


def turn(role, content):
    return {"role": role, "content": content}


EXPECTED = [Example([turn("user", prompt)]) for prompt in PROMPTS]


def read(folder, name, data, **options):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_examples(str(folder / name), **options)


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_encodings_and_line_ends_change_nothing_and_need_no_extra(name, encoding, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    for ending in ("\n", "\r\n", "\r", "\n\n"):
        assert read(tmp_path, name, CLEAN[name].replace("\n", ending).encode(encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'ID;Prompt \n1;"Café, please; now"\n;\n2;"Say ""hi"""'),
        ("a.csv", "My prompts, March\n\n" + CSV),
        ("a.csv", "Prompt\n\n" + CSV),
        ("a.csv", "sep=,\n" + CSV),
        ("a.CSV", 'prompt\nCafé, please; now\n"Say ""hi"""\n'),
        ("a.tsv", 'text\tid\nCafé, please; now\t1\nSay "hi"\n'),
        ("a.json", JSONL),
        ("a.json", json.dumps({"version": 1, "data": [{"text": prompt} for prompt in PROMPTS]})),
        ("a.json", json.dumps({"prompt": PROMPTS})),
        ("a.json", json.dumps({"prompt": dict(enumerate(PROMPTS))})),
    ],
)
def test_other_layouts_give_the_same_prompts(name, text, tmp_path):
    assert read(tmp_path, name, text) == EXPECTED


CHAT = [turn("system", "s"), turn("user", "a"), turn("assistant", "b"), turn("user", "c"), turn("assistant", "d")]
SHARED = [{"from": {"user": "human", "assistant": "gpt"}.get(t["role"], "system"), "value": t["content"]} for t in CHAT]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": CHAT}, Example(CHAT[:4], "d")),
        ({"conversations": SHARED}, Example(CHAT[:4], "d")),
        ({"messages": json.dumps(CHAT)}, Example(CHAT[:4], "d")),
        ({"prompt": CHAT[:2], "completion": CHAT[2:3]}, Example(CHAT[:2], "b")),
        ({"system": "s", "prompt": "a", "answer": 4}, Example(CHAT[:2], "4")),
        ({"category": "qa", "turns": ["a", "c"]}, Example(CHAT[1:2], category="qa")),
        (
            {"task_id": "HumanEval/3", "prompt": "\ndef f():\n"},
            Example([turn("user", "\ndef f():\n")], None, "HumanEval"),
        ),
    ],
)
def test_conversations_end_at_the_last_user_turn(record, expected, tmp_path):
    assert read(tmp_path, "a.jsonl", json.dumps(record)) == [expected]


def test_a_column_can_be_chosen(tmp_path):
    assert read(tmp_path, "a.csv", "prompt,Question\nno,a\n", column="question") == [Example(CHAT[1:2])]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: invalid JSON"),
        ("a.json", '[\n"a",\n"b"\n"c"]', "line 4: invalid JSON"),
        ("a.json", '[\n"a",\n7\n]', "line 3: the prompt must be text"),
        ("a.jsonl", '{"prompt": "a", "text": "b"}', "line 1: 'prompt' and 'text' could each be"),
        ("a.jsonl", '{"prompt": "a"}\n{"question": "b"}', "line 2: no prompt column .* found 'question'"),
        ("a.jsonl", json.dumps({"messages": CHAT[:1]}), "line 1: the conversation has no user turn"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1: a message needs"),
        ("a.csv", 'id,prompt\n1,"two\nlines"\n2,\n', "line 4: the prompt is empty"),
        ("a.csv", "id,prompt\n1,a, b\n", "line 2: 3 cells under 2 columns"),
        ("a.csv", 'id,prompt\n1,"open\n2,b\n', "line 2: broken quoting"),
        ("a.csv", "id;question\n1;a\n", "line 1: no prompt column .* 'id', 'question'"),
        ("a.csv", "question,type\na,text\nb,code\n", "line 1: no prompt column"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1: two columns"),
        ("a.txt", "a\ncafé\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.txt", "a\rb\rcafé".encode("mac_roman"), "line 3: this is not UTF-8"),
        ("a.txt", "\ufeffa\nb\n".encode() + b"\xff", "line 3: this is not UTF-8"),
        ("a.txt", "a\nb".encode("utf-16"), "line 1: this is not UTF-8 .* Save the file with the encoding UTF-8"),
        ("a.csv", CSV.replace("é", "e").encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.txt", b"abcd\ne\0", "line 2: this is not UTF-8"),
        ("a.jsonl", '{"prompt": "a", "tools": "hammer"}', "line 1: the 'tools' cell is not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "tools": [1]}', "line 1: 'tools' must be a list of JSON objects"),
        ("a.jsonl", '{"prompt": "a", "tools": [{"name": "\\udc00"}]}', "line 1: .* only half of a character"),
        ("a.jsonl", '{"prompt": "a", "chat_template_kwargs": {"chat_template": ""}}', "line 1: .* own template"),
        ("a.jsonl", '"a"\n"half \\ud83d"', "line 2: .* only half of a character"),
        ("a.jsonl", '"a"\n{"system": "\\udc00", "prompt": "a"}', "line 2: .* only half of a character"),
        pytest.param("a.jsonl", '"a"\n' + "[" * 100_000, "line 2: it is nested too deeply", id="deep"),
        pytest.param("a.csv", "messages\n" + "[" * 100_000, "line 2: it is nested too deeply", id="deep cell"),
        pytest.param("a.jsonl", '"a"\n' + "1" * 5000, "line 2: a number is too long", id="long number"),
        ("a.json", '{"version": 1, "data": [\n"a",\n""\n]}', "line 3: the prompt is empty"),
        ("a.json", '{"id": [1, 2],\n"prompt": ["a",\nnull]}', "line 3: the prompt is empty"),
        ("a.json", '{"prompt": {"0": "a",\n"1": 7}}', "line 2: the prompt must be text"),
        ("a.txt", " \n", "no prompts"),
        ("a.xlsx", "a", "cannot tell the format"),
        ("a.parquet", "a", "cannot read it"),
    ],
)
def test_errors_name_the_file_the_line_and_the_cause(name, data, message, tmp_path):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, name, data)


def test_parquet_and_saved_data_sets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    rows = datasets.Dataset.from_dict({"prompt": PROMPTS})
    rows.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(one=rows.select([0]), two=rows).save_to_disk(tmp_path / "saved")
    assert read_examples(str(tmp_path / "a.parquet")) == read_examples(str(tmp_path / "saved"), split="two") == EXPECTED
    with pytest.raises(ValueError, match="Choose one of one, two with --split"):
        read_examples(str(tmp_path / "saved"))


def test_only_a_hub_name_goes_to_the_hub(monkeypatch):
    asked, rows = [], datasets.Dataset.from_dict({"prompt": PROMPTS})
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, split: asked.append((*name, split)) or rows)
    assert read_examples("someone/chats:short", split="test") == EXPECTED
    with pytest.raises(ValueError, match=r"data/a\.jsonl: no such file"):
        read_examples("data/a.jsonl", split="test")
    assert asked == [("someone/chats", "short", "test")]


def test_encoding_gives_the_serving_prompt():
    plain, chat = toys.tokenizer(), toys.tokenizer(chat=True)
    assert plain.decode(Example(CHAT[:2]).encode(plain)) == "s\na"
    assert chat.decode(Example(CHAT[:2]).encode(chat)) == "<s>system: s</s><s>user: a</s><s>assistant: "
