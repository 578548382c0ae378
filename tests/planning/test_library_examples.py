"""The examples of environment libraries fit a small machine."""

from types import SimpleNamespace

import pytest
from transformers import LlamaConfig

from rollstream.config.loading import load_recipe
from rollstream.planning.memory.fitting import fit, longest_rollout
from rollstream.planning.memory.machine import Machine
from rollstream.planning.memory.need import GB
from tests.support.examples import EXAMPLES

SMOLLM2 = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


@pytest.mark.integration
@pytest.mark.usefixtures("shapes")
@pytest.mark.parametrize("library", ["textarena", "openenv", "verifiers"])
def test_the_example_is_planned_within_8_gb(library, tmp_path):
    LlamaConfig(**SMOLLM2).save_pretrained(tmp_path)
    recipe = load_recipe(EXAMPLES / f"libraries/{library}.yaml", [f"model.path={tmp_path}"])
    inputs = SimpleNamespace(facts=SimpleNamespace(context_length=8192))
    found = fit(recipe, longest_rollout(recipe, inputs, 0), Machine(8 * GB), {})
    assert found.is_planned and not found.warnings, found.lines


@pytest.mark.parametrize(("limit", "planned"), [(300, 300), (7000, 7000), (10**6, 8192)])
def test_an_episodes_limit_is_the_length_that_is_planned_for(limit, planned):
    overrides = [f"environment.max_tokens={limit}"]
    recipe = load_recipe(EXAMPLES / "libraries/textarena.yaml", overrides)
    inputs = SimpleNamespace(facts=SimpleNamespace(context_length=8192))
    assert longest_rollout(recipe, inputs, 0) == planned
