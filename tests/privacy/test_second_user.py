"""A second Unix user can read nothing of a run, while it is up or afterwards."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from rollstream.log.ports import free_ports
from rollstream.log.topics import Topic
from tests.support.cli import alive, in_background, wait_until, write_task
from tests.support.gateway import user
from tests.support.online import online_run
from tests.support.pages import ROOT
from tests.support.real_sglang import require_sglang

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root on Linux"),
]
SECRET, ADMIN = "my secret", "hush-admin"
INPUTS = {"reward.py", "tasks.jsonl", "tiny.yaml", "store/rollstream-store.json"}


@pytest.fixture
def top(chat_model):
    """Open to all, unlike pytest's own folders, and under a umask that closes nothing."""
    before = os.umask(0)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        for name in ("store", "tmp"):
            Path(folder, name).mkdir()
        yield write_task(Path(folder), chat_model)
    os.umask(before)


def page_in(output):
    url = wait_until(lambda: re.search(r"dashboard.* is at (\S+)\?token", output.read_text()))[1]
    return {name: ("page", f"{url}api/{name}", None) for name in ("overview", "conversations")}


def read_as_each_user(top, process, requests):
    """Asserts what holds for any run, and returns the answers to the owner and to `nobody`."""
    family = alive([psutil.Process(process.pid), *psutil.Process(process.pid).children(True)])
    sockets = [c for each in family for c in each.net_connections() if c.status == "LISTEN"]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
    login = (top / "run/client.properties").read_text()
    places = {
        "top": str(top),
        "pids": [each.pid for each in family],
        "bootstrap": re.search(r"^bootstrap.servers=(.*)", login, re.MULTILINE)[1],
        "requests": requests,
    }
    reader = [sys.executable, ROOT / "tests/support/second_user.py"]
    found = json.loads(subprocess.check_output(reader, input=json.dumps(places), text=True))
    keys, owner, nobody, trusted = (found[each] for each in ("keys", "owner", "nobody", "trusted"))

    for place in ("run/kafka/", "run/logs/", "store/tiny/", "up.out"):
        assert any(name.startswith(place) for name in owner["files"])
    assert set(nobody["files"]) == INPUTS
    assert (owner["variables"], nobody["variables"]) == (True, False)
    assert "rollstream" in nobody["arguments"]
    password = keys.pop("login")["sasl.password"]
    for secret in filter(None, (SECRET, password, *keys.values())):
        assert secret not in nobody["arguments"]
    assert (owner["broker"], nobody["broker"], trusted["broker"]) == (True, False, True)
    for name in requests:
        statuses = [each["answers"][name][0] for each in (owner, nobody, trusted)]
        assert statuses == [200, 200 if name == "health" else 401, 200], name
    return ({name: text for name, (_, text) in each["answers"].items()} for each in (owner, nobody))


@pytest.mark.parametrize("setting", ["train.ranks=2", "rollout.engine=sglang"])
def test_nobody_reads_nothing_and_the_owner_everything(top, setting):
    if has_server := "sglang" in setting:
        require_sglang()
    (port,) = free_ports(1)
    settings = [setting, f"gateway.admin_key={ADMIN}", f"sinks.prometheus.port={port}"]
    settings += ["store.uri=store", "train.groups_per_step=2", "dashboard.port=0"]
    env = {"TMPDIR": str(top / "tmp")}
    with online_run(top, *settings, env=env) as run:
        for reward in (0, 1):
            run.rate(run.say(user("say one")), reward)
        wait_until(lambda: run.served_version() == 1, 400)
        turn = run.say(user(SECRET)).id
        requests = page_in(top / "up.out") | {
            "transcript": ("gateway", f"{run.url}/rl/transcript", {"interaction_id": turn}),
            "models": ("gateway", f"{run.url}/v1/models", None),
            "health": ("gateway", f"{run.url}/health", None),
            "metrics": ("prometheus", f"http://127.0.0.1:{port}/metrics", None),
        }
        if has_server:
            url = next(e.message for e in run.records(Topic.METRICS) if e.name == "server")
            generate = {"input_ids": [1, 2], "sampling_params": {"max_new_tokens": 1}}
            requests |= {
                "generate": ("engine", f"{url}/generate", generate),
                "model_info": ("engine", f"{url}/model_info", None),
                "server_info": ("engine", f"{url}/server_info", None),
            }
        owner, nobody = read_as_each_user(top, run.process, requests)
        assert SECRET in owner["transcript"] and SECRET in owner["conversations"]
        assert "version" in owner["health"] and "version" not in nobody["health"]
        run.process.terminate()
        run.process.wait(120)

    arguments = ("dashboard", "run", "--port", "0")
    with in_background(*arguments, cwd=top, output="dashboard.out", env=env) as dashboard:
        owner, _ = read_as_each_user(top, dashboard, page_in(top / "dashboard.out"))
        assert SECRET in owner["conversations"]
