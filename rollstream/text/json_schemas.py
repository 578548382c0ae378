"""Reads a JSON Schema as a list of plain alternatives, each of one type."""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import unquote

from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line

Plain = dict[str, Any]
"""One `type`, with no references or unions at its top. A string's `pattern` is a list."""

MAX_ALTERNATIVES = 200_000

_NUMBER = (int, float)
_SCHEMA = (dict, bool)
_BOUNDS = dict.fromkeys(
    ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), _NUMBER
)
_KEYWORDS: dict[str, dict[str, Any]] = {
    "null": {},
    "boolean": {},
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "string": {"minLength": int, "maxLength": int, "pattern": str, "format": str},
    "array": {"items": _SCHEMA, "prefixItems": list, "minItems": int, "maxItems": int},
    "object": {
        "properties": dict,
        "required": list,
        "additionalProperties": _SCHEMA,
        "patternProperties": dict,
        "propertyNames": _SCHEMA,
        "minProperties": int,
        "maxProperties": int,
    },
}
_ANY = [kind for kind in _KEYWORDS if kind != "integer"]
_NOT_ENFORCED = {"not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"}
_VALUE_BYTES = 16
_LARGEST_COUNT = 1_000_000


def unenforceable(cause: str) -> InputError:
    return InputError(f"the schema cannot be enforced: {one_line(cause)}")


class JsonSchema:
    """A document, against which its parts' references are resolved."""

    def __init__(self, root: Any, on_ignored: Callable[[str], None] = lambda _: None) -> None:
        self.root, self.ignore = root, on_ignored
        self._known: dict[str, list[Plain]] = {}
        self._open: set[str] = set()
        self._count = 0

    def alternatives(self, schema: Any) -> list[Plain]:
        """Empty if no value fits. Raises InputError for a malformed schema."""
        if not isinstance(schema, _SCHEMA):
            raise unenforceable(f"{json.dumps(schema)} stands where a schema belongs")
        if isinstance(schema, bool):
            return [{"type": kind} for kind in _ANY if schema]
        if schema.get("not") in ({}, True):
            return []
        for keyword in schema.keys() & {*_NOT_ENFORCED, "uniqueItems"}:
            if schema[keyword]:
                self.ignore(keyword)
        found = _own_alternatives(_modern(schema))
        parts = [self._referred(schema["$ref"])] if "$ref" in schema else []
        parts += map(self.alternatives, _listed(schema, "allOf"))
        for union in (key for key in ("anyOf", "oneOf") if key in schema):
            parts.append([a for each in _listed(schema, union) for a in self.alternatives(each)])
        for part in parts:
            self._count += len(found) * len(part)
            if self._count > MAX_ALTERNATIVES:
                raise unenforceable(f"it has over {MAX_ALTERNATIVES:,} alternatives")
            found = [both for b in part for a in found if (both := self._both(a, b))]
        return found + [{"type": "null"}] * (schema.get("nullable") is True)

    def least_bytes(self, per_member: int) -> float:
        """Room for the required parts, with short values. Infinite if they recur without end."""
        known: dict[str, float] = {}

        def of_any(schema: Any) -> float:
            if (key := json.dumps(schema)) not in known:
                known[key] = math.inf
                sizes = list(map(of_one, self.alternatives(schema)))
                known[key] = max(filter(math.isfinite, sizes), default=math.inf)
            return known[key]

        def of_one(plain: Plain) -> float:
            if "enum" in plain:
                return max(len(json.dumps(value)) for value in plain["enum"])
            if plain["type"] == "object":
                names = plain.get("required", ())
                return 4 + sum(per_member + len(n) + of_any(member(plain, n)) for n in names)
            if count := plain.get("minItems"):
                items = plain.get("prefixItems", [])[:count]
                more = count - len(items)
                rest = more * of_any(plain.get("items", True)) if more else 0
                return float(2 * count + sum(map(of_any, items)) + rest)
            return float(plain.get("minLength", 0) + _VALUE_BYTES * (1 + 2 * ("format" in plain)))

        return of_any(self.root)

    def _referred(self, reference: Any) -> list[Plain]:
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            raise unenforceable(f"$ref {reference} is no pointer into the schema itself")
        if reference not in self._known:
            if reference in self._open:
                raise unenforceable(f"$ref {reference} stands for itself")
            target = self.root
            try:
                for step in unquote(reference).split("/")[1:]:
                    name = step.replace("~1", "/").replace("~0", "~")
                    target = target[int(name) if isinstance(target, list) else name]
            except (LookupError, TypeError, ValueError):
                raise unenforceable(f"$ref {reference} points to nothing") from None
            self._open.add(reference)
            self._known[reference] = self.alternatives(target)
        return self._known[reference]

    def _both(self, a: Plain, b: Plain) -> Plain | None:
        kinds = {a["type"], b["type"]}
        if len(kinds) > 1 and kinds != {"integer", "number"}:
            return None
        both = a | b | {"type": min(kinds)}
        for key in a.keys() & b.keys() - {"type", "properties"}:
            if key == "enum":
                both[key] = [value for value in a[key] if value in b[key]]
            elif key in ("required", "pattern"):
                both[key] = list(dict.fromkeys(a[key] + b[key]))
            elif key in ("items", "additionalProperties", "propertyNames"):
                both[key] = _all_of(a[key], b[key])
            elif key.lower().removeprefix("exclusive")[:3] in ("min", "max"):
                both[key] = (max if "min" in key.lower() else min)(a[key], b[key])
            elif a[key] != b[key]:
                self.ignore(f"a second {key}")
        if names := [*a.get("properties", ()), *b.get("properties", ())]:
            both["properties"] = {name: _all_of(member(a, name), member(b, name)) for name in names}
        return None if both.get("enum") == [] else both


def member(plain: Plain, name: str) -> Any:
    """The schema of an object's property."""
    return plain.get("properties", {}).get(name, plain.get("additionalProperties", True))


def _all_of(a: Any, b: Any) -> Any:
    return b if a is True or a == b else a if b is True else {"allOf": [a, b]}


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    if not isinstance(listed := schema.get(keyword, []), list):
        raise unenforceable(f"{keyword} must be a list")
    return listed


def _modern(schema: dict[str, Any]) -> dict[str, Any]:
    """With what older drafts spell otherwise."""
    new = {key: value for key, value in schema.items() if value is not None or key == "const"}
    if isinstance(new.get("items"), list):
        new |= {"prefixItems": new["items"], "items": new.get("additionalItems", True)}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(new.get(exclusive), bool) and new.pop(exclusive) and bound in new:
            new[exclusive] = new.pop(bound)
    if isinstance(new.get("required"), bool):
        del new["required"]
    return new


def _own_alternatives(schema: dict[str, Any]) -> list[Plain]:
    """By the keywords that stand in the schema itself."""
    implied = "object" if "properties" in schema else "array" if "items" in schema else "any"
    named = schema.get("type", implied)
    kinds = named if isinstance(named, list) else [named]
    for kind in kinds:
        if kind not in (*_KEYWORDS, "any"):
            raise unenforceable(f"there is no type {json.dumps(kind)}")
    kinds = _ANY if "any" in kinds else kinds
    if "const" in schema or "enum" in schema:
        return _constants(
            [schema["const"]] if "const" in schema else _listed(schema, "enum"), kinds
        )
    return [_of_kind(schema, kind) for kind in kinds]


def _of_kind(schema: dict[str, Any], kind: str) -> Plain:
    plain: Plain = {"type": kind}
    for key, expected in _KEYWORDS[kind].items():
        if key in schema:
            value = schema[key]
            if expected is int and isinstance(value, float) and value.is_integer():
                value = int(value)
            if (
                not isinstance(value, expected)
                or (expected is not _SCHEMA and isinstance(value, bool))
                or (expected is int and value < 0)
                or (key == "multipleOf" and not 0 < value < 2**32)
                or (key == "required" and not all(isinstance(name, str) for name in value))
            ):
                raise unenforceable(f"{key} cannot be {json.dumps(value)}")
            if expected is int and value > _LARGEST_COUNT:
                if key.startswith("min"):
                    raise unenforceable(f"{key} is over {_LARGEST_COUNT:,}")
                continue  # no reply is so long
            plain[key] = [value] if key == "pattern" else value
    return plain


def _constants(values: Iterable[Any], kinds: list[str]) -> list[Plain]:
    found: list[Plain] = []
    scalars: dict[str, list[Any]] = {}
    for value in values:
        if isinstance(value, dict):
            properties = {name: {"const": each} for name, each in value.items()}
            closed = {"required": [*value], "additionalProperties": False}
            found.append({"type": "object", "properties": properties} | closed)
        elif isinstance(value, list):
            items = [{"const": each} for each in value]
            exact = {"items": False, "minItems": len(items)}
            found.append({"type": "array", "prefixItems": items} | exact)
        else:
            names = {bool: "boolean", int: "integer", float: "number", str: "string"}
            scalars.setdefault(names.get(type(value), "null"), []).append(value)
    found += [{"type": kind, "enum": listed} for kind, listed in scalars.items()]
    allowed = kinds + ["integer"] * ("number" in kinds)
    return [plain for plain in found if plain["type"] in allowed]
