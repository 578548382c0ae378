"""A file whose age tells a container's probe whether the process works, with no Kafka client."""

import os
from contextlib import suppress
from pathlib import Path

HEALTH_FILE_VARIABLE = "ROLLSTREAM_HEALTH_FILE"


def show_health() -> None:
    if path := os.environ.get(HEALTH_FILE_VARIABLE):
        with suppress(OSError):  # the probe will fail, which says it
            Path(path).touch()


def last_sign_of_health() -> float:
    """The Unix time at which the file was last touched, or 0."""
    try:
        return os.path.getmtime(os.environ.get(HEALTH_FILE_VARIABLE, ""))
    except OSError:
        return 0.0
