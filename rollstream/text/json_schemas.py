"""Looks into a JSON Schema as far as calls need, which llguidance does not expose."""

import json
import math
from typing import Any
from urllib.parse import unquote

from rollstream.schemas.errors import InputError, one_line

Schema = dict[str, Any]
TYPES = ["null", "boolean", "number", "string", "array", "object"]
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_CONSTRAINTS = {
    *(*BOUNDS, "multipleOf", "minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties"),
}

_MAX_BRANCHES = 1000
_VALUE_BYTES = 16
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def unenforceable(cause: str) -> InputError:
    return InputError(f"the schema cannot be enforced: {one_line(cause)}")


def referred(reference: Any, root: Any) -> Any:
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        raise unenforceable(f"$ref {reference} is no pointer into the schema itself")
    try:
        for step in unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            root = root[int(name) if isinstance(root, list) else name]
    except (LookupError, TypeError, ValueError):
        raise unenforceable(f"$ref {reference} points to nothing") from None
    return root


def types(schema: Schema) -> list[str]:
    implied = "object" if "properties" in schema else "array" if "items" in schema else "any"
    named = schema.get("type") or implied
    listed = named if isinstance(named, list) else [named]
    return TYPES if "any" in listed else listed


def constraints(schema: Schema) -> Schema:
    """Its own keywords that limit a value of some type. Draft 3's `required: true` is none."""
    own = {key: value for key, value in schema.items() if key in _CONSTRAINTS and value is not None}
    if isinstance(own.get("required"), bool):
        del own["required"]
    return own


def branches(schema: Any, root: Any) -> list[Schema]:
    """The schema's alternatives, each of one type, with no reference or union at its top.

    One that has `allOf` is inexact, since two of its parts have the same keyword.
    """
    if not isinstance(schema, dict) or schema.get("not") in ({}, True):
        return [{"type": kind} for kind in TYPES if schema is True]
    own = constraints(schema)
    found = [own | {"type": kind} for kind in types(schema)]
    parts = [branches(each, root) for each in schema.get("allOf") or ()]
    if "$ref" in schema:
        parts.append(branches(referred(schema["$ref"], root), root))
    for union in filter(None, map(schema.get, ("anyOf", "oneOf"))):
        parts.append([branch for each in union for branch in branches(each, root)])
    if (values := [schema["const"]] if "const" in schema else schema.get("enum")) is not None:
        kinds = [_TYPE_NAMES.get(type(v), "null" if v is None else "object") for v in values]
        listed = list(zip(kinds, values, strict=True))
        parts.append(
            [{"type": t, "enum": [v for k, v in listed if k == t]} for t in dict.fromkeys(kinds)]
        )
    for part in parts:
        found = [both for b in part for a in found if (both := _both(a, b))]
        if len(found) > _MAX_BRANCHES:
            raise unenforceable(f"one value has over {_MAX_BRANCHES:,} alternatives")
    return found + [{"type": "null"}] * (schema.get("nullable") is True)


def member(branch: Schema, name: str) -> Any:
    """The schema of an object's property."""
    return branch.get("properties", {}).get(name, branch.get("additionalProperties", True))


def least_bytes(root: Any, per_member: int) -> float:
    """Room for the required parts, with short values. Infinite if they recur without end."""
    known: dict[str, float] = {}

    def of_any(schema: Any) -> float:
        if (key := json.dumps(schema)) not in known:
            known[key] = math.inf
            sizes = list(map(of_one, branches(schema, root)))
            known[key] = max(filter(math.isfinite, sizes), default=math.inf)
        return known[key]

    def of_one(branch: Schema) -> float:
        if "enum" in branch:
            return max(len(json.dumps(value)) for value in branch["enum"])
        if branch["type"] == "object":
            names = branch.get("required", ())
            return 4 + sum(per_member + len(n) + of_any(member(branch, n)) for n in names)
        if count := branch.get("minItems"):
            items = branch.get("items")
            return float(count * (2 + of_any(items if isinstance(items, dict) else True)))
        return float(branch.get("minLength", 0) + _VALUE_BYTES * (1 + 2 * ("format" in branch)))

    return of_any(root)


def _both(a: Schema, b: Schema) -> Schema | None:
    kinds = {a["type"], b["type"]}
    if len(kinds) > 1 and kinds != {"integer", "number"}:
        return None
    both = a | b | {"type": min(kinds)}
    if clashes := [key for key in a.keys() & b.keys() - {"type"} if a[key] != b[key]]:
        both["allOf"] = [a, b]
    if "properties" in clashes:
        both["properties"] = a["properties"] | b["properties"]
    return both
