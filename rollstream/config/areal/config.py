"""An AReaL config's values: with references resolved, defaults applied and types checked.

OmegaConf evaluates each `${...}`, but the keys are looked up here. Its own look-up has no limit on
what references expand to, and calls any resolver that the process has registered.
"""

import math
import os
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf, grammar_parser
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor
from omegaconf.resolvers import oc
from pydantic import TypeAdapter, ValidationError

from rollstream.config.areal.defaults import DEFAULTS, NULLABLE
from rollstream.config.syntax import MAX_RECIPE_BYTES, Document, read_text
from rollstream.schemas.errors import InputError, one_line

KeyPath = tuple[str, ...]

_ABSENT = object()
_ONE_REFERENCE = re.compile(r"\$\{[^{}]*\}")
_parse = lru_cache(1024)(grammar_parser.parse)  # it takes a millisecond, and references repeat
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text on one line",
    list: "a list of names",
}
MAX_NODES = 50_000
MAX_DEPTH = 32
MAX_FILES = 16

Tree = dict[str, Any]


class _Unresolved(InputError):
    """A reference leads nowhere, which matters only if the recipe needs that value."""


class ArealConfig:
    """Gives values by dotted key, and remembers which, so that the others can be reported."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._tree = _with_defaults(path, [])
        self._resolved: dict[KeyPath, object] = {}
        self._trail: list[KeyPath] = []
        self._room = 4 * MAX_RECIPE_BYTES
        self.taken: set[KeyPath] = set()
        self.keys = list(islice(self._leaves(()), MAX_NODES + 1))
        if len(self.keys) > MAX_NODES:
            raise self.error(f"with its references, it has over {MAX_NODES:,} values")

    def __getitem__(self, name: str) -> Any:
        key = tuple(name.split("."))
        self.taken.update(key[:length] for length in range(1, len(key) + 1))
        return self.peek(name)

    def peek(self, name: str) -> Any:
        """The value, without counting it as carried over."""
        default, value = DEFAULTS[name], self._find(tuple(name.split(".")))
        kind = default if isinstance(default, type) else type(default)
        if value == "???" and not isinstance(default, type) and default != "":
            raise self.error(f"{name} is ???, which AReaL has you set on its command line: set it")
        if value is _ABSENT or value == "???":
            return None if isinstance(default, type) else default
        if value is None and name in NULLABLE:
            return None
        if kind is list and isinstance(value, list):
            value = [self._expand(tuple(name.split(".")), item) for item in value]
        with suppress(ValidationError):
            typed: Any = TypeAdapter(list[str] if kind is list else kind).validate_python(value)
            texts = typed if kind is list else [str(typed)]
            if not any(map(_CONTROL.search, texts)) and (
                kind is not float or not math.isnan(typed)
            ):
                return typed
        given = "null" if value is None else one_line(reprlib.repr(value), 60)
        raise self.error(f"{name} must be {_KINDS[kind]}, not {given}")

    def has(self, block: str) -> bool:
        """Whether a block is there and is not null."""
        key = tuple(block.split("."))
        value = self._find(key)
        if not (isinstance(value, dict) or value is None or value is _ABSENT):
            raise self.error(f"{block} must be a block of settings, not {one_line(value, 60)}")
        self.taken.add(key)
        return isinstance(value, dict)

    def raw(self, key: KeyPath) -> object:
        """The value as it is written, or as text if its references lead nowhere."""
        try:
            value = self._find(key)
        except _Unresolved:
            return "???"
        return None if value is _ABSENT else value

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}: {problem}")

    def _leaves(self, key: KeyPath) -> Iterator[KeyPath]:
        """Every key with a value. It resolves each, and so finds circles among unused ones too."""
        if len(key) > MAX_DEPTH:
            raise self.error(f"references go in a circle: {key[0]} holds itself")
        value = self.raw(key)
        if isinstance(value, dict) and value:
            for name in value:
                yield from self._leaves((*key, name))
        elif key:
            yield key

    def _find(self, key: KeyPath) -> object:
        if not key:
            return self._tree
        if key in self._resolved:
            return self._resolved[key]
        block = self._find(key[:-1])
        if isinstance(block, list) and re.fullmatch(r"[0-9]{1,6}", key[-1]):
            block = {key[-1]: block[int(key[-1])]} if int(key[-1]) < len(block) else {}
        if block is None or block is _ABSENT:
            return _ABSENT
        if not isinstance(block, dict):
            raise _Unresolved(f"{self.path}: {'.'.join(key[:-1])} must be a block of settings")
        if key in self._trail:
            circle = " -> ".join(map(".".join, [*self._trail[self._trail.index(key) :], key]))
            raise self.error(f"references go in a circle: {circle}")
        if len(self._trail) > MAX_DEPTH:
            raise self.error(f"{'.'.join(key)} ends a chain of over {MAX_DEPTH} references")
        self._trail.append(key)
        try:
            value = self._resolved[key] = self._expand(key, block.get(key[-1], _ABSENT))
        finally:
            self._trail.pop()
        return value

    def _expand(self, key: KeyPath, value: object) -> object:
        if not (isinstance(value, str) and "${" in self._spend(key, value)):
            return value

        def look_up(reference: Any, memo: object) -> Any:
            target = self._target(key, reference.raw, reference.relative_dots, reference.parts)
            if isinstance(target, dict | list) and not _ONE_REFERENCE.fullmatch(value):
                raise self._unresolved(key, reference.raw, "is not a single value")
            return self._spend(key, target) if isinstance(target, str) else target

        def call(name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> str | None:
            reference = f"{name}:{','.join(args_str)}"
            if name != "oc.env":
                raise self._unresolved(key, reference, "needs a resolver other than oc.env")
            try:
                return (found := oc.env(*args)) and self._spend(key, found)
            except (KeyError, TypeError):
                raise self._unresolved(key, reference, "is not set in the environment") from None

        try:
            return GrammarVisitor(look_up, call, memo=None).visit(_parse(value))
        except OmegaConfBaseException as error:
            raise _Unresolved(f"{self.path}: {'.'.join(key)}: {one_line(error)}") from None

    def _target(self, key: KeyPath, reference: str, dots: int, parts: KeyPath) -> object:
        target = (*key[:-dots], *parts) if dots else parts
        value = self._find(target) if len(target) <= MAX_DEPTH else _ABSENT
        if value is _ABSENT:
            value = DEFAULTS.get(".".join(target), _ABSENT)
        if value is _ABSENT:
            raise self._unresolved(key, reference, "is not set")
        return None if isinstance(value, type) else value

    def _spend(self, key: KeyPath, text: str) -> str:
        """Counts all text that is handled, since references and aliases can multiply it."""
        self._room -= len(text)
        if self._room < 0:
            raise self.error(f"{'.'.join(key)} expands to megabytes of text")
        return text

    def _unresolved(self, key: KeyPath, reference: str, why: str) -> _Unresolved:
        name = ".".join(key)
        return _Unresolved(f"{self.path}: {name} uses ${{{one_line(reference, 80)}}}, which {why}")


def _with_defaults(path: Path, opened: list[Path]) -> Tree:
    """The config, with the files that its `defaults` list builds on, as one tree."""
    opened.append(path)
    if len(opened) > MAX_FILES:
        raise InputError(
            f"{opened[0]}: its defaults go in a circle, or name over {MAX_FILES} files"
        )
    own = _read(path)
    entries = own.pop("defaults", None) or []
    if not isinstance(entries, list) or not all(isinstance(each, str) for each in entries):
        raise InputError(f"{path}: defaults must list files, since config groups are not read")
    tree: Tree = {}
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        name, _, package = entry.partition("@")
        if package not in ("", "_global_", "_here_") or not entry.isprintable():
            raise InputError(f"{path}: defaults has {one_line(entry)}, but only @_global_ is read")
        base = path.parent / f"{name.removesuffix('.yaml')}.yaml"
        if entry != "_self_" and not os.path.exists(base):
            raise InputError(f"{path}: its defaults name {one_line(str(base))}, which is missing")
        tree = _merged(tree, own if entry == "_self_" else _with_defaults(base, opened))
    return tree


def _merged(base: Tree, over: Tree) -> Tree:
    # OmegaConf.merge would resolve the references that it meets, with no limit.
    both = (k for k in over if isinstance(over[k], dict) and isinstance(base.get(k), dict))
    return base | over | {key: _merged(base[key], over[key]) for key in both}


def _read(path: Path) -> Tree:
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    text = read_text(path, "config").replace("\xa0", " ")
    document = Document(str(path), in_file=True, noun="config", max_depth=MAX_DEPTH)
    if not isinstance(root := document.compose(text), yaml.MappingNode):
        what = "is not one YAML mapping" if root else "is empty"
        raise InputError(f"{path} {what}: an AReaL config has blocks such as actor")
    try:
        loaded = OmegaConf.create(text, max_yaml_expanded_nodes=MAX_NODES)
        tree: Tree = _as_text(OmegaConf.to_container(loaded, resolve=False))
    except yaml.MarkedYAMLError as error:
        place = document.at(error.problem_mark.line if error.problem_mark else 0)
        # The rest is advice on lifting the limit, which is ours.
        raise place.error(one_line(str(error.problem).partition(". See ")[0])) from None
    except (OmegaConfBaseException, ValueError, RecursionError) as error:
        raise InputError(f"{path}: {one_line(error)}") from None
    # A name stays as it is written, where YAML would make 7 of 007.
    names = (pair for pair in root.value if pair[0].value in ("experiment_name", "trial_name"))
    return tree | {key.value: node.value for key, node in names if isinstance(tree[key.value], str)}


def _as_text(value: object) -> Any:
    """Makes every value text, so that the key decides its type: `true` is no number."""
    if isinstance(value, dict):
        return {str(key): _as_text(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_text, value))
    return str(value).lower() if isinstance(value, bool) else None if value is None else str(value)
