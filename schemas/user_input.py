"""What every reader of the user's files needs: limits, and words for what is wrong."""

import difflib
from collections.abc import Iterable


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
