"""Functions and rows in a dict recipe: how they are saved, and what the run is called."""

import json
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import rollstream
from rollstream.api.inputs import lasting_recipe, passing_recipe
from rollstream.data import training_tasks
from rollstream.producers.user_code.functions import REWARD
from rollstream.schemas.user_functions import load_function

ROWS = [{"prompt": "say one", "answer": 1}, {"prompt": "say twö", "answer": 2}]
SCRIPT = """
import dataclasses, enum, re, sys
from rollstream.api.inputs import lasting_recipe
from beside import bonus

WORDS, DIGIT = {"one", "two", "six", "ten"}, re.compile(r"\\d")

class Mood(enum.Enum):
    GOOD = 1

@dataclasses.dataclass
class Scale:
    by: float = 2.0

    def of(self, value):
        return self.by * value * Mood.GOOD.value

def reward(task, transcript):
    text = transcript[-1]["content"]
    return Scale().of(len(DIGIT.findall(text))) + (text in WORDS) + (text in {"a", "b"}) + bonus()

given = {"model": {"path": "a/b"}, "data": {"train": [{"prompt": "p"}]}}
recipe = lasting_recipe(given | {"reward": {"function": reward}})
print(recipe.run.name, recipe.reward.function)
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def given(rows=ROWS, reward=lambda task, transcript: 1.0, **blocks):
    recipe = {"model": {"path": "org/Model-1.5B"}, "data": {"train": rows}}
    return recipe | {"reward": {"function": reward}} | blocks


def rows_of(recipe):
    return [task.row for task in training_tasks(recipe)]


def test_a_closure_and_rows_are_saved_in_the_runs_own_folder():
    weight = 3
    recipe = lasting_recipe(given(reward=lambda task, transcript: weight * task["answer"]))
    assert load_function(recipe.reward.function, REWARD)(ROWS[1], []) == 6
    assert rows_of(recipe) == ROWS
    assert Path(recipe.data.train).parent == recipe.run.folder / "inputs"
    assert recipe.run.folder.stat().st_mode & 0o077 == 0


@pytest.mark.integration
def test_a_script_gives_the_same_run_until_its_code_changes_and_needs_none_of_its_files(tmp_path):
    def run(script, bonus, seed):
        (tmp_path / "train.py").write_text(script)
        (tmp_path / "beside.py").write_text(f"def bonus():\n    return {bonus}\n")
        command = [sys.executable, "-B", "train.py"]
        env = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output(command, text=True, env=env).split()

    name, function = first = run(SCRIPT, 100, "1")
    assert run(f"# a comment that moves every line\n{SCRIPT}", 100, "2") == first
    assert run(SCRIPT.replace("2.0", "3.0"), 100, "1")[0] != name
    assert run(SCRIPT, 200, "1")[0] != name
    for file in ("train.py", "beside.py"):
        (tmp_path / file).unlink()
    assert load_function(function, REWARD)({}, [{"content": "4 2"}]) == 104


HELPERS = {
    "mine/__init__.py": "",
    "mine/scoring.py": "def score():\n    return 1\n",
    "mine/rewards.py": "from .scoring import score\ndef reward(task, said):\n    return score()\n",
    "cached.py": "import functools\n@functools.cache\ndef score():\n    return 1\n",
    "late.py": "def score():\n    return 1\n",
    "locked.py": "import threading\nL = threading.Lock()\ndef score():\n    with L: return 1\n",
}
KINDS = """
from __future__ import annotations
import functools, json, typing
from random import random
import pydantic, torch
import cached, locked, mine.rewards
from rollstream.api.inputs import lasting_recipe

T, WEIGHTS = typing.TypeVar("T"), torch.tensor([1.0])

class Form(pydantic.BaseModel):
    x: int = pydantic.Field(1, gt=0)

@functools.lru_cache(8)
def depth(n):
    return depth(n - 1) if n else 1

def imports_late(task, said):
    import late
    return late.score()

def typed(task: Form, said: T):
    return typing.get_type_hints(typed)["task"]().x

kinds = {
    "mine/scoring.py": mine.rewards.reward,
    "cached.py": lambda task, said: cached.score(),
    "late.py": imports_late,
    "locked.py": lambda task, said: locked.score(),
    "gt=0": typed,
    "[1.0]": lambda task, said: WEIGHTS.item(),
    "else 1": lambda task, said: depth(3),
    "< 2": lambda task, said: float(random() < 2),
}
given = {"model.path": "a/b", "data.train": [{"prompt": "p"}]}
saved = {kind: lasting_recipe(given | {"reward.function": each}) for kind, each in kinds.items()}
print(json.dumps({kind: recipe.reward.function for kind, recipe in saved.items()}))
"""


@pytest.mark.slow
def test_what_scripts_really_hold_is_saved_stays_the_same_and_shows_an_edit(tmp_path):
    def run(script, returned):
        for name, code in HELPERS.items():
            (tmp_path / name).write_text(code.replace("return 1", f"return {returned}"))
        (tmp_path / "train.py").write_text(script)
        return json.loads(subprocess.check_output([sys.executable, "-B", "train.py"]))

    (tmp_path / "mine").mkdir()
    first = run(KINDS, 1)
    assert run(KINDS, 1) == first
    assert [load_function(name, REWARD)({}, []) for name in first.values()] == [1] * 8
    # A later release may have moved any of our own code.
    load = "import runpy, sys; sys.modules['rollstream'] = None; runpy.run_path(sys.argv[1])"
    subprocess.run([sys.executable, "-c", load, first["else 1"].rpartition(":")[0]], check=True)
    edited = KINDS
    for was, now in (("gt=0)", "gt=-1)"), ("([1.0])", "([2.0])"), ("else 1\n", "else 2\n")):
        edited = edited.replace(was, now)
    assert [kind for kind, name in run(edited, 2).items() if name == first[kind]] == ["< 2"]


def test_only_what_is_learned_changes_the_name_of_a_run():
    def name(*overrides, **blocks):
        return lasting_recipe(given(**blocks), *overrides).run.name

    plain = name()
    assert plain.startswith("Model-1-5B-")
    assert name(train={"steps": 99}) == name({"dashboard.port": 8600}) == plain
    others = [name(train={"lr": lr}) for lr in (1e-5, 2e-5)]
    others += [name(rows=ROWS[:1]), name(reward=lambda task, transcript: 0.5)]
    assert len({plain, *others}) == 5
    assert name(["train.lr=0.00001"]) == others[0]
    assert name(run={"name": "mine"}, train={"lr": 1}) == "mine"


def test_every_kind_of_table_gives_the_same_rows():
    import datasets
    import pandas
    import torch

    rng = random.Random(0)
    texts = ["a\u2028b", 'say "no"\n', "é😀", "${run.name}", "\\"]
    rows = [{"prompt": rng.choice(texts), "n": n, "xs": [n / 2, 1.5]} for n in range(20)]
    table = datasets.Dataset.from_list(rows)
    arrays = ({**row, "n": np.int64(row["n"]), "xs": np.array(row["xs"])} for row in rows)
    kinds = [rows, arrays, table, table.to_iterable_dataset(), table.with_format("numpy")]
    tensors = [{**row, "n": torch.tensor(row["n"]), "xs": torch.tensor(row["xs"])} for row in rows]
    kinds += [pandas.DataFrame(rows), torch.utils.data.Subset(tensors, range(len(rows)))]
    for each in kinds:
        with passing_recipe(given(each)) as recipe:
            assert rows_of(recipe) == rows
    assert not Path("runs").exists()


def test_a_missing_value_is_null_in_every_kind_of_table():
    import datasets
    import pandas

    rows = [{"prompt": "a", "n": 1.5, "day": "2026-01-02"}, {"prompt": "b", "n": None, "day": None}]
    frame = pandas.DataFrame(rows).assign(day=lambda each: pandas.to_datetime(each.day))
    for each in (frame, datasets.Dataset.from_list(rows).with_format("torch")):
        with passing_recipe(given(each), None) as recipe:
            assert rows_of(recipe)[1] == rows[1]


def test_images_are_objects_or_paths_from_the_working_folder():
    from PIL import Image

    (picture := Image.new("RGB", (4, 4), "red")).save("red.png")
    images = [picture, "red.png", Path("red.png"), Path("red.png").read_bytes()]
    rows = [{"prompt": "what?", "image": each} for each in images]
    recipe = lasting_recipe(given(rows, model={"path": "a/b", "images": True}))
    inline, *paths, raw = (row["images"][0] for row in rows_of(recipe))
    assert inline == raw and inline.startswith("data:image/png")
    assert paths == [str(Path("red.png").absolute())] * 2


def test_a_mix_dotted_keys_and_overrides_take_them_too(task):
    mix = {"a": {"path": ROWS, "reward": lambda task, transcript: 7}}
    recipe = lasting_recipe({"model.path": "a/b", "data": {"mix": mix}})
    assert load_function(recipe.data.mix["a"].reward, REWARD)({}, []) == 7
    recipe = lasting_recipe("tiny.yaml", {"data.train": ROWS})
    assert (recipe.run.name, rows_of(recipe)) == ("tiny", ROWS)


def holding_a_lock():
    lock = threading.Lock()
    return lambda task, transcript: lock.locked()


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (given([]), "data.train has no rows"),
        (given([*ROWS, "say six"]), "data.train, row 3: a row is a dict"),
        (given([{"prompt": "p", "x": {1}}]), "row 1: the field 'x' cannot travel as JSON"),
        (given([{"prompt": "p" * 5_000_000}]), "row 1: the row is larger than 4 MB"),
        (given({"train": ROWS, "test": ROWS}), "not a dict of .'train', 'test'."),
        (given(reward=["a:b", print]), "reward.function may be a list of functions"),
        (given() | {"reward": print}, "give the function as reward.function"),
        (given(print), "data.train takes a path or rows"),
        (given(reward=holding_a_lock()), "reward.function cannot be saved.*It uses `lock`"),
        (given(train={"learning_rate": 1}), "did you mean train.lr"),
        (given(train={"lr": print}), "train.lr takes text"),
        (ROWS, "a recipe is a YAML file or a dict, not a list"),
    ],
)
def test_bad_input_is_named_and_leaves_no_folder(recipe, words):
    with pytest.raises(rollstream.InputError, match=words):
        rollstream.train(recipe)
    assert not Path("runs").exists()
