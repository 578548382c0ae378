"""Log-probs in each API: the model's own, on the tokens of the text."""

import asyncio
import random

import numpy as np
import pytest
import torch
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from rollstream.engines import ScoredToken
from rollstream.engines.local import LocalEngine
from rollstream.model.loading import load_model
from rollstream.producers.gateway.logprobs import TextScorer, logprobs_of
from rollstream.text.model_files import read_facts
from rollstream.text.reply_reader import ReplyReader, as_message
from tests.support.chat_model import CONTEXT
from tests.support.gateway import READ, READ_CALL, chat_for, user

TOOLS = [{"type": "function", "function": READ}]


@pytest.fixture
async def real(start, chat_model):
    model = load_model(chat_model, torch.device("cpu"), torch.float32)
    ends = read_facts(chat_model).end_tokens
    engine = LocalEngine(
        model, end_tokens=ends, context_length=CONTEXT, max_batch=8, tokenizer=chat_model
    )
    yield await start(engine=engine)
    await engine.close()


async def test_values_and_alternatives_are_those_of_a_plain_forward_pass(real, chat_model):
    from transformers import AutoModelForCausalLM

    model, chat = AutoModelForCausalLM.from_pretrained(chat_model), real.chat
    create = real.openai().chat.completions.create
    settings = [(0, 3), (0.5, 2), (0.5, 0), (0.5, 5)]
    request = {"model": "m", "messages": [user("hi")], "max_tokens": 6, "logprobs": True, "seed": 1}
    replies = await asyncio.gather(
        *(create(**request, temperature=heat, top_logprobs=top) for heat, top in settings)
    )
    turns = {turn.id: turn for turn in await real.turns()}
    for reply, (heat, top) in zip(replies, settings, strict=True):
        entries = ChatCompletion.model_validate(reply.to_dict()).choices[0].logprobs.content
        tokens = np.concatenate([each.tokens for each in turns[reply.id].segments]).tolist()
        rows = (model(torch.tensor([tokens])).logits[0, -7:-1] / (heat or 1)).log_softmax(-1)
        for entry, token, row in zip(entries, tokens[-6:], rows.detach(), strict=True):
            assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
            values, ids = (each.tolist() for each in row.topk(top))
            assert [t.logprob for t in entry.top_logprobs] == pytest.approx(values, abs=1e-4)
            assert [bytes(t.bytes) for t in entry.top_logprobs] == list(map(chat.token_bytes, ids))
        spelled = b"".join(bytes(entry.bytes) for entry in entries)
        assert spelled.decode(errors="replace") == reply.choices[0].message.content


async def test_under_a_schema_forced_tokens_are_certain_in_every_stream(real):
    form = {"name": "n", "schema": {"enum": ["x", "y"]}}
    same = {"model": "m", "temperature": 0, "top_logprobs": 4, "stream": True}
    chunks = await real.openai().chat.completions.create(
        messages=[user("hi")],
        response_format={"type": "json_schema", "json_schema": form},
        max_tokens=3,
        **same,
    )
    choices = [chunk.choices[0] async for chunk in chunks if chunk.choices[0].delta.content]
    assert [c.logprobs.content[0].token for c in choices] == [c.delta.content for c in choices]
    quote, letter, _ = (choice.logprobs.content[0] for choice in choices)
    assert (quote.logprob, len(quote.top_logprobs)) == (0, 1)
    assert {each.token for each in letter.top_logprobs} == {"x", "y"}
    assert sum(np.exp(each.logprob) for each in letter.top_logprobs) == pytest.approx(1)

    stream = await real.openai().responses.create(
        input="hi", text={"format": {"type": "json_schema"} | form}, max_output_tokens=3, **same
    )
    raw = [event.to_dict() async for event in stream]
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(raw)
    deltas = [e.logprobs[0].logprob for e in events if e.type == "response.output_text.delta"]
    whole = [each.logprob for each in events[-1].response.output[0].content[0].logprobs]
    assert deltas == whole == pytest.approx([0, letter.logprob, 0], abs=1e-5)


async def test_an_engine_that_gives_only_segments_is_served_from_those_or_refused(gateway):
    gateway.engine.will_say("<think>\nhm\n</think>\n\n", "he", "llo\n", READ_CALL)
    said = await gateway.say(user("hi"), logprobs=True, tools=TOOLS)
    entries, sampled = said["choices"][0]["logprobs"]["content"], gateway.engine.sampled[0]
    first = sampled.tokens.index(gateway.chat.encode("he")[0])
    assert [entry["token"] for entry in entries] == ["he", "llo"]
    assert tuple(entry["logprob"] for entry in entries) == sampled.logprobs[first : first + 2]
    for lacking in ({"top_logprobs": 1}, {"temperature": 0}):
        refused = await gateway.say(user("hi"), logprobs=True, status=400, **lacking)
        assert "the engine gave none" in refused["error"]["message"]
    assert len(await gateway.turns()) == 1


@pytest.mark.integration
def test_the_tokens_with_log_probs_spell_the_text_and_nothing_else(chat_model):
    chat, draw = chat_for(chat_model), random.Random(0)
    words = ["t", "h", "<", ">", "é", "🙂", "\n", " ", "hello", "ST", "k"]
    for _ in range(200):
        thought, text = ("".join(draw.choices(words, k=draw.randrange(7))) for _ in range(2))
        before = draw.choice(["", f"<think>{thought}</think>\n\n", f"{READ_CALL}\n"])
        after = draw.choice(["", "STOP t", f"\n{READ_CALL}", "<|im_end|>"])
        reader, scorer = ReplyReader(chat, "", TOOLS, ["STOP"]), TextScorer(chat, 0)
        tokens = [token for part in (before, text, after) for token in chat.encode(part).tolist()]
        for place, token in enumerate(tokens):
            if not reader.done:
                scorer.take(ScoredToken(token, -place), reader.feed(token))
        scorer.finish(None, reader.finish())
        scored = logprobs_of(*scorer.pieces)
        content = as_message(reader.pieces)["content"]
        assert b"".join(each.spelling for each in scored).decode() == content, (before, text)
        assert all(-each.value >= len(chat.encode(before)) for each in scored)
