import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from rollstream.config.json_schema import recipe_schema
from rollstream.config.loading import load_recipe
from rollstream.producers.rewards.runners import open_reward
from rollstream.schemas.recipe.keys import KEYS, SET_KEYS
from tests.support.data import load_tasks
from tests.support.examples import EXAMPLES, RECIPES, ROOT
from tests.support.keys_page import reference


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_every_example_loads(path):
    assert load_recipe(path).warnings() == []


@pytest.mark.parametrize(
    ("name", "block"),
    [("grpo", ("ratio", None, 5)), ("icepop", ("ratio", 0.5, 5)), ("kpop", ("binary_kl", None, 2))],
)
def test_the_gsm8k_recipes_differ_in_their_masks_alone(name, block):
    recipe = load_recipe(EXAMPLES / f"gsm8k/{name}.yaml")
    masks = recipe.rejection_sampling
    assert (masks.metric, masks.lower, masks.upper) == block
    grpo = load_recipe(EXAMPLES / "gsm8k/grpo.yaml")
    assert (
        recipe.model_copy(update={"run": grpo.run, "rejection_sampling": grpo.rejection_sampling})
        == grpo
    )


@pytest.mark.integration
async def test_the_quickstart_rewards_the_right_sum():
    recipe = load_recipe(EXAMPLES / "quickstart.yaml")
    tasks = load_tasks(recipe.data)
    assert len({task.row["prompt"] for task in tasks}) == 81
    async with open_reward(recipe) as pool:
        for task in tasks:
            a, b = map(int, re.findall(r"\d", task.row["prompt"]))
            for reply, reward in ((f"{a} + {b} = {a + b}.", 1), (f"{a + b} or 19", 0), ("", 0)):
                score = await pool.score(task, [{"role": "assistant", "content": reply}])
                assert score.total == reward


def test_the_reference_is_current_and_lists_exactly_the_recipes_keys():
    page = (ROOT / "docs/reference/keys.md").read_text()
    assert page == reference(), "run `make docs`"
    listed = re.findall(r"^(?:\| `|## )([\w.]+)", page, re.MULTILINE)
    assert set(listed) == {*KEYS, *(f"data.mix.NAME.{key}" for key in SET_KEYS)}


def test_an_editor_is_told_what_each_key_means():
    schema = recipe_schema()
    for block in (schema, *schema["$defs"].values()):
        for key in block["properties"].values():
            assert key["description"].endswith(".") and "](" not in key["description"]


@pytest.mark.integration
@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_an_editor_accepts_every_example_and_marks_mistakes(path):
    validator, fields = Draft202012Validator(recipe_schema()), yaml.safe_load(path.read_text())
    validator.validate(fields)
    for mistake in ({"trian": {}}, {"train": {"lr": "fast"}}, {"algorithm": "grop"}):
        assert not validator.is_valid(fields | mistake)
