"""The admin key, which is kept in a file of the run's folder and never on the log."""

import os
from pathlib import Path

from rollstream.producers.gateway.keys import new_key
from rollstream.schemas.recipe import Recipe
from rollstream.store.private import ensure_key, write_key

ADMIN_KEY_FILE = "admin.key"
ADMIN_KEY_VARIABLE = "ROLLSTREAM_ADMIN_KEY"


def admin_key(recipe: Recipe) -> str:
    """The recipe's or the environment's, or else the one in the run's folder, made if need be."""
    return given_admin_key(recipe) or ensure_key(recipe.run.folder / ADMIN_KEY_FILE, new_key)


def store_admin_key(recipe: Recipe) -> Path:
    """For the roles that `up` starts, which read a recipe without it."""
    write_key(path := recipe.run.folder / ADMIN_KEY_FILE, admin_key(recipe))
    return path


def given_admin_key(recipe: Recipe) -> str | None:
    in_recipe = recipe.gateway.admin_key if recipe.gateway else None
    return in_recipe or os.environ.get(ADMIN_KEY_VARIABLE, "").strip()
