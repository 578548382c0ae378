"""The quickstart's reward, after a wait for a tool."""

import asyncio
import os
import random
import runpy
from pathlib import Path

score = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "addition.py"))["reward"]
waits = random.Random(0)


async def reward(task: dict, transcript: list[dict]) -> float:
    await asyncio.sleep(float(os.environ["MEDIAN_WAIT"]) * waits.lognormvariate(0, 1))
    return score(task, transcript)
