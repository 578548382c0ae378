"""An example's tokens, and which of them carry a loss."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.prefixes import shared_token_count
from rollstream.data.examples import Dialogue, Example, PlainText, Tokenized
from rollstream.producers.offline.targets import (
    before_and_after,
    trained_replies,
    without_end_tokens,
)
from rollstream.text.chat import Chat

_NOTHING = np.empty(0, np.int32)


class TokenSequence(NamedTuple):
    """One sequence from its first token on."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    @classmethod
    def of(cls, context: NDArray[np.int32], reply: NDArray[np.int32]) -> "TokenSequence":
        ids = np.concatenate([context, reply])
        return cls(ids, np.arange(len(ids)) >= len(context))

    def then(self, more: "TokenSequence") -> "TokenSequence":
        return TokenSequence(np.append(self.ids, more.ids), np.append(self.trained, more.trained))

    def from_token(self, first: int) -> "TokenSequence":
        return TokenSequence(self.ids, self.trained & (np.arange(len(self.ids)) >= first))


def token_sequences(chat: Chat, example: Example) -> list[TokenSequence]:
    """An example's sequences: one, or one for each reply if the template rewrites earlier turns."""
    match example:
        case Tokenized():
            found = [
                TokenSequence(np.array(example.ids, np.int32), np.array(example.trained, np.bool_))
            ]
        case PlainText():
            found = [_plain(chat, example)]
        case Dialogue():
            found = _replies(chat, example)
    return [sequence.from_token(1) for sequence in found]  # nothing predicts the first


def whole_text(chat: Chat, example: Example) -> TokenSequence:
    """What a reward model reads: all that the template writes, as other tools would show it."""
    if not isinstance(example, Dialogue):
        return TokenSequence.of(_NOTHING, token_sequences(chat, example)[0].ids).from_token(1)
    text = chat.render(without_end_tokens(chat, example.messages), example.tools, opening=False)
    return TokenSequence.of(_NOTHING, chat.encode(text)).from_token(1)


def _plain(chat: Chat, example: PlainText) -> TokenSequence:
    context = chat.encode_document(example.prompt)
    if example.prompt:
        reply = chat.encode(example.completion, continues=True)
    else:
        reply = chat.encode_document(example.completion)[len(context) :]
    ended = len(reply) and reply[-1] in chat.end_tokens
    return TokenSequence.of(
        context, reply if ended else np.append(reply, chat.encode(chat.text_end))
    )


def _replies(chat: Chat, example: Dialogue) -> list[TokenSequence]:
    messages, places = trained_replies(chat, example)
    found: list[TokenSequence] = []
    written = ""
    for end in places:
        prompt, closed = before_and_after(chat, messages[: end + 1], example.tools)
        closed = _up_to_the_end(
            chat, closed, after=shared_token_count(*map(_letters, (prompt, closed)))
        )
        if not closed.startswith(prompt):  # it opens a reply with text that it later leaves out
            ids = chat.encode(closed)
            shared = shared_token_count(ids, chat.encode(prompt))
            found.append(TokenSequence.of(ids[:shared], ids[shared:]))
        else:
            # Apart from its prompt, as the model will have to write it.
            reply = chat.encode(closed[len(prompt) :], continues=True)
            if found and prompt.startswith(written):
                more = TokenSequence.of(chat.encode(prompt[len(written) :], continues=True), reply)
                found.append(found.pop().then(more))
            else:
                found.append(TokenSequence.of(chat.encode(prompt), reply))
        written = closed
    return found


def _letters(text: str) -> NDArray[np.int32]:
    return np.frombuffer(text.encode("utf-32-le"), np.int32)


def _up_to_the_end(chat: Chat, text: str, after: int) -> str:
    """The text up to its end token, which a model must learn even if the template has none."""
    ends = [at + len(end) for end in chat.end_texts if (at := text.rfind(end, after)) >= 0]
    if not ends:
        return text + chat.text_end
    # Phi-3's ends the turn, and then the text.
    return text[
        : min(end for end in ends if text[end : max(ends)].strip() in ("", *chat.end_texts))
    ]
