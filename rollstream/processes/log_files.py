"""Log files that are bounded however fast a process prints, and the warnings of libraries."""

import logging
import os
import select
import threading
from contextlib import suppress
from pathlib import Path

MAX_LOG_BYTES = 16 * 2**20

_CHUNK_BYTES = 2**16
_TAIL_BYTES = 16_384
_CHUNKS_IN_A_PIPE = 16
# What a dead role has left running may write to the same file as its successor.
_appending = threading.Lock()


def append(log: Path, data: bytes) -> None:
    """Appends, and rotates a full file to `.old`. A full disk costs only the text."""
    with _appending:
        with suppress(OSError):
            if log.stat().st_size + len(data) > MAX_LOG_BYTES:
                log.replace(log.with_suffix(".log.old"))
        with suppress(OSError), log.open("ab") as file:
            file.write(data[-MAX_LOG_BYTES:])


class LogPipe:
    """A pipe for a child's output. A thread copies it to the log until all writers have ended."""

    def __init__(self, log: Path) -> None:
        log.touch()
        self.path = log
        self._tail = b""
        self._reading = threading.Lock()
        self._has_ended = False
        self._source, self.inlet = os.pipe()
        """The caller closes `inlet` once the child has it."""
        os.set_blocking(self._source, False)
        threading.Thread(target=self._copy, name=log.name, daemon=True).start()

    def drain(self) -> bytes:
        """Copies what has been printed so far, and returns the end of it."""
        for _ in range(_CHUNKS_IN_A_PIPE):
            with self._reading:
                if self._has_ended:
                    break
                try:
                    data = os.read(self._source, _CHUNK_BYTES)
                except BlockingIOError:
                    break
                self._has_ended = not data
                if data:
                    self._tail = (self._tail + data)[-_TAIL_BYTES:]
                    append(self.path, data)
        return self._tail

    def _copy(self) -> None:
        readable = select.poll()
        readable.register(self._source, select.POLLIN)
        while not self._has_ended:
            readable.poll()
            self.drain()
        os.close(self._source)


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
