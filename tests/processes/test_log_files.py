import logging
import sys

import pytest

from rollstream.processes import log_files
from rollstream.processes.children import Children

LIMIT = 100_000
FLOOD = """
import os, sys
largest = 0
for _ in range(300):
    os.write(1, b"x" * 30_000 + b"\\n")
    try:
        largest = max(largest, os.path.getsize(sys.argv[1]))
    except FileNotFoundError:
        pass
sys.exit(f"error: it saw {largest}")
"""


@pytest.fixture(autouse=True)
def small_logs(monkeypatch):
    monkeypatch.setattr(log_files, "MAX_LOG_BYTES", LIMIT)


@pytest.mark.integration
async def test_a_flood_never_takes_a_log_past_its_limit_nor_hides_the_last_words(tmp_path):
    log = tmp_path / "rollout-0.log"
    async with Children.open(grace=0) as children:
        children.start("rollout", [sys.executable, "-Sc", FLOOD, str(log)], log=log)
        said = str((await children.first_exit()).failure())
    assert 0 < int(said.removeprefix("rollout: it saw ")) <= LIMIT
    assert "it saw" in log.read_text()
    sizes = {file.name: file.stat().st_size for file in tmp_path.iterdir()}
    assert sizes.keys() == {"rollout-0.log", "rollout-0.log.old"}
    assert max(sizes.values()) <= LIMIT


def test_the_warnings_of_up_itself_are_bounded_too(tmp_path):
    handler = log_files._ToFile(tmp_path / "up.log")
    for _ in range(50):
        handler.handle(logging.makeLogRecord({"msg": "x" * 9_999}))
    assert [file.stat().st_size for file in tmp_path.iterdir()] == [LIMIT, LIMIT]
