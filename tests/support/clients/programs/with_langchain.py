import json
import sys
from pathlib import Path

from langchain.agents import create_agent


def read(path: str) -> str:
    """Reads a file."""
    return Path(path).read_text()


question = {"role": "user", "content": json.load(sys.stdin)["prompt"]}
state = create_agent(sys.argv[1], tools=[read]).invoke({"messages": [question]})
print(state["messages"][-1].text)
