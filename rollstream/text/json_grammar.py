"""Hands a JSON Schema to llguidance's `%json`, narrowed to what a reply's parser reads back."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from rollstream.text.json_schemas import (
    BOUNDS,
    TYPES,
    Schema,
    branches,
    constraints,
    referred,
    types,
    unenforceable,
)

MAX_LENGTH = 1_000_000
_MAX_COUNTS = {"Length": MAX_LENGTH, "Items": 10_000, "Properties": 10_000}
_LARGEST = 10**18  # llguidance's ranges have 64 bits
_SMALLEST = 1e-40  # and nest one group for each decimal
# Free whitespace lets a weak model pad its reply up to the length limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NOT_ENFORCED = {"not", "if", "contains", "uniqueItems", "dependencies"}
_NOT_ENFORCED |= {"dependentRequired", "dependentSchemas"}


class JsonGrammar:
    """A schema's grammar. Raises InputError for one that is malformed, or that no value fits."""

    def __init__(self, root: Any, on_ignored: Callable[[str], None]) -> None:
        self.root, self.ignore = root, on_ignored
        try:
            failed, messages = _checked(self.of(root, ()))
        except (TypeError, AttributeError) as error:
            raise unenforceable(f"a keyword's value is of the wrong type: {error}") from None
        if failed:
            raise unenforceable(re.sub(r"(?s)^.*?JSON schema: |\n +1 \| .*", "", messages[0]))
        for message in messages:
            counts = "a count of properties beside optional ones" * ("maxProperties" in message)
            on_ignored(counts or message.replace("Unknown format:", "format")[:80])

    def of(
        self, schema: Any, tags: Sequence[str], kinds: Sequence[str] = (), sort_keys: bool = False
    ) -> str:
        """A rule's body for a part of the document, of these types only. No string holds a tag."""
        narrowing = _Narrowing(self.root, tags, self.ignore)
        parts = [narrowing.of(schema)]
        if kinds and any(each["type"] not in kinds for each in branches(schema, self.root)):
            parts.append({"type": list(dict.fromkeys(kinds))})
        options = _LAYOUT | {"lenient": True, "json_allow_general_unicode_escapes": True}
        return "%json " + json.dumps(
            {"allOf": parts, "$defs": narrowing.defs, "x-guidance": options}, sort_keys=sort_keys
        )


class _Narrowing:
    """Closes objects, corrects ranges, keeps tags out of strings, and respells other dialects."""

    def __init__(self, root: Any, tags: Sequence[str], on_ignored: Callable[[str], None]) -> None:
        self._root, self._tags, self._ignore = root, tags, on_ignored
        self._names: dict[str, str] = {}
        self.defs: Schema = {}

    def of(self, schema: Any, is_part: bool = False) -> Any:
        """The narrowed schema. A part shares its value with others, and leaves them room."""
        if not isinstance(schema, dict):
            return self._defined("any", {"type": TYPES}) if schema is True else schema
        if schema.get("not") in ({}, True):
            return False
        new = self._own(schema)
        parts = [{"anyOf": schema[key]} for key in ("anyOf", "oneOf") if schema.get(key)]
        parts += schema.get("allOf") or []
        parts += [{"$ref": schema["$ref"]}] if "$ref" in schema else []
        is_whole = not is_part and len(parts) + bool(new.keys() - {"type"}) <= 1
        if parts:
            new["allOf"] = [self._part(each, not is_whole) for each in parts]
        if not (new or is_part):
            return self.of(True)
        if not (is_part or (parts and is_whole)):
            self._narrow(new, branches(schema, self._root) if parts else [schema])
        return {"anyOf": [new, {"type": "null"}]} if schema.get("nullable") is True else new

    def _part(self, schema: Any, is_part: bool) -> Any:
        if isinstance(schema, dict) and [*schema] == ["anyOf"]:
            return {"anyOf": [self.of(each, is_part) for each in schema["anyOf"]]}
        if isinstance(schema, dict) and [*schema] == ["$ref"]:
            target = referred(schema["$ref"], self._root)
            return self.of(target, True) if is_part else self._defined(schema["$ref"], target)
        return self.of(schema, is_part)

    def _defined(self, reference: str, target: Any) -> Schema:
        if reference not in self._names:
            self._names[reference] = name = f"d{len(self._names)}"
            self.defs[name] = self.of(target)
        return {"$ref": f"#/$defs/{self._names[reference]}"}

    def _own(self, schema: Schema) -> Schema:
        new = constraints(schema)
        if "type" in schema or types(schema) is not TYPES:
            new["type"] = types(schema)
        if (values := [schema["const"]] if "const" in schema else schema.get("enum")) is not None:
            spelled = ((each, json.dumps(each, ensure_ascii=False)) for each in values)
            new["enum"] = [each for each, text in spelled if not any(t in text for t in self._tags)]
        new.pop("propertyNames", None)
        for key in sorted(filter(schema.get, _NOT_ENFORCED)):
            self._ignore(key)
        limits_names = schema.get("propertyNames") not in (None, True, {"type": "string"})
        if limits_names and not _keys(schema, self._root):
            self._ignore("propertyNames")
        for key, value in list(new.items()):
            if key in ("properties", "patternProperties") and isinstance(value, dict):
                new[key] = {name: self.of(each) for name, each in value.items()}
            elif key in ("items", "prefixItems", "additionalItems", "additionalProperties"):
                new[key] = list(map(self.of, value)) if isinstance(value, list) else self.of(value)
            elif key == "pattern":
                new[key] = readable_pattern(value, self._ignore)
            elif key in BOUNDS and type(value) in (int, float):
                self._fit_bound(new, key)
            elif key[3:] in _MAX_COUNTS and type(value) in (int, float):
                new[key] = int(value)
                if value > _MAX_COUNTS[key[3:]]:
                    if key.startswith("min"):
                        raise unenforceable(f"{key} is over {_MAX_COUNTS[key[3:]]:,}")
                    del new[key]
        return new

    def _fit_bound(self, new: Schema, key: str) -> None:
        """Widens a bound that llguidance cannot take, so that it forbids no valid number."""
        value = new[key]
        excludes_zero = (value > 0) == key.endswith("inimum")
        if 0 < abs(value) < _SMALLEST:
            new[key] = 0 if excludes_zero else math.copysign(_SMALLEST, value)
        elif abs(value) < _LARGEST:
            return
        elif excludes_zero:
            new[key] = _LARGEST // (10 if value > 0 else -10)
        else:
            del new[key]
        if abs(value) < sys.float_info.max:  # zod's spelling of any number
            self._ignore(f"a bound of {_LARGEST:.0e} or more in size, or under {_SMALLEST},")

    def _narrow(self, new: Schema, sources: list[Schema]) -> None:
        if all(each.keys() & {"enum", "const"} for each in sources):
            return
        kinds = {kind for each in sources for kind in types(each)}
        given = {key for each in sources for key in each}
        safe = list(map(_without, self._tags))
        more: list[Schema] = [{"pattern": each} for each in safe if "string" in kinds]
        if "number" in kinds:
            more += _range_corrections(new, sources)
        if "array" in kinds and "items" not in given:
            new["items"] = self.of(True)
        if "object" in kinds:
            self._close(new, sources)
        if more:
            new["allOf"] = new.get("allOf", []) + more

    def _close(self, new: Schema, sources: list[Schema]) -> None:
        """Forbids other properties in an object that lists its own, unless it allows them."""
        keys = _keys(sources[0], self._root)
        extra = new.get("additionalProperties", self.of(True))
        listed = {name: True for each in sources for name in each.get("properties") or ()}
        listed |= dict.fromkeys(keys, extra)
        required = (each["required"] for each in sources if isinstance(each.get("required"), list))
        listed |= {name: extra for names in required for name in names if name not in listed}
        if listed:
            new["properties"] = listed | new.get("properties", {})
        given = {key for each in sources for key in each}
        if keys or any(each.get("properties") for each in sources) or "patternProperties" in given:
            extra = extra if "additionalProperties" in given and not keys else False
        new["additionalProperties"] = extra
        if self._tags and extra is not False and "patternProperties" not in given:
            ends = ("".join(tag[end] for tag in self._tags) for end in (0, -1))
            unlisted = f"^({'|'.join(_other_keys(list(listed), each) for each in ends)})$"
            new |= {"patternProperties": {unlisted: extra}, "additionalProperties": False}


def _range_corrections(own: Schema, sources: list[Schema]) -> list[Schema]:
    """Further schemas, with which llguidance allows exactly a range's numbers."""
    corrections: list[Schema] = []
    # It forbids a number that is the beginning of a bound, such as 9.9 up to 9.95.
    bounds = (each[key] for each in sources for key in BOUNDS if type(each.get(key)) is float)
    texts = [f"{Decimal(repr(each)):f}" for each in bounds if _SMALLEST <= abs(each) < 2**52]
    if starts := {float(t[:end]) for t in texts for end in range(t.index(".") + 2, len(t))}:
        corrections.append({"anyOf": [{"type": TYPES}, {"enum": sorted(starts)}]})
    # It lets an excluded whole number pass, if the range ends before the next.
    low, high = own.get("exclusiveMinimum"), own.get("maximum", own.get("exclusiveMaximum"))
    if low is not None and high is not None and low % 1 == 0 and high < low + 1:
        corrections.append({"minimum": math.nextafter(low, math.inf) if low else _SMALLEST})
    return corrections


def readable_pattern(pattern: str, on_ignored: Callable[[str], None]) -> str:
    """The pattern without what llguidance cannot read. Empty if that is all of it."""
    simple = re.sub(r"(?<!\\)\(\?<?[=!][^()]*\)", "", pattern)
    if simple and _checked(f"%json {json.dumps({'pattern': simple})}")[0]:
        on_ignored("a pattern that llguidance cannot read")
        return ""
    if simple != pattern:
        on_ignored("a pattern's lookaround")
    return simple


def _keys(schema: Schema, root: Any) -> list[str]:
    """The keys that `propertyNames` lists."""
    return [
        key for each in branches(schema.get("propertyNames"), root) for key in each.get("enum", ())
    ]


def _escaped(text: Iterable[str]) -> str:
    return "".join(rf"\x{{{ord(each):x}}}" for each in text)


def _other_keys(names: list[str], banned: str) -> str:
    """A pattern for any key but these, without the banned characters."""
    forms = []
    for start in sorted({"", *(name[: n + 1] for name in names for n in range(len(name)))}):
        taken = "".join(name[len(start) :][:1] for name in names if name.startswith(start))
        rest = f"[^{_escaped(banned + taken)}][^{_escaped(banned)}]*"
        forms.append(f"{_escaped(start)}({rest}){'?' * (start not in names)}")
    return "|".join(forms)


def _without(tag: str) -> str:
    """A pattern for text without the tag, up to where the tag's first character recurs."""
    first, *rest = map(_escaped, tag[0] + tag[1:].partition(tag[0])[0])
    after = ""
    for each in reversed(rest):
        after = f"([^{first}{each}][^{first}]*{after and f'|{each}{after}'})?"
    return f"^[^{first}]*({first}{after})*$"


@lru_cache(maxsize=256)
def _checked(body: str) -> tuple[bool, list[str]]:
    """Whether it fails to compile, and the error or the warnings."""
    return LLMatcher.validate_grammar_with_warnings(f"start: {body}")
