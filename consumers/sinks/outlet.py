"""One sink on a thread of its own. This is what keeps its failure or hang from the others."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

from rollstream.consumers.sinks.points import Point
from rollstream.consumers.sinks.sink import Sink
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.user_input import one_line

_BATCH = 500  # points to a call, so that a long backlog is not taken for a hang


class Outlet:
    def __init__(self, name: str, open_sink: Callable[[], Sink]) -> None:
        self.name = name
        self.where: str | None = None
        """Set once the sink is open."""
        self.failure: str | None = None
        self.sent = 0
        self._closed = False
        self._busy_since: float | None = None
        self._batches: SimpleQueue[Sequence[Point] | None] = SimpleQueue()
        # A daemon, since nothing can end a thread that hangs.
        threading.Thread(target=self._work, args=[open_sink], daemon=True).start()

    @property
    def is_working(self) -> bool:
        return not (self._closed or self.failure)

    def offer(self, points: Sequence[Point]) -> None:
        if self.is_working:
            for first in range(0, len(points), _BATCH):
                self._batches.put(points[first : first + _BATCH])

    def close(self) -> None:
        """Returns at once. The sink closes when it has had all that was offered."""
        self._batches.put(None)

    def give_up_if_stuck(self, seconds: float) -> None:
        since = self._busy_since
        if since is not None and time.monotonic() - since > seconds:
            self.give_up(f"it has not answered for {seconds:.0f} s")

    def give_up(self, why: str) -> None:
        if self.is_working:
            self.failure = why

    def _work(self, open_sink: Callable[[], Sink]) -> None:
        try:
            with self._busy():
                sink = open_sink()
            self.where = sink.where
            while (batch := self._batches.get()) is not None:
                if new := [point for point in batch if point.offset >= sink.resume_at]:
                    with self._busy():
                        sink.send(new)
                    self.sent += len(new)
            with self._busy():
                sink.close()
            self._closed = True
        except (Exception, SystemExit) as error:  # whatever a library raises
            kind = "" if isinstance(error, RollstreamError) else f"{type(error).__name__}: "
            self.give_up(one_line(f"{kind}{error}", 500))

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._busy_since = time.monotonic()
        yield
        self._busy_since = None
