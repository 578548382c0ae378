"""Where the host would have waited for a real device."""

import traceback
from contextlib import contextmanager

from tests.standin import graphs

_watchers = []


@contextmanager
def watching():
    _watchers.append(places := [])
    try:
        yield places
    finally:
        _watchers[:] = [each for each in _watchers if each is not places]


def note(operation):
    if graph := graphs.capturing():
        graph.is_broken = True
        raise RuntimeError(f"operation not permitted when stream is capturing: {_place(operation)}")
    for places in _watchers:
        places.append(_place(operation))


def _place(operation):
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if "/torch/" not in file and ("/tests/standin/" not in file or "/test_" in file):
            return f"{operation} at {file}:{line}"
    return f"{operation} in a backward pass"
