"""The grammar of a value that fits a JSON Schema, as JSON, in Python or in Gemma's syntax.

llguidance's own `%json` knows only JSON, in one order of keys, with numbers of any length. It is
left only `multipleOf`.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from rollstream.text.json_schemas import JsonSchema, Plain, member
from rollstream.text.lark_rules import Rules, either, regex, without
from rollstream.text.number_patterns import numbers
from rollstream.text.string_patterns import between_quotes, whole_patterns

Notation = Literal["json", "answer", "python", "gemma"]
"""An `answer` is JSON that may be indented, and has its required properties in order."""
Member = Callable[[str | None, str, Any], str | None]
"""Writes a property, from its name if it is listed, the terminal of that name, and its schema."""

BARE_KEY = r"[\w.$-]{1,200}"
GEMMA_QUOTE = '<|"|>'

_LARGEST = 10**15  # llguidance takes a range as floats
_NO_SPACE = {"x-guidance": {"whitespace_flexible": False}}
_BITS = 64  # of a rule's parameter, which notes the properties that were written
_HEX = "[0-9a-fA-F]"
_UNICODE = (
    rf"\\u([0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
_JSON_CHARACTER = rf'[^"\\\x00-\x1f]|\\["\\/bfnrt]|{_UNICODE}'
_PYTHON_CHARACTER = rf"""[^QUOTE\\\x00-\x08\x0b-\x1f]|\\['"\\/bfnrt]|{_UNICODE}"""
_INDENT = r"( |\n[ \t]{0,40})?"


class ValueGrammar:
    """Each method returns an expression, or None if no value fits."""

    def __init__(self, rules: Rules, schema: JsonSchema, notation: Notation, stop: str) -> None:
        """No string holds the pattern `stop`, at which the reply's parser would end it."""
        self._rules, self._schema, self._notation, self._stop = rules, schema, notation, stop
        self._space = _INDENT if notation == "answer" else ""
        self._comma = regex("," + (self._space or " ?"))
        self._known: dict[str, str | None] = {}

    def value(self, schema: Any) -> str | None:
        if (key := json.dumps(schema)) not in self._known:
            self._known[key] = name = self._rules.new_name()
            if body := either(map(self.of_one_type, self._schema.alternatives(schema))):
                self._rules.define(name, body)
            else:
                self._known[key] = None
        return self._known[key]

    def of_one_type(self, plain: Plain) -> str | None:
        match plain["type"]:
            case "string":
                return self._string(plain)
            case "array":
                return self._within(r"\[", self._items(plain), r"\]")
            case "object":
                return self._within(r"\{", self.members(plain, self._pair, self._comma), r"\}")
        return self._multiple(plain) if _is_multiple(plain) else self.scalar(plain)

    def scalar(self, plain: Plain) -> str | None:
        """A terminal for null, a boolean or a number. None for other types, and with multipleOf."""
        kind = plain["type"]
        if values := plain.get("enum", {"null": [None], "boolean": [True, False]}.get(kind)):
            words = list(map(json.dumps, values))
            if self._notation == "python" or (self._notation, kind) == ("gemma", "null"):
                words += map(repr, values)
            return self._rules.terminal(" | ".join(map(json.dumps, dict.fromkeys(words))))
        body = numbers(plain) if kind in ("integer", "number") and not _is_multiple(plain) else None
        return body and self._rules.terminal(body)

    def raw_string(self, plain: Plain, stop: str = "") -> str | None:
        """A terminal's body, for a string with no quotes or escapes."""
        stop = "|".join(filter(None, (self._stop, stop)))
        if "enum" in plain:
            listed = [each for each in plain["enum"] if not (stop and re.search(stop, each))]
            return either(map(json.dumps, listed))
        if (count := _count(plain, "Length")) is None:
            return None
        patterns = [f"(?s:.){count}", *whole_patterns(plain, self._schema.ignore)]
        return " & ".join(map(regex, patterns)) + without(stop)

    def members(self, plain: Plain, write: Member, separator: str) -> str | None:
        """An object's properties. One that lists some gets no others, unless it allows them."""
        required = list(dict.fromkeys(plain.get("required", ())))
        names = list(dict.fromkeys([*plain.get("properties", ()), *required]))
        written = {name: write(name, json.dumps(name), member(plain, name)) for name in names}
        if not all(written[name] for name in required):
            return None
        first = [each for name, each in written.items() if each and name in required]
        others = [each for name, each in written.items() if each and name not in required]
        unlisted = self._unlisted(plain, names, write)
        if not first and not others:
            count = _count(plain, "Properties")
            return count and self._repeated(unlisted, separator, plain, "Properties")
        if plain.get("minProperties", 0) > len(first) or "maxProperties" in plain:
            self._schema.ignore("a count of properties beside listed ones")
        if len(first + others) <= _BITS:
            listed = self._in_any_order(first, others, separator)
        else:
            pairs = [(each, name in required) for name, each in written.items() if each]
            listed = self._in_order(pairs, separator)
        if unlisted:
            more = f"({separator} {unlisted})*"
            listed = f"({listed} {more})" if first else f"(({listed} | {unlisted}) {more})"
        return listed if first else f"{listed}?"

    def _unlisted(self, plain: Plain, names: Sequence[str], write: Member) -> str | None:
        extra = plain.get("additionalProperties", not names and "patternProperties" not in plain)
        kinds = [({"pattern": p}, each) for p, each in plain.get("patternProperties", {}).items()]
        found = []
        for naming, schema in kinds or [({}, extra)]:
            keys = {"type": "string", "allOf": [naming, plain.get("propertyNames", True)]}
            for each in self._schema.alternatives(keys) if schema is not False else ():
                if key := self.raw_string(each):
                    key = " & ".join([f"({key})", *(f"~{json.dumps(name)}" for name in names)])
                    found.append(write(None, key, schema))
        return either(found)

    def _in_any_order(self, first: Sequence[str], others: Sequence[str], separator: str) -> str:
        """Each at most once, and all of the first."""
        rest = self._rules.new_name()
        ordered = range(1, len(first)) if self._notation == "answer" else ()
        starts = []
        steps = ['""' + (f" %if is_ones([0:{len(first)}])" if first else "")]
        for bit, each in enumerate(map(self._rules.rule, [*first, *others])):
            condition = f"bit_clear({bit})"
            if bit in ordered:
                condition = f"and({condition}, bit_set({bit - 1}))"
            else:
                starts.append(f"{each} {rest}::{1 << bit:#x}")
            steps.append(f"{separator} {each} {rest}::set_bit({bit}) %if {condition}")
        self._rules.define(f"{rest}::_", "\n  | ".join(steps))
        return self._rules.rule(" | ".join(starts))

    def _in_order(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        start, rest = None, ""
        for each, is_required in reversed(members):
            start = self._rules.rule(
                either([f"{each} {rest}", None if is_required else start]) or ""
            )
            rest = self._rules.rule(f"({separator} {each}){'' if is_required else '?'} {rest}")
        return start or ""

    def _pair(self, name: str | None, key: str, schema: Any) -> str | None:
        if not (value := self.value(schema)):
            return None
        if name is not None:
            bare = self._notation == "gemma" and re.fullmatch(BARE_KEY, name, re.ASCII)
            spelled = key if bare else self._quoted([name])
        elif self._notation == "gemma":
            spelled = self._rules.terminal(f"{key} & {regex(BARE_KEY)}")
        else:
            spelled = either(self._unescaped(key, quote) for quote in self._quotes) or ""
        return f"{spelled} /: ?/ {value}"

    def _items(self, plain: Plain) -> str | None:
        least, most = plain.get("minItems", 0), plain.get("maxItems")
        first = [self.value(each) for each in plain.get("prefixItems", ())[:most]]
        if not first:
            item = self.value(plain.get("items", True))
            return _count(plain, "Items") and self._repeated(item, self._comma, plain, "Items")
        rest = {"minItems": max(0, least - len(first))}
        rest |= {} if most is None else {"maxItems": most - len(first)}
        count, item = _count(rest, "Items"), self.value(plain.get("items", True))
        tail = None if rest["minItems"] else ""
        if item and count and rest.get("maxItems") != 0:
            tail = f"({self._comma} {item}){count}"
        for place, each in reversed(list(enumerate(first))):
            if each is None or tail is None:
                tail = None if place < least else ""
            else:
                tail = f"({self._comma if place else ''} {each} {tail}){'?' * (place >= least)}"
        return tail

    def _repeated(self, item: str | None, separator: str, plain: Plain, what: str) -> str | None:
        least, most = plain.get(f"min{what}", 0), plain.get(f"max{what}")
        if item is None or most == 0:
            return None if least else ""
        count = f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({separator} {item}){count}"
        return f"({item} {more}){'' if least else '?'}"

    def _within(self, opening: str, body: str | None, closing: str) -> str | None:
        if body is None:
            return None
        return f"{regex(opening + self._space)} {body} {regex(self._space + closing)}"

    def _multiple(self, plain: Plain) -> str:
        bounds = {
            "minimum": max(plain.get("minimum", -_LARGEST), -_LARGEST),
            "maximum": min(plain.get("maximum", _LARGEST), _LARGEST),
        }
        return self._rules.rule(f"%json {json.dumps(plain | bounds | _NO_SPACE)}")

    @property
    def _quotes(self) -> str:
        return "\"'" if self._notation == "python" else '"'

    def _string(self, plain: Plain) -> str | None:
        if self._notation == "gemma":
            text = self.raw_string(plain, re.escape(GEMMA_QUOTE))
            opening = self._rules.literal(GEMMA_QUOTE)
            return text and f"{opening} {self._rules.until(text, GEMMA_QUOTE)}"
        if "enum" in plain:
            return self._quoted(plain["enum"])
        if (count := _count(plain, "Length")) is None:
            return None
        character = _PYTHON_CHARACTER if self._notation == "python" else _JSON_CHARACTER
        patterns, texts = whole_patterns(plain, self._schema.ignore), []
        for quote in self._quotes:
            any_text = f"({character.replace('QUOTE', quote)}){count}"
            inner = [any_text, *(between_quotes(each, quote) for each in patterns)]
            texts.append(" & ".join(regex(f"{quote}({each}){quote}") for each in inner))
        return self._rules.terminal(f"({' | '.join(texts)}){without(self._stop)}")

    def _unescaped(self, text: str, quote: str) -> str:
        allowed = regex(rf"[^{quote}\\\x00-\x1f]*")
        return self._rules.terminal(f"{json.dumps(quote)} ({text} & {allowed}) {json.dumps(quote)}")

    def _quoted(self, texts: Sequence[str]) -> str:
        spelled = [json.dumps(text, ensure_ascii=False) for text in texts]
        if self._stop:
            spelled = [re.sub(self._stop, _first_escaped, each) for each in spelled]
        if self._notation == "python":
            inner = (each[1:-1].replace('\\"', '"').replace("'", "\\'") for each in spelled)
            spelled += [f"'{each}'" for each in inner]
        return self._rules.terminal(" | ".join(map(json.dumps, spelled)))


def _is_multiple(plain: Plain) -> bool:
    return "multipleOf" in plain and "enum" not in plain


def _first_escaped(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0][0]):04x}{found[0][1:]}"


def _count(plain: Plain, what: str) -> str | None:
    """How often something repeats. None if its bounds contradict each other."""
    least, most = plain.get(f"min{what}", 0), plain.get(f"max{what}")
    if most is None:
        return f"{{{least},}}" if least else "*"
    return f"{{{least},{most}}}" if least <= most else None
