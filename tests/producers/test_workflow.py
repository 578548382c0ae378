"""The single-turn workflow, apart from any broker."""

from types import SimpleNamespace

import pytest

from rollstream.producers.jobs import Job
from rollstream.producers.rollout.single_turn import SingleTurn
from rollstream.schemas.records import Task
from tests.support.chat_model import CONTEXT
from tests.support.gateway import chat_for


async def test_without_a_deadline_a_timeout_is_the_engines_fault(make_recipe, chat_model):
    async def generate(*_):
        raise TimeoutError("the engine's own")

    engine = SimpleNamespace(generate=generate)
    workflow = SingleTurn(make_recipe(), chat_for(chat_model), CONTEXT, engine, reward=None)
    job = Job(Task(source="row 1", row={"prompt": "a"}), "group", group_size=1, slot=0)
    with pytest.raises(TimeoutError, match="the engine's own"):
        await workflow.run(job, deadline=None)
