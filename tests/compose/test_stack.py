"""The compose file's own commands and environment, with namespaces in place of a Docker engine."""

import json
import re
import shlex
import signal
import subprocess
import sys

import pytest

from tests.support.cli import write_task
from tests.support.compose.dockerfile import ROOT
from tests.support.compose.stack import Stack
from tests.support.tiny import write_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROLES = ["dispatcher", "rollout", "grouper", "masker", "trainer", "gateway"]
ASK = """
import sys
from openai import OpenAI
client = OpenAI(base_url=sys.argv[1], api_key=sys.argv[2])
reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "hi"}])
print(reply.usage.completion_tokens)
"""


@pytest.fixture
def stack(network, tmp_path):
    """With a user's own recipe, data, reward and model in the checkout."""
    stack = Stack(network, tmp_path)
    (model := stack.checkout / "mine/model").mkdir(parents=True)
    write_task(model.parent, write_tiny_model(model).name)
    subprocess.run(["chmod", "-R", "a+rX", stack.checkout], check=True)
    return stack


def documented(stack, command, *more):
    """Runs the manual's own line."""
    manual = (ROOT / "docs/guides/compose.md").read_text()
    line = re.search(rf"docker compose exec (?:-T )?(\w+ rollstream {command} [^#)\n]*)", manual)
    return stack.exec(*shlex.split(line[1]), *more)


def wait_for_rest(stack):
    names = [name for name in stack.containers if name not in ("kafka", "cli", "dashboard")]
    stack.wait_until(lambda: all(stack[name].at_rest for name in names))
    assert {stack[name].code for name in names} == {0}


def test_a_run_trains_serves_the_host_survives_a_kill_and_is_resumed_to_its_end(stack):
    def up(steps, workers):
        arguments = f"run.name=quickstart train.steps={steps} advantage.drop_no_signal=false"
        ports = {"KAFKA_PORT": "9192", "GATEWAY_PORT": "8500", "DASHBOARD_PORT": "8600"}
        assert stack.up(
            scale={"rollout": workers}, RECIPE="mine/tiny.yaml", ARGS=arguments, **ports
        )

    def ledger(host=False):
        if host:
            where = ["quickstart", "--bootstrap", "127.0.0.1:9192"]
            assert "client.properties" in stack.host.rollstream("ledger", *where, code=2).stderr
            login = stack.volumes / "logins/client.properties"
            stack.host.env["ROLLSTREAM_KAFKA_PROPERTIES"] = str(login)
            return json.loads(stack.host.rollstream("ledger", *where, "--json").stdout)
        return json.loads(stack.exec("cli", "rollstream", "ledger", "quickstart", "--json"))

    up(100_000, workers=1)
    assert not stack["trainer"].passes_health_check()
    stack.wait_until(lambda: "is joining" in stack["trainer"].logs)
    up(100_000, workers=2)
    assert "the run quickstart goes on" in stack["prepare"].logs
    for name in [*ROLES, "rollout-2", "cli"]:
        stack.wait_until(stack[name].passes_health_check)
    stack.wait_until(lambda: re.search(r"step +1/100000", stack["cli"].logs))
    assert {stack[name].starts for name in [*ROLES, "rollout-2", "cli"]} == {1}
    assert stack["evaluator"].at_rest and "needs no evaluator" in stack["evaluator"].logs
    assert "say " in documented(stack, "tail", "--no-follow")
    status = json.loads(documented(stack, "status", "--json"))
    assert len(status["roles"]["rollout"]["processes"]) == 2

    key = documented(stack, "key").strip()
    assert int(stack.host.run(sys.executable, "-c", ASK, "http://127.0.0.1:8500/v1", key).stdout)
    admin = stack.exec("cli", "cat", "/data/current/admin.key").strip()
    curl = ["curl", "--silent", "--noproxy", "*", "http://127.0.0.1:8600/api/flow"]
    assert "give the run's admin key" in stack.host.run(*curl).stdout
    assert '"name":"quickstart"' in stack.host.run(*curl, "--oauth2-bearer", admin).stdout
    assert "gateway is ready at http://127.0.0.1:8500" in stack["cli"].logs
    assert ledger(host=True)["version"] >= 1

    stack["grouper"].signal(signal.SIGSTOP)
    stack.wait_until(lambda: not stack["grouper"].passes_health_check(), seconds=30)
    stack["grouper"].signal(signal.SIGKILL)
    stack.wait_until(stack["grouper"].passes_health_check)
    assert stack["grouper"].starts == 2

    stack.stop(*ROLES, "rollout-2")
    assert {stack[name].code for name in ROLES} == {130}
    last = ledger()["version"] + 2
    stack.stop("cli", "kafka")
    up(last, workers=2)
    wait_for_rest(stack)
    assert {stack[name].starts for name in ROLES} == {1}
    assert (ledger()["version"], ledger()["trained_twice"]) == (last, 0)
    assert f"the run is over (done): trained to version {last}" in stack["cli"].logs
    documented(stack, "export")
    assert (stack.volumes / "data/model/model.safetensors").exists()


def test_a_bad_recipe_starts_nothing_and_a_failed_run_rests_until_the_next_up(stack):
    def up(arguments):
        return stack.up(RECIPE="mine/tiny.yaml", ARGS=f"gateway=null run.restarts=1 {arguments}")

    def starts_on_the_log():
        flags = ["--json", "--no-follow", "--from-start"]
        lines = stack.exec("cli", "rollstream", "tail", "tiny", "control", *flags)
        return [json.loads(line)["type"] for line in lines.splitlines()].count("start")

    assert not up("train.stpes=1")
    assert stack["prepare"].code == 2 and "train.steps" in stack["prepare"].logs
    assert not any(stack[name].starts for name in ROLES)

    # This is found only by a role that loads the model, at each of its starts.
    assert up("model.device=nonsense masker.score=false")
    wait_for_rest(stack)
    assert "needs no gateway" in stack["gateway"].logs
    stack.wait_until(lambda: "failed 2 times in a row" in stack["cli"].logs)
    assert starts_on_the_log() == 1

    # A role that Docker was just restarting must not reopen the run either.
    join = ["env", "ROLLSTREAM_JOIN_ONLY=1", "rollstream", "run", "grouper", "/data/runs/tiny"]
    assert "gave up" in stack["grouper"].exec(*join).stderr
    assert starts_on_the_log() == 1

    assert up("model.device=nonsense masker.score=false")
    wait_for_rest(stack)
    stack.wait_until(lambda: stack["cli"].logs.count("the run is over (failed)") == 2)
    assert starts_on_the_log() == 2

    assert not up("run.seed=1")
    assert "set another run.name to start over" in stack["prepare"].logs
