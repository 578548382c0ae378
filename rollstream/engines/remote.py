"""The kinds of server that `rollout.engine` can name."""

from contextlib import AbstractAsyncContextManager

from rollstream.engines.servers.api import Api
from rollstream.engines.servers.engine import ServerEngine, open_engine
from rollstream.engines.sglang.api import SGLangApi
from rollstream.engines.vllm.api import VllmApi
from rollstream.log.run_log import RunLog
from rollstream.schemas.recipe import Recipe
from rollstream.text.model_files import ModelFacts


def api_of(recipe: Recipe) -> type[Api]:
    return VllmApi if recipe.rollout.engine == "vllm" else SGLangApi


def open_servers(
    recipe: Recipe, facts: ModelFacts, log: RunLog
) -> AbstractAsyncContextManager[ServerEngine]:
    return open_engine(api_of(recipe), recipe, facts, log)
