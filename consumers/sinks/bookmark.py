"""How far a sink's files are whole."""

from pathlib import Path
from typing import Literal, Self

from pydantic import ValidationError

from rollstream.schemas.base import Count, Part
from rollstream.schemas.errors import InputError
from rollstream.store.disk import write_whole

_FILE = "sent.json"


class SinkOffset(Part):
    format: Literal[1] = 1
    offset: Count = 0
    """The files hold every point below this offset of `metrics`."""
    size: Count = 0
    """For a sink with one file, how many of its bytes those points fill."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / _FILE).read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError:
            raise InputError(
                f"{folder / _FILE} is damaged: delete its folder to send everything again"
            ) from None

    def write(self, folder: Path) -> None:
        write_whole(folder / _FILE, [self.model_dump_json()])
