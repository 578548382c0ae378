"""What a server calls the weights that it has."""

import re
import secrets

UNUSED = "default"
"""The label with which both kinds of server start."""
UNSOUND = "updating"
"""The label from the start of an update until it has been checked. No role uses such a server."""
_ADAPTER = re.compile(r"[^/]+/[0-9a-f]{8}/\d+")


def label_of(run: str, version: int) -> str:
    """What a server calls a whole version. Weights without the run's labels are not the run's."""
    return f"{run}/{version}"


def new_adapter_label(run: str, version: int) -> str:
    """Names an adapter, and the server whose newest it is. No two loads share one."""
    return f"{run}/{secrets.token_hex(4)}/{version}"


def is_adapter(label: object) -> bool:
    return bool(_ADAPTER.fullmatch(str(label)))


def version_in(label: object, run: str) -> int | None:
    name, _, number = str(label).rpartition("/")
    if is_adapter(label):
        name = name.partition("/")[0]
    return int(number) if name == run and number.isdecimal() and len(number) < 19 else None
