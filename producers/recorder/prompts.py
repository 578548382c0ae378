"""A prompt's tokens: an earlier turn's, as they were sampled, for as far as they still apply.

The template decides what the model sees. Where it keeps a reply, the sampled tokens stand in for
its spelling of that reply. Where it or the client has changed what was said, the text is encoded
from there on, and the turn begins a branch.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import numpy as np
import xxhash
from numpy.typing import NDArray

from rollstream.producers.recorder.marks import squeezed
from rollstream.producers.recorder.nodes import Node
from rollstream.schemas.errors import InputError
from rollstream.text.chat import Chat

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


def text_digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())


def exact_prompt(chat: Chat, text: str, earlier: Iterable[Node], context_length: int) -> Prompt:
    """`earlier` holds the turns whose replies are in the history, the last first."""
    most = _CHARACTERS_A_TOKEN * context_length
    if len(text) > most and (count := len(chat.encode(text[:most]))) >= context_length:
        raise PromptTooLong(count, context_length, at_least=True)
    for node in earlier:
        turn = node.turn
        if turn.segments and text_digest(text[: turn.prompt_chars]) == turn.prompt_digest:
            tokens = node.tokens()
            reply = tokens[turn.prompt_tokens :].tolist()
            kept, rest = _kept_of_reply(chat, node, reply, text[turn.prompt_chars :])
            known = tokens[: turn.prompt_tokens + kept]
            return Prompt(text, np.concatenate([known, chat.encode(rest, continues=True)]), node)
    return Prompt(text, chat.encode(text))


def require_room(prompt: Prompt, context_length: int) -> None:
    if len(prompt.tokens) >= context_length:
        raise PromptTooLong(len(prompt.tokens), context_length)


def _kept_of_reply(chat: Chat, node: Node, reply: list[int], after: str) -> tuple[int, str]:
    """How many of the reply's tokens stand for the beginning of `after`, and the rest of that."""
    sampled = chat.decode(reply)
    if after.startswith(sampled):
        return len(reply), after[len(sampled) :]
    turn, ended = node.turn, reply[-1] in chat.end_tokens
    start, end = _end_of_turn(chat, after, chat.reply_text(reply))
    spelled = after[:start]
    reasoning = turn.reply.get("reasoning_content", "").strip()
    tags = chat.reasoning_tags
    # A short thought may also be a word of the answer.
    thought = spelled.partition(tags[1])[0] if tags and tags[1] in spelled else ""
    stripped = reasoning not in thought or any((t in sampled) != (t in spelled) for t in tags or ())
    swallowed = squeezed(turn.reply["content"]) not in squeezed(spelled)
    if start >= 0 and turn.finish != "stop_string" and not (stripped or swallowed):
        return len(reply), after[end if ended else start :]
    return _common_tokens(chat, reply, sampled, after)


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


def _common_tokens(chat: Chat, reply: list[int], sampled: str, after: str) -> tuple[int, str]:
    common = sum(takewhile(bool, map(eq, sampled, after)))
    low, high = 0, len(reply)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (
            (middle, high) if len(chat.decode(reply[:middle])) <= common else (low, middle - 1)
        )
    while not after.startswith(text := chat.decode(reply[:low])):  # it ends within a character
        low -= 1
    return low, after[len(text) :]
