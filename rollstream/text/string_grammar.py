"""Strings that are not JSON: raw between tags, or in Python's or Gemma's quotes.

Each function returns None if no string fits. No string holds the pattern `stop`.
"""

import json
import re
from collections.abc import Callable

from rollstream.text.json_grammar import MAX_LENGTH, readable_pattern
from rollstream.text.json_schemas import Schema
from rollstream.text.lark_rules import ANYTHING, Rules, either, regex, without

_GEMMA_QUOTE = '<|"|>'
_ANCHOR = re.compile(r"(\\.|\[(?:\\.|[^\]\\])*+\])|[$^]")
_CODE_POINT = r"(?i:([0-9a-cef][0-9a-f]|d[0-7]|d[89ab][0-9a-f]{2}\\(?-i:u)d[c-f])[0-9a-f]{2})"
_PYTHON_CHARACTER = rf"""[^QUOTE\\\x00-\x08\x0b-\x1f]|\\['"\\/bfnrt]|\\u{_CODE_POINT}"""
_DATE = r"[1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_HOURS = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOURS}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_HOURS})"
_UUID = "-".join(rf"[\da-fA-F]{{{digits}}}" for digits in (8, 4, 4, 4, 12))
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "uuid": _UUID}


def raw_string(branch: Schema, stop: str, on_ignored: Callable[[str], None]) -> str | None:
    """A terminal's body."""
    if "enum" in branch:
        return either(json.dumps(each) for each in branch["enum"] if not re.search(stop, each))
    if not (count := _count(branch)):
        return None
    patterns = [f"(?s:.){count}"]
    if (name := branch.get("format")) in _FORMATS:
        patterns.append(_FORMATS[name])
    elif name:
        on_ignored(f"format {name[:40]}")
    if pattern := readable_pattern(branch.get("pattern", ""), on_ignored):
        before, after = ANYTHING * (pattern[0] != "^"), ANYTHING * (pattern[-1] != "$")
        patterns.append(f"{before}({_ANCHOR.sub(lambda found: found[1] or '', pattern)}){after}")
    return " & ".join(map(regex, patterns)) + without(stop)


def in_gemma(
    rules: Rules, branch: Schema, stop: str, on_ignored: Callable[[str], None]
) -> str | None:
    text = raw_string(branch, f"{stop}|{re.escape(_GEMMA_QUOTE)}", on_ignored)
    return text and f"{rules.literal(_GEMMA_QUOTE)} {rules.until(text, _GEMMA_QUOTE)}"


def in_python(rules: Rules, branch: Schema, stop: str) -> str | None:
    if "enum" in branch:
        texts = [
            json.dumps(e, ensure_ascii=False) for e in branch["enum"] if not re.search(stop, e)
        ]
        texts += ["'" + each[1:-1].replace('\\"', '"').replace("'", "\\'") + "'" for each in texts]
        return either(map(json.dumps, texts))
    if not (count := _count(branch)):
        return None
    quoted = (f"QUOTE({_PYTHON_CHARACTER}){count}QUOTE".replace("QUOTE", each) for each in "\"'")
    return rules.terminal(regex("|".join(quoted)) + without(stop))


def _count(branch: Schema) -> str | None:
    least, most = int(branch.get("minLength", 0)), int(branch.get("maxLength", MAX_LENGTH))
    if most >= MAX_LENGTH:
        return f"{{{least},}}" if least else "*"
    return f"{{{least},{most}}}" if least <= most else None
