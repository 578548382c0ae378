"""The grammar of tool calls, in the syntax in which the model's template writes them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollstream.text.call_readers import LOOKS
from rollstream.text.call_syntax import PATTERN, Syntax
from rollstream.text.json_grammar import MAX_LENGTH, JsonGrammar, readable_pattern
from rollstream.text.json_schemas import Schema, branches, member, unenforceable
from rollstream.text.lark_rules import (
    ANYTHING,
    MAX_IN_ANY_ORDER,
    Rules,
    either,
    not_beginning,
    regex,
    without,
)

_BRACKETS = {"array": "[", "object": "{"}
_BARE_KEY = r"[\w.$-]{1,200}"
_WORDS: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
_ONLY_IN_JSON = {"allOf", "enum", "patternProperties", "minProperties", "maxProperties"}
_GEMMA_QUOTE = '<|"|>'
_ANCHOR = re.compile(r"(\\.|\[(?:\\.|[^\]\\])*+\])|[$^]")
_CODE_POINT = r"(?i:([0-9a-cef][0-9a-f]|d[0-7]|d[89ab][0-9a-f]{2}\\(?-i:u)d[c-f])[0-9a-f]{2})"
_PYTHON_CHARACTER = rf"""[^QUOTE\\\x00-\x08\x0b-\x1f]|\\['"\\/bfnrt]|\\u{_CODE_POINT}"""
_DATE = r"[1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_HOURS = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOURS}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_HOURS})"
_UUID = "-".join(rf"[\da-fA-F]{{{digits}}}" for digits in (8, 4, 4, 4, 12))
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "uuid": _UUID}


def can_write(syntax: Syntax, tools: Mapping[str, JsonGrammar]) -> bool:
    """Whether the syntax fits the tools. Only JSON takes any name, and rules across parameters."""
    if not syntax.argument:
        return True
    for name, schema in tools.items():
        for each in _objects(schema):
            keys = _names(each)
            values = (b for key in keys for b in branches(member(each, key), schema.root))
            if (
                each.keys() & _ONLY_IN_JSON
                or each.get("propertyNames", True) not in (True, {"type": "string"})
                or len(keys) > MAX_IN_ANY_ORDER
                or not all(re.fullmatch(syntax.names, word) for word in (name, *keys))
                or any("allOf" in value and value["type"] == "string" for value in values)
            ):
                return False
    return True


def calls(rules: Rules, syntax: Syntax, tools: Mapping[str, JsonGrammar], most: int) -> str:
    """The rule for one call up to `most`, of the tools with these names and parameters."""
    each = []
    for name, schema in tools.items():
        if (arguments := _Arguments(rules, syntax, schema).all()) is None:
            raise unenforceable(f"no object fits the parameters of the tool {name}")
        arguments = rules.rule(arguments)
        for form in syntax.calls:
            before, after = (_spelled(rules, part, name) for part in form.split("ARGUMENTS"))
            each.append(f"{before} {arguments} {after}")
    call = rules.rule(" | ".join(each))
    further = ""
    if most > 1 and syntax.between is not None:
        further = f"({_spelled(rules, syntax.between)} {call}){{0,{most - 1}}}"
    return f"{_spelled(rules, syntax.first)} {call} {further} {_spelled(rules, syntax.last)}"


def _spelled(rules: Rules, form: str, name: str = "") -> str:
    parts, escaped = [], json.dumps(name, ensure_ascii=False)[1:-1]
    pieces = [*PATTERN.split(form), "", ""]
    for text, pattern, optional in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        parts.append(rules.literal(text.replace("NAME", escaped)))
        if pattern:
            parts.append(regex(pattern) + optional)
    return " ".join(filter(None, parts))


def _objects(schema: JsonGrammar) -> list[Schema]:
    return [each for each in branches(schema.root, schema.root) if each["type"] == "object"]


def _names(branch: Schema) -> list[str]:
    return list(dict.fromkeys([*branch.get("properties", ()), *branch.get("required", ())]))


class _Arguments:
    """The grammar of a tool's arguments. Each method gives an expression, or None if none fits."""

    def __init__(self, rules: Rules, syntax: Syntax, schema: JsonGrammar) -> None:
        self._rules, self._syntax, self._schema = rules, syntax, schema

    def all(self) -> str | None:
        objects = _objects(self._schema)
        if objects and not self._syntax.argument:
            return self._json(self._schema.root, ["object"])
        return either(map(self._listed, objects))

    def _listed(self, branch: Schema) -> str | None:
        names, required = _names(branch), branch.get("required", ())
        separator = _spelled(self._rules, self._syntax.separator)
        written = {name: self._argument(name, member(branch, name)) for name in names}
        if not all(written[name] for name in required):
            return None
        first = [each for name, each in written.items() if each and name in required]
        others = [each for name, each in written.items() if each and name not in required]
        listed = self._rules.in_any_order(first, others, separator) if first or others else ""
        if extra := self._argument(None, branch.get("additionalProperties", not names), names):
            start = listed if first else either([listed or None, extra])
            listed = f"{start} ({separator} {extra})*"
        return self._rules.rule(f"({listed})?" if listed and not first else listed)

    def _argument(self, name: str | None, schema: Any, taken: Sequence[str] = ()) -> str | None:
        """One argument. Without a name, it has any that is not taken."""
        before, between, after = re.split("KEY|VALUE", self._syntax.argument)
        if not (kinds := branches(schema, self._schema.root)):
            return None
        key, after_key = json.dumps(name), self._rules.literal
        if name is None:
            key = self._rules.terminal(" & ~".join([regex(_BARE_KEY), *map(json.dumps, taken)]))
            after_key = self._rules.after_value
        strings = [each for each in kinds if each["type"] == "string"]
        others = [each for each in kinds if each["type"] != "string"]
        stated = "IS_STRING" in between
        if after and not stated and {"type": "string"} in strings:
            others = [each for each in others if len(each) > 1]  # any text is right for the rest
        texts = [
            self._raw(each, [] if stated else others, after) if after else self._quoted(each)
            for each in strings
        ]
        value = either(
            f"{after_key(between.replace('IS_STRING', word))} {found}"
            for word, listed in (("true", texts), ("false", self._values(schema, others, after)))
            if (found := either(listed))
        )
        return value and f"{self._rules.literal(before)} {key} {value}"

    def _values(self, schema: Any, kinds: list[Schema], closing: str) -> Iterator[str]:
        """The forms of a value that are no strings."""
        in_json = []
        for each in kinds:
            if (kind := each["type"]) in _WORDS:
                words = [*map(json.dumps, values := each.get("enum", _WORDS[kind]))]
                notation = self._syntax.notation
                if notation == "python" or (notation == "gemma" and kind == "null"):
                    words += map(repr, values)
                text = " | ".join(map(json.dumps, dict.fromkeys(words)))
                yield self._rules.until(text, closing) if closing else self._rules.terminal(text)
            elif kind == "array" and (strings := self._strings(each)):
                yield f"{strings} {self._rules.after_value(closing)}"
            else:
                in_json.append(kind)
        if in_json:
            yield f"{self._json(schema, in_json)} {self._rules.after_value(closing)}"

    def _json(self, schema: Any, kinds: list[str]) -> str:
        return self._rules.rule(
            self._schema.of(schema, self._syntax.tags, kinds, self._syntax.sorts_keys)
        )

    def _strings(self, branch: Schema) -> str | None:
        """A list of strings in the notation's own quotes, which is too common to leave to JSON."""
        items, least = branches(branch.get("items"), self._schema.root), branch.get("minItems", 0)
        if (
            self._syntax.notation == "json"
            or branch.keys() - {"type", "items", "minItems"}
            or [(each["type"], "allOf" in each) for each in items] != [("string", False)]
            or not (item := self._quoted(items[0]))
        ):
            return None
        return f'"[" ({item} (/, ?/ {item}){{{max(0, least - 1)},}}){"?" * (not least)} "]"'

    def _quoted(self, branch: Schema) -> str | None:
        rules, stop = self._rules, self._syntax.stop
        if self._syntax.notation == "gemma":
            text = self._text(branch, f"{stop}|{re.escape(_GEMMA_QUOTE)}")
            return text and f"{rules.literal(_GEMMA_QUOTE)} {rules.until(text, _GEMMA_QUOTE)}"
        if branch.keys() & {"pattern", "format"} and "enum" not in branch:
            return self._json(branch, ["string"])
        return _in_python(rules, branch, stop)

    def _raw(self, branch: Schema, others: list[Schema], closing: str) -> str | None:
        """A string, unless the reader would take it for one of the others."""
        kinds = sorted({each["type"] for each in others})
        starts = [re.escape(_BRACKETS[kind]) for kind in kinds if kind in _BRACKETS]
        # The lexer would follow the string past a number's end, and never back up.
        ending = re.escape(closing[0])
        starts += [LOOKS[kind] + ending for kind in kinds if kind in ("integer", "number")]
        wholes = [LOOKS[kind] for kind in kinds if kind not in _BRACKETS]
        if self._syntax.trimmed and (kinds or branch.keys() - {"type", "maxLength"}):
            starts, wholes = [*starts, r"\n"], [*wholes, rf"{ANYTHING}\n"]
        if "enum" in branch and (starts or wholes):
            taken = re.compile("|".join([*wholes, *(each + ANYTHING for each in starts)]))
            branch = branch | {"enum": [e for e in branch["enum"] if not taken.fullmatch(e)]}
        if (text := self._text(branch, self._syntax.stop)) is None:
            return None
        text += "".join(map(not_beginning, starts)) + "".join(f" & ~{regex(w)}" for w in wholes)
        return self._rules.until(text, closing)

    def _text(self, branch: Schema, stop: str) -> str | None:
        """A terminal for a string between tags, without the pattern `stop`."""
        if "enum" in branch:
            return either(json.dumps(each) for each in branch["enum"] if not re.search(stop, each))
        if not (count := _count(branch)):
            return None
        patterns = [f"(?s:.){count}"]
        if (name := branch.get("format")) in _FORMATS:
            patterns.append(_FORMATS[name])
        elif name:
            self._schema.ignore(f"format {name[:40]}")
        if pattern := readable_pattern(branch.get("pattern", ""), self._schema.ignore):
            before, after = ANYTHING * (pattern[0] != "^"), ANYTHING * (pattern[-1] != "$")
            unanchored = _ANCHOR.sub(r"\1", pattern)
            patterns.append(f"{before}({unanchored}){after}")
        return " & ".join(map(regex, patterns)) + without(stop)


def _in_python(rules: Rules, branch: Schema, stop: str) -> str | None:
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
