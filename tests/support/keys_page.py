"""The manual's page of every key, made from the recipe's models. `make docs` writes it."""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.base import PerHost, Section
from rollstream.schemas.recipe.keys import MIX

_OPENING = """\
<!-- `make docs` writes this page from the docstrings in schemas/recipe/. -->

# Recipe keys

Every key of [a recipe](recipe.md). Only `model.path` must be set. A block that is *off by default*
is switched on by `{}` or by any key inside it, and then needs its *required* keys. What is
*per host* may differ between a run's processes, and stays off the log.
"""
_TABLE_HEAD = "| Key | Default | Meaning |\n|---|---|---|"


def reference() -> str:
    fields = Recipe.model_fields
    parts = [_OPENING, " · ".join(f"[`{name}`](#{name})" for name in fields) + "\n"]
    for name, field in fields.items():
        parts.append(f"## {name}\n")
        if section := _section_in(field.annotation):
            rows = _rows(section, f"{name}.")
            parts.append(f"{_meaning(field)}\n")
        else:
            rows = iter([_row(name, field)])
        parts.append("\n".join([_TABLE_HEAD, *rows]) + "\n")
    return "\n".join(parts)


def _rows(section: type[Section], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        key = prefix + name
        yield _row(key, field)
        if inner := _section_in(field.annotation):
            yield from _rows(inner, f"{key}.NAME." if key == MIX else f"{key}.")


def _row(key: str, field: FieldInfo) -> str:
    return f"| `{key}` | {_default(key, field)} | {_meaning(field)} |"


def _default(key: str, field: FieldInfo) -> str:
    if key == "run.name":
        return "the file's name"
    if field.is_required():
        return "required"
    if _is_block(field):
        return ""
    if field.default is None:
        return "unset"
    if field.default in ("", [], {}):
        return "empty"
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


def _meaning(field: FieldInfo) -> str:
    sentences = (field.description or "").split()
    if len(choices := _choices(field.annotation)) > 1:
        sentences.append(f"One of {', '.join(f'`{choice}`' for choice in choices)}.")
    if _is_block(field) and field.default is None:
        sentences.append("Off by default.")
    elif _is_block(field) and type(None) in get_args(field.annotation):
        sentences.append("`null` switches it off.")
    if PerHost in field.metadata:
        sentences.append("Per host.")
    return " ".join(sentences)


def _is_block(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is not dict and _section_in(field.annotation) is not None


def _section_in(annotation: object) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if annotation is type(None):
        return ["null"]
    return [choice for each in get_args(annotation) for choice in _choices(each)]


if __name__ == "__main__":
    print(reference(), end="")
