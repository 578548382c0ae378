"""A set of token ids as a record holds it: base64 of zlib of one bit for each id, lowest first."""

import base64
import sys
import zlib
from functools import lru_cache
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, PlainSerializer

MAX_TOKEN_ID = 2**21


@lru_cache(256)
def pack_set(bits: bytes) -> str:
    return base64.b64encode(zlib.compress(bits.rstrip(b"\0"))).decode()


@lru_cache(256)
def set_bits(packed: str) -> bytes:
    """Unpacks a set. It raises ValueError for anything that `pack_set` cannot have made."""
    reader = zlib.decompressobj()
    try:
        bits = reader.decompress(base64.b64decode(packed, validate=True), MAX_TOKEN_ID // 8 + 1)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if not (bits and reader.eof):
        raise ValueError(f"it is empty, cut short, or has ids beyond {MAX_TOKEN_ID:,}")
    return bits


def as_flags(bits: bytes, vocab_size: int) -> NDArray[np.bool_]:
    flags = np.unpackbits(np.frombuffer(bits, np.uint8), count=vocab_size, bitorder="little")
    return flags.view(np.bool_)


def holds(bits: bytes, token: int) -> bool:
    return token < 8 * len(bits) and bool(bits[token // 8] >> token % 8 & 1)


def _with_repeats(sets: list[str]) -> list[str]:
    """Equal sets are one string in memory, however many records hold them."""
    last = ""
    return [last := sys.intern(each) or last for each in sets]


def _without_repeats(sets: list[str]) -> list[str]:
    return ["" if each == last else each for last, each in zip(["", *sets], sets, strict=False)]


TokenSets = Annotated[
    list[str], AfterValidator(_with_repeats), PlainSerializer(_without_repeats, when_used="json")
]
"""In JSON, an empty string stands for the set before it."""
