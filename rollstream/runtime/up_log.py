"""`logs/up.log`: every event of a run, with its date, across resumes."""

from collections import deque
from datetime import datetime
from pathlib import Path

from rollstream.events import Event, Listener
from rollstream.processes.log_files import append
from rollstream.runtime.redaction import storable
from rollstream.schemas.recipe import Recipe
from rollstream.store.run_folder import RunFolder
from rollstream.terminal import printable

_MAX_EARLY_LINES = 1000


class UpLog:
    """A listener that keeps each event and passes it on. Lines wait until `open` names a run."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._recipe: Recipe | None = None
        self._waiting: deque[str] = deque(maxlen=_MAX_EARLY_LINES)

    def __call__(self, event: Event) -> None:
        self.write(event.message)  # first, since the terminal may be gone
        self._listener(event)

    def open(self, recipe: Recipe) -> Path:
        """Starts writing to this run's folder, which must be its own by now. Returns the file."""
        self._recipe = recipe
        self._flush(recipe)
        return _file(recipe)

    def write(self, text: str) -> None:
        now = datetime.now().astimezone().isoformat(" ", "seconds")
        self._waiting.append(f"{now} {text}")
        if self._recipe:
            self._flush(self._recipe)

    def _flush(self, recipe: Recipe) -> None:
        # The dashboard's token goes with the other secrets.
        lines = (printable(storable(line, recipe)) for line in self._waiting)
        append(_file(recipe), "".join(f"{line}\n" for line in lines).encode())
        self._waiting.clear()


def _file(recipe: Recipe) -> Path:
    return RunFolder(recipe.run.folder).logs / "up.log"
