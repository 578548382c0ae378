"""The real 135M model's replies under a grammar or a penalty, scored as the trainer scores them."""

import asyncio

import numpy as np
import pytest
import torch

from rollstream.engines import Sampling
from rollstream.engines.local import LocalEngine
from rollstream.engines.servers.client import open_session
from rollstream.engines.servers.engine import ServerEngine
from rollstream.engines.sglang.api import SGLangApi
from rollstream.engines.sglang.identity import examine
from rollstream.model.loading import load_model
from rollstream.model.scorer import Scorer
from rollstream.schemas.rollouts import sampled_logprobs
from rollstream.schemas.wire import decode, encode
from rollstream.text.chat import Chat
from rollstream.text.grammars import reply_grammar
from rollstream.text.model_files import fetch_model, read_facts
from tests.support.models import CPU, given, trajectory
from tests.support.real_sglang import KEY, real_server
from tests.support.records import recipe
from tests.support.sglang import RUN, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

FIELDS = {
    "city": {"type": "string", "maxLength": 30},
    "degrees": {"type": "integer", "minimum": -40, "maximum": 50},
    "sky": {"enum": ["clear", "grey", "green"]},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ("note", "send")
]


@pytest.fixture(scope="module")
def folder():
    return fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct")


async def assert_the_trainer_agrees(engine, folder):
    chat = Chat(folder)
    text = chat.render([{"role": "user", "content": "Write a poem about rain."}])
    prompt = chat.encode(text)
    answer = reply_grammar(chat, text, SCHEMA, [], False, 64)
    cases = {
        "a schema": Sampling(64, grammar=answer),
        "a schema at 0.7, with top-p": Sampling(64, 0.7, top_p=0.9, grammar=answer),
        "forced calls": Sampling(96, grammar=reply_grammar(chat, text, None, TOOLS, True, 96)),
        "penalties": Sampling(24, frequency_penalty=1.0, presence_penalty=0.5),
    }
    scorer = Scorer(load_model(folder, CPU, torch.float32))
    for name, sampling in cases.items():
        seeded = [Sampling(**vars(sampling) | {"seed": seed}) for seed in range(8)]
        replies = await asyncio.gather(*(engine.generate(prompt, each) for each in seeded))
        rollouts = [decode(encode(trajectory(given(prompt), *each.segments))) for each in replies]
        assert all(each.sampled or each.forced for reply in replies for each in reply.segments)
        assert any(each.forced for each in replies[0].segments) == bool(sampling.grammar)
        gaps = np.abs(scorer.score(rollouts, 2048) - sampled_logprobs(rollouts))
        print(f"{name}: the largest gap of {len(gaps)} tokens is {gaps.max():.2g}")
        assert gaps.max() < 1e-4

    seen = []
    await engine.generate(prompt, Sampling(1, top_logprobs=3), seen.append)
    with torch.no_grad():
        best = scorer.model(torch.tensor(prompt)[None]).logits[0, -1].log_softmax(-1).topk(3)
    tokens, logprobs = zip(*seen[0].top, strict=True)
    assert list(tokens) == best.indices.tolist()
    np.testing.assert_allclose(logprobs, best.values, atol=1e-4)


async def test_on_the_local_engine(folder):
    model, ends = load_model(folder, CPU, torch.float32), read_facts(folder).end_tokens
    engine = LocalEngine(model, end_tokens=ends, context_length=256, max_batch=8, tokenizer=folder)
    try:
        await assert_the_trainer_agrees(engine, folder)
    finally:
        await engine.close()


async def test_on_sglang(folder, tmp_path):
    settings = recipe(run={"name": RUN}, model={"path": str(folder)})
    with real_server(folder, tmp_path) as url:
        engine = ServerEngine(SGLangApi, settings, read_facts(folder))
        try:
            async with open_session() as session:
                api = SGLangApi(session, url, KEY)
                await api.update(folder, f"{RUN}/0", 60)
                engine.router.hear((await examine(api, folder)).announce(url, 0, "sglang"))
            await until(lambda: engine.router.versions)
            await assert_the_trainer_agrees(engine, folder)
        finally:
            await engine.close()
