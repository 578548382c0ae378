"""Writing a recipe's file, for `init`, `import-areal` and a model's card."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml


@dataclass(frozen=True)
class WrittenRecipe:
    """A recipe's new file. It stands wherever the file's path does."""

    path: Path
    run_name: str
    algorithm: str
    files: list[str]
    """The names of all that was written in its folder."""
    report: list[str]
    """Lines that say what was chosen, and what is left to do."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Puts dotted keys into their blocks. A block that is switched on may be an empty dict."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *blocks, last = key.split(".")
        parent = tree
        for block in blocks:
            parent = parent.setdefault(block, {})
        parent.setdefault(last, {} if value == {} else value)
    return tree


def as_comments(lines: Iterable[str]) -> str:
    return "".join(f"# {line if line.isprintable() else ascii(line)}\n" for line in lines)


def as_yaml(blocks: Mapping[str, object]) -> str:
    """The blocks, with a blank line between them, and with no text taken for a reference."""
    texts = (
        yaml.safe_dump({name: block}, sort_keys=False, allow_unicode=True, width=10_000)
        for name, block in blocks.items()
    )
    return "\n".join(texts).replace("${", "$${")
