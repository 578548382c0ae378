"""A prompt's tokens: an earlier turn's, as they were sampled, for as far as they still apply.

The template decides what the model sees. Where it keeps a reply, the sampled tokens stand in for
its spelling of that reply. Where it or the client has changed what was said, the text is encoded
from there on, and the turn begins a branch.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from rollstream.algorithms.prefixes import shared_length
from rollstream.images.markers import around_markers
from rollstream.producers.recorder.fingerprints import squeezed
from rollstream.producers.recorder.turn_tree import Node
from rollstream.schemas.conversations import Message, Turn
from rollstream.schemas.errors import InputError
from rollstream.schemas.rollouts import ImageRef
from rollstream.text.chat import Chat
from rollstream.text.control_tokens import SEAM

# No real text has this many characters to a token, so a flood is refused before it is all encoded.
_CHARACTERS_A_TOKEN = 32


class PromptTooLong(InputError):
    def __init__(self, tokens: int, context_length: int, *, at_least: bool = False) -> None:
        self.tokens = f"{'at least ' if at_least else ''}{tokens}"
        self.context_length = context_length
        super().__init__(
            f"the prompt's {'at least ' if at_least else ''}{tokens:,} tokens leave no room for a "
            f"reply in the model's context of {context_length:,}"
        )


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: NDArray[np.int32]
    follows: Node | None = None
    experts: NDArray[np.int16] | None = None
    images: list[ImageRef] | None = None
    within: Literal["answer", "reasoning", "document"] | None = None
    """What it ends in the middle of, if the reply does not begin afresh."""

    def routed(self, experts: NDArray[np.int16] | None) -> Self:
        return replace(self, experts=experts)


def text_digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())


def exact_prompt(
    chat: Chat, text: str, earlier: Mapping[Node, Message], context_length: int
) -> Prompt:
    """A rendered prompt's tokens, in which earlier replies stay as they were sampled."""
    # `earlier` has the turns whose replies are in the history, as they came back, last first.
    prompt = _tokenised(chat, text, earlier, context_length)
    if chat.vision is None:
        return prompt
    return replace(prompt, images=chat.vision.locate(around_markers(text)[1], prompt.tokens))


def document_prompt(chat: Chat, text: str, earlier: Iterable[Node], context_length: int) -> Prompt:
    """Like `exact_prompt`, for a text that no template applies to."""
    _refuse_flood(chat, text, context_length)
    if (node := _first_followed(text, earlier)) is None:
        return Prompt(text, chat.encode_document(text), within="document")
    after = text[node.turn.prompt_chars :]
    prompt = _after(chat, text, node, lambda reply: _common_tokens(chat.decode_on, reply, after))
    return replace(prompt, within="document")


def _tokenised(
    chat: Chat, text: str, earlier: Mapping[Node, Message], context_length: int
) -> Prompt:
    _refuse_flood(chat, text, context_length)
    if (node := _first_followed(text, earlier)) is None:
        return Prompt(text, chat.encode(text))
    return _after(chat, text, node, partial(_kept_of_reply, chat, node.turn, earlier[node], text))


def _refuse_flood(chat: Chat, text: str, context_length: int) -> None:
    most = _CHARACTERS_A_TOKEN * context_length
    if len(text) > most and (count := len(chat.encode(text[:most]))) >= context_length:
        raise PromptTooLong(count, context_length, at_least=True)


def _first_followed(text: str, earlier: Iterable[Node]) -> Node | None:
    """The first whose own prompt the text begins with."""
    for node in earlier:
        turn = node.turn
        if turn.segments and text_digest(text[: turn.prompt_chars]) == turn.prompt_digest:
            return node
    return None


def _after(
    chat: Chat, text: str, node: Node, keep: Callable[[list[int]], tuple[int, str]]
) -> Prompt:
    """A prompt that goes on from a turn. `keep` gives the reply's tokens to keep, and the rest."""
    tokens, start = node.tokens(), node.turn.prompt_tokens
    kept, rest = keep(tokens[start:].tolist())
    known = tokens[: start + kept]
    return Prompt(text, np.concatenate([known, chat.encode(rest, continues=True)]), node)


def require_room(prompt: Prompt, context_length: int) -> None:
    if len(prompt.tokens) >= context_length:
        raise PromptTooLong(len(prompt.tokens), context_length)


def _kept_of_reply(
    chat: Chat, turn: Turn, returned: Message, text: str, reply: list[int]
) -> tuple[int, str]:
    """How many of the reply's tokens stand for what follows its prompt, and the rest of that."""
    decode = chat.decode_on if turn.prefilled else chat.decode
    sampled, after = decode(reply), text[turn.prompt_chars :]
    if after.startswith(sampled):
        return len(reply), after[len(sampled) :]
    start, end = _end_of_turn(chat, after, chat.control_tokens.in_reply(turn.reply["content"]))
    begun = text[turn.prompt_chars - (turn.prefilled or 0) : turn.prompt_chars]
    respelled = start >= 0 and _spells(chat, turn.reply, begun + sampled, begun + after[:start])
    if respelled and turn.finish != "stop_string" and _unedited(turn.reply, returned):
        if reply[-1] not in chat.end_tokens:
            return len(reply), after[start:]
        if chat.writes_end_token or sampled.endswith(after[start:end]):
            return len(reply), after[end:]
        return len(reply) - 1, after[start:]  # the model expected another speaker
    return _common_tokens(decode, reply, after)


def _spells(chat: Chat, reply: Message, sampled: str, spelled: str) -> bool:
    """Whether the template's text holds all of the reply, and no turn after it."""
    parts = [reply["content"], *(call["function"]["name"] for call in reply.get("tool_calls", ()))]
    text = squeezed(spelled.replace(SEAM, ""))
    tags = (chat.reasoning.opening.strip(), chat.reasoning.closing) if chat.reasoning else ()
    return (
        all(squeezed(part) in text for part in parts)
        and all((tag in sampled) == (tag in spelled) for tag in tags)
        and all(spelled.count(each) <= sampled.count(each) for each in chat.control_tokens.of_turns)
    )


def _unedited(sent: Message, returned: Message) -> bool:
    """Whether a reply came back as it was sent, but for default arguments that a client added."""
    thoughts = {squeezed(each.get("reasoning_content", "")) for each in (sent, returned)}
    ours, theirs = ([c["function"] for c in m.get("tool_calls", ())] for m in (sent, returned))
    return (
        len(thoughts) == 1
        and len(ours) == len(theirs)
        and all(
            one["name"] == other["name"]
            and isinstance(other["arguments"], dict)
            and one["arguments"].items() <= other["arguments"].items()
            for one, other in zip(ours, theirs, strict=True)
        )
    )


def _end_of_turn(chat: Chat, after: str, said: str) -> tuple[int, int]:
    """Where the template's end token lies. The reply may have spelled one out as well."""
    places = []
    for mark in filter(None, chat.end_texts):
        place = -1
        for _ in range(said.count(mark) + 1):
            if (place := after.find(mark, place + 1)) < 0:
                break
        else:
            places.append((place, place + len(mark)))
    return min(places, default=(-1, -1))


def _common_tokens(
    decode: Callable[[Sequence[int]], str], reply: list[int], after: str
) -> tuple[int, str]:
    common = shared_length(decode(reply), after)
    low, high = 0, len(reply)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if len(decode(reply[:middle])) <= common else (low, middle - 1)
    while not after.startswith(text := decode(reply[:low])):  # it ends within a character
        low -= 1
    return low, after[len(text) :]
