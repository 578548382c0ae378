import pytest

from rollstream.data import arrow
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.data import DataSettings
from tests.support.data import load_tasks
from tests.support.mock_hub import MockHub

pytestmark = pytest.mark.integration

CARD = b"""---
configs:
- config_name: main
  data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]
- config_name: other
  data_files: [{split: train, path: b.jsonl}]
---
"""
SUMS = {"README.md": CARD, "a.jsonl": b'{"prompt": "1+1"}\n', "b.jsonl": b'{"prompt": "2+2"}\n'}
SETUP = """
import datasets
datasets.config.USE_PARQUET_EXPORT = False  # it would ask a second host
from rollstream.data import training_tasks
from rollstream.schemas.recipe import Recipe
def load(name, subset=None):
    rest = {"run": {"name": "run"}, "model": {"path": "org/model"}, "reward": {"function": "m:f"}}
    tasks = training_tasks(Recipe(data={"train": name, "subset": subset}, **rest))
    return [(t.source, t.row) for t in tasks]
"""


def test_a_hub_data_set_online_and_then_from_the_cache(tmp_path):
    with MockHub({"org/sums": SUMS}, tmp_path) as server:
        rows, no_subset, unknown = server.run(
            SETUP, "load('org/sums', 'main')", "load('org/sums')", "load('org/absent')"
        )
    assert rows == "[('org/sums:1', {'prompt': '1+1'})]"
    assert "['main', 'other']" in no_subset
    assert "data.subset" in no_subset
    assert "the hub has no such data set" in unknown

    cached, unreachable = server.run(SETUP, "load('org/sums', 'main')", "load('org/absent')")
    assert cached == rows
    assert f"the hub at http://127.0.0.1:{server.server_port} cannot be reached" in unreachable


def test_evaluation_takes_a_held_out_split_or_the_one_that_is_named(tmp_path):
    setup = (
        SETUP
        + """
from rollstream.data import evaluation_tasks
from rollstream.schemas.recipe import Recipe
def held_out(**keys):
    fields = {"run": {"name": "r"}, "model": {"path": "m"}, "reward": {"function": "m:f"}}
    recipe = Recipe(**fields, data={"eval": "org/sums", "subset": "main"} | keys)
    return [(t.source, t.row["prompt"]) for t in evaluation_tasks(recipe)]
"""
    )
    with MockHub({"org/sums": SUMS}, tmp_path) as server:
        usual, named, only, absent = server.run(
            setup,
            "held_out()",
            "held_out(eval_split='train')",
            "held_out(subset='other')",
            "held_out(eval_split='dev')",
        )
    assert usual == "[('org/sums[test]:1', '2+2')]"
    assert named == "[('org/sums:1', '1+1')]"
    assert only == "[('org/sums:1', '2+2')]"
    assert absent == "org/sums has the splits ['train', 'test']: name one in data.eval_split"


def test_without_the_extra(monkeypatch):
    monkeypatch.setattr(arrow, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install .rollstream\[hub\]"):
        load_tasks(DataSettings(train="org/sums"))
