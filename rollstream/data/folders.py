"""Picks the files of one split out of a folder."""

import os
import re
from pathlib import Path

from rollstream.data.limits import MAX_FOLDER_ENTRIES
from rollstream.data.splits import Split
from rollstream.schemas.errors import InputError

# A folder may hold the same rows in several formats, so only the first that it has is read.
# The last cannot be read, and trying says which formats would do.
_FORMATS = ("jsonl?|ndjson", "parquet", "csv", "tsv", "xlsx", "arrow|zst|xz|bz2")
# Beside other data, a `train_log.txt` is not the training split.
_IF_NO_OTHER = ("xlsm", "xls|ods", "txt")
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
# Excel keeps a file `~$name.xlsx` beside a workbook that is open.
_NOT_DATA = re.compile(r"\.|~\$|(readme|licen[cs]e|notes|requirements)\.txt$", re.IGNORECASE)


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
