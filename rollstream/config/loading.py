"""Loads a recipe from a YAML file or a dict, and applies overrides."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollstream.config.resolving import resolve_paths, resolve_references
from rollstream.config.syntax import Place, Setting, Settings, read_dict, read_file, read_override
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.keys import EVAL, KEYS, MIX, blocks_around, find_key, key_of
from rollstream.schemas.recipe.presets import preset_of

Overrides = Sequence[str] | Mapping[str, Any]
"""As on the command line, `["train.lr=1e-5"]`, or as a part of a recipe, `{"train.lr": 1e-5}`."""


def load_recipe(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Overrides = (),
    *,
    name: str | None = None,
) -> Recipe:
    """Loads a YAML file, or a dict with the same keys, whose paths start at the working folder.

    Where the recipe sets no `run.name`, it is `name`, or else the file's name, or else `run`.
    """
    if isinstance(source, Mapping):
        whole, folder = Place("recipe", in_file=False), Path.cwd()
        settings = read_dict(source, whole)
    else:
        path = Path(source)
        if os.path.isfile(inside := path / "recipe.yaml"):
            raise InputError(f"{path} is a folder: did you mean {inside}?")
        whole, folder, name = Place(str(path), in_file=True), path.parent, name or path.stem
        settings = read_file(path)
    for change in _read_overrides(overrides):
        settings = _replace(settings, *change)
    if "run.name" not in settings or settings["run.name"].value is None:
        settings["run.name"] = Setting(as_run_name(name or ""), whole)
    for key in ("agent.command", "environment.mcp"):
        if (command := settings.get(key)) and command.value is not None:
            settings.setdefault("agent.dir", Setting(".", command.place))
    return _validate(resolve_paths(resolve_references(settings), folder), whole)


def override_recipe(recipe: Recipe, overrides: Overrides) -> Recipe:
    """Applies overrides to a recipe that is already resolved, such as a run's."""
    logged = Place("the run's recipe", in_file=False)
    choices, recipe = recipe.choices, recipe.as_stated
    values = flatten(recipe) | {MIX: {}}
    for name, data_set in recipe.data.mix.items():
        values |= {f"{MIX}.{name}.{key}": value for key, value in data_set}
    if isinstance(sets := recipe.data.eval, dict):
        values |= {EVAL: {}} | {f"{EVAL}.{name}": source for name, source in sets.items()}
    settings = {name: Setting(_quoted(value), logged) for name, value in values.items()}
    changes = _read_overrides(overrides)
    for name, given in changes:
        if name == "algorithm":  # or the old one's defaults would overrule the new one's
            for key in _left_at_default(recipe, preset_of(given[name].value)):
                settings = _replace(settings, key, {})
    for change in changes:
        settings = _replace(settings, *change)
    settings = resolve_references(settings)
    new = {name: setting for name, setting in settings.items() if setting.place != logged}
    changed = _validate(settings | resolve_paths(new, Path.cwd()), logged)
    return changed.with_choices({key: value for key, value in choices.items() if key not in new})


def flatten(recipe: Recipe) -> dict[str, object]:
    """Every value by its dotted key. A block that is switched off is one None, a mix one dict."""

    def walk(block: dict[str, object], prefix: str) -> Iterator[tuple[str, object]]:
        for name, value in block.items():
            if isinstance(value, dict) and KEYS[prefix + name].kind == "block":
                yield from walk(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    return dict(walk(recipe.model_dump(mode="json"), ""))


def as_run_name(name: str) -> str:
    """The text, with only what the name of a Kafka topic may hold."""
    return re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("_-")[:100] or "run"


def _read_overrides(overrides: Overrides) -> list[tuple[str, Settings]]:
    """Each key that is overridden, and the settings that replace it."""
    if isinstance(overrides, str):
        return [read_override(overrides)]
    if not isinstance(overrides, Mapping):
        return list(map(read_override, overrides))
    settings = read_dict(overrides, Place("overrides", in_file=False))
    # A block with keys in it changes those keys, and leaves its others as they were.
    blocks = {block for name in settings for block in blocks_around(name)}
    return [(name, {name: setting}) for name, setting in settings.items() if name not in blocks]


def _left_at_default(recipe: Recipe, others: Iterable[str]) -> Iterator[str]:
    """Of its preset's keys and some others, those that the recipe gave no value of its own."""
    bare = {key: getattr(recipe, key) for key in ("algorithm", "run", "model")}
    if recipe.algorithm == "distill" and recipe.teacher:
        bare["teacher"] = {"path": recipe.teacher.path}
    own, defaults = flatten(recipe), flatten(Recipe.model_validate(bare))
    on = {block for name in defaults for block in blocks_around(name)}
    changed = {name for name, value in own.items() if name in on or value != defaults.get(name)}
    for key in {*preset_of(recipe.algorithm), *others}:
        if not any(key in (name, *blocks_around(name)) for name in changed):
            yield key


def _quoted(value: object) -> object:
    if isinstance(value, list):
        return list(map(_quoted, value))
    return value.replace("${", "$${") if isinstance(value, str) else value


def _validate(settings: Settings, whole_file: Place) -> Recipe:
    try:
        return Recipe.model_validate(_nest(settings))
    except ValidationError as error:
        raise _explain(error, settings, whole_file) from None


def _replace(settings: Settings, name: str, new: Settings) -> Settings:
    if find_key(name) is None:  # one entry of a mapping
        ((holder, given),) = new.items()
        old = settings[holder].value if holder in settings else None
        assert isinstance(given.value, dict)
        merged = (old if isinstance(old, dict) else {}) | given.value
        return settings | {holder: Setting(merged, given.place)}
    kept = {key: s for key, s in settings.items() if key != name and not key.startswith(name + ".")}
    return kept | new


def _nest(settings: Settings) -> dict[str, Any]:
    tree: dict[str, Any] = {"model": {}}
    # A block sorts before its keys, so a key switches a null block on again, and a named set takes
    # the place of data.eval's one source.
    for name, setting in sorted(settings.items()):
        *blocks, last = name.split(".")
        key, value, parent = key_of(name), setting.value, tree
        if value is None and name.startswith(EVAL + "."):
            continue  # a set that is left out
        for block in blocks:
            parent[block] = parent[block] if isinstance(parent.get(block), dict) else {}
            parent = parent[block]
        if value is None and name.startswith(MIX + "."):
            continue  # a set that is left out, or a key of it that follows `data`
        if key.kind in ("block", "sets"):
            parent[last] = None if value is None and key.nullable else {}
        elif name == EVAL and value == {}:
            parent[last] = None  # until one of its sets follows
        elif key.kind == "mapping":
            parent[last] = value or {}
        elif key.kind == "list" and not isinstance(value, list | tuple):
            parent[last] = [] if value is None else [value]
        else:
            parent[last] = value
    return tree


def _explain(invalid: ValidationError, settings: Settings, whole_file: Place) -> InputError:
    error = invalid.errors()[0]
    name = ".".join(part for part in error["loc"] if isinstance(part, str))
    name = EVAL if name.startswith(EVAL + ".") else name  # which of its two forms was tried
    rule = error["msg"].removeprefix("Value error, ")
    if name in ("", "store", "sglang", "vllm"):  # the override itself may hold a secret
        return whole_file.error(rule)
    if find_key(name) is None:  # one entry of a mapping
        name = next(filter(find_key, reversed(blocks_around(name))))
    if key_of(name).kind == "block":
        # A rule about several keys: blame the one that was set last.
        inside = [s.place for key, s in settings.items() if name in blocks_around(key)]
        return (inside or [whole_file])[-1].error(f"in {name}, {rule}")
    if name not in settings:
        return whole_file.error(f"{name} is required")
    setting = settings[name]
    if setting.value is None:
        return setting.place.error(f"{name} needs a value")
    rule = re.sub(r"^\w+ should", "must", rule).partition(", unable to ")[0]
    if error["type"] == "string_pattern_mismatch" and name == "kafka.host":
        return setting.place.error(f"{name} must be a host's name or IPv4 address, without a port")
    if error["type"] == "string_pattern_mismatch":
        secret = name == "gateway.admin_key"
        form = (
            "1 to 256 ASCII characters without spaces" if secret else "http(s)://host[:port][/path]"
        )
        return whole_file.error(f"{name} must be {form}")
    if error["type"] == "missing":
        rule = "must have more items"
    return setting.place.error(f"{name} {rule} (got {one_line(repr(setting.value), 100)})")
