"""A server's tokens as segments, with only such log-probs as the trainer can repeat."""

import asyncio
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.grammar import Guide
from rollstream.engines.interface import Sampling
from rollstream.engines.sglang.api import ANSWER_SECONDS, version_in
from rollstream.engines.sglang.reply import Token
from rollstream.engines.sglang.router import Router
from rollstream.engines.sglang.scoring import Branch, score
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.rollouts import Segment


def is_penalised(sampling: Sampling) -> bool:
    return bool(sampling.frequency_penalty or sampling.presence_penalty)


def segments_of(tokens: list[Token], sampling: Sampling) -> list[Segment]:
    """One for each version."""
    # SGLang takes log-probs after penalties, and at top-k 1 with or without the temperature.
    trainable = sampling.temperature > 0 and not is_penalised(sampling)
    trainable &= sampling.top_k != 1 or sampling.temperature == 1
    segments = []
    for version, run in groupby(tokens, lambda token: token.version):
        ids, logprobs, *_ = zip(*run, strict=True)
        known = trainable and version is not None
        segments.append(
            Segment(
                tokens=np.array(ids, np.int32),
                logprobs=np.array(logprobs, np.float32) if known else None,
                version=version,
                temperature=sampling.temperature,
            )
        )
    return segments


def under_grammar(guide: Guide, segments: list[Segment]) -> list[Segment]:
    """A server's log-probs are over the allowed tokens, but it does not say which those were.

    So the grammar is followed again here. If it forbids what the server sampled, the two read it
    differently, and the reply is context.
    """
    if all(guide.take(token) for each in segments for token in each.tokens.tolist()):
        return guide.split(segments)
    return [each.model_copy(update={"logprobs": None}) for each in segments]


async def rescored(
    router: Router, prompt: NDArray[np.int32], segments: list[Segment]
) -> list[Segment]:
    """With the log-probs of a prefill, which has no penalties and the temperature 1.

    Only the segment of the version that the server still has can get them.
    """
    tokens = np.concatenate([prompt, *(each.tokens for each in segments)])
    positions = np.arange(len(prompt), len(tokens))
    reply = Branch(tokens, positions, positions - len(prompt))
    try:
        async with asyncio.timeout(ANSWER_SECONDS), router.lease(tokens) as server:
            logprobs, (label,) = await score(server.api, [reply], server.abilities.max_prompt)
    except (RollstreamError, TimeoutError):  # the reply is worth more than its log-probs
        return segments
    version = version_in(label, router.run)
    parts = np.split(logprobs, np.cumsum([len(each.tokens) for each in segments[:-1]], dtype=int))
    return [
        each.model_copy(update={"logprobs": own})
        if version is not None and each.version == version
        else each
        for each, own in zip(segments, parts, strict=True)
    ]
