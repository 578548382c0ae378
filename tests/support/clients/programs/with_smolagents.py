import json
import sys
from pathlib import Path

import smolagents
from smolagents import tool


@tool
def read(path: str) -> str:
    """Reads a file.

    Args:
        path: Its name.
    """
    return Path(path).read_text()


agent = getattr(smolagents, sys.argv[1])(tools=[read], model=smolagents.OpenAIModel("policy"))
print(agent.run(json.load(sys.stdin)["prompt"]))
