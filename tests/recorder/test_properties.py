"""Whatever an agent does with its history, the trained tokens are the sampled ones."""

import asyncio
import copy

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rollstream.log.topics import Topic
from rollstream.model.tree import pack
from rollstream.producers.gateway.chat_request import ChatRequest
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.exchange import Exchange
from rollstream.producers.gateway.keys import Identity
from rollstream.producers.gateway.ratings import RatingBody, rate
from rollstream.producers.gateway.sampler import Sampler
from rollstream.producers.gateway.turn_log import TurnLog
from rollstream.producers.recorder.fingerprints import squeezed
from rollstream.producers.recorder.turn_tree import newest_that_fit, stitch
from rollstream.schemas import wire
from rollstream.text.reply_reader import as_message
from tests.support.chat_model import TEMPLATES
from tests.support.gateway import READ, chat_for, user
from tests.support.records import recipe
from tests.support.scripted import ScriptedEngine, sampled_tokens, trained_tokens

TOOLS = [{"type": "function", "function": READ}]
WORDS = st.lists(st.sampled_from(["he", "llo", "a", "b", " ", "\n", "é", "🙂", "!"]), max_size=5)
CALL = st.sampled_from(
    [
        [],
        ['\n\n<tool_call>{"name":"read","arguments":{"path":"', "a", "b", '"}}</tool_call>'],
        ['<tool_call>\n{"name": "read", "arguments": {}}\n</tool_call>'] * 2,
        ["<tool_call>{}</tool_call>"],
    ]
)
THOUGHT = st.one_of(st.just([]), WORDS.map(lambda words: ["<think>", *words, "</think>"]))
MOVES = ["go on"] * 4 + ["retry", "edit", "compact", "sub-agent", "strip", "new system"]
TURN = st.fixed_dictionaries(
    {
        "reply": st.tuples(THOUGHT, WORDS, CALL).map(
            lambda parts: [*parts[0], *parts[1], *parts[2]]
        ),
        "move": st.sampled_from(MOVES),
        "said": WORDS.map("".join),
        "max_tokens": st.sampled_from([None, None, None, 2, 5]),
        "stop": st.sampled_from([[], [], [], ["lo"], ["!"]]),
        "thinking": st.sampled_from([True, True, True, False]),
    }
)


def next_history(history, reply, turn):
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": turn["said"]}
        for call in reply.get("tool_calls", ())
    ]
    longer = copy.deepcopy([*history, reply, *(results or [user(turn["said"])])])
    match turn["move"]:
        case "retry":
            return history
        case "edit":
            longer[len(longer) // 2]["content"] += "edited"
        case "compact":
            return [user("summary"), *longer[len(history) :]]
        case "sub-agent":
            return [user(turn["said"])]
        case "strip":
            return [{k: v for k, v in m.items() if k != "reasoning_content"} for m in longer]
        case "new system":
            others = [message for message in longer if message["role"] != "system"]
            return [{"role": "system", "content": turn["said"]}, *others]
    return longer


async def converse(chat, turns):
    settings = recipe(gateway={"settle": 0})
    engine, turn_log, caller = ScriptedEngine(chat), TurnLog(), Identity("owner")
    context = GatewayContext(settings, settings.gateway, chat, 100_000, engine, turn_log, "admin")
    history, rendered, replies = [user("hi")], [], []
    for number, turn in enumerate(turns):
        engine.will_say(*turn["reply"])
        variables = {"enable_thinking": turn["thinking"]}
        request = ChatRequest("m", history, TOOLS, name="c", variables=variables, stop=turn["stop"])
        request.max_tokens = turn["max_tokens"]
        exchange = await Exchange(context, caller, request).begin()
        (reply,) = await Sampler(exchange, await exchange.prompt(), f"id{number}").replies()
        rendered.append(chat.render(history, TOOLS, variables))
        replies.append(as_message(reply.pieces))
        assert turn_log.store.node(f"id{number}").messages() == [*history, replies[-1]]
        history = next_history(history, replies[-1], turn)
    rated = await rate(turn_log, caller, RatingBody(reward=1))
    await context.finalizer.attend(turn_log.store.conversations[rated["conversation_id"]])
    (trajectory,) = (record for topic, record in turn_log.written if topic == Topic.TRAJECTORIES)
    nodes = turn_log.store.conversations[rated["conversation_id"]].nodes
    assert newest_that_fit(nodes, trajectory.token_count) == nodes
    fewer = dict.fromkeys(newest_that_fit(nodes, trajectory.token_count - 1))
    assert sum(len(segment.tokens) for segment in stitch(fewer)) < trajectory.token_count
    return engine.sampled, rendered, replies, wire.decode(wire.encode(trajectory))


@pytest.mark.integration
@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=150, phases=[Phase.generate])  # shrinking a conversation takes minutes
@given(st.lists(TURN, min_size=1, max_size=7))
def test_trained_tokens_equal_sampled_tokens(chat_model, template, turns):
    chat = chat_for(chat_model, template)
    calls, rendered, replies, trajectory = asyncio.run(converse(chat, turns))
    assert trained_tokens(trajectory.segments) == sampled_tokens(calls)
    assert len(pack([trajectory]).targets) == sum(len(call.tokens) for call in calls)
    # The model saw what the template made of the history, apart from layout.
    for call, text in zip(calls, rendered, strict=True):
        assert squeezed(chat.decode(call.prompt)) == squeezed(text)
    # And where nothing was taken away, it saw its own tokens.
    for turn, after, reply, one, two in zip(
        turns, turns[1:], replies, calls, calls[1:], strict=False
    ):
        plain = turn["thinking"] and after["thinking"] and "<think>" not in turn["reply"]
        rewritten = template == "stripping" and "</think>" in chat.decode(one.prompt)
        if turn["move"] == "go on" and plain and not (turn["stop"] or rewritten):
            assert two.prompt[: len(one.prompt + one.tokens)] == one.prompt + one.tokens, reply


def test_the_comparison_notices_a_reply_that_was_encoded_again(chat_model):
    chat = chat_for(chat_model)
    turn = {"reply": ["he", "llo"], "move": "go on", "said": "a", "max_tokens": None, "stop": []}
    calls, _, _, trajectory = asyncio.run(converse(chat, [turn | {"thinking": True}]))
    prompt, reply = trajectory.segments
    again = {"tokens": chat.encode("hello<|im_end|>"), "logprobs": reply.logprobs[1:]}
    assert trained_tokens([prompt, reply.model_copy(update=again)]) != sampled_tokens(calls)
