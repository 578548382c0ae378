"""`rollstream export`: a version as a folder that `from_pretrained` loads, or the rollouts."""

import logging
import shutil
import tempfile
from pathlib import Path

from rollstream.processes.interrupts import run_until_interrupted
from rollstream.runs.versions import find_version
from rollstream.schemas.errors import InputError
from rollstream.terminal import note, say


def command(
    run: str,
    bootstrap: str | None,
    target: Path,
    version: int | str | None,
    adapter: bool,
    trajectories: bool = False,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> None:
    if dtype and (adapter or trajectories):
        raise InputError("--dtype is for a whole model: --adapter and --trajectories take none")
    if not trajectories:
        _export_model(run, bootstrap, target, version, adapter, dtype, trust_remote_code)
    elif version is not None or adapter:
        raise InputError("--version and --adapter choose a model: --trajectories takes neither")
    else:
        from rollstream.runs.export.trajectories import export_trajectories

        export_trajectories(run, bootstrap, target)


def _export_model(
    run: str,
    bootstrap: str | None,
    target: Path,
    version: int | str | None,
    adapter: bool,
    dtype: str | None,
    trusted: bool,
) -> None:
    if target.suffix.lower() in (".jsonl", ".parquet") and not target.is_dir():
        raise InputError(
            f"a model is written to a folder: add --trajectories to write the rollouts to {target}"
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already: name a new or empty folder")
    logging.disable()
    # Imported first: on a run that is up, an old version is deleted within a few steps.
    from rollstream.runs.export.model import write_model
    from rollstream.store.tensors import inherit_permissions, read_tensors

    found = run_until_interrupted(find_version(run, bootstrap, version, with_base=not adapter))
    recipe = found.recipe
    if adapter and recipe.lora is None:
        raise InputError("--adapter is for a run with a lora block: this one trained all weights")
    if trusted:
        model = recipe.model.model_copy(update={"trust_remote_code": True})
        recipe = recipe.model_copy(update={"model": model})
    stored = found.fetch()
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
    say(f"wrote version {stored.version} to {target}")
    for each in notes:
        note(each)
