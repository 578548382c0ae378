"""Keeping a reply within a grammar, with llguidance, and recording what it left to choose from."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.rollouts import Segment
from rollstream.schemas.token_sets import as_flags, holds, pack_set
from rollstream.text.model_folder import read_tokenizer


class Guide:
    """One reply's place in its grammar. After a fault it allows only the end."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._sets: list[str | None] = []
        """For each token taken, its allowed set, or None if there was no choice."""

    @property
    def fault(self) -> InputError | None:
        if not self._matcher.is_error():
            return None
        return InputError(f"the schema cannot be enforced: {one_line(self._matcher.get_error())}")

    def allowed(self) -> NDArray[np.bool_]:
        return as_flags(self._bits, self._vocab_size)

    def take(self, token: int) -> bool:
        """Moves on by one token, and returns whether the grammar allowed it."""
        bits = self._bits
        del self._bits
        # Which of several end tokens closes a reply is no choice worth learning.
        ends = sum(holds(bits, each) for each in self._end_tokens)
        choices = np.count_nonzero(as_flags(bits, self._vocab_size)) - max(ends - 1, 0)
        self._sets.append(pack_set(bits) if choices > 1 else None)
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)
        return holds(bits, token)

    def split(self, reply: Sequence[Segment]) -> list[Segment]:
        """The tokens taken, cut into forced segments and free ones that hold their sets."""
        segments, sets = [], iter(self._sets)
        for segment in reply:
            own, start = [next(sets) for _ in segment.tokens], 0
            if not segment.sampled:
                segments.append(segment)
                continue
            for forced, run in groupby(own, lambda each: each is None):
                allowed = list(run)
                part = segment.part(start, start := start + len(allowed))
                fields = {"forced": True, "logprobs": None} if forced else {"allowed": allowed}
                segments.append(part.model_copy(update=fields))
        return segments

    @cached_property
    def _bits(self) -> bytes:
        return self._matcher.compute_bitmask()


class Grammars:
    def __init__(self, folder: Path, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens

    def guide(self, grammar: str) -> Guide:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        guide = Guide(matcher, self._vocab_size, self._end_tokens)
        if guide.fault:
            raise guide.fault
        return guide

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        # It takes a second to build, and most runs never need it.
        own = read_tokenizer(self._folder)
        size = max(self._vocab_size, own.get_vocab_size())
        try:
            return LLTokenizer(own.to_str(), size, sorted(self._end_tokens))
        except ValueError as error:
            raise InputError(
                f"structured output does not work with this model's tokenizer: {one_line(error)}"
            ) from None
