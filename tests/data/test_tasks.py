import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.data import limits, prompt_messages
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.data import DataSettings
from rollstream.schemas.records import Task
from tests.support.data import load_tasks

ROWS = [{"prompt": "José\u2028?", "answer": 2}, {"prompt": "2 + 2", "answer": "4"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
JSONL = "\n".join(LINES) + "\n"
GOOD = b'{"prompt": "a", "answer": 1}\n'


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "train.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_tasks(DataSettings(train=str(path), fields=["answer"]))

    return load


FORMS = {
    "jsonl": JSONL,
    "no last newline": JSONL.rstrip(),
    "crlf and blank lines": "\r\n" + JSONL.replace("\n", "\r\n \r\n"),
    "joined files with marks": "".join(f"\ufeff{line}\n" for line in LINES),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array": json.dumps(ROWS),
    "array with a last comma": f"[\n{LINES[0]},\n{LINES[1]},\n]\n",
    "utf-16": JSONL.encode("utf-16"),
    "utf-16 with no mark": JSONL.encode("utf-16-be"),
    "gzip": gzip.compress(JSONL.encode()),
    "gzip array": gzip.compress(json.dumps(ROWS, indent=1).encode("utf-8-sig")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(load, form):
    assert [task.row for task in load(FORMS[form])] == ROWS


def test_sources_are_lines(load):
    assert [t.source for t in load(f"\n{LINES[0]}\n\n{LINES[1]}")] == [
        "train.jsonl:2",
        "train.jsonl:4",
    ]
    assert load(json.dumps(ROWS, indent=1))[1].source == "train.jsonl:6 (row 2)"


def test_large_rows_across_read_boundaries(load):
    rows = [{"prompt": "x" * 3_900_000, "answer": number} for number in range(5)]
    tasks = load("\n".join(map(json.dumps, rows)))
    assert [task.row for task in tasks] == rows
    assert tasks[-1].source == "train.jsonl:5"


def row(prompt):
    return GOOD + json.dumps({"prompt": prompt, "answer": 1}).encode()


BAD = {
    ":2: the row has no field 'prompt' (data.prompt_field); its fields: 'question', 'answer'": (
        GOOD + b'{"question": "a", "answer": 1}'
    ),
    ":2: the row has no field 'answer' (data.fields)": GOOD + b'{"prompt": "a"}',
    ":1: the row has null in the field 'answer'": b'{"prompt": "a", "answer": null}',
    ":2: the field 'prompt' is empty": row(" "),
    ":2: the field 'prompt' must be text or a list": row(7),
    ":2: the field 'prompt' has a message (number 1) without": row([{"from": "human"}]),
    ":2: the field 'prompt' has no message with the role 'user'; its roles: ['User']": row(
        [{"role": "User", "content": "a"}]
    ),
    ":2: the field 'prompt' ends with the assistant's": row(
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    ),
    ":2: the row is not valid JSON": GOOD + b'{"prompt": "a"\n' + GOOD,
    ":2: a row must be a JSON object": GOOD + b'"a"',
    ":2: the field 'prompt' is not valid Unicode": GOOD + b'{"prompt": "\\udce9", "answer": 1}',
    ":1: the field 'answer' holds NaN": b'{"prompt": "a", "answer": NaN}',
    ":1: the field 'answer' appears twice": b'{"prompt": "a", "answer": 1, "answer": 2}',
    ":2: the file ends before its array does": b"[" + GOOD,
    ":2: there is more after the array": b"[]\n[]",
    ":1: this is not a JSON object: data must be JSONL": b"prompt,answer\na,1\n",
    " is Parquet, but damaged or cut off": b"PAR1\x00\x00",
    " is a workbook or zip archive, but damaged": b"PK\x03\x04",
    " is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    ": the gzip file is damaged or cut off": gzip.compress(GOOD * 100)[:-12],
    " has no rows": b"\n",
    ":2: the row is larger than 4 MB": row("é" * 2_100_000),
    ":1: the row is larger than 4 MB": gzip.compress(b'{"a": "')
    + gzip.compress(b"x" * 10**6) * 9000,
    ":1: the row is nested more than 64": b'{"a": ' + b"[" * 70 + b"]" * 70 + b"}",
    ":2: the row is nested more than 64": GOOD + b'{"a": ' * 100_000,
}


@pytest.mark.parametrize("message", BAD)
def test_bad_data_gets_one_message(load, message):
    with pytest.raises(InputError) as error:
        load(BAD[message])
    assert "train.jsonl" + message in str(error.value)


def test_limits_on_the_whole_data(load, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    monkeypatch.setattr(limits, "MAX_DATA_BYTES", 1000)
    with pytest.raises(InputError, match="more than 2 rows"):
        load(GOOD * 3)
    with pytest.raises(InputError, match="the data is larger than"):
        load(gzip.compress(b" " * 2000))


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(VALUES, min_size=1, max_size=3), st.booleans())
def test_rows_arrive_unchanged(tmp_path_factory, values, as_array):
    rows = [{"prompt": "p", "value": value} for value in values]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(f"[{','.join(lines)}]" if as_array else "\n".join(lines))
    assert [task.row for task in load_tasks(DataSettings(train=str(path)))] == rows


def files_read(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"PAR1" if name.endswith("parquet") else GOOD)
    return [task.source.removesuffix(":1") for task in load_tasks(DataSettings(train=str(folder)))]


@pytest.mark.parametrize(
    ("read", "ignored"),
    [
        (["train.jsonl"], ["test.jsonl", "extra.jsonl", "train.jsonl.gz", "train.parquet"]),
        (["train/0.jsonl", "train/1.json"], ["test/0.jsonl", "train/dataset_info.json"]),
        (["mathTrain2.jsonl"], ["mathTest.jsonl", "constraints.jsonl"]),
        (
            ["contest.jsonl", "latest.jsonl"],
            ["gsm_test.jsonl", "dev.json", "._a.json", "README.md"],
        ),
    ],
)
def test_a_folder_gives_its_train_split(tmp_path, read, ignored):
    assert files_read(tmp_path, read + ignored) == read


@pytest.mark.parametrize(
    ("names", "message"),
    [(["test.jsonl"], "file to train on"), (["train.parquet", "other.jsonl"], "is Parquet")],
)
def test_a_folder_never_falls_back_to_other_splits(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        files_read(tmp_path, names)


def test_text_becomes_a_user_message():
    task = Task(row={"q": "2 + 2"}, source="")
    assert prompt_messages(task, DataSettings(prompt_field="q", system="Add.", suffix="?")) == [
        {"role": "system", "content": "Add."},
        {"role": "user", "content": "2 + 2?"},
    ]


def test_a_conversation_keeps_its_system_message_and_the_row_is_untouched():
    turns = [("system", "own"), ("user", "a"), ("assistant", "b"), ("user", "c")]
    task = Task(
        row={"prompt": [{"role": r, "content": c, "name": None} for r, c in turns]}, source=""
    )
    messages = prompt_messages(task, DataSettings(system="other", suffix="!"))
    assert [tuple(message.values()) for message in messages] == [*turns[:3], ("user", "c!")]
    assert task.row["prompt"][-1]["content"] == "c"
