"""`try`, `eval` and `chat` share the code that starts a real SGLang server, and stops it."""

import psutil
import pytest
import torch

from rollstream.engines import RollstreamError, Sampling, StoredVersion
from rollstream.model.adapters import load_policy, write_version
from rollstream.model.loading import named_weights
from rollstream.producers.policy.loading import open_policy
from tests.support.cli import alive, wait_until
from tests.support.real_sglang import require_sglang
from tests.support.records import recipe
from tests.support.sglang import ids, spans_of, tokens_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PROMPT, GREEDY = ids(265, 84, 82, 68, 81, 198), Sampling(12, temperature=0)


async def test_greedy_replies_are_the_local_engines(chat_model, tmp_path, monkeypatch):
    require_sglang()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model = {"path": str(chat_model), "device": "cpu"}
    trained = load_policy(recipe(model=model), chat_model, torch.device("cpu"), torch.float32)
    torch.manual_seed(0)
    for weight in named_weights(trained).values():
        weight += 0.2 * torch.randn_like(weight)
    checksum = write_version(trained, folder := tmp_path / "v3")
    version = StoredVersion(type="base", version=3, uri=str(folder), checksum=checksum)

    async def replies(engine):
        first = await engine.generate(PROMPT, GREEDY)
        await engine.load(version)
        return [(tokens_of(g), spans_of(g)) for g in (first, await engine.generate(PROMPT, GREEDY))]

    async with open_policy(recipe(model=model)) as policy:
        expected = await replies(policy.engine)
    assert expected[0][0] != expected[1][0]
    before = set(psutil.Process().children(recursive=True))
    async with open_policy(recipe(model=model, rollout={"engine": "sglang"})) as policy:
        assert await replies(policy.engine) == expected
        family = set(psutil.Process().children(recursive=True)) - before
        (server,) = [each for each in family if "sglang.launch_server" in each.cmdline()]
        server.kill()
        with pytest.raises(RollstreamError, match="SGLang process was killed"):
            await policy.engine.generate(PROMPT, GREEDY)
    wait_until(lambda: not alive(family), seconds=10)
    assert not list(tmp_path.glob("cache/rollstream/servers/*/"))
