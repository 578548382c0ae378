"""What an agent finds in its environment. tests/clients shows that real clients heed it."""

import json
import tomllib
from pathlib import Path

import pytest

from rollstream.producers.agents.opening import open_agent
from rollstream.producers.user_code.agent_variables import for_process, for_rollout, write_settings
from rollstream.schemas.records import Task
from tests.support.pages import ROOT

URL, OWN = "http://gateway:8400", "the user's"
INHERITED = ["OPENAI_API_BASE", "OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_USE_VERTEX"]


def test_a_rollout_keeps_no_address_or_account_of_the_users(tmp_path):
    variables = for_rollout(dict.fromkeys([*INHERITED, "JUDGE_KEY"], OWN), URL, "key", tmp_path)
    assert [name for name, value in variables.items() if value == OWN] == ["JUDGE_KEY"]
    assert variables["OPENAI_API_BASE"] == f"{URL}/v1"

    write_settings(tmp_path, URL)
    codex = tomllib.loads(Path(variables["CODEX_HOME"], "config.toml").read_text())
    assert codex["model_providers"][codex["model_provider"]]["base_url"] == f"{URL}/v1"
    opencode = json.loads(variables["OPENCODE_CONFIG_CONTENT"])
    provider = opencode["provider"][opencode["model"].partition("/")[0]]
    assert provider["options"]["baseURL"] == f"{URL}/v1"


def test_traces_are_off_unless_the_user_has_turned_them_on():
    name = "OPENAI_AGENTS_DISABLE_TRACING"
    assert (for_process({}, URL)[name], for_process({name: "0"}, URL)[name]) == ("1", "0")


@pytest.mark.parametrize(
    ("own", "hosts"),
    [
        ({}, "localhost,127.0.0.1,gateway"),
        ({"no_proxy": "a, localhost", "NO_PROXY": "b"}, "a,localhost,b,127.0.0.1,gateway"),
        ({"NO_PROXY": "*"}, "*"),
    ],
)
def test_a_proxy_stays_but_not_for_the_gateway(own, hosts):
    variables = for_process(own | {"HTTP_PROXY": OWN}, URL)
    assert [variables[name] for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY")] == [
        hosts,
        hosts,
        OWN,
    ]


def test_the_manual_names_every_variable(tmp_path):
    page = (ROOT / "docs/reference/agent-variables.md").read_text()
    assert [name for name in for_rollout({}, URL, "key", tmp_path) if name not in page] == []


AGENT = """
import json, os

def note():
    with open("seen.jsonl", "a") as file:
        print(json.dumps(dict(os.environ)), file=file)
    return 1

def ours(task, base_url, api_key):
    return note()

async def areal(data):
    return note()

if __name__ == "__main__":
    print(note())
"""


@pytest.mark.parametrize(
    "way", ["command=python agent.py", "function=agent.py:ours", "function=agent.py:areal"]
)
async def test_what_each_kind_of_agent_finds(bench, monkeypatch, way):
    for name in [*INHERITED, "ROLLSTREAM_ADMIN_KEY"]:
        monkeypatch.setenv(name, OWN)
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING")
    bench.write("agent.py", AGENT)
    async with open_agent(bench.recipe([{}], f"agent.{way}")) as agent:
        for key in ("one", "two"):
            assert await agent.play(Task(row={}, source="t:1"), URL, key) == {"value": 1}
        first, second = map(json.loads, Path("seen.jsonl").read_text().splitlines())
        assert first["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
        assert not {"ROLLSTREAM_ADMIN_KEY", "CLAUDE_CODE_USE_VERTEX"} & first.keys()
        if way.endswith("ours"):  # its judge may need them
            assert first["OPENAI_API_KEY"] == first["OPENAI_API_BASE"] == OWN
        else:
            assert (first["OPENAI_API_KEY"], second["OPENAI_API_KEY"]) == ("one", "two")
            assert first["DSPY_CACHEDIR"] != second["DSPY_CACHEDIR"]
            assert not any(Path(each["CODEX_HOME"]).parent.exists() for each in (first, second))
