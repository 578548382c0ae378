"""Where the warnings of libraries go, and how many of them."""

import logging
from pathlib import Path

from rollstream.processes.log_files import append


def keep_warnings(file: Path | None = None) -> None:
    """Sends libraries' warnings to the file, or else to standard error."""
    handler = _ToFile(file) if file else logging.StreamHandler()
    handler.addFilter(_Seldom())
    logging.basicConfig(
        level=logging.WARNING, format="%(asctime)s %(name)s: %(message)s", handlers=[handler]
    )
    # It logs each retry of a connection. One that fails for good ends in our own message.
    logging.getLogger("aiokafka").addFilter(lambda record: "connect" not in str(record.msg))
    # On a full disk, each line that cannot be written would put a traceback on the terminal.
    logging.raiseExceptions = False


class _ToFile(logging.Handler):
    def __init__(self, file: Path) -> None:
        super().__init__()
        file.touch()
        self._file = file

    def emit(self, record: logging.LogRecord) -> None:
        try:
            append(self._file, f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except Exception:
            self.handleError(record)


class _Seldom(logging.Filter):
    """Thins out aiokafka's lines: without its broker it writes a hundred a second."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        place = record.pathname, record.lineno
        if record.name.startswith("aiokafka") and record.created < self._last.get(place, 0) + 30:
            return False
        self._last[place] = record.created
        return True
