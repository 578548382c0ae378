"""The reference page names the whole API, and the API covers every command."""

import inspect
import re
from pathlib import Path

import pytest

import rollstream
from rollstream.cli.arguments import parse

PAGE = (Path(__file__).parents[2] / "docs/reference/python.md").read_text()


def test_the_page_names_every_function_and_member():
    members = [name for name in dir(rollstream.StartedRun) if not name.startswith("_")]
    assert [n for n in (*rollstream.__all__, *members) if not re.search(rf"`{n}[`(]", PAGE)] == []


def test_every_parameter_on_the_page_exists():
    functions, members = PAGE.split("## Run\n")
    for text, owner in ((functions, rollstream), (members, rollstream.StartedRun)):
        for name, listed in re.findall(r"`(\w+)\((.*?)\)`", text):
            real = inspect.signature(getattr(owner, name)).parameters
            assert set(re.findall(r"\w+", listed)) <= set(real), name


def test_every_command_has_its_counterpart(capsys):
    with pytest.raises(SystemExit):
        parse(["--help"])
    commands = set(re.findall(r"^  ([a-z][a-z-]+)  ", capsys.readouterr().out, re.MULTILINE))
    assert len(commands) > 20
    assert commands == set(re.findall(r"^\| `.*` \| `([a-z-]+)` \|", PAGE, re.MULTILINE))
