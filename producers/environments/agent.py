"""An environment in the place of an agent: its episodes go through the gateway like any other."""

import aiohttp

from rollstream.producers.chat_clients.endpoint import Endpoint
from rollstream.producers.environments.episode import Environment
from rollstream.producers.environments.world import NotThePolicy
from rollstream.producers.user_code.loading import Outcome
from rollstream.schemas.records import Task


async def run_episode(
    environment: Environment, http: aiohttp.ClientSession, task: Task, url: str, key: str
) -> Outcome:
    policy = Endpoint(http, f"{url}/v1", key, {"model": "policy"}, is_gateway=True)
    try:
        episode = await environment.play(task, policy)
    except NotThePolicy as error:
        return {"error": str(error), "reason": error.reason}
    on_overflow = environment.settings.overflow if episode.overflow else "score"
    if on_overflow == "drop":
        return {"error": f"the episode reached {episode.overflow}", "reason": "overflow"}
    counts = {
        "turns": float(episode.talk.turns),
        "tool_errors": float(episode.talk.tool_errors),
        "overflow": float(bool(episode.overflow)),
    }
    outcome: Outcome = {"counts": counts, "masked": on_overflow == "mask"}
    if episode.score is None:
        return outcome | {"error": "has no check, and the task has none either", "nothing": True}
    return outcome | {"value": episode.score.parts | {"reward": episode.score.total}}
