"""Turns into one tree of segments, and their ratings into what each turn earned."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from rollstream.producers.recorder.nodes import Node
from rollstream.schemas.conversations import Rating
from rollstream.schemas.rollouts import MAX_REWARD, Segment


def turn_returns(
    nodes: Sequence[Node], ratings: Mapping[str, Rating], discount: float
) -> dict[Node, float]:
    """A turn earns its own reward and, discounted, those of the turns after it in time.

    Replies to one prompt are rivals. One that was rated and then replaced passes its rating to no
    other turn, and where a rating names one by its id, its unrated rivals are left out.
    """
    chosen = {n.turn.prompt_digest for n in nodes if (r := ratings.get(n.turn.id)) and r.by_id}
    returns, later = {}, 0.0
    asked_again: set[str] = set()
    for node in reversed(nodes):
        prompt, rating = node.turn.prompt_digest, ratings.get(node.turn.id)
        own = (rating and rating.reward) or 0.0
        if rating and prompt in asked_again:
            returns[node] = own
        elif rating or prompt not in chosen:
            later = returns[node] = bounded(own + discount * later)
            if prompt:
                asked_again.add(prompt)
    return dict(reversed(returns.items()))


def bounded(reward: float) -> float:
    return max(-MAX_REWARD, min(reward, MAX_REWARD))


def stitch(trained: Mapping[Node, float | None]) -> list[Segment]:
    """Takes turns in their order, each with its return. What else they follow is context."""
    cuts = _cuts(trained)
    segments: list[Segment] = []
    ends: dict[tuple[Node, int], int] = {}
    for node in _parents_first(trained):
        if node not in cuts:
            continue
        start = node.turn.shared_tokens
        parent = ends[_holder(node)] if start else -1
        for segment in node.turn.segments:
            end = min(start + len(segment.tokens), max(cuts[node]))
            edges = sorted({start, end} | {cut for cut in cuts[node] if start < cut < end})
            for first, last in pairwise(edges):
                part = segment.part(first - start, last - start)
                fields: dict[str, object] = {"logprobs": None, "allowed": None}
                if node in trained and segment.logprobs is not None:
                    fields = {"turn_return": trained[node], "role": node.turn.role}
                fields["parent"] = None if parent == len(segments) - 1 else parent
                segments.append(part.model_copy(update=fields))
                parent = ends[node, last] = len(segments) - 1
            start = end
    return segments


def newest_that_fit(nodes: Sequence[Node], limit: int) -> list[Node]:
    """The turns whose branches together hold at most `limit` tokens, in their order."""
    reach: dict[Node, int] = {}
    kept = []
    for leaf in reversed(nodes):
        further, node, end = {}, leaf, leaf.length
        while end > reach.get(node, 0):
            further[node] = end
            if node in reach or not node.turn.shared_tokens:
                break
            node, end = _holder(node)
        added = sum(end - reach.get(n, n.turn.shared_tokens) for n, end in further.items())
        if added <= limit:
            reach |= further
            limit -= added
            kept.append(leaf)
    return kept[::-1]


def _cuts(trained: Mapping[Node, object]) -> dict[Node, set[int]]:
    """For each turn whose tokens are needed, the positions at which a segment must end."""
    cuts: dict[Node, set[int]] = defaultdict(set)
    for node in trained:
        end = node.length
        while True:
            known = node in cuts
            cuts[node].add(end)
            if known or not node.turn.shared_tokens:
                break
            node, end = _holder(node)
    return cuts


def _holder(node: Node) -> tuple[Node, int]:
    """The turn that holds the last token which this one shares, and the position after it."""
    end, holder = node.turn.shared_tokens, node.parent
    while holder is not None and holder.turn.shared_tokens >= end:
        holder = holder.parent
    assert holder is not None
    return holder, end


def _parents_first(trained: Mapping[Node, object]) -> list[Node]:
    ordered: dict[Node, None] = {}
    for leaf in trained:
        line: list[Node] = []
        node: Node | None = leaf
        while node is not None and node not in ordered:
            line.append(node)
            node = node.parent
        ordered |= dict.fromkeys(reversed(line))
    return list(ordered)
