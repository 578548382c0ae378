"""Schemas and forced calls on the real engine: even a random model must keep to them."""

import json
from typing import Literal

import pytest
import torch
from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    Runner,
    function_tool,
)
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic import BaseModel

from rollstream.engines.local import LocalEngine
from rollstream.model.loading import load_model
from rollstream.text.model_files import read_facts
from rollstream.text.tool_formats import TOOL_FORMATS
from tests.support.chat_model import CONTEXT, TEMPLATES
from tests.support.gateway import READ, READ_CALL, chat_for, user
from tests.support.scripted import ScriptedEngine, sampled_tokens, trained_tokens

pytestmark = pytest.mark.integration


class Sky(BaseModel):
    state: Literal["clear", "grey"]


class Weather(BaseModel):
    sky: Sky
    warm: bool


FORECAST = {"name": "forecast", "parameters": Weather.model_json_schema()}
OTHER = {"name": "other", "parameters": {"type": "object", "additionalProperties": False}}


@pytest.fixture
async def engine(chat_model):
    model = load_model(chat_model, torch.device("cpu"), torch.float32)
    ends = read_facts(chat_model).end_tokens
    engine = LocalEngine(
        model, end_tokens=ends, context_length=CONTEXT, max_batch=8, tokenizer=chat_model
    )
    yield engine
    await engine.close()


@pytest.fixture
async def real(start, engine):
    return await start(engine=engine)


async def test_a_schema_holds_in_every_dialect_and_is_trained_on(real):
    client = real.openai()
    chat = await client.chat.completions.parse(
        model="m", messages=[user("hi")], response_format=Weather, n=3
    )
    assert all(isinstance(choice.message.parsed, Weather) for choice in chat.choices)
    async with client.responses.stream(model="m", input="hi", text_format=Weather) as events:
        assert isinstance((await events.get_final_response()).output_parsed, Weather)
    message = await real.anthropic().messages.parse(
        model="m", max_tokens=99, messages=[user("hi")], output_format=Weather
    )
    assert isinstance(message.parsed_output, Weather)
    assert all(s.allowed for turn in await real.turns() for s in turn.segments if s.sampled)
    assert any(s.sampled for turn in await real.turns() for s in turn.segments)


# tests/text walks every format's grammar without a model.
@pytest.mark.parametrize(
    "parser",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (n % 4 > 0))
        for n, name in enumerate(TOOL_FORMATS)
    ],
)
async def test_a_forced_tool_is_called_with_valid_arguments(real, parser, monkeypatch):
    monkeypatch.setattr(real.chat, "require_tools", lambda: TOOL_FORMATS[parser])
    monkeypatch.setattr(real.chat, "reasons", False)
    tools = [{"type": "function", "function": each} for each in (OTHER, FORECAST)]
    named = {"type": "function", "function": {"name": "forecast"}}
    choice = (await real.say(user("hi"), tools=tools, tool_choice=named))["choices"][0]
    (call,) = choice["message"]["tool_calls"]
    assert (call["function"]["name"], choice["finish_reason"]) == ("forecast", "tool_calls")
    Weather.model_validate_json(call["function"]["arguments"])
    message = await real.anthropic().messages.create(
        model="m",
        max_tokens=400,  # the longer call takes about 280 bytes in DSML
        messages=[user("hi")],
        tools=[
            {"name": each["name"], "input_schema": each["parameters"]} for each in (OTHER, FORECAST)
        ],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
    )
    assert [block.type for block in message.content] == ["tool_use"], message


async def test_reasoning_that_never_ends_is_closed_in_time_for_the_call(start, engine, chat_model):
    template = chat_model / "opening.jinja"
    template.write_text(TEMPLATES["keeping"] + "{{ '<think>\\n' }}")
    real = await start(engine=engine, template="opening")
    tools = [{"type": "function", "function": OTHER}]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 160}
    for choice in (await real.say(user("hi"), tools=tools, n=4, **options))["choices"]:
        assert choice["message"]["reasoning_content"]
        assert choice["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_schema_that_cannot_be_enforced_is_refused_and_harms_no_other_request(real, stream):
    for schema in (
        {"type": "colour"},
        {"$ref": "#/nowhere"},
        {"type": "integer", "minimum": 2, "maximum": 1},
    ):
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        refusal = await real.say(user("hi"), response_format=form, stream=stream, status=400)
        assert "schema cannot be enforced" in refusal["error"]["message"]
    await real.say(user("hi"), max_tokens=3)


class PartlyScripted:
    """A script calls the tool, as a trained model would. The real engine then fills the schema."""

    def __init__(self, script, engine):
        self.script, self.engine = script, engine

    async def generate(self, prompt, sampling, watch):
        scripted = self.script._script
        return await (self.script if scripted else self.engine).generate(prompt, sampling, watch)


@pytest.fixture
async def calling(start, engine, chat_model):
    script = ScriptedEngine(chat_for(chat_model))
    call = json.dumps({"name": "look_up", "arguments": {"city": "Oslo"}}, separators=(",", ":"))
    script.will_say(f"<tool_call>{call}</tool_call>")
    return await start(engine=PartlyScripted(script, engine))


async def assert_one_conversation_with_the_call_as_sampled(gateway, turns):
    logged = await gateway.turns()
    assert (len(logged), len({turn.conversation for turn in logged})) == (turns, 1)
    assert "snow in Oslo" in str(logged[1].messages)
    first = gateway.engine.script.sampled[0]
    assert logged[1].shared_tokens == len(first.prompt + first.tokens)
    await gateway.rate(1)
    return (await gateway.trajectories())[0]


def look_up(city: str) -> str:
    """The weather in a city."""
    return f"snow in {city}"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", [OpenAIResponsesModel, OpenAIChatCompletionsModel])
async def test_the_openai_agents_sdk(calling, api, stream):
    agent = Agent(
        name="forecaster",
        instructions="Look it up.",
        model=api("any", calling.openai()),
        model_settings=ModelSettings(max_tokens=200),
        tools=[function_tool(look_up)],
        output_type=Weather,
    )
    # The grammar also allows another call, and a random model would take it half of the time.
    calling.engine.script.will_say(Weather(sky=Sky(state="grey"), warm=False).model_dump_json())
    if stream:
        result = Runner.run_streamed(agent, "Oslo?")
        assert len([event async for event in result.stream_events()]) > 10
    else:
        result = await Runner.run(agent, "Oslo?")
    assert result.final_output.sky.state == "grey"
    assert all("grey" in sampling.grammar for sampling in calling.engine.script.samplings)
    await assert_one_conversation_with_the_call_as_sampled(calling, 2)


class Report(MessagesState):
    weather: Weather


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
async def test_a_langgraph_graph(calling, method, stream):
    model = ChatOpenAI(
        model="any", base_url=f"{calling.url}/v1", api_key=calling.key, max_retries=0
    )
    calling.engine.script.will_say("It snows.")

    async def think(state):
        return {"messages": [await model.bind_tools([tool(look_up)]).ainvoke(state["messages"])]}

    async def report(state):
        structured = model.with_structured_output(Weather, method=method)
        return {"weather": await structured.ainvoke([*state["messages"], user("As JSON.")])}

    graph = (
        StateGraph(Report)
        .add_node(think)
        .add_node("tools", ToolNode([tool(look_up)]))
        .add_node(report)
    )
    graph.add_edge(START, "think").add_edge("tools", "think").add_edge("report", END)
    graph.add_conditional_edges(
        "think", lambda s: "tools" if s["messages"][-1].tool_calls else "report"
    )
    modes = ["values", "messages"] if stream else ["values"]
    events = [
        e async for e in graph.compile().astream({"messages": [user("Oslo?")]}, stream_mode=modes)
    ]
    assert isinstance(events[-1][1]["weather"], Weather)
    assert (len(events) > 15) == stream
    trajectory = await assert_one_conversation_with_the_call_as_sampled(calling, 3)
    assert any(each.allowed for each in trajectory.segments)
    scripted = [
        each.model_copy(update={"logprobs": None}) if each.allowed else each
        for each in trajectory.segments
    ]
    assert trained_tokens(scripted) == sampled_tokens(calling.engine.script.sampled)


async def test_a_forced_call_that_is_cut_off_after_a_whole_one_leaves_no_markup(gateway):
    gateway.engine.will_say(READ_CALL, "\n", READ_CALL)
    tools = [{"type": "function", "function": READ}]
    said = await gateway.say(user("hi"), tools=tools, tool_choice="required", max_tokens=70)
    (choice,) = said["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, "length")
    assert len(choice["message"]["tool_calls"]) == 1
