"""Exporting a run's results: a version as a model's folder, or its rollouts as a table."""

import shutil
import tempfile
from pathlib import Path

from rollstream.runs.attach import RunRef
from rollstream.runs.versions import FoundVersion, find_version
from rollstream.schemas.errors import InputError


def export_model(
    ref: RunRef,
    target: Path,
    version: int | str | None,
    adapter: bool,
    dtype: str | None,
    trust_remote_code: bool,
) -> tuple[int, list[str]]:
    """Writes a version to a new folder. Returns its number, and what the user should know of it."""
    if target.suffix.lower() in (".jsonl", ".parquet") and not target.is_dir():
        raise InputError(
            f"a model is written to a folder: add --trajectories to write the rollouts to {target}"
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already: name a new or empty folder")
    # Imported before the version is chosen: a live run deletes it within a few steps.
    from rollstream.runs.export.model import write_model
    from rollstream.store.tensors import inherit_permissions, read_tensors

    found: FoundVersion = ref.wait(find_version(ref, version, with_base=not adapter))
    recipe = found.recipe
    if adapter and recipe.lora is None:
        raise InputError("--adapter is for a run with a lora block: this one trained all weights")
    if trust_remote_code:
        model = recipe.model.model_copy(update={"trust_remote_code": True})
        recipe = recipe.model_copy(update={"model": model})
    with found.fetched() as stored:
        tensors = read_tensors(stored.uri, stored.checksum)

    target.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.absolute().parent) as draft:
        notes = write_model(
            recipe,
            tensors,
            Path(draft),
            name=target.resolve().name,
            version=stored.version,
            evaluations=found.evaluations,
            adapter=adapter,
            dtype=dtype,
        )
        target.mkdir(exist_ok=True)
        for file in Path(draft).iterdir():
            inherit_permissions(Path(shutil.move(file, target)))
    return stored.version, notes
