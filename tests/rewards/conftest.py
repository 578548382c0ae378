import sys
import textwrap

import pytest

from rollstream.producers.rewards.runners import RewardPool
from rollstream.schemas.recipe.data import RewardSettings
from rollstream.schemas.records import Task


@pytest.fixture
async def start(tmp_path, monkeypatch):
    """Writes a reward file, starts a runner on it, and returns a function that scores a row."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    runners = []

    async def start(code, runner=RewardPool, **settings):
        (tmp_path / "judge.py").write_text(textwrap.dedent(code).lstrip("\n"))
        settings.setdefault("function", f"{tmp_path}/judge.py:reward")
        runners.append(started := runner(RewardSettings(**settings)))
        await started.start()

        async def score(**row):
            reply = [{"role": "assistant", "content": "18"}]
            return await started.score(Task(row=row, source="train.jsonl:7"), reply)

        score.runner = started
        return score

    yield start
    for runner in runners:
        await runner.close()
    for name in ("judge", "neighbour"):
        sys.modules.pop(name, None)
