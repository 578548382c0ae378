"""The keys that a run's servers are called with."""

import os
import secrets
from functools import partial
from pathlib import Path

from rollstream.schemas.recipe import Recipe
from rollstream.store.disk import ensure_key, read_key, write_key


def api_key_variable(engine: str) -> str:
    return f"{engine.upper()}_API_KEY"


def admin_key_variable(engine: str) -> str:
    return f"{engine.upper()}_ADMIN_API_KEY"


def given_api_key(engine: str) -> str:
    return os.environ.get(api_key_variable(engine), "").strip()


def find_api_key(recipe: Recipe) -> str:
    """The key that a client of the run's servers sends. Empty if there is none."""
    return given_api_key(recipe.servers.engine) or read_key(api_key_file(recipe)) or ""


def store_api_key(recipe: Recipe) -> str:
    """Saves the key for a server that is about to start: the environment's, or a new one."""
    if given := given_api_key(recipe.servers.engine):
        write_key(api_key_file(recipe), given)
    return ensure_key(api_key_file(recipe), partial(secrets.token_hex, 32))


def api_key_file(recipe: Recipe) -> Path:
    return recipe.run.folder / f"{recipe.servers.engine}.key"
