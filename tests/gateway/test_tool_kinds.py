"""Hosted, namespaced, free-form and built-in tools, and what else real clients send unasked."""

import json

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.gateway import READ, READ_CALL, assistant, goes_on, user

FUNCTION = {"type": "function", **READ, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CUSTOM = {"type": "custom", "name": "run", "format": GRAMMAR}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "Of files.", "tools": list(tools)}


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


async def test_hosted_tools_and_unknown_hints_are_passed_over_with_a_notice(gateway):
    chat = {"messages": [user("hi")]}
    searched = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "text", "text": "Found."},
    ]
    history = {"messages": [user("hi"), assistant(searched), user("more")]}
    for path, body, noticed in (
        ("/responses", {"input": "hi", "tools": [{"type": "web_search"}, FUNCTION]}, "web_search"),
        ("/responses", {"input": "hi", "tools": [{"type": "oracle_2031"}]}, "oracle_2031"),
        ("/responses", {"input": [{"type": "web_search_call"}, user("hi")]}, "history"),
        ("/chat/completions", chat | {"web_search_options": {}}, "web_search_options"),
        ("/chat/completions", chat | {"repetition_penalty": 1.0, "mood": "calm"}, "mood"),
        ("/messages", chat | {"tools": [{"type": "web_fetch_20250910", "name": "f"}]}, "web_fetch"),
        ("/messages", chat | {"mcp_servers": [{"url": "x"}]}, "mcp_servers"),
        ("/messages", chat | {"safeguards": [{"type": "any"}]}, "safeguards"),
        ("/messages", history, "history"),
    ):
        await gateway.post(path, body)
        assert noticed in gateway.last.headers["x-rollstream-notice"]
        assert noticed not in gateway.prompt()
    assert READ["description"] in gateway.prompt(0)


async def test_a_notice_is_short_and_plain_whatever_the_client_calls_things(gateway):
    announced = []
    gateway.context.announce = announced.append
    for turn in range(4):
        names = {f"{turn}-{n}\r\nset-cookie: é\x1b[2J{'x' * 999}": 1 for n in range(99)}
        await gateway.say(user("hi"), **names)
        header = gateway.last.headers["x-rollstream-notice"]
        assert header.startswith(f"{turn}-0??set-cookie")
        assert len(header) <= 2000
    assert all(each.isascii() and each.isprintable() for each in announced)
    assert len(announced) == 32


KINDS = [
    (
        namespace("mcp__disk__", FUNCTION),
        call_of("mcp__disk__read", path="a"),
        {"type": "function_call", "namespace": "mcp__disk__", "name": "read"},
        {"type": "function_call_output", "output": "seen"},
    ),
    (
        namespace("functions", CUSTOM),
        call_of("run", input='say("a")\n'),
        {"type": "custom_tool_call", "namespace": "functions", "input": 'say("a")\n'},
        {"type": "custom_tool_call_output", "output": [{"type": "input_text", "text": "seen"}]},
    ),
    (
        {"type": "shell"},
        call_of("shell", commands=["ls"]),
        {"type": "shell_call", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "output": [{"stdout": "seen", "outcome": {"exit_code": 0}}]},
    ),
    (
        {"type": "local_shell"},
        call_of("local_shell", command=["ls"]),
        {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
        {"type": "local_shell_call_output", "output": "seen"},
    ),
    (
        {"type": "apply_patch"},
        call_of("apply_patch", type="delete_file", path="a"),
        {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "a"}},
        {"type": "apply_patch_call_output", "status": "failed", "output": "seen"},
    ),
]


@pytest.mark.parametrize("as_item", [False, True])
async def test_a_call_comes_back_in_its_tools_shape_and_its_tokens_are_kept(gateway, as_item):
    responses = gateway.openai().responses
    for tool, said, expected, result in KINDS:
        added = {"type": "additional_tools", "role": "developer", "tools": [tool]}
        opening, tools = ([added, user("hi")], []) if as_item else ([user("hi")], [tool])
        gateway.engine.will_say("he", "llo\n", said)
        stream = await responses.create(model="m", input=opening, tools=tools, stream=True)
        raw = [event.to_dict() async for event in stream]
        events = TypeAdapter(list[ResponseStreamEvent]).validate_python(raw)
        output = [e.item.to_dict() for e in events if e.type == "response.output_item.done"]
        assert output == raw[-1]["response"]["output"]
        assert output[1].items() >= expected.items()
        answered = [*opening, *output, result | {"call_id": output[1]["call_id"]}]
        await responses.create(model="m", input=answered, tools=tools)
        assert goes_on(gateway), tool
        assert "seen" in gateway.prompt()
    assert "Of files." in gateway.prompt(0)
    assert GRAMMAR["definition"] in gateway.prompt(2)


async def test_tools_that_the_clients_search_finds_can_be_called(gateway):
    request = {"tools": [{"type": "tool_search", "execution": "client"}], "input": [user("hi")]}
    gateway.engine.will_say(call_of("tool_search", query="files"))
    (call,) = (await gateway.post("/responses", request))["output"]
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "files"})
    found = {"type": "tool_search_output", "tools": [namespace("disk", FUNCTION)]}
    request["input"] += [call, found | {"call_id": call["call_id"], "execution": "client"}]
    gateway.engine.will_say(call_of("disk__read", path="a"))
    (call,) = (await gateway.post("/responses", request))["output"]
    assert (call["namespace"], call["name"]) == ("disk", "read")


async def test_a_custom_tool_in_chat_completions_and_anthropics_own_tools(gateway):
    request = {"model": "m", "tools": [{"type": "custom", "custom": {"name": "run"}}]}
    gateway.engine.will_say("he", "llo\n", call_of("run", input="1 + 1"))
    create = gateway.openai().chat.completions.create
    message = (await create(messages=[user("hi")], **request)).choices[0].message
    assert message.tool_calls[0].custom.input == "1 + 1"
    await create(messages=[user("hi"), message, {"role": "tool", "content": "2"}], **request)
    assert goes_on(gateway)

    gateway.engine.will_say(call_of("bash", command="ls"))
    tools = [{"type": "bash_20250124", "name": "bash"}]
    reply = await gateway.anthropic().messages.create(
        model="m", max_tokens=99, messages=[user("hi")], tools=tools
    )
    assert (reply.content[0].name, reply.content[0].input) == ("bash", {"command": "ls"})
    assert '"restart"' in gateway.prompt()


async def test_messages_may_add_and_remove_tools(gateway):
    defined = {"type": "tool_definition", "definition": {"name": "added"}}
    changes = [
        {"type": "tool_addition", "tool": defined},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "removed"}},
    ]
    messages = [user("hi"), {"role": "system", "content": changes}]
    await gateway.post("/messages", {"messages": messages, "tools": [{"name": "removed"}]})
    assert "added" in gateway.prompt()
    assert "removed" not in gateway.prompt()


async def test_later_system_messages_reach_a_template_that_refuses_them(start, chat_model):
    refusal = (
        "{% for m in messages[1:] if m.role not in ('user', 'assistant', 'tool') %}"
        "{{ raise_exception('only first') }}{% endfor %}"
    )
    (chat_model / "strict.jinja").write_text(refusal + (chat_model / "keeping.jinja").read_text())
    gateway = await start("strict")
    said = [("system", "A1"), ("user", "B2"), ("system", "C3"), ("assistant", "D4")]
    messages = [{"role": r, "content": c} for r, c in [*said, ("user", "E5"), ("developer", "F6")]]
    for path, field, tool in (
        ("/chat/completions", "messages", {"function": READ}),
        ("/responses", "input", FUNCTION),
        ("/messages", "messages", {"name": "read"}),
    ):
        for tools in ([], [tool]):
            await gateway.post(path, {field: messages, "tools": tools})
            places = [gateway.prompt().index(each["content"]) for each in messages]
            assert places == sorted(places)


async def test_references_are_resolved_by_a_later_gateway_for_their_own_key_and_user(start):
    first = await start()
    first.engine.will_say("<think>\nhm\n</think>\n\nhe", "llo\n", READ_CALL, "\n", READ_CALL)
    request = {"model": "m", "tools": [FUNCTION], "user": "ann"}
    output = (await first.openai().responses.create(input="hi", **request)).output
    references = [{"type": "item_reference", "id": item.id} for item in output]
    del references[1]["type"]
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "seen"}
        for item in output[2:]
    ]
    request["input"] = [user("hi"), *references, *results]

    second = await start(engine=first.engine)
    await second.openai().responses.create(**request)
    assert goes_on(second)
    assert len({turn.conversation for turn in await second.turns()}) == 1

    beyond = {"type": "item_reference", "id": output[-1].id + "9"}
    for key, change in (
        (await second.new_key("other"), {}),
        (None, {"user": "bob"}),
        (None, {"user": None}),
        (None, {"input": [user("hi"), beyond]}),
    ):
        with pytest.raises(openai.BadRequestError, match="no item has the id"):
            await second.openai(key).responses.create(**request | change)
