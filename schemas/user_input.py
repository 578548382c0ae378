"""What every reader of the user's files needs: encodings, and words for what is wrong."""

import codecs
import difflib
from collections.abc import Iterable


def encoding_of(head: bytes) -> str:
    """The encoding of a YAML or JSON file, from its first four bytes."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no byte-order mark, the zero bytes of ASCII characters give UTF-16 away.
    zeros = tuple(byte == 0 for byte in head[:4])
    if zeros == (False, True, False, True):
        return "utf-16-le"
    if zeros == (True, False, True, False):
        return "utf-16-be"
    return "utf-8-sig"


def deeper_than(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(deeper_than(child, levels - 1) for child in children)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:200].casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def one_line(text: object, limit: int = 300) -> str:
    """Fits any text into a message."""
    words = " ".join(str(text)[: 10 * limit].split()).encode(errors="backslashreplace").decode()
    if len(words) <= limit:
        return words
    cut = words.rfind(" ", limit - 20, limit - 2)
    return words[: cut if cut > 0 else limit - 3] + "..."
