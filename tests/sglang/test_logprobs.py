"""Log-probs and alternatives for a watch, through a stand-in server."""

import pytest

from rollstream.engines import Sampling, ScoredToken
from tests.support.sglang import Stub, engine_on, ids


@pytest.mark.parametrize("top", [None, 0, 2])
async def test_a_watch_gets_what_was_asked_for_even_of_a_greedy_reply(top):
    seen = []
    async with engine_on(Stub()) as engine:
        await engine.generate(ids(10), Sampling(2, temperature=0, top_logprobs=top), seen.append)
    assert seen == [11, 12]
    if top is None:
        assert not any(isinstance(token, ScoredToken) for token in seen)
    else:
        assert [token.logprob for token in seen] == [-1 / 8, -2 / 8]
        assert [token.top for token in seen] == [((t, t.logprob),) if top else () for t in seen]
