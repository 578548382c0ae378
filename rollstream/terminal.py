"""Printing text that came from users, models or the log."""

import re
import sys

from rollstream.events import Event

# Control characters, and the marks that reorder a line.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep_lines: bool = False) -> str:
    """Spells out whatever a terminal would act on."""

    def spell(match: re.Match[str]) -> str:
        return "\n" if keep_lines and match[0] == "\n" else ascii(match[0])[1:-1]

    return _UNSAFE.sub(spell, text)


def clip(text: str, width: int) -> str:
    """Keeps the end, where a prompt has its question and a reply its answer."""
    return text if len(text) <= width else "…" + text[1 - width :]


def say(line: str = "") -> None:
    print(printable(line), flush=True)


def note(line: str) -> None:
    """For commands whose standard output is data."""
    print(printable(line), file=sys.stderr, flush=True)


def show_event(event: Event) -> None:
    say(str(event))
