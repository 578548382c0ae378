import json
import runpy
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollstream.cli.commands import trying, writing
from rollstream.config.loading import flatten, load_recipe
from rollstream.data import demonstration, evaluation_tasks, prompt_messages, training_tasks
from rollstream.data.examples import UnfitRow
from rollstream.producers.rewards import maths
from rollstream.schemas.errors import InputError
from tests.support.cli import rollstream

EXAMPLES = Path(__file__).parents[2] / "examples"
SUMS = "Sums for class 2\n\nId;Question;Final Answer\n" + "".join(
    f"{n};what is {n} + 1?;{n + 1}\n" for n in range(20)
)


def turns(*texts):
    return [{"role": r, "content": t} for r, t in zip(("user", "assistant"), texts, strict=False)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def started(rows, name="rows.jsonl", model=None, **flags):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name)
    else:
        Path(name).write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
    writing.init(Path("new/my task"), Path(name), model and str(model), **flags)
    return load_recipe(Path("new/my task/recipe.yaml"))


def test_without_data_it_writes_the_quickstart():
    writing.init(Path("mine"), None, None)
    ours = flatten(load_recipe(Path("mine/recipe.yaml")))
    theirs = flatten(load_recipe(EXAMPLES / "quickstart.yaml"))
    differing = {key for key in ours | theirs if ours.get(key) != theirs.get(key)}
    assert differing == {"run.name", "data.train", "reward.function"}
    assert Path("mine/data.jsonl").read_text() == (EXAMPLES / "addition.jsonl").read_text()
    reward = runpy.run_path("mine/reward.py")["reward"]
    assert [reward({"answer": 12}, turns("?", text)) for text in ("5 + 7 = 12", "2")] == [1, 0]


@pytest.mark.integration
def test_a_table_of_sums_gets_the_maths_reward(tiny_model, capsys):
    recipe = started(SUMS, "sums ${x}.csv", tiny_model)
    said = capsys.readouterr().out
    assert "maths reward, because in 'Final Answer' 20 of the first 20" in said
    assert "Not mapped: 'Id'" in said
    tasks = training_tasks(recipe)
    assert (len(tasks), len(evaluation_tasks(recipe)), recipe.run.name) == (18, 2, "my-task")
    number = tasks[0].row["Id"]
    assert prompt_messages(tasks[0], recipe.data)[0]["content"].startswith(f"what is {number} + 1?")
    assert maths.reward(tasks[0].row, turns("?", str(number + 1))) == 1
    trying.check(Path("new/my task/recipe.yaml"), [])


@pytest.mark.integration
@pytest.mark.parametrize(
    ("row", "algorithm"),
    [
        ({"question": "q", "answer": "2 + 2 = 4\n#### 4"}, "grpo"),
        ({"problem": "q", "solution": "so \\boxed{x}"}, "grpo"),
        ({"prompt": turns("q"), "reward_model": {"ground_truth": "$1,200"}}, "grpo"),
        ({"messages": turns("q"), "answer": "B"}, "grpo"),
        ({"question": "q", "answer": "it was in 1969"}, "sft"),
        ({"question": "q", "answer": "#### 1. steps\nfirst this"}, "sft"),
        ({"prompt": "q", "messages": turns("q", "a")}, "sft"),
        ({"prompt": turns("q"), "completion": turns("q", "a")[1:], "label": True}, "sft"),
        ({"text": "some words"}, "sft"),
        ({"text": "a fine film", "label": "good"}, "sft"),
        ({"Question": "q", "preferred": "a", "rejected": "b"}, "dpo"),
        ({"chosen": turns("q", "a"), "rejected": turns("q", "b")}, "dpo"),
    ],
)
def test_the_columns_pick_the_algorithm_and_check_passes(row, algorithm, tiny_model):
    assert started([row] * 3, "rows.parquet", tiny_model).algorithm == algorithm
    trying.check(Path("new/my task/recipe.yaml"), [])


@pytest.mark.parametrize("odd", ["n/a", "#DIV/0!", "NaN", "(4)", "4-"])
def test_an_answer_that_is_no_number_among_numbers_is_pointed_out(odd, capsys):
    started(f"question,answer\na,1\nb,{odd}\nc,3\n", "sums.csv")
    assert f"such as {odd!r} in sums.csv:3" in capsys.readouterr().out


def test_columns_of_any_name_can_be_picked(tiny_model):
    table = "A title\n\nid,Ask,Gold,answer\n" + "1,what is 2 + 2?,4,see gold\n" * 3
    recipe = started(table, "rows.csv", tiny_model, prompt="ask", answer="Gold")
    (task, _) = training_tasks(recipe)
    assert prompt_messages(task, recipe.data)[0]["content"].startswith("what is 2 + 2?")
    assert maths.reward(task.row, turns("?", "4")) == 1


@pytest.mark.integration
@pytest.mark.parametrize(
    ("row", "better", "worse"),
    [
        ({"question": "capital of india?", "Answer": "New Delhi"}, "It is New Delhi.", "Delhi"),
        ({"prompt": "say hello"}, "hello", "hello to you"),
        ({"prompt": "2 + 2?", "answer": 4.0}, "it is 4", "it is 5"),
        ({"text": "say hello"}, "hello", "hello to you"),
        ({"question": "q", "response": "a", "output": "b"}, "hello", "hello to you"),
        ({"question": "q", "answer": "3 + 1 is so.\n#### 4"}, "hello", "hello to you"),
        ({"question": "q", "answer": ["Paris", "paris"]}, "hello", "hello to you"),
    ],
)
def test_a_reward_of_the_users_own_is_written_and_works(row, better, worse, tiny_model):
    recipe = started([row] * 3, model=tiny_model, own_reward=True)
    reward, task = runpy.run_path("new/my task/reward.py")["reward"], training_tasks(recipe)[0]
    assert recipe.algorithm == "grpo" and recipe.reward.function.endswith("task/reward.py:reward")
    assert reward(task.row, turns("?", better)) > reward(task.row, turns("?", worse))
    assert reward(task.row, turns("?", f"<think>{better}")) == 0
    trying.check(Path("new/my task/recipe.yaml"), [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "with --prompt COLUMN and --answer COLUMN"),
        ({"prompt": "de", "answer": "fr"}, "no column 'fr' for the answer.*'de', 'en'"),
        ({"prompt": "de", "answer": "DE"}, "the same column"),
        ({"own_reward": True}, "RL needs a prompt"),
    ],
)
def test_flags_that_do_not_fit_the_file(flags, message):
    with pytest.raises(InputError, match=message):
        started([{"de": "ja", "en": "yes"}] * 2, **flags)


def test_a_column_that_some_rows_lack_is_left_to_the_users_reward(capsys):
    recipe = started([{"prompt": "q", "label": "a"}, {"prompt": "q"}] * 2, own_reward=True)
    assert recipe.data.fields == []
    assert "short replies, since 'label' is empty in rows.jsonl:2" in capsys.readouterr().out


def test_an_answer_that_the_user_names_is_kept_and_its_odd_row_is_named(capsys):
    rows = [{"prompt": "q", "Gold": answer} for answer in ("a", "long " * 9, "c")]
    with pytest.raises(InputError, match=r"rows\.jsonl:4: .*'Gold'"):
        started([*rows, {"prompt": "q"}], own_reward=True, answer="gold")
    recipe = started(rows, own_reward=True, answer="gold")
    assert recipe.data.columns == {"answer": "Gold"}
    assert "long ' in rows.jsonl:2, and not a short text" in capsys.readouterr().out


def test_a_tie_between_answers_is_pointed_out_to_the_users_reward(capsys):
    started([{"prompt": "q", "response": "a", "output": "b"}] * 2, own_reward=True)
    assert "pick one with --answer" in capsys.readouterr().out


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns("q", "so so")},
        {"messages": turns("q", "so so"), "label": "good"},
        {"messages": turns("q"), "reply": "so so"},
    ],
)
def test_naming_the_conversations_as_the_prompt_gives_sft_on_the_reply(row):
    recipe = started([row] * 2, prompt="messages")
    assert recipe.algorithm == "sft"
    assert demonstration(training_tasks(recipe)[0], recipe.data).messages == turns("q", "so so")


def test_an_instruction_keeps_its_context():
    recipe = started([{"Instruction": "shorten", "context": "a long text", "reply": "text"}] * 2)
    example = demonstration(training_tasks(recipe)[0], recipe.data)
    assert example.messages == turns("shorten\n\na long text", "text")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"de": "ja", "en": "yes"}] * 2, "named like the prompt.*like the answer.*'de', 'en'"),
        ([{"prompt": "q", "answer": None}] * 2, ": no column is named like the answer"),
        ([{"question": "q", "query": "q", "answer": 1}] * 2, "'question' and 'query' could each"),
        ([{"prompt": "q", "answer": 1}], "has 1 row"),
        ([{"prompt": "q", "answer": True}] * 2, "not True. 'completion' is your column 'answer'"),
        ([{"prompt": "q", "answer": ["a", "b"]}] * 2, r"'answer' holds \['a', 'b'\] in rows"),
        ([{"prompt": "q", "answer": {"value": "a"}}] * 2, "neither a reply to imitate nor"),
        ([{"prompt": "q", "chosen": "a", "rejected": "a"}] * 2, "same, .*no usable row to train"),
        ([{"prompt": "q", "answer": 1}] * 2 + [{"prompt": "q"}], "rows.jsonl:3: .*'answer'"),
    ],
)
def test_data_that_it_cannot_use_is_explained_and_nothing_is_left(rows, message):
    with pytest.raises(InputError, match=message):
        started(rows)
    assert not Path("new").exists()


def test_an_empty_row_is_passed_over_unless_it_alone_is_held_out(tiny_model):
    refused = []
    for empty in range(3):
        shutil.rmtree("new", ignore_errors=True)
        rows = [{"prompt": "q", "reply": "" if n == empty else "so so"} for n in range(3)]
        try:
            started(rows, model=tiny_model)
        except InputError as error:
            refused.append(str(error).replace(f"rows.jsonl:{empty + 1}", "ROW"))
        else:
            trying.check(Path("new/my task/recipe.yaml"), [])
    assert refused == [
        "ROW: the answer is empty, which leaves no usable row that is held out: "
        "mend or remove such rows"
    ]


@pytest.mark.parametrize("replies", [("it is so", "it is not so"), ("4", "5"), ("red", "blue")])
def test_a_reply_that_is_labelled_bad_is_neither_imitated_nor_taken_as_the_answer(replies):
    good, bad = ({"prompt": "q", "completion": each} for each in replies)
    recipe = started([good | {"label": True}] * 30 + [bad | {"label": False}] * 3)
    task = next(each for each in training_tasks(recipe) if not each.row["label"])
    assert recipe.algorithm == "sft"
    with pytest.raises(UnfitRow, match="'label' is False"):
        demonstration(task, recipe.data)


@pytest.mark.integration
def test_it_never_overwrites(tmp_path):
    Path("reward.py").write_text("mine")
    assert "has reward.py already" in rollstream("init", ".", cwd=tmp_path, code=2).stderr
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_from_a_table_to_a_conversation(tmp_path, tiny_model):
    Path("faq.csv").write_text("Question,Reply\n" + "".join(f"q{n},yes\n" for n in range(24)))
    rollstream("init", "faq", "--data", "faq.csv", "--model", tiny_model, cwd=tmp_path)
    rollstream("up", "faq/recipe.yaml", "train.lr=1e-2", cwd=tmp_path)
    answered = rollstream("chat", "runs/faq", "--temperature", 0, cwd=tmp_path, stdin="q3\n")
    assert answered.stdout == "yes\n"
    rollstream("export", "runs/faq", "rows.parquet", "--trajectories", cwd=tmp_path)
    rows = pq.read_table("rows.parquet").to_pylist()
    assert len(rows) == 3 * 22
    assert {(row["outcome"], row["completion"]) for row in rows} == {("trained", "yes<end>")}
    assert all(json.loads(row["task"])["Question"] in row["prompt"] for row in rows)


@pytest.mark.integration
def test_a_terminal_that_takes_only_ascii(tmp_path):
    Path("rows.csv").write_text("prompt,answer,Größe\n" + "1 + 1?,2,3\n" * 3)
    env = {"PYTHONIOENCODING": "ascii"}
    assert r"Gr\xf6" in rollstream("init", "a", "--data", "rows.csv", cwd=tmp_path, env=env).stdout
