"""A prefilled reply, and Completions: replies that begin in the middle of a text."""

import json
import random

import pytest
from openai.types import Completion

from rollstream.producers.gateway.chat_request import ChatRequest
from rollstream.producers.gateway.sampler import reader_for
from rollstream.producers.recorder.fingerprints import DocumentFingerprints
from rollstream.producers.recorder.prompts import Prompt
from rollstream.text.chat import Chat
from rollstream.text.reply_reader import as_message
from tests.support.gateway import READ, assistant, goes_on, user
from tests.support.scripted import sampled_tokens, trained_tokens
from tests.support.templates import TEMPLATES, byte_fallback, chat_with

# The SDK warns of Completions itself.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

BEGUN = [user("hi"), assistant("I say")]


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    "returned",
    [
        [assistant("I say hello")],
        [assistant([text("I say"), text(" hello")])],
        [assistant("I say"), assistant(" hello")],
    ],
)
async def test_a_prefill_is_context_and_the_history_goes_on_from_its_tokens(gateway, returned):
    create = gateway.anthropic().messages.create
    gateway.engine.will_say(" ", "he", "llo")
    first = await create(model="m", max_tokens=9, messages=BEGUN)
    assert first.content[0].text == " hello"
    assert gateway.prompt().endswith("<|im_start|>assistant\nI say")
    await create(model="m", max_tokens=9, messages=[user("hi"), *returned, user("more")])
    assert goes_on(gateway)
    transcript = await gateway.post("/rl/transcript", {"interaction_id": first.id})
    assert transcript["messages"] == [user("hi"), assistant("I say hello")]
    await gateway.rate(1)
    (trajectory,) = await gateway.trajectories()
    assert trained_tokens(trajectory.segments) == sampled_tokens(gateway.engine.sampled)


async def test_a_cut_reply_is_continued_in_each_spelling_of_chat_completions(gateway):
    for mark, flag in (({}, True), ({"prefix": True}, None), ({"partial": True}, None)):
        gateway.engine.will_say("he", "llo", "!")
        await gateway.say(user(f"{mark}"), max_tokens=2)
        await gateway.say(user(f"{mark}"), assistant("hello", **mark), continue_final_message=flag)
        one, two = gateway.engine.sampled[-2:]
        assert two.prompt == one.prompt + one.tokens
    await gateway.say(*BEGUN)
    assert gateway.prompt().endswith("I say<|im_end|>\n<|im_start|>assistant\n")


async def test_a_client_that_keeps_only_the_continuation_stays_in_its_conversation(gateway):
    await gateway.say(user("hi"), assistant("<|im_end|>", prefix=True))
    assert gateway.engine.sampled[0].prompt.count(gateway.chat.added_tokens["<|im_end|>"]) == 1
    await gateway.say(user("hi"), assistant("ok"), user("more"))
    assert len({turn.conversation for turn in await gateway.turns()}) == 1


async def test_reasoning_can_be_prefilled(gateway):
    for begun in (assistant("<think>\nLet"), assistant("", reasoning_content="Let")):
        gateway.engine.will_say(" me\n</think>\n\n", "he", "llo")
        said = await gateway.say(user("hi"), begun, continue_final_message=True)
        assert gateway.prompt().endswith("assistant\n<think>\nLet")
        assert said["choices"][0]["message"] == assistant("hello", reasoning_content=" me")
        await gateway.say(user("hi"), assistant("hello", reasoning_content="Let me"), user("more"))
        assert goes_on(gateway)


def continued(chat, within, tokens, tools=()):
    reader = reader_for(chat, Prompt("", [], within=within), ChatRequest(""), tools, one_call=False)
    for token in tokens:
        reader.feed(token)
    reader.finish()
    return as_message(reader.pieces)


@pytest.mark.parametrize(
    "name", sorted(TEMPLATES.keys() & {"gptoss", "qwen3", "llama3_1", "deepseekv3"})
)
def test_real_templates_end_within_the_prefill(name, tmp_path):
    chat = chat_with(TEMPLATES[name].read_text(), tmp_path)
    prompt = chat.render_begun([user("hi")], assistant("It is "))
    assert prompt.endswith("It is ")
    assert chat.render([user("hi"), assistant("It is so")], opening=False).startswith(prompt)
    tools = [{"type": "function", "function": READ}]
    assert continued(chat, "answer", chat.encode(" so").tolist(), tools) == assistant(" so")


def test_a_tokenizer_that_drops_a_first_space_keeps_it_in_a_continuation(tmp_path):
    tokenizer = byte_fallback()
    tokenizer.add_tokens(["."])
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"vocab_size": 260, "max_position_embeddings": 99, "eos_token_id": 259}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    chat, tokens = Chat(tmp_path), [256, 257, 0xC3, 0xA9]
    assert chat.decode(tokens) == "aé"
    assert continued(chat, "document", tokens)["content"] == chat.decode_on(tokens) == " aé"
    assert list(map(chat.token_bytes, tokens)) == [b" ", b"a", b"\xc3", b"\xa9"]


async def test_a_text_that_extends_a_completion_goes_on_from_its_tokens(start):
    first = await start()
    first.engine.will_say(" <think>", "he", "llo", "\nQ")
    opening = "A question that is longer than one block of marks.\nA:"
    reply = await first.openai().completions.create(model="m", prompt=opening, stop="\nQ")
    said = Completion.model_validate(reply.to_dict()).choices[0]
    assert (first.prompt(), said.text, said.finish_reason) == (opening, " <think>hello", "stop")

    second = await start(engine=first.engine)
    await second.openai().completions.create(model="m", prompt=f"{opening}{said.text}\nQ: more")
    assert goes_on(second)
    ids = [*second.engine.sampled[-1].prompt, *second.engine.sampled[-1].tokens, 5]
    await second.openai().completions.create(model="m", prompt=ids)
    assert list(second.engine.sampled[-1].prompt) == ids
    assert [turn.shared_messages for turn in await second.turns()] == [0, 2, 4]
    transcript = (await second.post("/rl/transcript", {}))["messages"]
    assert transcript[:3] == [user(opening), assistant(said.text), user("\nQ: more")]
    await second.rate(1)
    (trajectory,) = await second.trajectories()
    assert trajectory.parents() == [-1, 0, 1, 2, 3, 4]
    assert trained_tokens(trajectory.segments) == sampled_tokens(second.engine.sampled)


@pytest.mark.parametrize("stream", [False, True])
async def test_several_prompts_with_several_choices_and_an_echo(gateway, stream):
    for word in "1234":
        gateway.engine.will_say(word)
    prompts = ["x", gateway.chat.encode("y").tolist()]
    reply = await gateway.openai().completions.create(
        model="m", prompt=prompts, n=2, echo=True, stream=stream
    )
    parts, texts = [chunk async for chunk in reply] if stream else [reply], [""] * 4
    for choice in (choice for part in parts for choice in part.choices):
        texts[choice.index] += choice.text
    assert texts == ["x1", "x2", "y3", "y4"]
    assert (parts[-1].usage.prompt_tokens, parts[-1].usage.completion_tokens) == (2, 8)
    said = {t.id.removeprefix(parts[0].id): t.reply["content"] for t in await gateway.turns()}
    assert said == {"": "1", ".1": "2", "-1": "3", "-1.1": "4"}


async def test_a_completions_log_probs_have_their_offsets(gateway):
    gateway.engine.will_say("he", "llo", "!")
    reply = await gateway.openai().completions.create(model="m", prompt="é:", logprobs=0)
    found = Completion.model_validate(reply.to_dict()).choices[0].logprobs
    assert (found.tokens, found.text_offset) == (["he", "llo", "!"], [2, 4, 7])
    assert tuple(found.token_logprobs) == gateway.engine.sampled[0].logprobs[:3]


def test_a_completion_is_recognised_in_just_the_texts_that_extend_it():
    draw = random.Random(0)
    for _ in range(300):
        prompt, reply, more = ("".join(draw.choices("ab", k=draw.randrange(70))) for _ in range(3))
        marks = set(DocumentFingerprints("key", prompt, bool).of_reply(assistant(reply + "c")))
        for scope, later, expected in (
            ("key", f"{prompt} {reply}c{more}", True),
            ("key", f"{prompt}{reply}{more}", False),
            ("other", f"{prompt}{reply}c{more}", False),
        ):
            history = DocumentFingerprints(scope, later, marks.__contains__).of_history()
            assert any(marks.intersection(tried) for _, tried in history) == expected
