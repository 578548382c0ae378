"""Rewrites recorded_sglang.json from a real server:  python -m tests.support.record_sglang"""

import asyncio
import json
import tempfile
from pathlib import Path

import aiohttp

from rollstream.engines import Sampling
from rollstream.engines.sglang.api import SGLangApi
from rollstream.text.model_files import ModelFacts
from tests.support.chat_model import CONTEXT, write_chat_model
from tests.support.real_sglang import KEY, real_server
from tests.support.sglang import Stub, engine_on, ids

RECORDED = Path(__file__).with_name("recorded_sglang.json")
FACTS = ModelFacts(270, CONTEXT, frozenset({263, 264}))
PROMPT = ids(2, 16, 17, 1, 3)
CASES = {
    "sampled": (Sampling(5, temperature=0.7, top_p=0.9, top_k=20), False),
    "streamed": (Sampling(4), True),
    "stopped": (Sampling(6, temperature=100), False),
    "bad grammar": (Sampling(4, grammar="start: ("), False),
    "bad grammar, streamed": (Sampling(4, grammar="start: ("), True),
}


async def request_for(sampling, streamed):
    """What the engine sends."""
    async with engine_on(stub := Stub(), facts=FACTS) as engine:
        await engine.generate(PROMPT, sampling, (lambda _: False) if streamed else None)
    return stub.requests[0]


async def record(url, model):
    async def short_and_stopped():
        while '"stop"' not in (found := await exchange("/generate", short))["answer"][2]:
            pass
        return found

    async def exchange(path, body, key=KEY):
        headers = {"Authorization": f"Bearer {key}"}
        async with session.post(url + path, json=body, headers=headers) as response:
            answer = [response.status, response.content_type, await response.text()]
        return {"request": body, "answer": answer}

    async with aiohttp.ClientSession() as session:
        await SGLangApi(session, url, KEY).update(model, "run/0", 60)
        cases = {
            name: await exchange("/generate", await request_for(*case))
            for name, case in CASES.items()
        }
        short = cases["stopped"]["request"]
        cases["stopped"] = await short_and_stopped()
        cases["wrong key"] = await exchange("/pause_generation", {"mode": "retract"}, "wrong")
        return cases


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = write_chat_model(Path(scratch, "model"))
        with real_server(model, Path(scratch)) as url:
            RECORDED.write_text(json.dumps(asyncio.run(record(url, model)), indent=1) + "\n")
