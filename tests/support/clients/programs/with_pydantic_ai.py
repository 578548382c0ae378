import json
import sys
from pathlib import Path

from pydantic_ai import Agent

agent = Agent("openai:policy", output_type=int)


@agent.tool_plain
def read(path: str) -> str:
    """Reads a file."""
    return Path(path).read_text()


print(agent.run_sync(json.load(sys.stdin)["prompt"]).output)
