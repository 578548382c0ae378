"""One request in each of the gateway's dialects, through the providers' own clients."""

import json

import anthropic
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.gateway import READ, READ_CALL, user

CHAT_TOOLS = [{"type": "function", "function": READ}]
RESPONSES_TOOLS = [{"type": "function", **READ}]
ANTHROPIC_TOOLS = [{"name": "read", "input_schema": READ["parameters"]}]
EVERYTHING = (
    f"<think>\nhm é\n</think>\n\nOne moment 🙂\n{READ_CALL}\n{READ_CALL.replace('a.', 'b.')}"
)
UNDERSTOOD = ("hm é", "One moment 🙂", [("read", {"path": "a.txt"}), ("read", {"path": "b.txt"})])


async def by_chat(gateway, stream):
    completions = gateway.openai().chat.completions
    request = {"model": "any", "messages": [user("hi")], "tools": CHAT_TOOLS}
    if stream:
        async with completions.stream(**request, stream_options={"include_usage": True}) as events:
            async for event in events:
                if event.type == "chunk":
                    ChatCompletionChunk.model_validate(event.chunk.to_dict())
            reply = await events.get_final_completion()
    else:
        reply = ChatCompletion.model_validate((await completions.create(**request)).to_dict())
    message = reply.choices[0].message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
    usage = reply.usage.prompt_tokens, reply.usage.completion_tokens
    return reply.id, usage, (getattr(message, "reasoning_content", ""), message.content, calls)


async def by_responses(gateway, stream):
    responses = gateway.openai().responses
    request = {"model": "any", "input": "hi", "tools": [RESPONSES_TOOLS[0] | {"strict": False}]}
    if stream:
        raw = [event.to_dict() async for event in await responses.create(**request, stream=True)]
        events = TypeAdapter(list[ResponseStreamEvent]).validate_python(raw)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        reply = events[-1].response
        deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
        assert "".join(deltas) == reply.output_text
    else:
        reply = Response.model_validate((await responses.create(**request)).to_dict())
    calls = [(i.name, json.loads(i.arguments)) for i in reply.output if i.type == "function_call"]
    thought = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
    usage = reply.usage.input_tokens, reply.usage.output_tokens
    return reply.id, usage, (thought, reply.output_text, calls)


async def by_messages(gateway, stream):
    messages = gateway.anthropic().messages
    tools = [ANTHROPIC_TOOLS[0] | {"description": READ["description"]}]
    request = {"model": "any", "max_tokens": 256, "messages": [user("hi")], "tools": tools}
    if stream:
        async with messages.stream(**request) as events:
            reply = await events.get_final_message()
    else:
        reply = anthropic.types.Message.model_validate((await messages.create(**request)).to_dict())
    calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
    assert reply.stop_reason == ("tool_use" if calls else "end_turn")
    thought, text = (
        "".join(getattr(b, f, "") for b in reply.content) for f in ("thinking", "text")
    )
    return reply.id, (reply.usage.input_tokens, reply.usage.output_tokens), (thought, text, calls)


WAYS = [(ask, stream) for ask in (by_chat, by_responses, by_messages) for stream in (False, True)]
