"""The three APIs, through their official SDKs."""

import asyncio
import json

import openai
import pytest

from tests.support.dialects import (
    CHAT_TOOLS,
    EVERYTHING,
    RESPONSES_TOOLS,
    UNDERSTOOD,
    WAYS,
)
from tests.support.gateway import READ_CALL, user

pytestmark = pytest.mark.integration


async def test_every_dialect_gives_and_records_the_same_streamed_or_not(gateway):
    for ask, stream in WAYS:
        gateway.engine.will_say(EVERYTHING)
        id, usage, understood = await ask(gateway, stream)
        sampled = gateway.engine.sampled[-1]
        assert understood == UNDERSTOOD, (ask, stream)
        assert usage == (len(sampled.prompt), len(sampled.tokens))
        await gateway.rate(1, interaction_id=id)
    assert len(set(gateway.engine.sampled)) == 1
    for trajectory in await gateway.trajectories(len(WAYS)):
        prompt, reply = trajectory.segments
        recorded = prompt.tokens.tolist(), reply.tokens.tolist(), reply.logprobs.tolist()
        assert tuple(map(tuple, recorded)) == sampled


async def test_an_empty_reply_is_a_valid_one(gateway):
    for ask, stream in WAYS:
        gateway.engine.will_say("")
        assert (await ask(gateway, stream))[2] == ("", "", [])


async def test_text_arrives_while_it_is_sampled_and_the_end_after_it_is_logged(gateway):
    gateway.engine.will_say("x", "y", "z")
    gateway.engine.gate = asyncio.Semaphore(0)
    stream = await gateway.openai().chat.completions.create(
        model="any", messages=[user("hi")], stream=True
    )
    await anext(stream)
    for letter in "xyz":
        assert (await anext(stream)).choices[0].delta.content == letter
        assert not gateway.engine.sampled
        gateway.engine.gate.release()
    last = await anext(stream)
    assert (last.choices[0].finish_reason, last.usage.completion_tokens) == ("stop", 4)
    assert [turn.id for turn in await gateway.turns()] == [last.id]


async def test_the_anthropic_stream_opens_with_the_true_input_count(gateway):
    request = {"model": "any", "system": "Be brief.", "messages": [user("hi")]}
    client = gateway.anthropic()
    counted = await client.messages.count_tokens(**request)
    events = [e async for e in await client.messages.create(**request, max_tokens=9, stream=True)]
    sampled = gateway.engine.sampled[0]
    assert events[0].message.usage.input_tokens == counted.input_tokens == len(sampled.prompt)
    assert events[-2].usage.output_tokens == len(sampled.tokens)
    assert [event.type for event in events] == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_delta"),
        *("content_block_stop", "message_delta", "message_stop"),
    ]
    assert len(await gateway.turns()) == 1


async def test_the_responses_helper_assembles_a_streamed_call(gateway):
    gateway.engine.will_say("Wait.", READ_CALL)
    request = {"model": "any", "input": "hi", "tools": RESPONSES_TOOLS}
    async with gateway.openai().responses.stream(**request) as events:
        kinds = {event.type: event async for event in events}
    assert json.loads(kinds["response.function_call_arguments.delta"].snapshot) == {"path": "a.txt"}
    assert kinds["response.completed"].response.output[1].name == "read"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stop_string_ends_the_reply_and_is_not_shown(gateway, stream):
    for _ in range(2):
        gateway.engine.will_say("1 END 2 ENDS here")
    request = {"model": "any", "messages": [user("hi")], "max_tokens": 99}
    chat, messages = gateway.openai().chat.completions, gateway.anthropic().messages
    if stream:
        async with chat.stream(**request, stop="ENDS") as events:
            reply = await events.get_final_completion()
        async with messages.stream(**request, stop_sequences=["q", "ENDS"]) as events:
            message = await events.get_final_message()
    else:
        reply = await chat.create(**request, stop="ENDS")
        message = await messages.create(**request, stop_sequences=["q", "ENDS"])
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "1 END 2 ",
        "stop",
    )
    assert (message.content[0].text, message.stop_reason) == ("1 END 2 ", "stop_sequence")
    assert message.stop_sequence == "ENDS"
    assert gateway.chat.decode(gateway.engine.sampled[0].tokens) == "1 END 2 ENDS"


async def test_the_length_limit_is_the_lower_of_the_requests_and_the_recipes(start):
    gateway = await start(sections={"rollout": {"max_new_tokens": 4}})
    for _ in range(3):
        gateway.engine.will_say("123456")
    choice = (await gateway.say(user("hi"), max_completion_tokens=99))["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("1234", "length")
    response = await gateway.openai().responses.create(model="m", input="hi", max_output_tokens=2)
    assert (response.output_text, response.incomplete_details.reason) == ("12", "max_output_tokens")
    message = await gateway.anthropic().messages.create(
        model="m", messages=[user("a")], max_tokens=3
    )
    assert (message.content[0].text, message.stop_reason) == ("123", "max_tokens")


async def test_each_of_n_choices_is_a_branch_with_its_own_rating(start):
    gateway = await start(settle=2)
    for text in ("one", "two", "six"):
        gateway.engine.will_say(text)
    completions = gateway.openai().chat.completions
    async with completions.stream(model="any", messages=[user("hi")], n=3) as events:
        reply = await events.get_final_completion()
    assert [choice.message.content for choice in reply.choices] == ["one", "two", "six"]
    assert len({sampling.seed for sampling in gateway.engine.samplings}) == 3
    for suffix, reward in (("", 1), (".1", -1), (".2", 4)):
        await gateway.rate(reward, interaction_id=reply.id + suffix)
    (trajectory,) = await gateway.trajectories()
    assert (trajectory.parents(), trajectory.returns()) == ([-1, 0, 0, 0], [1, -1, 4])


async def test_tool_choice_none_and_one_call_at_a_time(gateway):
    for _ in range(2):
        gateway.engine.will_say(READ_CALL, "\n", READ_CALL)
    said = await gateway.say(user("hi"), tools=CHAT_TOOLS, tool_choice="none")
    assert said["choices"][0]["message"]["content"] == f"{READ_CALL}\n{READ_CALL}"
    said = await gateway.say(user("hi"), tools=CHAT_TOOLS, parallel_tool_calls=False)
    assert len(said["choices"][0]["message"]["tool_calls"]) == 1
    assert gateway.chat.decode(gateway.engine.sampled[-1].tokens) == READ_CALL


async def test_thinking_is_switched_in_each_dialects_own_way(start):
    gateway = await start("stripping")
    off = "<think>\n\n</think>\n\n"
    await gateway.say(user("hi"))
    assert not gateway.prompt().endswith(off)
    await gateway.say(user("hi"), chat_template_kwargs={"enable_thinking": False})
    await gateway.say(user("hi"), reasoning_effort="none")
    await gateway.openai().responses.create(model="m", input="hi", reasoning={"effort": "none"})
    await gateway.anthropic().messages.create(
        model="m", messages=[user("hi")], max_tokens=9, thinking={"type": "disabled"}
    )
    assert all(gateway.prompt(number).endswith(off) for number in range(1, 5))


async def test_responses_keeps_the_history_by_response_or_by_conversation(gateway):
    responses = gateway.openai().responses
    opening = [{"role": "developer", "content": "Use metres."}, user("one")]
    always = {"instructions": "Be brief.", "user": "ann"}
    gateway.engine.will_say("he", "llo")
    first = await responses.create(model="m", input=opening, conversation="c0", **always)
    await responses.create(model="m", input="two", previous_response_id=first.id, **always)
    one, two = gateway.engine.sampled
    assert two.prompt[: len(one.prompt + one.tokens)] == one.prompt + one.tokens
    assert "system\nBe brief.\n\nUse metres.<" in gateway.prompt()
    await responses.create(model="m", input="two", previous_response_id=first.id)
    assert "system\nUse metres.<" in gateway.prompt()
    for text in ("three", "four"):
        await responses.create(model="m", input=text, conversation="c1")
    assert "three" in gateway.prompt()
    assert len({turn.conversation for turn in await gateway.turns()}) == 2
    with pytest.raises(openai.BadRequestError, match="no response has the id"):
        await responses.create(model="m", input="two", previous_response_id="resp-0")


async def test_both_sdks_list_the_model(gateway):
    name = gateway.log.name
    assert [model.id async for model in gateway.openai().models.list()] == [name]
    assert [model.id async for model in gateway.anthropic().models.list()] == [name]
    assert (await gateway.openai().models.retrieve("my/model")).id == "my/model"


async def test_sampling_settings_reach_the_engine(gateway):
    settings = {"temperature": 0.5, "top_p": 0.9, "top_k": 7.0, "seed": 3, "frequency_penalty": 0.1}
    await gateway.say(user("hi"), **settings)
    assert {name: getattr(gateway.engine.samplings[0], name) for name in settings} == settings
