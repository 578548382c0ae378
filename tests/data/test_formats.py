import csv
import datetime
import decimal
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.data import demonstration, evaluation_tasks, prompt_messages, training_tasks
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.data import DataSettings
from tests.support.data import chat, load_tasks, recipe_of, write_jsonl

ROWS = [
    {"prompt": 'José, "hi";\nbye', "answer": 5, "id": "007"},
    {"prompt": "42", "answer": -2.5, "id": "12"},
]
CSV = 'prompt,answer,id\n"José, ""hi"";\nbye",5,007\n42,-2.5,12\n'


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return text.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(content, name="a.csv", prompted=True, **keys):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_tasks(DataSettings(train=str(tmp_path / name), **keys), prompted=prompted)

    return load


FORMS = {
    "plain.csv": CSV,
    "mark.csv": CSV.encode("utf-8-sig"),
    "utf-16.tsv": table(ROWS, delimiter="\t").encode("utf-16"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + table(ROWS, delimiter=";"),
    "tabs.csv": table(ROWS, delimiter="\t"),
    "blank rows.csv": "\n" + CSV.replace("007\n", "007\n\n,,\n \n") + ",,\n",
    "title.csv": 'Sums, "easy" ones,,\nSaved,today,\n\n' + CSV,
    "spaces.csv": CSV.replace("prompt,answer", " prompt\xa0,answer "),
    "typed.csv": 'prompt, answer, id\n"José, ""hi"";\nbye", 5, "007"\n42, -2.5, 12\n',
    "numbers as text.csv": table(ROWS, quoting=csv.QUOTE_ALL),
    "index.csv": table([{"": n} | row for n, row in enumerate(ROWS)]),
    "joined.csv": "\ufeff".join(table([row]) for row in ROWS),
    "packed.CSV.gz": gzip.compress(CSV.encode("utf-16")),
    "json.csv": json.dumps(ROWS),
    "a.parquet": parquet(ROWS),
    "a.parquet.gz": gzip.compress(parquet(ROWS)),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(load, name):
    assert [task.row for task in load(FORMS[name], name)] == ROWS


def test_rows_have_the_numbers_that_a_spreadsheet_shows(load):
    assert [task.source for task in load('"A\ntitle"\n\n' + CSV)] == ["a.csv:4", "a.csv:5"]
    assert [task.source for task in load("sep=,\n" + CSV)] == ["a.csv:2", "a.csv:3"]


@pytest.mark.parametrize("separator", ";:^\t")
def test_the_separator_that_a_file_declares_is_used(load, separator):
    tasks = load(f"sep={separator}\r\na,b{separator}c\r\n1,x{separator}2\r\n", prompted=False)
    assert [task.row for task in tasks] == [{"a,b": "1,x", "c": 2}]


@pytest.mark.parametrize("cell", ["[1, 2]", "['b', 'a']", '{"x": 1}', "[0,1]"])
@pytest.mark.parametrize(("column", "mapped"), [("Answer", {}), ("key", {"answer": "key"})])
def test_an_answer_that_looks_like_a_list_stays_text(load, cell, column, mapped):
    (task,) = load(table([{"prompt": "p", column: cell, "numbers": "[1, 2]"}]), columns=mapped)
    assert (task.row["answer"], task.row["numbers"]) == (cell, [1, 2])


@pytest.mark.parametrize(
    "body", ['"Say hi,1\nb,2\nc is 5",3\n', 'a,"one\nb,two"\n', '"Hi, you,1\n\nb,2\nc",3\n']
)
def test_rows_that_an_open_quote_merges_are_announced(load, body):
    (note,) = load(f"prompt,n\nz,0\n{body}").notes
    assert note.startswith("a.csv:3: a quoted cell spans lines that look like rows")


def test_a_spreadsheet_error_is_announced(load):
    (note,) = load("prompt,answer\nWhat is #N/A?,1\nb,#DIV/0!\nc,#N/A\n").notes
    assert note.startswith("a.csv:3: a spreadsheet's error")
    assert "in 2 of the rows" in note


def test_ordinary_line_breaks_in_a_cell_get_no_note(load):
    assert load('prompt,n\n"Dear Al,\nthanks.\nBo",1\n"a\nb",2\n').notes == []


@pytest.mark.parametrize(("blank", "total"), [(1, 3), (3, 8), (10, 100)])
def test_a_few_blank_labels_are_counted_and_passed_over(load, blank, total):
    rows = [{"prompt": f"q{n}", "label": " " if n < blank else "yes"} for n in range(total)]
    tasks = load(table(rows), fields=["label"], holdout=1)
    assert [task.row["label"] for task in tasks] == ["yes"] * (total - blank - 1)
    (note,) = tasks.notes
    assert f"{blank} of {total} rows" in note
    assert "a.csv:2: the row has null in the field 'label'" in note


@pytest.mark.parametrize(("blank", "total"), [(2, 4), (4, 20), (11, 100)])
def test_many_blank_labels_are_an_error(load, blank, total):
    rows = [{"prompt": f"q{n}", "label": "" if n < blank else "yes"} for n in range(total)]
    with pytest.raises(InputError, match=f"a.csv:2: .*'label'.* {blank} of {total} rows"):
        load(table(rows), fields=["label"])


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('One, "two"\r\n\r\n  3\tfour\n', [{"text": 'One, "two"'}, {"text": "  3\tfour"}]),
        ("[1] A source", [{"text": "[1] A source"}]),
        ('{"text": "a"}\n', [{"text": "a"}]),
        ("text\tn\r\nä\t1\r\n".encode("utf-16"), [{"text": "ä", "n": 1}]),
    ],
)
def test_a_text_file_has_a_row_a_line_unless_it_is_json_or_a_table(tmp_path, content, rows):
    (tmp_path / "README.txt").write_text("About the data")
    (tmp_path / "a.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    assert [task.row for task in training_tasks(recipe_of("sft", train=str(tmp_path)))] == rows


def test_a_header_is_found_without_a_known_name(load):
    tasks = load("Orders;\ncity;n\nOslo, Norway;1\nRome;2\n", prompted=False)
    assert [task.row for task in tasks] == [
        {"city": "Oslo, Norway", "n": 1},
        {"city": "Rome", "n": 2},
    ]


def test_a_column_is_found_in_any_letter_case_and_keeps_its_own_name(load):
    own = {"PROMPT": "1", "Answer": 2}
    assert load("PROMPT,Answer\n1,2\n")[0].row == own | {"prompt": "1", "answer": 2}
    task = load(json.dumps({" Prompt": "a", "ANSWER": 2}), "a.jsonl", fields=["answer"])[0]
    assert task.row == {" Prompt": "a", "ANSWER": 2, "prompt": "a", "answer": 2}


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", " 20 ", "", "0.5"], [1, 20, None, 0.5]),
        (["\N{MINUS SIGN}3", "1.5E+02", "1e-05"], [-3, 150.0, 1e-5]),
        (["1", "1E5"], ["1", "1E5"]),
        (["7", "007"], ["7", "007"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["1", "12345678901234567890"], ["1", "12345678901234567890"]),
        (["1", "one", "1,000"], ["1", "one", "1,000"]),
        (["TRUE", "false"], [True, False]),
        (['{"a": null}', "['b', 1]"], [{"a": None}, ["b", 1]]),
        (["[1, 2]", "[1, 2)"], ["[1, 2]", "[1, 2)"]),
    ],
)
def test_a_column_is_typed_only_where_nothing_is_lost(load, cells, values):
    found = [task.row["v"] for task in load(table([{"prompt": "p", "v": c} for c in cells]))]
    assert json.dumps(found) == json.dumps(values)


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_messages_in_a_cell(load, write):
    messages = chat("s:Be brief.", "u:It's 2")
    tasks = load(table([{"prompt": write(messages)}, {"prompt": "[3, 1]"}]))
    assert [prompt_messages(task, DataSettings()) for task in tasks] == [messages, chat("u:[3, 1]")]


@given(
    st.lists(st.text(' a1,;\t"\né', max_size=8), min_size=1, max_size=4), st.sampled_from(",;\t")
)
def test_any_text_survives_a_table(tmp_path_factory, texts, separator):
    rows = [{"prompt": f"{text}?", "n": n} for n, text in enumerate(texts)]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(table(rows, delimiter=separator))
    assert [task.row for task in load_tasks(DataSettings(train=str(path)))] == rows


BAD = {
    ":3: the header in row 1 has 2 columns, but this row has 3": "prompt,n\na,1\nb, c,2\n",
    ":3: the header in row 1 has 2 columns, but this row has 1": "prompt,n\na,1\n1 row\n",
    ":2: a cell that begins with a quote must end with one": 'prompt,n\n"a,1\nb,2\n',
    ":3: the last row is a spreadsheet's total": "prompt,n\na,1\nTotal,1\n",
    ":1: the column 'n' appears twice": "prompt,n,n \na,1,2\n",
    ":3: the comma in '1,5' (column 'n') may mark decimals": "prompt;n\na;1\nb;1,5\n",
    ":2: the column 'prompt' holds messages that are not valid JSON": table(
        [{"prompt": json.dumps(chat("u:a"))[:-3]}]
    ),
    ":2: the row has no field 'prompt' (data.prompt_field); its fields: 'Q', 'n'": "Q,n\na,1\n",
    ":3: a cell that begins with a quote must": 'prompt,n\n"a\n\nb",1\n"c,2\n"d",3\n',
    " mixes UTF-8 with another encoding, as in 'caf\ufffd'": b"prompt\nth\xc3\xa9\ncaf\xe9\n",
    ":2: the row is larger than 4 MB": "prompt\n" + "x" * 4_000_001,
    " has no rows": "prompt,n\n",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_table_gets_one_message(load, message):
    with pytest.raises(InputError) as error:
        load(BAD[message])
    assert "a.csv" + message in str(error.value)


def test_a_verl_row_keeps_its_columns_for_the_reward(load):
    row = {
        "data_source": "openai/gsm8k",
        "prompt": chat("u:1 + 1?"),
        "reward_model": {"style": "rule", "ground_truth": "2"},
        "extra_info": {"index": 0, "hint": None},
    }
    (task,) = load(parquet([row]), "a.parquet", columns={"answer": "reward_model.ground_truth"})
    assert task.row == row | {"answer": "2"}
    assert prompt_messages(task, DataSettings()) == chat("u:1 + 1?")
    with pytest.raises(InputError, match=r"parquet:1: .* no field 'extra_info.x' \(data.columns\)"):
        load(parquet([row]), "a.parquet", columns={"answer": "extra_info.x"})


def test_parquet_values_that_json_lacks(load):
    row = {"prompt": "p", "day": datetime.date(2024, 1, 2), "price": decimal.Decimal("1.5")}
    (task,) = load(parquet([row | {"n": float("nan")}]), "a.parquet")
    assert task.row == {"prompt": "p", "day": "2024-01-02", "price": 1.5, "n": None}
    with pytest.raises(InputError, match="the field 'blob' cannot travel as JSON"):
        load(parquet([row | {"blob": b"\x89"}]), "a.parquet")


@pytest.mark.parametrize("form", ["jsonl", "parquet", "jsonl exported from arrow"])
def test_a_tool_shows_only_its_own_parameters(tmp_path, form):
    def row(name):
        function = {"name": "f", "parameters": {"properties": {name: {"type": "string"}}}}
        call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {name: "x"}}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        tools = [{"type": "function", "function": function}]
        return {"messages": [*chat("u:Go"), reply], "tools": tools}

    rows, path = [row("city"), row("amount")], tmp_path / "rows"
    if form == "parquet":
        path.write_bytes(parquet(rows))
    else:
        write_jsonl(path, rows if form == "jsonl" else pyarrow.Table.from_pylist(rows).to_pylist())
    recipe = recipe_of("sft", train=str(path))
    found = [demonstration(task, recipe.data) for task in training_tasks(recipe)]
    assert [{"messages": each.messages, "tools": each.tools} for each in found] == rows


@pytest.mark.parametrize(
    ("names", "keys", "read"),
    [
        (["train.csv", "test.csv"], {}, ["test.csv"]),
        (["train.csv", "test.csv", "val/0.csv", "val/1.csv"], {}, ["val/0.csv", "val/1.csv"]),
        (["val.csv", "test_1.csv", "test_2.csv"], {"eval_split": "test_2"}, ["test_2.csv"]),
        (["a.csv", "a.tsv", "b.csv"], {}, ["a.csv", "b.csv"]),
        (["test.csv", "eval_log.txt"], {}, ["test.csv"]),
    ],
)
def test_a_folder_gives_its_held_out_split_for_evaluation(tmp_path, names, keys, read):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("prompt\na\n")
    tasks = evaluation_tasks(recipe_of(eval=str(tmp_path), **keys))
    assert [task.source.removesuffix(":2") for task in tasks] == read


@pytest.mark.integration
def test_rows_are_not_held_in_memory(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("prompt,n\n" + "".join(f"{'x' * 20_000},{n}\n" for n in range(1500)))
    tracemalloc.start()
    try:
        tasks = load_tasks(DataSettings(train=str(path)))
        assert sum(task.row["n"] for task in tasks) == sum(range(1500))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 3


@pytest.mark.parametrize("subjects", [("history", "art"), ("art", "maths", "prompt", "art")])
def test_a_cell_that_reads_like_a_column_name_is_no_header(tmp_path, subjects):
    rows = [{"question": f"q{number}", "subject": each} for number, each in enumerate(subjects)]
    lines = ["question,subject", *(",".join(row.values()) for row in rows)]
    (file := tmp_path / "rows.csv").write_text("\n".join(lines))
    assert [task.row for task in load_tasks(DataSettings(train=str(file)), prompted=False)] == rows


@pytest.mark.parametrize("prompted", [True, False])
def test_a_title_as_wide_as_the_table(tmp_path, prompted):
    (file := tmp_path / "rows.csv").write_text("Made by,export\nDay,Monday\nprompt,answer\nq,1")
    tasks = load_tasks(DataSettings(train=str(file)), prompted=prompted)
    assert [task.row for task in tasks] == [{"prompt": "q", "answer": 1}]
