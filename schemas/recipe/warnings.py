"""Settings that are allowed, but probably unwise."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollstream.schemas.recipe.recipe import Recipe


def unwise_settings(recipe: "Recipe") -> Iterator[str]:
    run_ahead, max_lag = recipe.staleness.run_ahead, recipe.lag_limit
    spread = recipe.scheduler.type != "local"
    if max_lag < 2 * run_ahead:
        yield (
            f"staleness.max_lag ({max_lag}) is below twice run_ahead ({run_ahead}): slow "
            "rollouts will be dropped, and training will favour short ones"
        )
    if recipe.data.max_tokens and not recipe.offline:
        yield "data.max_tokens has no effect in RL: it is for SFT and pairs"
    for key in ("path", "sharded") if not recipe.reference_path else ():
        if getattr(recipe.reference, key):
            yield (f"reference.{key} has no effect without advantage.kl_ctl or loss.kl_weight")
    if recipe.sglang.urls and recipe.rollout.engine != "sglang":
        yield "sglang.urls has no effect without rollout.engine=sglang"
    if recipe.sandbox.type == "unsafe":
        yield "sandbox.type is unsafe: code that a model writes runs with your rights"
    if spread and recipe.store.uri is None:
        yield f"without store.uri, every node must share {recipe.run.folder}"
    if spread and recipe.agent and recipe.gateway and "//127.0.0.1:" in recipe.gateway.address:
        yield "workers on other nodes need an address in gateway.host or gateway.url"
