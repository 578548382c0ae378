"""Writing a recipe's file, for `init` and `import-areal`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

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


def as_comments(lines: Iterable[str]) -> str:
    return "".join(f"# {line if line.isprintable() else ascii(line)}\n" for line in lines)


def as_yaml(blocks: Mapping[str, object]) -> str:
    """The blocks, with a blank line between them, and with no text taken for a reference."""
    texts = (
        yaml.safe_dump({name: block}, sort_keys=False, allow_unicode=True, width=10_000)
        for name, block in blocks.items()
    )
    return "\n".join(texts).replace("${", "$${")
