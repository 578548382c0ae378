"""The order in which a real run ends."""

import os
import signal

import psutil
import pytest

import rollstream
from rollstream.runtime.shutdown import SAVING
from tests.support.cli import alive, wait_until
from tests.support.pages_of_runs import ENDLESS, QUICK, pid_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_a_second_ctrl_c_skips_the_checkpoint_and_up_log_has_it_all(task, on_cluster, monkeypatch):
    def hear(event):
        heard.append(event)
        if event.message == SAVING:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.chdir(task)
    heard = []
    run = rollstream.start("tiny.yaml", [*on_cluster, *QUICK, *ENDLESS], on_event=hear)
    with pytest.raises(KeyboardInterrupt), run:
        wait_until(lambda: any(event.kind == "step" for event in heard), seconds=400)
        (trainer := psutil.Process(pid_of(task / "run", "trainer"))).suspend()
    assert not alive([trainer])
    assert not any("checkpoint within" in event.message for event in heard)
    assert run.status()["state"] == "stopped"  # though its last heartbeats are fresh
    kept = (task / "run/logs/up.log").read_text()
    assert [e.message for e in heard if e.message not in kept] == [
        e.message for e in heard if "token=" in e.message
    ]
