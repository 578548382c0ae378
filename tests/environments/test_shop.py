"""The example domain: its data is what its generator writes, and its tasks can be solved."""

import json
import runpy
from pathlib import Path

import pytest
import xxhash

from rollstream.config.loading import load_recipe
from tests.support.episodes import call, ending, in_turn

SHOP = Path(__file__).parents[2] / "examples/support"


def rows(name):
    return [json.loads(line) for line in (SHOP / f"{name}.jsonl").read_text().splitlines()]


@pytest.mark.integration
def test_the_data_is_the_generators_and_the_held_out_tasks_stay_frozen(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SHOP)
    runpy.run_path(str(SHOP / "make_data.py"))["main"](tmp_path)
    for made in tmp_path.iterdir():
        assert made.read_bytes() == (SHOP / made.name).read_bytes()
    assert xxhash.xxh3_64_hexdigest((SHOP / "test.jsonl").read_bytes()) == "487d50eac3a37c95"
    trained_on = json.dumps(rows("train") + rows("demonstrations"))
    assert not [task["id"] for task in rows("test") if task["id"] in trained_on]


async def test_the_reference_action_passes_and_no_other_does(bench):
    task = next(each for each in rows("test") if "my order" in str(each))
    (action,) = task["evaluation_criteria"]["actions"]
    other = "escalate" if action["name"] != "escalate" else "cancel"
    bench.recipe([task], f"environment.function={SHOP}/shop.py:Shop")
    own = [f"model.path={bench.model}", "data.train=tasks.jsonl", "rollout.max_new_tokens=200"]
    recipe = load_recipe(SHOP / "rl.yaml", own)
    right, wrong = call(action["name"], **action["arguments"]), call(other, order=task["id"])
    played = [
        (await bench.play(recipe, in_turn("Which order?", deed, "Done.")))[0]
        for deed in (right, wrong, right + wrong, "No.")
    ]
    assert list(map(ending, played)) == [1, 0, 0, 0]
    assert task["id"] in played[0].transcript[3]["content"]
