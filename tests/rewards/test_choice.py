"""Which reward scores a task, and how a reward model adds to it."""

import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

import psutil
import pytest

from rollstream.producers.rewards.interface import RewardFailed, Score
from rollstream.producers.rewards.runners import open_reward
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.data import DataSettings, RewardSettings
from rollstream.schemas.recipe.run import ModelSettings, RunSettings
from rollstream.schemas.records import Task
from rollstream.text.chat import Chat

JUDGES = """
def general(task, transcript): return {"right": 1, "short": 2}
def special(task, transcript): return 5
def tokens(prompt, completions, prompt_ids, completion_ids, **data):
    return {"prompt": sum(prompt_ids), "reply": sum(completion_ids), "text": len(completions)}
"""
REPLY = [{"role": "assistant", "content": "18"}]


@pytest.fixture
def running(tmp_path, monkeypatch):
    (tmp_path / "judges.py").write_text(JUDGES)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def full(name):
        return name and f"{tmp_path}/judges.py:{name}"

    @asynccontextmanager
    async def run(function=None, own=(), inline=True, policy="none", **reward):
        sets = {name: full(each) for name, each in dict(own).items()}
        monkeypatch.setattr(DataSettings, "own_rewards", sets)
        settings = RewardSettings(function=full(function), **reward)
        recipe = Recipe.model_construct(
            run=RunSettings(name="test"), model=ModelSettings(path=policy), reward=settings
        )
        async with open_reward(recipe, inline=inline) as runner:
            yield lambda dataset=None, transcript=REPLY, **row: runner.score(
                Task(row=row, source="rows:1", dataset=dataset), transcript
            )

    yield run
    for name in ("judges", "_judges_"):
        sys.modules.pop(name, None)


@pytest.fixture
def model_events(monkeypatch):
    events = []

    class ModelReward:
        def __init__(self, recipe): ...

        async def start(self):
            events.append("start")

        async def rate(self, task, transcript):
            return task.row["rating"]

    module = SimpleNamespace(ModelReward=ModelReward)
    monkeypatch.setitem(sys.modules, "rollstream.producers.rewards.model", module)
    return events


@pytest.mark.integration
@pytest.mark.parametrize("inline", [True, False])
async def test_a_set_has_its_own_function_or_the_recipes(running, inline):
    async with running("general", {"code": "special", "maths": None}, inline) as score:
        assert [(await score(name)).total for name in ("code", "maths", None)] == [5, 3, 3]


async def test_no_reward_at_all_is_0_but_a_forgotten_set_is_a_failure(running):
    async with running() as score:
        assert await score() == Score(0, {})
    async with running(own={"code": "special"}) as score:
        with pytest.raises(RewardFailed, match="rows:1 is in no set with a reward"):
            await score("gone")


async def test_a_reward_model_adds_its_weighted_score(running, model_events):
    async with running("general", model="judge", model_weight=0.5) as score:
        parts = {"right": 1, "short": 2, "function": 3, "model": -4, "reward": 1}
        assert await score(rating=-4.0) == Score(1, parts)
        with pytest.raises(RewardFailed, match="nan for the part 'model'"):
            await score(rating=float("nan"))
    assert model_events == ["start"]
    async with running(model="judge", model_weight=2) as score:
        assert await score(rating=3.0) == Score(6, {"model": 3, "reward": 6})


@pytest.mark.integration
async def test_a_function_that_does_not_load_leaves_no_process_of_another(running):
    before = set(psutil.Process().children())
    with pytest.raises(InputError, match="has no function absent"):
        async with running("general", {"code": "absent"}, inline=False):
            pass
    assert set(psutil.Process().children()) <= before


async def test_an_agents_transcript_is_encoded_after_the_rows_own_examples(running, chat_model):
    turns = zip(["user", "assistant"] * 3, ["1+1", "2", "2+2", "5", "no", "4"], strict=True)
    transcript = [{"role": role, "content": text} for role, text in turns]
    async with running("tokens", policy=str(chat_model)) as score:
        parts = (await score(transcript=transcript, prompt=transcript[:3])).parts
    chat = Chat(chat_model)
    prompt, reply = chat.prompt_tokens(transcript[:3]).sum(), chat.encode("54").sum()
    assert parts == {"prompt": prompt, "reply": reply, "text": len("5\nno\n4")}
