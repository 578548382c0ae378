"""What tells equal tokens apart in a prefix tree: their image, and the experts that they went to.

Tokens are shared only if that is equal too, or a result would depend on what it was packed with.
"""

import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.schemas.rollouts import Segment, Trajectory


class TokenMarks(NamedTuple):
    """The keys of one segment's tokens in the trie."""

    keys: NDArray[Any]
    """For each token, itself in the lower 32 bits, and a digest of the rest above them."""
    segment: Segment
    follower: Segment | None


Marked = tuple[NDArray[np.int64], TokenMarks]
"""With the nodes that a segment's first tokens became."""

_known: dict[int, list[TokenMarks]] = {}
"""By `id`, while it lives. A step packs a trajectory several times, and routes are large."""


def marks_of(trajectory: Trajectory) -> list[TokenMarks]:
    """Each segment's marks. Empty if the trajectory has neither images nor routes."""
    if all(segment.experts is None and not segment.images for segment in trajectory.segments):
        return []
    if (key := id(trajectory)) not in _known:
        _known[key] = _marks(trajectory)
        weakref.finalize(trajectory, _known.pop, key, None)
    return _known[key]


def routes_by_node(
    marked: Sequence[Marked], places: NDArray[np.int64], shape: tuple[int, int]
) -> NDArray[np.int16]:
    routes = np.full((len(places), *shape), -1, np.int16)
    for nodes, marks in marked:
        taken = _routes_taken(marks.segment, marks.follower, shape[0] * shape[1])
        routes[places[nodes]] = taken[: len(nodes)].reshape(-1, *shape)
    return routes


def images_by_node(marked: Sequence[Marked], places: NDArray[np.int64]) -> dict[int, str]:
    found = ((nodes, image) for nodes, marks in marked for image in marks.segment.images or ())
    return {
        int(places[nodes[each.at]]): each.digest for nodes, each in found if each.at < len(nodes)
    }


def _marks(trajectory: Trajectory) -> list[TokenMarks]:
    segments = trajectory.segments
    followers: dict[int, Segment] = {}
    for segment, parent in zip(segments, trajectory.parents(), strict=True):
        if parent not in followers or segment.sampled > followers[parent].sampled:
            followers[parent] = segment
    widths = (len(s.experts) // len(s.tokens) for s in segments if s.experts is not None)
    width = max(widths, default=0)
    marks = []
    for index, segment in enumerate(segments):
        follower = followers.get(index)
        digests = (_routes_taken(segment, follower, width) + 1) @ _multipliers(width) >> 32
        for image in segment.images or ():
            # Two places, so that 64 bits tell images apart, where a clash would go unseen.
            halves = np.frombuffer(bytes.fromhex(image.digest), np.int32, 2)
            digests[image.at : image.at + 2] ^= halves[: len(digests) - image.at]
        marks.append(TokenMarks(digests << 32 | segment.tokens, segment, follower))
    return marks


def _routes_taken(segment: Segment, follower: Segment | None, width: int) -> NDArray[np.int16]:
    """The route that each token took. A record has instead the one that predicted it."""
    routes = np.full((len(segment.tokens), width), -1, np.int16)
    if (own := _rows(segment, width)) is not None:
        routes[:-1] = own[1:]
    if (following := _rows(follower, width)) is not None:
        routes[-1] = following[0]
    return routes


def _rows(segment: Segment | None, width: int) -> NDArray[np.int16] | None:
    if segment is None or segment.experts is None:
        return None
    rows = segment.experts.reshape(len(segment.tokens), -1)
    return rows if rows.shape[1] == width else None


@cache
def _multipliers(width: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(2**63, size=width)
