"""Turns into one tree of segments, and their ratings into what each turn earned."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from rollstream.producers.recorder.nodes import Node
from rollstream.schemas.rollouts import MAX_REWARD, Segment


def turn_returns(
    nodes: Sequence[Node], rewards: Mapping[str, float], discount: float
) -> dict[Node, float]:
    """A turn earns its own reward and, discounted, those of the turns after it in time.

    A reply that was rated and then asked for again keeps its own rating and passes it to no other.
    """
    returns, later = {}, 0.0
    asked_again: set[str] = set()
    for node in reversed(nodes):
        turn = node.turn
        if turn.id in rewards and turn.prompt_digest in asked_again:
            returns[node] = rewards[turn.id]
        else:
            later = returns[node] = bounded(rewards.get(turn.id, 0.0) + discount * later)
        if turn.prompt_digest:
            asked_again.add(turn.prompt_digest)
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
                part = slice(first - start, last - start)
                fields: dict[str, object] = {"tokens": segment.tokens[part], "logprobs": None}
                if node in trained and segment.logprobs is not None:
                    fields |= {"logprobs": segment.logprobs[part], "turn_return": trained[node]}
                fields["parent"] = None if parent == len(segments) - 1 else parent
                segments.append(segment.model_copy(update=fields))
                parent = ends[node, last] = len(segments) - 1
            start = end
    return segments


def stitched_length(nodes: Sequence[Node]) -> int:
    return sum(
        max(ends) - node.turn.shared_tokens for node, ends in _cuts(dict.fromkeys(nodes)).items()
    )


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
