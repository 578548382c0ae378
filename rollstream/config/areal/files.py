"""Reads an AReaL config, with the files that its `defaults` list builds on, as one tree."""

import os
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollstream.config.syntax import Document, read_text
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line

MAX_NODES = 50_000
MAX_DEPTH = 32
MAX_FILES = 16

Tree = dict[str, Any]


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
