"""A string's `pattern` and `format` as regular expressions that llguidance takes."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from llguidance import LLMatcher

from rollstream.text.json_schemas import Plain
from rollstream.text.lark_rules import regex

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DATE = rf"(([1-9]\d|0[1-9])\d\d-({_DAY})|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_HOURS = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOURS}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_HOURS})"
_LABEL = r"[A-Za-z\d]+(-+[A-Za-z\d]+)*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = r"[\da-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_CLOCK = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK})",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]
    ),
    "uri": rf"[A-Za-z][A-Za-z\d+.-]*:([\w.~:/?#\[\]@!$&'()*+,;=-]|%{_HEX}{{2}})+",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_PIECE = re.compile(
    r"\\(?:[pPux]\{[^}]*+\}|[pP].|u[\da-fA-F]{4}|x[\da-fA-F]{2}|.)"
    r"|\[(?:\\.|[^\]\\])*+\]|\(\?<?[=!]|.",
    re.DOTALL,
)
_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\\": r"\\"}


def whole_patterns(plain: Plain, on_ignored: Callable[[str], None]) -> list[str]:
    """Each must match the whole string."""
    found = []
    if (name := plain.get("format")) in _FORMATS:
        found.append(_FORMATS[name])
    elif name:
        on_ignored(f"format {name[:40]}")
    for pattern in plain.get("pattern", ()):
        whole, looks_around = _whole(pattern)
        if not _compiles(whole):
            on_ignored("a pattern that llguidance cannot read")
            continue
        found.append(whole)
        if looks_around:
            on_ignored("a pattern's lookaround")
    return found


def between_quotes(pattern: str, quote: str) -> str:
    """The pattern for the same strings, as they are spelled with escapes."""

    def spelled(found: re.Match[str]) -> str:
        atom = r"[^\n]" if found[0] == "." else found[0]
        if atom[0] not in f"[\\{quote}\n\r\t":
            return atom
        forms = [rf"[{atom}&&[^{quote}\\\x00-\x1f]]"]
        with suppress(re.error):  # such as \p{L}
            escapes = (_ESCAPES | {quote: quote}).items()
            forms += [rf"\\{letter}" for each, letter in escapes if re.fullmatch(atom, each)]
        return f"(?:{'|'.join(forms)})"

    return _PIECE.sub(spelled, pattern)


def _whole(pattern: str) -> tuple[str, bool]:
    """Without anchors and lookarounds, and whether it had the latter."""
    kept, depth, looks_around = [], 0, False
    for piece in _PIECE.findall(pattern):
        if depth or piece.startswith("(?"):
            depth, looks_around = depth + piece.startswith("(") - (piece == ")"), True
        else:
            kept.append(piece)
    body = "".join(piece for piece in kept if piece not in ("^", "$"))
    before, after = ("" if anchor in kept else r"[\s\S]*" for anchor in "^$")
    return f"{before}(?:{body}){after}", looks_around


@lru_cache(maxsize=1024)
def _compiles(pattern: str) -> bool:
    return not LLMatcher.validate_grammar(f"start: {regex(pattern)}")
