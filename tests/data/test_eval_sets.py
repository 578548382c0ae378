"""`data.eval` as named sets: in a file, in overrides and in Python."""

import json

import pytest

from rollstream.api.calls import as_words
from rollstream.api.inputs import passing_recipe
from rollstream.config.loading import load_recipe, override_recipe
from rollstream.data import evaluation_tasks
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.paths import local_paths

HEAD = "model: {path: org/model}\nreward: {function: module:reward}\n"
SETS = "{hard: b.jsonl, easy: a.jsonl}"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in (("a", 2), ("b", 3), ("c", 1)):
        rows = (json.dumps({"prompt": f"{name}{number}"}) for number in range(count))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))

    def loaded(value, *overrides):
        (tmp_path / "my.yaml").write_text(f"{HEAD}data:\n  train: a.jsonl\n  eval: {value}\n")
        return load_recipe(tmp_path / "my.yaml", overrides)

    return loaded


def sizes(recipe):
    names = [each.dataset for each in evaluation_tasks(recipe)]
    return {name: names.count(name) for name in names}


def test_rows_follow_each_other_by_the_names_of_their_sets(load, tmp_path):
    recipe = load(SETS)
    tasks = evaluation_tasks(recipe)
    assert [each.row["prompt"] for each in tasks] == ["a0", "a1", "b0", "b1", "b2"]
    assert (tasks[2].dataset, tasks[2].source) == ("hard", "hard/b.jsonl:1")
    assert local_paths(recipe)["data.eval.hard"] == tmp_path / "b.jsonl"
    assert sizes(load(SETS, "eval.max_rows=2")) == {"easy": 1, "hard": 1}


@pytest.mark.parametrize(
    ("value", "override", "expected"),
    [
        (SETS, "train.lr=0.1", {"easy": 2, "hard": 3}),
        (SETS, "data.eval.new=c.jsonl", {"easy": 2, "hard": 3, "new": 1}),
        (SETS, "data.eval.hard=c.jsonl", {"easy": 2, "hard": 1}),
        (SETS, "data.eval.hard=null", {"easy": 2}),
        (SETS, "data.eval=c.jsonl", {None: 1}),
        (SETS, "data.eval={only: c.jsonl}", {"only": 1}),
        (SETS, "data.eval=null", {}),
        ("{one: a.jsonl}", "data.eval.one=null", {}),
        ("a.jsonl", "data.eval.new=c.jsonl", {"new": 1}),
        ("a.jsonl", "data.eval.other=null", {None: 2}),
    ],
)
def test_an_override_does_the_same_to_a_file_and_to_a_runs_recipe(load, value, override, expected):
    for recipe in (load(value, override), override_recipe(load(value), [override])):
        assert (sizes(recipe), recipe.data.has_eval) == (expected, bool(expected))


@pytest.mark.parametrize(
    ("value", "override", "message"),
    [
        ("[a.jsonl, b.jsonl]", None, r"my.yaml:5: data.eval takes several sets by name"),
        ("{hard: gone.jsonl}", None, "data.eval.hard names gone.jsonl, which does not exist"),
        ("{hard: {path: a.jsonl}}", None, "data.eval.hard takes one file, folder or hub data set"),
        ("{hard: }", None, "data.eval.hard takes one file"),
        ("{v1.0: a.jsonl}", None, "a set's name is 1 to 64 letters"),
        ("{a: a.jsonl, a: b.jsonl}", None, "data.eval.a is set twice"),
        ('""', None, "data.eval must have at least 1"),
        (SETS, "data.holdout=1", "both say what to evaluate on"),
        (SETS, "data.system=${data.eval}", "is a block and not a value"),
    ],
)
def test_a_bad_form_is_refused_with_its_cause(load, value, override, message):
    with pytest.raises(InputError, match=message):
        load(value, *filter(None, [override]))


@pytest.mark.parametrize(
    ("content", "message"),
    [("", r"^the set hard: .*b.jsonl has no rows"), ('{"x": 1}', r"^hard/b.jsonl:1: ")],
)
def test_an_error_in_the_data_names_its_set(load, tmp_path, content, message):
    (tmp_path / "b.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        evaluation_tasks(load(SETS))


def test_in_python_a_set_is_rows_or_a_path(load):
    def given(sets):
        data = {"train": "a.jsonl", "eval": sets}
        return {"model": {"path": "org/model"}, "reward": {"function": "m:f"}, "data": data}

    with passing_recipe(given({"own": [{"prompt": "x"}], "file": "b.jsonl"})) as recipe:
        assert sizes(recipe) == {"file": 3, "own": 1}
    words = as_words({"data.eval": {"one": "c.jsonl"}})
    assert sizes(override_recipe(load("a.jsonl"), words)) == {"one": 1}
    for sets, message in [({"a/b": [{}]}, "a set's name is"), ({"own": ["x"]}, "own, row 1")]:
        with pytest.raises(InputError, match=message), passing_recipe(given(sets)):
            pass
