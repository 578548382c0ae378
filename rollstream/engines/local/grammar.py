"""Keeping a reply within a grammar, with llguidance."""

from functools import cached_property
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line
from rollstream.text.model_folder import read_tokenizer


class Guide:
    """One reply's place in its grammar. After a fault it allows only the end."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size

    @property
    def fault(self) -> InputError | None:
        if not self._matcher.is_error():
            return None
        return InputError(f"the schema cannot be enforced: {one_line(self._matcher.get_error())}")

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").astype(np.bool_)

    def take(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)


class Grammars:
    def __init__(self, folder: Path, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens

    def guide(self, grammar: str) -> Guide:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        guide = Guide(matcher, self._vocab_size)
        if guide.fault:
            raise guide.fault
        return guide

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """It takes a second to build, and most runs never need it."""
        own = read_tokenizer(self._folder)
        size = max(self._vocab_size, own.get_vocab_size())
        try:
            return LLTokenizer(own.to_str(), size, sorted(self._end_tokens))
        except ValueError as error:
            raise InputError(
                f"structured output does not work with this model's tokenizer: {one_line(error)}"
            ) from None
