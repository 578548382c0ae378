"""The record of a turn, cut down to what an earlier one does not hold already."""

from collections.abc import Iterable, Sequence
from typing import Any

from rollstream.algorithms.prefixes import shared_length, shared_token_count
from rollstream.producers.recorder.prompts import Prompt, text_digest
from rollstream.producers.recorder.turn_tree import Node
from rollstream.schemas.conversations import Message, Tool, Turn
from rollstream.schemas.rollouts import Segment


def record_turn(
    messages: list[Message],
    tools: list[Tool],
    sampled: tuple[Prompt, Sequence[Segment]] | None,
    candidates: Iterable[Node],
    **fields: Any,
) -> Node:
    """Records a turn under the candidate that shares most. Without `sampled`, only its text."""
    parent, shared = None, (0, 0)
    for candidate in dict.fromkeys(candidates):
        tokens = _shared_tokens(candidate, sampled[0]) if sampled else 0
        own = tokens, shared_length(candidate.messages(), messages)
        if own > shared:
            parent, shared = candidate, own
    if sampled:
        prompt, reply = sampled
        whole = Segment(tokens=prompt.tokens, experts=prompt.experts, images=prompt.images)
        # A copy, since a view would keep the whole prompt in memory for every turn.
        context = whole.part(shared[0], len(prompt.tokens)).model_copy(deep=True)
        fields |= {
            "segments": [*([context] if len(context.tokens) else []), *reply],
            "prompt_tokens": len(prompt.tokens),
            "prompt_chars": len(prompt.text),
            "prompt_digest": text_digest(prompt.text),
        }
    turn = Turn(
        parent=parent.turn.id if parent else None,
        shared_tokens=shared[0],
        shared_messages=shared[1],
        messages=messages[shared[1] :],
        tools=None if tools == (parent.tools() if parent else []) else tools,
        **fields,
    )
    return Node(turn, parent)


def _shared_tokens(node: Node, prompt: Prompt) -> int:
    """How many tokens they share, up to an image that differs: two may have the same tokens."""
    length = shared_token_count(node.tokens(), prompt.tokens)
    if not prompt.images:
        return length
    theirs = node.images()
    return min([length, *(i.at for i in prompt.images if (i.at, i.digest) not in theirs)])
