"""The API key of the servers that a run starts, which is kept in a file of the run's folder."""

import os
import secrets
from functools import partial
from pathlib import Path

from rollstream.schemas.recipe import Recipe
from rollstream.store.private import ensure_key, read_key, write_key

API_KEY_VARIABLE = "SGLANG_API_KEY"
API_KEY_FILE = "sglang.key"


def given_api_key() -> str:
    return os.environ.get(API_KEY_VARIABLE, "").strip()


def find_api_key(recipe: Recipe) -> str:
    """What a client of the run's servers sends. Empty if there is none."""
    return given_api_key() or read_key(api_key_file(recipe)) or ""


def store_api_key(recipe: Recipe) -> str:
    """For a server that is about to start: the environment's, or else the folder's own."""
    if given := given_api_key():
        write_key(api_key_file(recipe), given)
    return ensure_key(api_key_file(recipe), partial(secrets.token_hex, 32))


def api_key_file(recipe: Recipe) -> Path:
    return recipe.run.folder / API_KEY_FILE
