"""Taking secrets and users' text out of what a process has printed, before it is stored."""

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from rollstream.engines.servers.keys import api_key_file
from rollstream.log.login import CLIENT_FILE, CLIENT_FILE_VARIABLE, read_properties
from rollstream.producers.gateway.keys import ADMIN_KEY_FILE, given_admin_key
from rollstream.producers.user_code.variables import user_environment
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.store.disk import read_key

MARK = "[secret]"
_SHORTEST = 6
"""Replacing a shorter value would spoil ordinary words and numbers."""
_SECRET_NAME = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|JWT)(_|$)", re.I)
_SHAPES = re.compile(
    r"""
      (?P<before>
          \b(?:Bearer|Basic)\ (?=[\w.~+/=-]{16})
        | ://[^\s/:@]{0,256}:(?=[^\s/@]{1,512}@)
        | [?&][\w-]{0,32}(?:token|key|sig|signature|credential)=
        | (?:password|secret|api[_-]?key)["']?\ ?[=:]\ ?["']
      )[^\s"'&@]+
    | \b(?:rs-[\w-]{43}|sk-[\w-]{20,}|hf_[a-z0-9]{30,}|eyJ[\w-]{8,512}\.[\w-]+\.[\w-]*)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LAST_WORDS = re.compile(
    r"(?P<start>process exited with \d+)(?P<kind>: [\w.]+(?:Error|Exception)\b)?(?::.*?)?"
    r"(?P<end> \(see [^()]*\)(?:; restarting it[\w ]*)?)?$",
    re.MULTILINE,
)
_FRAME = re.compile(r'^[ |]*  File "[^"\n]+", line \d+, in [\w<>]+$', re.MULTILINE)


def storable(text: str, recipe: Recipe) -> str:
    """The text without secrets, and online without a crash's message.

    That may quote a conversation, and `forget` reaches neither `control` nor `up.log`.
    """
    text = without_secrets(text, recipe)
    return _LAST_WORDS.sub(r"\g<start>\g<kind>\g<end>", text) if recipe.online else text


def storable_trace(trace: str, recipe: Recipe) -> str:
    """The same for a traceback, of which an online run keeps only the places in the code."""
    trace = without_secrets(trace, recipe)
    return "\n".join(_FRAME.findall(trace)) if recipe.online else trace


def without_secrets(text: str, recipe: Recipe) -> str:
    """Replaces the credentials that the run is known to have, and what has the shape of one."""
    for secret in sorted(_secrets(recipe), key=len, reverse=True):
        for form in (secret, repr(secret)[1:-1], quote(os.fsencode(secret), safe="")):
            text = text.replace(form, MARK)
    return _SHAPES.sub(lambda found: (found["before"] or "") + MARK, text)


def _secrets(recipe: Recipe) -> set[str]:
    harmless = user_environment(recipe).keys() - set(recipe.run.pass_env)
    names = (name for name in os.environ if name not in harmless or _SECRET_NAME.search(name))
    # Some name the file that holds the secret, which an error about it should show.
    found = [os.environ[name] for name in names if not os.path.exists(os.environ[name])]
    found.append(given_admin_key(recipe) or "")
    folder = recipe.run.folder
    for name in (ADMIN_KEY_FILE, api_key_file(recipe).name):
        with suppress(OSError, InputError):
            found.append(read_key(folder / name) or "")
    for path in (folder / CLIENT_FILE, Path(os.environ.get(CLIENT_FILE_VARIABLE, "").strip())):
        with suppress(OSError, InputError):
            found.append(read_properties(path).get("sasl.password", ""))
    lines = (line.strip() for each in found for line in each.splitlines())
    return {line for line in lines if len(line) >= _SHORTEST}
