"""The clients that are run: what to install, how to start each, and what the policy says to it."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.episodes import call

INSTALLED = Path(sys.prefix, "clients").resolve()
PROGRAMS = Path(__file__).with_name("programs")

TASK = "Which number is in the note?"
NOTE, SECRET, ANSWER = "note.txt", "the number is 7351", "7351"

# By the folder of each environment. docs/guides/clients.md gives the same versions.
PYTHON_PACKAGES = {
    "pydantic-ai": ["pydantic-ai-slim[openai]==2.85.0"],
    "smolagents": ["smolagents[openai]==1.26.0"],
    "openai-agents": ["openai-agents==0.30.0"],
    "langchain": ["langchain==1.7.1", "langchain-openai==1.8.11", "langchain-anthropic==1.9.3"],
    "dspy": ["dspy==3.5.1"],
    "litellm": ["litellm==1.115.1"],
    "mini-swe-agent": ["mini-swe-agent==2.4.6"],
    "aider": ["aider-chat==0.86.2"],
}
NODE_PACKAGES = {
    "claude-code": ["@anthropic-ai/claude-code@2.1.358"],
    "codex": ["@openai/codex@0.177.4"],
    "opencode": ["opencode-ai@1.19.5"],
    "vercel-ai": ["ai@7.1.5", "@ai-sdk/openai@4.0.133", "zod@4.6.7"],
}


class Client(NamedTuple):
    environment: str
    command: str
    """It gets the row on its input, and prints the answer."""
    replies: tuple[str, str]
    """The first has the client read the note, and the second gives the answer."""
    branches: bool = False
    """It rewrites its history, so its second prompt does not go on from the first reply."""


def dspy_call(tool, **arguments):
    calls = json.dumps({"tool_calls": [{"name": tool, "args": arguments}]})
    return f"<next_thought>\nNext.\n</next_thought>\n\n<tool_calls>\n{calls}\n</tool_calls>"


def python(program, *arguments):
    return " ".join(["python", f"$PROGRAMS/{program}.py", *arguments])


READ, SAY = call("read", path=NOTE), f"It is {ANSWER}."
CAT = f"cat {NOTE}"
CLIENTS = {
    "pydantic-ai": Client(
        "pydantic-ai", python("with_pydantic_ai"), (READ, call("final_result", response=7351))
    ),
    "smolagents": Client(
        "smolagents",
        python("with_smolagents", "ToolCallingAgent"),
        (READ, call("final_answer", answer=ANSWER)),
        branches=True,
    ),
    "smolagents-code": Client(
        "smolagents",
        python("with_smolagents", "CodeAgent"),
        (f"<code>\nprint(read({NOTE!r}))\n</code>", f"<code>\nfinal_answer({ANSWER})\n</code>"),
    ),
    "openai-agents": Client(
        "openai-agents", python("with_openai_agents"), (READ, json.dumps({"response": 7351}))
    ),
    "langchain": Client("langchain", python("with_langchain", "openai:policy"), (READ, SAY)),
    "langchain-anthropic": Client(
        "langchain", python("with_langchain", "anthropic:policy"), (READ, SAY)
    ),
    "dspy": Client(
        "dspy",
        python("with_dspy"),
        (dspy_call("read", path=NOTE), dspy_call("submit", answer=7351)),
        branches=True,
    ),
    "litellm": Client("litellm", python("with_litellm", "openai/policy"), (READ, SAY)),
    "litellm-anthropic": Client("litellm", python("with_litellm", "anthropic/policy"), (READ, SAY)),
    "mini-swe-agent": Client(
        "mini-swe-agent",
        'mini --yolo --exit-immediately --task "$(cat)"',
        (
            call("bash", command=CAT),
            call("bash", command=f"echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo {ANSWER}"),
        ),
    ),
    # It has no tool calls: it sends the contents of any file that a reply names.
    "aider": Client(
        "aider",
        'aider --yes-always --message "$(cat)"',
        (f"Please add {NOTE} to the chat.", SAY),
        branches=True,
    ),
    "claude-code": Client("claude-code", "claude --print", (call("Bash", command=CAT), SAY)),
    "claude-code-auto": Client(
        "claude-code", "claude --print --permission-mode auto", (call("Bash", command=CAT), SAY)
    ),
    "codex": Client("codex", "codex exec", (call("exec_command", cmd=CAT), SAY)),
    # Under the name of its maker's model, its one way to act is a tool that takes JavaScript.
    "codex-own-model": Client(
        "codex",
        "codex exec --model gpt-6.3-astra",
        (call("exec", input=f"text((await tools.exec_command({{cmd: {CAT!r}}})).output)"), SAY),
    ),
    # In a new home it would fetch its package for plug-ins.
    "opencode": Client(
        "opencode", "npm_config_offline=true opencode run", (call("read", filePath=NOTE), SAY)
    ),
    "vercel-ai": Client(
        "vercel-ai",
        "cp $PROGRAMS/with_vercel_ai.mjs . && ln -s $ENVIRONMENT/node_modules . "
        "&& node with_vercel_ai.mjs",
        (f"I will look.\n{READ}", SAY),
    ),
}
