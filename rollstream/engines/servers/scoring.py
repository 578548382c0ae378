"""The log-probs of sampled tokens, read off a server's prefills."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.prefixes import path_to
from rollstream.concurrency import gather_or_cancel
from rollstream.engines.servers.api import Api
from rollstream.engines.servers.client import ANSWER_SECONDS, ServerDown
from rollstream.engines.servers.images import PromptImages, ServerImages
from rollstream.engines.servers.labels import version_in
from rollstream.engines.servers.router import Router
from rollstream.schemas.errors import BadRecord, InputError, RollstreamError
from rollstream.schemas.rollouts import Segment, Trajectory

_AT_ONCE = 64


@dataclass(frozen=True)
class Branch:
    """A path from a root to a sampled segment, which is one request."""

    tokens: NDArray[np.int32]
    positions: NDArray[np.int64]
    """Ascending: its sampled tokens that no other branch scores."""
    places: NDArray[np.int64]
    """Where those stand in the order of `sampled_logprobs`."""
    images: PromptImages | None = None


def branches_of(
    trajectories: Sequence[Trajectory], images: ServerImages | None = None
) -> list[Branch]:
    """The requests that score a group. Raises BadRecord for tokens that a server gets wrong."""
    for segment in (s for each in trajectories for s in each.segments):
        if segment.images and not images:
            raise BadRecord("bad_image", "it has images, and model.images is not set")
        if segment.sampled and segment.temperature != 1:
            raise BadRecord(
                "other_temperature",
                f"it was sampled at temperature {segment.temperature:g}, and a server scores at 1",
            )
        if segment.sampled and segment.allowed:
            raise BadRecord(
                "constrained", "it was sampled under a grammar, and a server scores without one"
            )
    firsts = accumulate((each.sampled_count for each in trajectories), initial=0)
    pairs = zip(trajectories, firsts, strict=False)
    return [branch for each, first in pairs for branch in _branches(each, first, images)]


def _branches(trajectory: Trajectory, first: int, images: ServerImages | None) -> list[Branch]:
    segments, parents = trajectory.segments, trajectory.parents()
    places = list(accumulate((len(s.tokens) * s.sampled for s in segments), initial=first))
    unscored = {index for index, segment in enumerate(segments) if segment.sampled}
    branches = []
    # Children come after their parents, so the last that is unscored has none below it.
    while unscored:
        path = path_to(max(unscored), parents)
        starts = accumulate((len(segments[index].tokens) for index in path), initial=0)
        own = [(i, start) for i, start in zip(path, starts, strict=False) if i in unscored]
        unscored.difference_update(path)
        tokens = np.concatenate([segments[index].tokens for index in path])
        digests = [each.digest for index in path for each in segments[index].images or ()]
        branches.append(
            Branch(
                tokens,
                np.concatenate([start + np.arange(len(segments[i].tokens)) for i, start in own]),
                np.concatenate([np.arange(places[i], places[i + 1]) for i, _ in own]),
                _stored_images(images, tokens, digests) if images else None,
            )
        )
    return branches


def _stored_images(
    images: ServerImages, tokens: NDArray[np.int32], digests: list[str]
) -> PromptImages | None:
    try:
        return images.in_prompt(tokens, [*map(images.vision.store.get, digests)])
    except InputError as error:
        raise BadRecord("bad_image", str(error)) from None


async def score(
    api: Api, branches: Sequence[Branch], max_prompt: int
) -> tuple[NDArray[np.float32], set[str]]:
    """The branches' log-probs, and the label of each version that had a part in them."""
    if (longest := max(len(each.tokens) for each in branches)) > max_prompt:
        raise BadRecord(
            "too_long", f"{longest:,} tokens are over the {max_prompt:,} that {api} takes"
        )
    logprobs = np.empty(sum(len(each.places) for each in branches), np.float32)
    labels: set[str] = set()
    waiting = iter(branches)

    async def work() -> None:
        for branch in waiting:
            logprobs[branch.places], label = await _score_branch(api, branch)
            labels.add(label)

    await gather_or_cancel(work() for _ in range(min(len(branches), _AT_ONCE)))
    return logprobs, labels


async def _score_branch(api: Api, branch: Branch) -> tuple[NDArray[np.float32], str]:
    start = int(branch.positions[0]) - 1
    try:
        logprobs, label = await api.score(branch.tokens, start, branch.images)
        return logprobs[branch.positions - start - 1], api.label_used(label)
    except (LookupError, TypeError, ValueError) as error:
        raise ServerDown(f"{api} sent scores that cannot be read: {error!r}") from None


async def rescored(
    router: Router, prompt: NDArray[np.int32], segments: list[Segment], images: PromptImages | None
) -> list[Segment]:
    """The segments with a prefill's log-probs, which have no penalties and the temperature 1.

    Only the segment of the version that the server still has can get them.
    """
    tokens = np.concatenate([prompt, *(each.tokens for each in segments)])
    positions = np.arange(len(prompt), len(tokens))
    reply = Branch(tokens, positions, positions - len(prompt), images)
    try:
        async with asyncio.timeout(ANSWER_SECONDS), router.lease(tokens) as server:
            logprobs, (label,) = await score(server.api, [reply], server.capabilities.max_prompt)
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
