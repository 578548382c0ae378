"""Picks the training files out of a folder."""

import os
import re
from pathlib import Path

from rollstream.data.limits import MAX_FOLDER_ENTRIES
from rollstream.schemas.errors import InputError

_JSON = re.compile(r".*\.(jsonl?|ndjson)(\.gz)?", re.IGNORECASE)
_OTHER_DATA = re.compile(r".*\.(parquet|arrow|[ct]sv|xlsx|zst|xz|bz2)(\.gz)?", re.IGNORECASE)
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_TRAIN = {"train", "training", "trainset"}
_HELD_OUT = {"test", "tests", "testing", "testset", "val", "valid", "validation", "dev", "eval"}
_HELD_OUT |= {"evaluation", "holdout", "heldout"}


def training_files(folder: Path) -> list[str]:
    """The files named as the train split, or else all that are not named as another split."""
    names = [name for name in _list(folder) if not _words(name) & _HELD_OUT]
    data = [name for name in names if _JSON.fullmatch(name) or _OTHER_DATA.fullmatch(name)]
    split = [name for name in data if _words(name) & _TRAIN] or data
    if not split:
        raise InputError(
            f"{folder} holds no .jsonl or .json file to train on "
            "(files named as a test or validation split are left out)"
        )
    # With no JSON among them, reading the first says which formats would do.
    chosen = set(filter(_JSON.fullmatch, split)) or set(split)
    unpacked_too = {name + ".gz" for name in chosen}
    return sorted(chosen - unpacked_too)


def _list(folder: Path) -> list[str]:
    names: list[str] = []
    entries = 0
    for parent, folders, files in os.walk(folder):
        entries += len(folders) + len(files)
        if entries > MAX_FOLDER_ENTRIES:
            raise InputError(f"{folder} holds more than {MAX_FOLDER_ENTRIES:,} files")
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        inside = Path(parent).relative_to(folder)
        names += [str(inside / n) for n in files if not n.startswith(".") and n not in _METADATA]
    return names


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
