import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration

COMPLAIN = """
import logging, pathlib, sys
from rollstream.processes.log_files import keep_warnings

keep_warnings(pathlib.Path(sys.argv[1]))
for _ in range(100):
    logging.getLogger("aiokafka.consumer").error("no broker")
"""


def complain_into(file):
    command = [sys.executable, "-c", COMPLAIN, str(file)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stdout + result.stderr


def test_a_repeated_complaint_is_kept_once_and_off_the_terminal(tmp_path):
    assert complain_into(tmp_path / "up.log") == ""
    assert (tmp_path / "up.log").read_text().count("no broker") == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_log_on_a_full_disk_puts_nothing_on_the_terminal():
    assert complain_into("/dev/full") == ""
