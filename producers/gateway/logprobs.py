"""Gives each piece of a reply's text the log-probs of the tokens that spell it."""

import codecs
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rollstream.engines.interface import Generation, ScoredToken
from rollstream.producers.gateway.errors import ApiError
from rollstream.text.chat import Chat
from rollstream.text.reply_parser import Piece, Text


class Logprob(NamedTuple):
    spelling: bytes
    value: float
    top: tuple["Logprob", ...] = ()

    @property
    def token(self) -> str:
        return self.spelling.decode(errors="backslashreplace")


@dataclass(frozen=True)
class ScoredText(Text):
    logprobs: tuple[Logprob, ...]


def logprobs_of(*pieces: Piece) -> list[Logprob]:
    return [each for piece in pieces if isinstance(piece, ScoredText) for each in piece.logprobs]


class TextScorer:
    """Gives pieces of text their log-probs. Reasoning, calls and end marks are no text."""

    def __init__(self, chat: Chat, top: int | None) -> None:
        """With `top` unset, pieces pass as they are."""
        self._chat, self._top = chat, top
        self.pieces: list[Piece] = []
        self._held: list[tuple[int, list[Piece]]] = []
        """From an engine that gives log-probs only with the whole reply."""
        self._noted = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""
        """What the tokens have spelled since the last piece of text."""
        self._unplaced: list[tuple[int, int, Logprob]] = []
        """Where each begins and ends in that."""
        self._after_text = True

    def take(self, token: int, pieces: list[Piece]) -> list[Piece]:
        """Takes a token and the pieces that it completed, and returns those that can be sent."""
        if self._top is not None:
            if self._held or not isinstance(token, ScoredToken):
                self._held.append((token, pieces))
                return []
            self._note(token)
        return self._match(pieces)

    def finish(self, generation: Generation, pieces: list[Piece]) -> list[Piece]:
        sent: list[Piece] = []
        if self._held:
            values = list(_recorded(generation))[self._noted :]
            if self._top or len(values) < len(self._held) or not all(map(math.isfinite, values)):
                param = "top_logprobs" if self._top else "logprobs"
                problem = f"{param}: the engine gave none for this reply"
                raise ApiError(400, problem, code="unsupported_parameter", param=param)
            for (token, held), value in zip(self._held, values, strict=False):
                self._note(ScoredToken(token, value))
                sent += self._match(held)
        self._text += self._decoder.decode(b"", final=True)
        return sent + self._match(pieces)

    def _note(self, token: ScoredToken) -> None:
        self._noted += 1
        if token in self._chat.end_tokens:
            return
        spell, start = self._chat.token_bytes, len(self._text)
        top = tuple(Logprob(spell(id), value) for id, value in token.top)
        self._text += self._decoder.decode(spelling := spell(token))
        # One that ends within a character belongs to that character too.
        end = len(self._text) + bool(self._decoder.getstate()[0])
        self._unplaced.append((start, max(end, start + 1), Logprob(spelling, token.logprob, top)))

    def _match(self, pieces: list[Piece]) -> list[Piece]:
        if self._top is not None:
            pieces = list(map(self._scored, pieces))
        self.pieces += pieces
        return pieces

    def _scored(self, piece: Piece) -> Piece:
        follows, self._after_text = self._after_text, isinstance(piece, Text)
        if not isinstance(piece, Text):
            return piece
        # Text goes out as soon as it is whole, so after tags it is the last of its spelling.
        start = 0 if follows and self._text.startswith(piece.text) else self._text.rfind(piece.text)
        end = start + len(piece.text) if start >= 0 else len(self._text)
        own = tuple(each for first, last, each in self._unplaced if first < end and last > start)
        self._unplaced = [(a - end, b - end, each) for a, b, each in self._unplaced if a >= end]
        self._text = self._text[end:]
        return ScoredText(piece.text, own)


def _recorded(generation: Generation) -> Iterator[float]:
    for segment in generation.segments:
        if segment.logprobs is not None:
            yield from segment.logprobs.tolist()
        else:
            yield from [0.0 if segment.forced else math.nan] * len(segment.tokens)
