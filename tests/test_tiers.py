"""The guard that keeps processes out of the unit tier."""

import asyncio
import multiprocessing
import os
import subprocess
from contextlib import suppress

import pytest

from tests.support.tiers import no_processes

STARTS = {
    "subprocess": lambda: subprocess.run(["true"]),
    "asyncio": lambda: asyncio.run(asyncio.create_subprocess_exec("true")),
    "multiprocessing": lambda: multiprocessing.Process().start(),
    "shell": lambda: os.system("true"),
}


@pytest.mark.parametrize("way", STARTS)
def test_starting_a_process_fails_even_if_the_error_is_caught(way):
    failure = pytest.raises(pytest.fail.Exception, match="starts a process")
    with failure, no_processes(), suppress(RuntimeError):
        STARTS[way]()


def test_a_test_with_no_marker_is_a_unit_test_and_is_guarded(request):
    assert request.node.get_closest_marker("unit")
    assert subprocess.Popen.__init__.__module__ == no_processes.__module__


@pytest.mark.integration
def test_an_integration_test_may_start_a_process(request):
    assert not request.node.get_closest_marker("unit")
    assert subprocess.call(["true"]) == 0
