import json
import sys
from pathlib import Path

import litellm

parameters = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
read = {"name": "read", "description": "Reads a file.", "parameters": parameters}
messages = [{"role": "user", "content": json.load(sys.stdin)["prompt"]}]
while True:
    reply = litellm.completion(
        sys.argv[1], messages, tools=[{"type": "function", "function": read}]
    )
    messages.append(message := reply.choices[0].message)
    if not message.tool_calls:
        break
    for call in message.tool_calls:
        text = Path(json.loads(call.function.arguments)["path"]).read_text()
        messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
print(message.content)
