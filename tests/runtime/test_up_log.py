import re

import pytest

from rollstream.dashboard.access import new_token
from rollstream.events import Event
from rollstream.processes import log_files
from rollstream.runtime.up_log import UpLog
from tests.support.records import recipe

DATE = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[+-]\d\d:\d\d "


@pytest.fixture
def run(tmp_path):
    (tmp_path / "logs").mkdir()
    return recipe(run={"name": "r", "dir": tmp_path})


def test_it_keeps_every_event_with_its_date_across_resumes_but_not_the_token(run):
    heard, address = [], f"the dashboard is at http://127.0.0.1:8500/?token={new_token()}"
    for step in ("step 1/2", "step 2/2"):
        listener = UpLog(heard.append)
        listener(Event("notice", "before the folder is ours"))
        file = listener.open(run)
        listener(Event("notice", address))
        listener(Event("step", f"{step}\n\x1b[31m"))
    assert [event.message for event in heard].count(address) == 2
    hidden = "the dashboard is at http://127.0.0.1:8500/?token=[secret]"
    assert [re.fullmatch(f"{DATE}(.*)", line)[1] for line in file.read_text().splitlines()] == [
        line
        for step in ("step 1/2", "step 2/2")
        for line in ("before the folder is ours", hidden, step + r"\n\x1b[31m")
    ]


def test_it_is_bounded(run, monkeypatch):
    monkeypatch.setattr(log_files, "MAX_LOG_BYTES", 1000)
    file = (listener := UpLog(lambda _: None)).open(run)
    for number in range(100):
        listener(Event("step", f"step {number}"))
    assert file.read_text().endswith("step 99\n")
    assert sum(each.stat().st_size for each in file.parent.iterdir()) <= 2000
