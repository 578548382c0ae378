import asyncio
import io
from types import SimpleNamespace

import pytest

from rollstream.cli.commands import chat
from rollstream.cli.named_run import named_run
from rollstream.data.messages import said
from rollstream.engines.interface import Generation
from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.producers.policy.loading import Policy
from rollstream.producers.recorder.prompts import PromptTooLong
from rollstream.runs.attach import RunRef
from rollstream.runs.chat import ChatSession
from rollstream.schemas.errors import InputError
from rollstream.store.tensors import write_tensors
from rollstream.terminal import note
from rollstream.text.chat import Chat
from tests.support.kafka import open_log
from tests.support.records import recipe, weights
from tests.support.tiny import write_tiny_model


def test_it_talks_as_transformers_does_with_that_version(
    make_recipe, tmp_path, monkeypatch, capsys
):
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # With tied embeddings, a greedy random model only repeats its last token.
    base = write_tiny_model(tmp_path / "base", tie_word_embeddings=False)
    trained = write_tiny_model(tmp_path / "trained", seed=1, tie_word_embeddings=False)
    settings = make_recipe(
        model={"path": str(base)}, data={"system": "be brief"}, rollout={"max_new_tokens": 5}
    )
    uri = settings.run.folder / "weights" / "v1"
    checksum = write_tensors(uri, load_file(trained / "model.safetensors"))

    async def publish():
        async with open_log(settings) as log:
            await begin_run(log, settings)
            await log.write(Topic.WEIGHTS, weights(1, uri=uri, checksum=checksum))

    asyncio.run(publish())
    monkeypatch.setattr("logging.disable", lambda: None)
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n"))
    monkeypatch.setattr("rollstream.runs.chat.MIN_REPLY_TOKENS", 20)
    chat.command(named_run(settings.run.name, settings.kafka.bootstrap), None, 0)
    replies, notes = capsys.readouterr()

    model = AutoModelForCausalLM.from_pretrained(trained)
    tokenizer = AutoTokenizer.from_pretrained(trained)
    messages = [{"role": "system", "content": "be brief"}]
    for question, reply in zip(("one", "two"), replies.splitlines(), strict=True):
        messages.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        expected = model.generate(ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
        assert len(expected) > 1
        assert reply == tokenizer.decode(expected).removesuffix("<end>")
        messages.append({"role": "assistant", "content": reply})
    assert "version 1" in notes


def talk(model, reply, context=10_000, algorithm="grpo", **data):
    """A conversation with an engine that always says the same, and the prompts that it got."""
    template, prompts = Chat(model), []

    async def generate(prompt, sampling, watch):
        prompts.append(template.decode(prompt.tolist()))
        for token in template.encode(reply).tolist():
            watch(token)
        return Generation([], "stop")

    policy = Policy(template, context, SimpleNamespace(generate=generate))
    return ChatSession(recipe(algorithm=algorithm, data=data), policy, note), prompts


async def test_escape_codes_stay_text(chat_model, capsys):
    conversation, _ = talk(chat_model, "a\x1b[2Jb\nc")
    await chat.answer(conversation, "hello", None)
    assert capsys.readouterr().out == "a\\x1b[2Jb\nc\n"


async def test_code_keeps_its_tabs(chat_model, capsys):
    conversation, _ = talk(chat_model, "all:\n\tcc a.c")
    await chat.answer(conversation, "hello", None)
    assert capsys.readouterr().out == "all:\n\tcc a.c\n"


async def test_a_run_that_trained_without_the_template_is_prompted_without_it(tiny_model):
    settings = {"train": "own/rows", "chat": False, "suffix": "?"}
    conversation, prompts = talk(tiny_model, "ok", 36, "sft", **settings)
    for line in ("one", "two"):
        await conversation.answer(line)
    assert prompts == ["one?", "two?"]
    with pytest.raises(PromptTooLong):
        await conversation.answer("a" * 36)


async def test_a_full_context_loses_its_oldest_turns_and_keeps_the_system_prompt(
    tiny_model, capsys
):
    conversation, prompts = talk(tiny_model, "ok", context=36, system="s", suffix="?")
    for line in ("one", "two", "six"):
        await conversation.answer(line)
    assert prompts[1:] == [
        f"<system>s<end><user>{old}?<end><assistant>ok<end><user>{new}?<end><assistant>"
        for old, new in (("one", "two"), ("two", "six"))
    ]
    assert capsys.readouterr().err.count("oldest turns are left out") == 1
    with pytest.raises(PromptTooLong):
        await conversation.answer("a" * 36)


async def test_a_given_history_keeps_its_own_system_prompt_when_the_context_is_full(tiny_model):
    conversation, prompts = talk(tiny_model, "ok", context=36, system="s")
    history = [said("system", "mine"), *[said("user", "one"), said("assistant", "two")] * 3]
    conversation.start_over(history)
    assert (await conversation.answer("six")).text == "ok"
    conversation.start_over([])
    await conversation.answer("ten")
    assert prompts == [
        "<system>mine<end><user>one<end><assistant>two<end><user>six<end><assistant>",
        "<system>s<end><user>ten<end><assistant>",
    ]


def test_a_temperature_out_of_range_is_refused():
    with pytest.raises(InputError, match="--temperature must be"):
        chat.command(RunRef("run"), None, float("nan"))
