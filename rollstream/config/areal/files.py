"""Reads an AReaL config, with the files that its `defaults` list builds on, as one tree."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from rollstream.config.syntax import read_text
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line

MAX_NODES = 50_000
MAX_DEPTH = 32
MAX_FILES = 16

Tree = dict[str, Any]

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "timestamp", "value")}


def read_config(path: Path) -> Tree:
    return _with_defaults(path, [])


def _with_defaults(path: Path, opened: list[Path]) -> Tree:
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
    both = (k for k in over if isinstance(over[k], dict) and isinstance(base.get(k), dict))
    return base | over | {key: _merged(base[key], over[key]) for key in both}


def _read(path: Path) -> Tree:
    text = _text(path)
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):  # composing recurses, in C; parsing does not
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise InputError(f"{path}: nested over {MAX_DEPTH} levels deep")
        nodes = [node for node in yaml.compose_all(text, _Loader) if node.tag != _TAG + "null"]
    except yaml.MarkedYAMLError as error:
        index = error.problem_mark.line if error.problem_mark else 0
        line = "".join(text.splitlines()[index : index + 1])
        problem = f"not valid YAML: {error.problem}"
        if re.match(r" *\t", line):
            problem = "indent with spaces, not tabs"
        elif line.startswith("```"):
            problem = "remove the Markdown fence (```) around the config"
        raise InputError(f"{path}:{index + 1}: {problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{path}: not valid YAML: it holds control characters") from None
    if len(nodes) != 1 or not isinstance(nodes[0], yaml.MappingNode):
        what = "is not one YAML mapping" if nodes else "is empty"
        raise InputError(f"{path} {what}: an AReaL config has blocks such as actor")
    tree: Tree = _Builder(path).value(nodes[0], 0)
    return tree


def _text(path: Path) -> str:
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    return read_text(path, "config").replace("\xa0", " ")


class _Builder:
    """Values stay text, so that the key decides the type: `1e-8` is a rate, and `007` a name."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._room = MAX_NODES

    def value(self, node: yaml.Node, depth: int) -> Any:
        self._room -= 1
        if self._room < 0 or depth > MAX_DEPTH:
            problem = f"with its aliases, it has over {MAX_NODES:,} values or {MAX_DEPTH} levels"
            raise InputError(f"{self._path}: {problem}")
        if isinstance(node, yaml.MappingNode):
            return self._block(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        if node.tag != _TAG + "null" and node.tag not in _PLAIN_TAGS:
            raise self._error(node, f"the tag {one_line(node.tag, 60)} is not read")
        return None if node.tag == _TAG + "null" else node.value

    def _block(self, node: yaml.MappingNode, depth: int) -> Tree:
        inherited: Tree = {}
        own: Tree = {}
        for key, value_node in node.value:
            if not isinstance(key, yaml.ScalarNode) or len(key.value) > 200:
                raise self._error(key, "a key must be a plain word")
            if key.value in own:
                raise self._error(key, f"{one_line(key.value)} is set twice")
            value = self.value(value_node, depth + 1)
            if key.value != "<<":
                own[key.value] = value
                continue
            for block in value if isinstance(value, list) else [value]:
                if not isinstance(block, dict):
                    raise self._error(key, "<< merges only blocks")
                inherited = block | inherited
        return inherited | own

    def _error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self._path}:{node.start_mark.line + 1}: {problem}")
