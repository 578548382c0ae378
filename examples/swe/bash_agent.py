"""The smallest coding agent: the issue comes on its input, and it has one tool, a shell."""

import json
import subprocess
import sys

import openai

BRIEF = "Fix this issue in the repository in the current folder. Say so when you are done."
SHELL = {
    "name": "bash",
    "description": "Runs a command.",
    "parameters": {
        "type": "object",
        "properties": {"command": {"type": "string"}},
        "required": ["command"],
    },
}

client = openai.OpenAI()
messages = [{"role": "system", "content": BRIEF}, {"role": "user", "content": sys.stdin.read()}]
for _ in range(30):
    tools = [{"type": "function", "function": SHELL}]
    answer = client.chat.completions.create(model="policy", messages=messages, tools=tools)
    messages.append(reply := answer.choices[0].message)
    if not reply.tool_calls:
        break
    for call in reply.tool_calls:
        command = str(json.loads(call.function.arguments).get("command"))
        ran = subprocess.run(["bash", "-c", command], capture_output=True, errors="replace")
        output = (ran.stdout + ran.stderr)[-4000:]
        messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
