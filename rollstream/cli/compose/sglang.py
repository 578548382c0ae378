"""A file of variables for SGLang's container, whose image cannot read a recipe."""

import os
import secrets
import shlex
from pathlib import Path

from rollstream.cli.compose.current import link
from rollstream.engines.sglang.api import ADMIN_KEY_VARIABLE
from rollstream.schemas.recipe import Recipe


def describe_server(recipe: Recipe, model: Path) -> None:
    # A server that is still running has the old key.
    key = admin_key() if _file().exists() else {ADMIN_KEY_VARIABLE: secrets.token_hex(32)}
    dtype = "bfloat16" if recipe.model.dtype == "auto" else recipe.model.dtype
    values = {"MODEL": str(model), "DTYPE": dtype} | key
    draft = _file().with_suffix(".draft")
    draft.touch(0o600)
    draft.write_text("".join(f"{name}={shlex.quote(value)}\n" for name, value in values.items()))
    os.replace(draft, _file())


def admin_key() -> dict[str, str]:
    """As a variable for the follower."""
    values = dict(line.split("=", 1) for line in shlex.split(_file().read_text()))
    return {ADMIN_KEY_VARIABLE: values[ADMIN_KEY_VARIABLE]}


def _file() -> Path:
    return link().with_name("sglang.env")
