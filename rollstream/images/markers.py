"""How an image stands in a message's text, so that equal texts mean equal images too."""

import re

EDGE = "\ufdd1"
"""A noncharacter, which is taken out of all text from outside."""
PLACE = "<image>"
"""Where a task wants its next image."""

# Stored turns spell a digest in letters.
_HEX, _LETTERS = "0123456789", "ghijklmnop"
MARKER = re.compile(f"{EDGE}image ([a-p]{{64}}){EDGE}")


def marker(digest: str) -> str:
    return f"{EDGE}image {digest.translate(str.maketrans(_HEX, _LETTERS))}{EDGE}"


def around_markers(text: str) -> tuple[list[str], list[str]]:
    """The texts between its images, and those images' digests, which are one fewer."""
    pieces = MARKER.split(text)
    return pieces[::2], [each.translate(str.maketrans(_LETTERS, _HEX)) for each in pieces[1::2]]


def with_markers_between(texts: list[str], digests: list[str]) -> str:
    return texts[0] + "".join(marker(d) + text for d, text in zip(digests, texts[1:], strict=True))
