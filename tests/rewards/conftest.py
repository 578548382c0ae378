import sys
import textwrap

import pytest

from rollstream.producers.rewards.runners import ContextSource, RewardFunction
from rollstream.producers.user_code.variables import user_environment
from rollstream.schemas.recipe.data import RewardSettings
from rollstream.schemas.records import Task


@pytest.fixture
async def start(tmp_path, monkeypatch):
    """Writes a reward file, loads it, and returns a function that scores a row."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    functions = []

    async def start(code, inline=False, **settings):
        (tmp_path / "judge.py").write_text(textwrap.dedent(code).lstrip("\n"))
        name = settings.pop("function", f"{tmp_path}/judge.py:reward")
        limits, env = RewardSettings(**settings), user_environment()
        functions.append(started := RewardFunction(name, limits, ContextSource(), env, inline))
        await started.calls.start()

        async def score(**row):
            reply = [{"role": "assistant", "content": "18"}]
            return await started.score(Task(row=row, source="train.jsonl:7"), reply)

        score.function = started
        return score

    yield start
    for function in functions:
        await function.calls.close()
    for name in ("judge", "neighbour"):
        sys.modules.pop(name, None)
