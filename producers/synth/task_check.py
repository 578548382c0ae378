"""What a task must pass by being run, whatever any model thinks of it."""

import json
import re
from typing import Any

import xxhash

from rollstream.data.scenarios import facts_to_tell, reference_actions, scenario_text
from rollstream.producers.environments.checks import replay
from rollstream.producers.environments.episode import Environment
from rollstream.producers.environments.world import NotThePolicy, Result, World
from rollstream.producers.synth.excerpts import leaves
from rollstream.producers.synth.steps import Rejected
from rollstream.schemas.conversations import Message
from rollstream.schemas.user_input import one_line
from rollstream.text.tool_calls import tool_call

_FREE_TEXT = 40  # characters from which an argument is the agent's own prose

Row = dict[str, Any]


async def check_task(environment: Environment, row: Row, solved_at: float) -> str:
    """Returns a digest of the state that its actions lead to, or raises Rejected."""
    actions = reference_actions(row) or []
    opening = [{"role": "user", "content": scenario_text(row)}]
    try:
        async with environment.world(row) as world:
            results = await replay(world, actions)
            for action, result in zip(actions, results, strict=True):
                if result.failed:
                    raise Rejected("action_fails", f"{action['name']}: {one_line(result.text)}")
            _require_sources(row, world, results)
            done = await environment.score(row, world, opening + _played(row, results))
            change = digest_of(await world.state())
        async with environment.world(row) as world:
            # Where there is something to do, words alone must not pass.
            unchanged = digest_of(await world.state()) == change
            words = {
                "role": "assistant",
                "content": "" if unchanged else " ".join(facts_to_tell(row)),
            }
            idle = await environment.score(row, world, [*opening, words])
    except NotThePolicy as error:
        raise Rejected(error.reason, str(error)) from None
    if done is None or done.total < solved_at:
        raise Rejected("reference_fails", "its own actions do not pass its checker")
    if idle is None or idle.total >= solved_at:
        raise Rejected("idle_passes", "doing nothing passes its checker")
    return change


def digest_of(state: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(state, sort_keys=True).encode())


def _require_sources(row: Row, world: World, results: list[Result]) -> None:
    """No agent could guess a value that neither the user nor a tool gives it."""
    known = f"{scenario_text(row)}\n{world.instructions}"
    known += json.dumps(world.tools, ensure_ascii=False)
    for action, result in zip(reference_actions(row) or [], results, strict=True):
        for value in leaves(action["arguments"]):
            if not (value is None or isinstance(value, bool) or _occurs(value, known)):
                problem = f"nothing tells the agent the value {value!r} for {action['name']}"
                raise Rejected("unknowable", problem)
        known += f"\n{result.text}"
    found = "\n".join(result.text for result in results)
    for fact in facts_to_tell(row):
        if not _stands_in(fact, found):
            raise Rejected("unknowable", f"no tool's result holds {one_line(repr(fact), 100)}")


def _occurs(value: str | float, text: str) -> bool:
    words = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return (len(words) >= _FREE_TEXT and " " in words) or _stands_in(words, text)


def _stands_in(words: str, text: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text, re.IGNORECASE))


def _played(row: Row, results: list[Result]) -> list[Message]:
    messages: list[Message] = []
    for number, (action, result) in enumerate(
        zip(reference_actions(row) or [], results, strict=True)
    ):
        call = tool_call(f"call_{number}", action["name"], action["arguments"])
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result.text})
    return [*messages, {"role": "assistant", "content": " ".join(facts_to_tell(row))}]
