"""Tools for a chat template that has no place for them: spelled out in the messages' text."""

import json
from collections.abc import Sequence

from rollstream.images.markers import EDGE
from rollstream.schemas.conversations import Message, Tool

_INSTRUCTION = """You can call these tools:
{tools}

To call one, reply with:
<tool_call>
{{"name": "its name", "arguments": {{"parameter": "value"}}}}
</tool_call>"""


def spell_out_tools(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    plain: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if before.get("role") == "tool":  # some templates insist that roles alternate
                result = f"{plain.pop()['content']}\n{result}"
            plain.append({"role": "user", "content": result})
        else:
            calls = [
                f"<tool_call>\n{_json(call['function'])}\n</tool_call>"
                for call in message.get("tool_calls") or ()
            ]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(rest | {"content": "\n".join(filter(None, [rest.get("content"), *calls]))})
    if tools:
        text = _INSTRUCTION.format(tools="\n".join(_json(tool["function"]) for tool in tools))
        if plain[0]["role"] == "system":
            text = f"{plain.pop(0)['content']}\n\n{text}"
        plain.insert(0, {"role": "system", "content": text})
    return plain


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace(EDGE, "")  # or it could name an image
