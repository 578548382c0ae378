"""`rollstream check` passes every example as it stands, with stand-ins for what the hub has."""

import os
from pathlib import Path

import pytest

from rollstream.config.loading import load_recipe
from tests.support.cli import rollstream
from tests.support.examples import EXAMPLES, RECIPES
from tests.support.real_sglang import require_sglang

pytestmark = pytest.mark.slow


def what_the_user_brings(recipe):
    """The examples for τ²-bench ask for its checkout and for a file of tasks."""
    if load_recipe(recipe).rollout.engine == "sglang":
        require_sglang()
    if recipe.parent.name != "tau2":
        return []
    if not os.environ.get("ROLLSTREAM_TAU2"):
        pytest.skip("set ROLLSTREAM_TAU2 to a checkout of sierra-research/tau2-bench with a .venv")
    checkout = Path(os.environ["ROLLSTREAM_TAU2"])
    tasks = checkout / "data/tau2/domains/retail/tasks.json"
    return [f"environment.tau2.python={checkout}", f"data.train={tasks}"]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: str(path.relative_to(EXAMPLES)))
def test_check_passes(recipe, hub_cache, tmp_path):
    env = hub_cache | {"OPENAI_API_KEY": "unused"}
    said = rollstream("check", recipe, *what_the_user_brings(recipe), cwd=tmp_path, env=env).stdout
    assert said.endswith("the recipe is valid\n")
    assert "not planned" not in said
    assert list(tmp_path.iterdir()) == []
