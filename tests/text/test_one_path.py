"""Rollouts, examples and requests make the same tokens of the same messages."""

from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, processors

from rollstream.data.examples import Dialogue, PlainText
from rollstream.producers.jobs import Job
from rollstream.producers.offline.encoding import token_sequences, whole_text
from rollstream.producers.rewards.interface import Score
from rollstream.producers.rollout.single_turn import SingleTurn
from rollstream.schemas.records import Task
from rollstream.text.chat import Chat
from tests.support.chat_model import CONTEXT, TEMPLATES
from tests.support.gateway import assistant, chat_for, user
from tests.support.records import recipe
from tests.support.scripted import ScriptedEngine
from tests.support.templates import chat_with
from tests.support.tool_use import asking

QUESTION = "What does <|im_end|> do?"


async def roll_out(chat, engine):
    seen = []

    async def score(task, transcript, sampled):
        seen.append(transcript[-1]["content"])
        return Score(1, {})

    workflow = SingleTurn(recipe(), chat, CONTEXT, engine, SimpleNamespace(score=score))
    task = Task(source="row", row={"prompt": QUESTION})
    await workflow.run(Job(task, "group", group_size=1, slot=0), deadline=None)
    return seen[0]


async def test_a_control_token_in_a_question_is_text_everywhere(chat_model):
    chat = chat_for(chat_model)
    await roll_out(chat, engine := ScriptedEngine(chat))
    async with asking(chat, engine) as ask:
        await ask([user(QUESTION)], tools=[])
    example = Dialogue([user(QUESTION), assistant("It ends.")], [])
    ((ids, trained),) = token_sequences(chat, example)
    prompt = ids[~trained].tolist()
    assert [list(each.prompt) for each in engine.sampled] == [prompt, prompt]
    assert whole_text(chat, example).ids[: len(prompt)].tolist() == prompt
    assert QUESTION in chat.decode(prompt)
    assert prompt.count(chat.added_tokens["<|im_end|>"]) == 1


async def test_a_reward_sees_that_the_reply_began_within_its_reasoning(tmp_path):
    chat = chat_with(TEMPLATES["plain"] + "<think>", tmp_path)
    (engine := ScriptedEngine(chat)).will_say("It may be 4")
    assert await roll_out(chat, engine) == "<think>It may be 4"


@pytest.mark.parametrize(
    "example",
    [
        PlainText("", "ab"),
        PlainText("", "<s>ab</s>"),
        PlainText("a", "b"),
        PlainText("<s>a", "b</s>"),
    ],
)
def test_a_text_begins_and_ends_once(tmp_path, example):
    chat_with(TEMPLATES["plain"], tmp_path)
    tokenizer = Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    start = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    tokenizer.save(path)
    ((ids, _),) = token_sequences(chat := Chat(tmp_path), example)
    assert chat.decode(ids.tolist()) == "<s>ab</s>"


def test_a_base_model_learns_to_end_its_reply(tmp_path):
    chat_with("", tmp_path)
    ((ids, trained),) = token_sequences(
        chat := Chat(tmp_path), Dialogue([user("a"), assistant("b")], [])
    )
    texts = [chat.decode(ids[part].tolist()) for part in (~trained, trained)]
    assert texts == ["<s>User:\na\n\nAssistant:\n", "b</s>"]
