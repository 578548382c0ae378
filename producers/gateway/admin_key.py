"""The admin key, which is kept in a file of the run's folder and never on the log."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from rollstream.producers.gateway.keys import new_key
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe

ADMIN_KEY_FILE = "admin.key"
ADMIN_KEY_VARIABLE = "ROLLSTREAM_ADMIN_KEY"


def admin_key(recipe: Recipe) -> str:
    """The recipe's or the environment's, or else the one in the run's folder, made if need be."""
    path = recipe.run.folder / ADMIN_KEY_FILE
    if given := given_admin_key(recipe):
        return given
    if not path.exists():
        _store(path, new_key(), replace=False)
    if not (stored := path.read_text(errors="replace").strip()):
        raise InputError(f"{path} is empty: delete it to have a new admin key made")
    return stored


def store_admin_key(recipe: Recipe) -> Path:
    """For the roles that `up` starts, which read a recipe without it."""
    path = recipe.run.folder / ADMIN_KEY_FILE
    _store(path, admin_key(recipe), replace=True)
    return path


def given_admin_key(recipe: Recipe) -> str | None:
    in_recipe = recipe.gateway.admin_key if recipe.gateway else None
    return in_recipe or os.environ.get(ADMIN_KEY_VARIABLE, "").strip()


def _store(path: Path, key: str, *, replace: bool) -> None:
    """Whole or not at all, since roles start at the same time. The draft has mode 600."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".admin")
    with open(descriptor, "w") as file:
        file.write(key + "\n")
        file.flush()
        os.fsync(descriptor)
    if replace:
        os.replace(draft, path)
        return
    with suppress(FileExistsError):
        os.link(draft, path)
    os.unlink(draft)
