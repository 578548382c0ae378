"""An episode that the benchmark's own orchestrator leads. We answer its calls to models."""

import json
from typing import Any

from rollstream.producers.chat_clients.endpoint import as_received, as_sent
from rollstream.producers.chat_clients.interface import (
    ChatClient,
    ChatFailed,
    CompletionRequest,
    json_in,
)
from rollstream.producers.environments.checks import run_checker
from rollstream.producers.environments.talk import Overflow, Talk
from rollstream.producers.environments.user import SimulatedUser
from rollstream.producers.environments.world import NotThePolicy, Result, World
from rollstream.producers.rewards.function import Score
from rollstream.producers.sandbox.sandbox import Sandbox
from rollstream.schemas.conversations import Message

# To the benchmark, a call that cannot be read is one of a tool that it does not have.
_UNREADABLE = "unreadable_call"
_LIMITS = {"max_steps": "environment.tau2.max_steps"}


async def play_benchmark(
    world: World, talk: Talk, row: dict[str, Any], user: SimulatedUser, judge: ChatClient | None
) -> Score:
    """Raises Overflow or NotThePolicy."""

    async def answer(request: dict[str, Any]) -> Message:
        messages, tools = list(map(_plain, request["messages"])), request["tools"] or []
        if request["who"] == "agent":
            talk.tools = tools
            return as_sent(await _agent_reply(talk, messages))
        with talk.off_the_clock():
            if request["who"] == "user":
                return as_sent(_readable(await user.speak(row, messages, tools)))
            assert judge is not None
            return await _verdicts(judge, row, messages)

    ended = await world.run("the benchmark", "play", judge is not None, answer=answer)
    if limit := _LIMITS.get(ended["reason"]):
        raise Overflow(limit)
    if ended["reason"] == "user_error":
        raise NotThePolicy("user_error", "the simulated user's tool calls kept failing")
    return Score(ended["reward"], ended["parts"])


async def final_score(
    own: Score | None, row: dict[str, Any], world: World, messages: list[Message], sandbox: Sandbox
) -> Score:
    """The benchmark's `own` score, which a task's checker can only take away."""
    if own is None:
        return Score(0.0, {})  # its rule for any episode that is cut short
    if not (own.total and row.get("checker")):
        return own
    passed = await run_checker(sandbox, row["checker"], await world.state(), messages)
    return Score(own.total * passed, own.parts | {"checker": float(passed)})


async def _agent_reply(talk: Talk, history: list[Message]) -> Message:
    """The policy keeps its own history, which has its replies as it wrote them."""
    replies = [number for number, each in enumerate(history) if each["role"] == "assistant"]
    for message in history[replies[-1] + 1 :] if talk.turns else history:
        if message["role"] != "tool":
            talk.messages.append(message)
        elif message["tool_call_id"] == _UNREADABLE:
            talk.refuse_unreadable_call()
        else:
            text = message["content"]
            talk.add_result(message["tool_call_id"], Result(text, text.startswith("Error")))
    reply = await talk.reply()
    if talk.has_unreadable_call(reply):
        stand_in = {"id": _UNREADABLE, "function": {"name": _UNREADABLE, "arguments": {}}}
        reply = reply | {"tool_calls": [*reply.get("tool_calls", ()), stand_in]}
    return _readable(reply)


def _readable(reply: Message) -> Message:
    """The benchmark raises at arguments that are no object, and would lose the whole episode."""
    nothing = {"name": _UNREADABLE, "arguments": {}}
    calls = [
        call if isinstance(call["function"]["arguments"], dict) else call | {"function": nothing}
        for call in reply.get("tool_calls", ())
    ]
    return reply | {"tool_calls": calls} if calls else reply


async def _verdicts(judge: ChatClient, row: dict[str, Any], messages: list[Message]) -> Message:
    """The benchmark would count a reply with no verdicts in it as a pass."""
    wanted = len(row["evaluation_criteria"]["nl_assertions"])
    try:
        reply = await judge.answer(CompletionRequest(messages, subject=row))
        results = json_in(reply.message["content"]).get("results")
    except (ChatFailed, ValueError) as error:
        raise NotThePolicy("judge_error", f"the judge {error}") from None
    given = results if isinstance(results, list) else []
    given = [e for e in given if isinstance(e, dict) and isinstance(e.get("metExpectation"), bool)]
    if len(given) < wanted:
        raise NotThePolicy("judge_error", f"the judge gave {len(given)} of {wanted} verdicts")
    whole = [{"expectedOutcome": "", "reasoning": ""} | each for each in given]
    return {"role": "assistant", "content": json.dumps({"results": whole})}


def _plain(message: Message) -> Message:
    answered = {"tool_call_id": message["tool_call_id"]} if message["role"] == "tool" else {}
    return as_received(message) | {"role": message["role"]} | answered
