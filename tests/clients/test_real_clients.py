"""Other people's agents, unmodified, against the gateway. `make clients` installs them.

With ROLLSTREAM_RECORD=1, each client's requests are written to `recorded/` again.
"""

import os
import tempfile
from pathlib import Path

import pytest

from tests.support.clients import recordings
from tests.support.clients.catalog import ANSWER, CLIENTS, INSTALLED
from tests.support.clients.install import is_installed, search_path
from tests.support.clients.policy import CONTEXT, assert_trained
from tests.support.clients.rig import Rig
from tests.support.episodes import call, ending
from tests.support.swe import FIX

pytestmark = pytest.mark.slow
RECORD = os.environ.get("ROLLSTREAM_RECORD") == "1"


@pytest.fixture
def rig(bench, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        yield Rig(bench, Path(folder), monkeypatch)


@pytest.mark.parametrize("name", CLIENTS)
async def test_a_rollout_with_a_tool_is_trained_and_goes_nowhere_else(rig, name):
    client = CLIENTS[name]
    async with rig.open(rig.command(client)) as play:
        record = await play(client.replies)
    posts = [each for each in rig.exchanges if each["method"] == "POST"]
    assert [each["answer"] for each in posts if each["status"] != 200] == []
    assert_trained(record, rig.engine, client)
    assert record.reward == 1
    assert ANSWER in rig.output
    assert (rig.attempts, rig.left_behind) == (set(), [])
    if RECORD:
        recordings.save(name, rig.exchanges, client.replies)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("dspy", None),
        ("dspy", "with_dspy.py:run"),
        ("dspy", "with_dspy.py:run_async"),
        ("dspy", "with_dspy.py:run_as_in_areal"),
        ("openai-agents", "with_openai_agents.py:run"),
    ],
)
async def test_a_second_rollout_of_a_task_makes_its_own_calls(rig, name, function):
    client = CLIENTS[name]
    async with rig.open(
        rig.function(client, function) if function else rig.command(client)
    ) as play:
        for _ in range(2):
            assert_trained(await play(client.replies), rig.engine, client)
    assert (rig.attempts, rig.left_behind) == (set(), [])


async def test_a_user_can_turn_on_traces_of_their_own(rig, monkeypatch):
    client = CLIENTS["openai-agents"]
    agent = rig.command(client._replace(command=f"{client.command} --print-traces"))
    async with rig.open(agent) as play:
        await play(client.replies)
        assert "Exporter" not in rig.output
        monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "0")
        await play(client.replies)
        assert "Exporter" in rig.output


async def test_the_namespace_notes_what_is_tried(rig):
    tries = (
        "import socket as s; s.socket().connect_ex(('127.0.0.1', 9)); s.getaddrinfo('a.test', 9)"
    )
    async with rig.open(
        rig.command(CLIENTS["dspy"]._replace(command=f'python -c "{tries}"'))
    ) as play:
        await play([])
    assert rig.attempts >= {"127.0.0.1:9", "a.test"}


EDIT = "calc.py\n```\ndef add(a, b):\n    return a + b\n```"
IN_THE_SANDBOX = {
    "aider": ('aider --yes-always --no-auto-commits --message "$(cat)" calc.py', [EDIT]),
    "claude-code": (
        "claude --print --dangerously-skip-permissions",
        [call("Bash", command=FIX), "Done."],
    ),
    "codex": (
        "codex exec --dangerously-bypass-approvals-and-sandbox",
        [call("exec_command", cmd=FIX), "Done."],
    ),
    "mini-swe-agent": (
        CLIENTS["mini-swe-agent"].command,
        [call("bash", command=FIX), CLIENTS["mini-swe-agent"].replies[1]],
    ),
    "opencode": ("opencode run", [call("bash", command=FIX), "Done."]),
}


@pytest.mark.parametrize("name", IN_THE_SANDBOX)
async def test_a_coding_agent_fixes_an_issue_in_the_sandbox(bubblewrap, bench, issue, name):
    if not is_installed(name):
        pytest.skip(f"needs {name}: `make clients` installs it")
    command, replies = IN_THE_SANDBOX[name]
    command = f"PATH={search_path(name, '$PATH')} {command}"
    settings = [f"agent.command={command}", f"sandbox.mounts=[{INSTALLED}]"]
    bench.context, script = CONTEXT, iter(replies)
    recipe = bench.recipe([issue], "swe.repos=repos", *settings)
    (rollout,) = await bench.play(recipe, lambda prompt: next(script))
    assert ending(rollout) == 1, rollout.record
    assert bench.trained_text(rollout.record) == [f"{reply}<|im_end|>" for reply in replies]
