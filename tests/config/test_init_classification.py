import json
import runpy
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollstream.cli.commands import writing
from rollstream.config.loading import load_recipe
from rollstream.config.starter.labels import labels_among
from rollstream.data import evaluation_tasks, prompt_messages, training_tasks
from rollstream.schemas.errors import InputError


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def started(rows, name="rows.jsonl", **flags):
    if rows:
        Path(name).write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
    writing.init(Path("new"), Path(name), None, **flags)
    return load_recipe(Path("new/recipe.yaml"))


def table(count=12, **columns):
    """A text is numbered, and a list is cycled through."""
    return [
        {k: f"{v} {n}" if isinstance(v, str) else v[n % len(v)] for k, v in columns.items()}
        for n in range(count)
    ]


def scores(recipe, reply):
    reward = runpy.run_path("new/reward.py")["reward"]
    tasks = [*training_tasks(recipe), *evaluation_tasks(recipe)]
    return [reward(task.row, [{"role": "assistant", "content": reply}]) for task in tasks]


def test_a_table_of_reviews(capsys):
    cells = ["positive"] * 12 + ["Positive ", "postive", ""] + ["negative"] * 6
    rows = "".join(f"{n},film {n},{cell}\n" for n, cell in enumerate(cells))
    recipe = started(f"Id,Review,Sentiment\n{rows}", "films.csv")
    said = capsys.readouterr().out
    assert "Read as 'positive': 'Positive ' (1), 'postive' (1)." in said
    assert "commonest, 'positive', scores 70.0% (14 of 20 labelled rows)" in said
    assert f"({sum(scores(recipe, 'positive')[-2:]):.0f} of 2)." in said
    task = training_tasks(recipe)[0]
    assert prompt_messages(task, recipe.data)[0]["content"] == (
        f'film {task.row["Id"]}\n\nClassify the text above by "Sentiment". '
        "Answer with exactly one of these labels: negative, positive"
    )
    replies = ["Positive.", "negative", "positive or negative", "not positive"]
    assert [sum(scores(recipe, each)) for each in replies] == [14, 6, 0, 0]


@pytest.mark.parametrize(
    ("columns", "listed"),
    [
        ({"text": "t", "label": ["spam", "not spam"]}, "not spam, spam"),
        ({"text": "t", "label": [0, 1]}, "0, 1"),
        ({"text": "t", "label": [0.0, 1.0]}, "0, 1"),
        ({"text": "t", "label": [1, 0], "label_text": ["joy", "anger"]}, "anger, joy"),
        ({"text": "t", "class_id": [1, 0], "class_name": ["joy", "anger"]}, "anger, joy"),
        ({"text": "t", "label": [1, 0], "topic": ["a", "a", "z", "z"]}, "0, 1"),
        ({"question": "q", "answer": ["Yes", "No", "yes", "N"]}, "No, Yes"),
        ({"question": "q", "answer": [True, False]}, "False, True"),
        ({"instruction": "i", "input": "t", "output": ["good", "poor"]}, "good, poor"),
        ({"v1": ["ham", "spam"], "v2": "t"}, "ham, spam"),
        ({"message": "t", "is_urgent": [0, 1], "sender": "s"}, "0, 1"),
        ({"text": "t", "label": ["${x}", 'it\'s "so"']}, '${x}, it\'s "so"'),
    ],
)
def test_the_labels_reach_the_prompt_and_each_earns_its_rows(columns, listed):
    recipe = started(table(**columns))
    assert recipe.data.suffix.endswith(f"labels: {listed}")
    assert [sum(scores(recipe, each)) for each in listed.split(", ")] == [6, 6]


@pytest.mark.parametrize("names", [("premise", "hypothesis"), ("text", "title")])
def test_both_texts_reach_the_prompt(names):
    recipe = started(table(**dict(zip(names, "ab", strict=True)), label=["same", "other"]))
    row = (task := training_tasks(recipe)[0]).row
    prompt = prompt_messages(task, recipe.data)[0]["content"]
    assert prompt.startswith(f"{row[names[0]]}\n\n{row[names[1]]}\n\nClassify")


def test_a_sorted_file_is_read_to_its_end():
    recipe = started(table(1001, text="t", label=["first"]) + table(2, text="t", label=["last"]))
    assert sum(scores(recipe, "last")) == 2


def test_a_parquet_file_names_its_numbers():
    features = {"label": {"names": ["sad", "glad"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    rows = pa.Table.from_pylist(table(text="t", label=[0, 1, 1]), metadata=metadata)
    pq.write_table(rows, "rows.parquet")
    recipe = started(None, "rows.parquet")
    assert recipe.data.suffix.endswith("glad, sad") and sum(scores(recipe, "glad")) == 8


@pytest.mark.parametrize("blank", [None, "", " "])
def test_a_blank_label_is_no_class(blank):
    recipe = started([*table(text="t", label=["up", "down"]), {"text": "t", "label": blank}])
    assert sorted(scores(recipe, "up")) == [0] * 6 + [1] * 6


@pytest.mark.parametrize(
    ("columns", "algorithm"),
    [
        ({"question": "q", "answer": [1, 2, 3]}, "grpo"),
        ({"prompt": "q", "label": [4, 7, 12]}, "grpo"),
        ({"question": "q", "answer": ["A", "B", "C"]}, "grpo"),
        ({"question": "q", "choices": [["x", "y"], ["v", "w"]], "label": [0, 1]}, "grpo"),
        ({"question": "q", "answer": [r"2\pi", r"\sqrt{3}", "x^2"]}, "grpo"),
        ({"question": "q", "answer": "city", "category": ["near", "far"]}, "sft"),
        ({"text": "t", "source": ["web", "book"]}, "sft"),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "category": ["x", "y"]}, "dpo"),
    ],
)
def test_other_tasks_are_not_taken_for_classes(columns, algorithm):
    recipe = started(table(**columns))
    assert recipe.algorithm == algorithm and not Path("new/reward.py").exists()


def test_two_columns_of_labels_need_a_choice():
    rows = table(text="t", topic=["a", "b", "c"], sentiment=["up", "down"])
    with pytest.raises(InputError, match="'topic' and 'sentiment' could each be the label"):
        started(rows)
    assert started(rows, answer="sentiment").data.suffix.endswith("down, up")


@pytest.mark.parametrize(
    ("common", "rare", "count"),
    [
        *(("Not Spam", rare, 1) for rare in ("not_spam", "NOT-SPAM.", "notspam")),
        *(("negative", rare, 1) for rare in ("neg", "negitive", "negatvie", "negatives")),
        ("Ireland", "Iceland", 2),
        ("typical", "atypical", 2),
        ("stage ii", "stage iii", 2),
        ("level1", "level2", 2),
        ("spam", "not spam", 2),
        ("C", "C++", 2),
        ("1", "-1", 2),
    ],
)
def test_only_spellings_of_one_label_are_merged(common, rare, count):
    labels = labels_among(Counter({common: 20, rare: 1}))
    assert (len(labels), labels[0].name) == (count, common)
