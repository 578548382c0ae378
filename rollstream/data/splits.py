"""Picks a split by its name: among a folder's files, a workbook's sheets, or the hub's splits."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from rollstream.data.limits import MAX_FOLDER_ENTRIES
from rollstream.schemas.errors import InputError

_TRAIN = {"train", "training", "trainset"}
_VALIDATION = {"val", "valid", "validation", "dev", "eval", "evaluation", "holdout", "heldout"}
_TEST = {"test", "tests", "testing", "testset"}
# A folder may hold the same rows in several formats, so only the first that it has is read.
# The last cannot be read, and trying says which formats would do.
_FORMATS = ("jsonl?|ndjson", "parquet", "csv", "tsv", "xlsx", "arrow|zst|xz|bz2")
# Beside other data, a `train_log.txt` is not the training split.
_IF_NO_OTHER = ("xlsm", "xls|ods", "txt")
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
# Excel keeps a file `~$name.xlsx` beside a workbook that is open.
_NOT_DATA = re.compile(r"\.|~\$|(readme|licen[cs]e|notes|requirements)\.txt$", re.IGNORECASE)
SAVED_ROWS = ".from-python.jsonl"
"""How the name ends of a file with rows that a recipe in Python has given."""


@dataclass(frozen=True)
class Split:
    name: str | None
    """As the recipe gives it."""
    held_out: bool

    @property
    def key(self) -> str:
        return "data.eval_split" if self.held_out else "data.split"

    def among(self, names: list[str]) -> list[str]:
        if self.name:
            return [name for name in names if _words(self.name) <= _words(name)]
        # Validation comes first, since a run picks its best version by these rows.
        if self.held_out and (found := _named(names, _VALIDATION) or _named(names, _TEST)):
            return found
        others = [name for name in names if not _words(name) & (_VALIDATION | _TEST)]
        return _named(others, _TRAIN) or others


def _named(names: list[str], words: set[str]) -> list[str]:
    return [name for name in names if _words(name) & words]


def _words(name: str) -> set[str]:
    found = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_A-Za-z]+", name)
    return {word.lower() for word in found}


def files_of(folder: Path, split: Split) -> list[str]:
    names = _list(folder)
    fitting = split.among(_ending(names, *_FORMATS) or _ending(names, *_IF_NO_OTHER))
    for each in (*_FORMATS, *_IF_NO_OTHER):
        if chosen := set(_ending(fitting, each)):
            unpacked_too = {name + ".gz" for name in chosen}
            return sorted(chosen - unpacked_too)
    problem = f"{folder} holds no JSON, Parquet, CSV, TSV, .xlsx or .txt file"
    if split.name:
        raise InputError(f"{problem} with {split.name!r} ({split.key}) in its path")
    if split.held_out:
        raise InputError(f"{problem} to evaluate on")
    raise InputError(
        f"{problem} to train on (files named as a test or validation split are left out)"
    )


def _ending(names: list[str], *endings: str) -> list[str]:
    pattern = re.compile(rf".*\.({'|'.join(endings)})(\.gz)?", re.IGNORECASE)
    return list(filter(pattern.fullmatch, names))


def _list(folder: Path) -> list[str]:
    names: list[str] = []
    entries = 0
    for parent, folders, files in os.walk(folder):
        entries += len(folders) + len(files)
        if entries > MAX_FOLDER_ENTRIES:
            raise InputError(f"{folder} holds more than {MAX_FOLDER_ENTRIES:,} files")
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        inside = Path(parent).relative_to(folder)
        names += [str(inside / n) for n in files if not _NOT_DATA.match(n) and n not in _METADATA]
    return names


def base_folder(path: Path) -> Path:
    """Where the relative paths in the rows at `path` start."""
    if path.name.endswith(SAVED_ROWS):
        return Path.cwd()
    return path if os.path.isdir(path) else path.parent
