"""What a role on another host is told on its standard input, as `rollstream run ROLE -`.

It needs no shared disk, shows in no job listing, and ends when the `up` that it came from does.
"""

import os
import signal
import sys
import threading
import time
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError

from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Choices, Recipe

MAX_HANDOVER_BYTES = 16 * 2**20
GRACE_SECONDS = 15


class Handover(BaseModel):
    format: Literal[1] = 1
    recipe: Recipe
    """As stated."""
    choices: Choices = {}
    bootstrap: str
    password: str | None = Field(None, repr=False)
    """That of the run's own broker. It is not in `env`, so no child of the role inherits it."""
    env: dict[str, str]
    grace: float = GRACE_SECONDS
    """Seconds that the role has for stopping, once its input has closed."""

    def line(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"

    @classmethod
    def receive(cls) -> Self:
        try:
            line = b"" if sys.stdin.isatty() else sys.stdin.buffer.readline(MAX_HANDOVER_BYTES)
            handover = cls.model_validate_json(line)
        except ValidationError:
            raise InputError(
                "a RECIPE of - is for the launchers of `rollstream up`, of this same release"
            ) from None
        os.environ.update(handover.env)
        end_with_input(handover.grace)
        return handover


def end_with_input(grace: float = GRACE_SECONDS) -> None:
    """Stops this process when its input closes, and ends it `grace` seconds later."""

    def wait() -> None:
        while os.read(0, 4096):
            pass
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(grace)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
