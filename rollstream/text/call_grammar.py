"""The grammar of tool calls, in the syntax in which the model's template writes them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from rollstream.text.call_readers import LOOKS
from rollstream.text.call_syntax import PATTERN, Syntax
from rollstream.text.json_schemas import JsonSchema, Plain, unenforceable
from rollstream.text.lark_rules import ANYTHING, Rules, either, not_beginning, regex
from rollstream.text.value_grammar import BARE_KEY, ValueGrammar

_BRACKETS = {"array": "[", "object": "{"}


def can_write(syntax: Syntax, tools: Mapping[str, JsonSchema]) -> bool:
    """Only JSON can spell any name."""
    if syntax.notation == "json" and not syntax.argument:
        return True
    objects = [each for schema in tools.values() for each in _objects(schema)]
    keys = [key for o in objects for key in (*o.get("properties", ()), *o.get("required", ()))]
    return all(re.fullmatch(syntax.names, name) for name in (*tools, *keys))


def calls(rules: Rules, syntax: Syntax, tools: Mapping[str, JsonSchema], most: int) -> str:
    """From one call up to so many, of the tools with these names and parameters."""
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
        parts += [
            rules.literal(text.replace("NAME", escaped)),
            pattern and regex(pattern) + optional,
        ]
    return " ".join(filter(None, parts))


def _objects(schema: JsonSchema) -> list[Plain]:
    return [each for each in schema.alternatives(schema.root) if each["type"] == "object"]


class _Arguments:
    def __init__(self, rules: Rules, syntax: Syntax, schema: JsonSchema) -> None:
        self._rules, self._syntax, self._schema = rules, syntax, schema
        self._values = ValueGrammar(rules, schema, syntax.notation, syntax.stop)

    def all(self) -> str | None:
        objects = _objects(self._schema)
        if not self._syntax.argument:
            return either(map(self._values.of_one_type, objects))
        separator = _spelled(self._rules, self._syntax.separator)
        listed = (self._values.members(each, self._argument, separator) for each in objects)
        return either(each if each is None else self._rules.rule(each) for each in listed)

    def _argument(self, name: str | None, key: str, schema: Any) -> str | None:
        before, between, after = re.split("KEY|VALUE", self._syntax.argument)
        literal = self._rules.literal
        if name is None:
            key = self._rules.terminal(f"{key} & {regex(BARE_KEY)}")
        if not after:
            value = self._values.value(schema)
            return value and f"{literal(before)} {key} {literal(between)} {value}"
        kinds = self._schema.alternatives(schema)
        strings = [each for each in kinds if each["type"] == "string"]
        others = [each for each in kinds if each["type"] != "string"]
        stated = "IS_STRING" in between
        if not stated and {"type": "string"} in strings:
            others = [each for each in others if len(each) > 1]  # any text is right for the rest
        texts = [self._text(each, [] if stated else others, after) for each in strings]
        values = [self._value(each, after) for each in others]
        after_key = self._rules.after_value if name is None else literal
        value = either(
            f"{after_key(between.replace('IS_STRING', word))} {found}"
            for word, listed in (("true", texts), ("false", values))
            if (found := either(listed))
        )
        return value and f"{literal(before)} {key} {value}"

    def _text(self, plain: Plain, others: list[Plain], closing: str) -> str | None:
        """A string, unless the reader would take it for one of the others."""
        kinds = sorted({each["type"] for each in others})
        starts = [re.escape(_BRACKETS[kind]) for kind in kinds if kind in _BRACKETS]
        wholes = [LOOKS[kind] for kind in kinds if kind not in _BRACKETS]
        if self._syntax.trimmed and (kinds or plain.keys() - {"type", "maxLength"}):
            starts, wholes = [*starts, r"\n"], [*wholes, rf"{ANYTHING}\n"]
        if "enum" in plain and (starts or wholes):
            taken = re.compile("|".join([*wholes, *(each + ANYTHING for each in starts)]))
            plain = plain | {"enum": [each for each in plain["enum"] if not taken.fullmatch(each)]}
        if (text := self._values.raw_string(plain)) is None:
            return None
        text += "".join(map(not_beginning, starts)) + "".join(f" & ~{regex(w)}" for w in wholes)
        return self._rules.until(text, closing)

    def _value(self, plain: Plain, closing: str) -> str | None:
        if scalar := self._values.scalar(plain):
            return self._rules.until(scalar, closing)
        value = self._values.of_one_type(plain)
        return value and f"{value} {self._rules.after_value(closing)}"
