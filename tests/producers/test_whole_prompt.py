"""What an RL row shows the model, in a rollout, in `check` and to the reward."""

from types import SimpleNamespace

import pytest

from rollstream.planning.checks.preflight import read_inputs
from rollstream.planning.checks.prompts import Prompts
from rollstream.producers.jobs import Job
from rollstream.producers.rewards.interface import Score
from rollstream.producers.rewards.runners import ContextSource
from rollstream.producers.rollout.single_turn import SingleTurn
from rollstream.schemas.errors import InputError
from tests.support.chat_model import CONTEXT
from tests.support.data import chat, write_jsonl
from tests.support.records import recipe
from tests.support.scripted import ScriptedEngine

LAMP = {"name": "dim_lamp", "parameters": {"properties": {"level": {"type": "integer"}}}}


@pytest.fixture
def recipe_for(chat_model, tmp_path):
    def make(row):
        model = {"path": str(chat_model), "chat_template": str(chat_model / "keeping.jinja")}
        data = {"train": write_jsonl(tmp_path / "a.jsonl", [row])}
        return recipe(model=model, data=data, reward={"function": "r.py:r"})

    return make


async def test_a_rows_tools_reach_every_rendering_of_its_prompt(recipe_for):
    async def score(*_):
        return Score(1, {})

    tools = [{"type": "function", "function": LAMP}]
    settings = recipe_for({"prompt": chat("u:Dim it to 5"), "tools": tools, "answer": 5})
    inputs = read_inputs(settings, print, trains=False)
    (task,), prompts = inputs.tasks, Prompts(settings, inputs)
    engine = ScriptedEngine(prompts.chat)
    workflow = SingleTurn(settings, prompts.chat, CONTEXT, engine, SimpleNamespace(score=score))
    rollout = await workflow.run(Job(task, "group", group_size=1, slot=0), deadline=None)
    sent = list(engine.sampled[0].prompt)
    assert "dim_lamp" in prompts.chat.decode(sent)
    assert prompts.tokens_of(task).tolist() == sent
    assert (await ContextSource(settings).of(task, rollout.transcript, None))["prompt_ids"] == sent


def test_a_templated_prompt_is_refused_but_not_a_question_about_a_marker(recipe_for):
    templated = recipe_for({"prompt": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"})
    with pytest.raises(InputError, match=r"a\.jsonl:1: .*begins with <\|im_start\|>.*twice"):
        read_inputs(templated, print, trains=False)
    assert (
        len(read_inputs(recipe_for({"prompt": "<|im_start|> means?"}), print, trains=False).tasks)
        == 1
    )
