"""Rules about the source and the tests as a whole, which no linter knows."""

import re
from collections import defaultdict

from tests.support.pages import ROOT

FOLDERS = ("rollstream", "schemas", "producers", "consumers", "trainer")


def python_files(*folders):
    """Each once, although rollstream/ has links to the other folders."""
    return sorted({path.resolve() for each in folders for path in (ROOT / each).rglob("*.py")})


def test_no_class_name_is_defined_twice():
    places = defaultdict(list)
    for path in python_files(*FOLDERS):
        for name in re.findall(r"^class (\w+)", path.read_text("utf-8"), re.MULTILINE):
            places[name].append(str(path.relative_to(ROOT)))
    assert "Recipe" in places
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_the_command_line_stays_thin():
    lines = sum(len(path.read_bytes().splitlines()) for path in python_files("rollstream/cli"))
    assert 0 < lines < 3500


def test_nothing_imports_a_test_file_or_a_conftest():
    pattern = re.compile(rb"^\s*(from|import) tests\b.*\b(test_\w+|conftest)\b", re.MULTILINE)
    files = python_files("tests", "benchmarks")
    assert [path.name for path in files if pattern.search(path.read_bytes())] == []


def test_helpers_are_in_the_support_package():
    tests = ROOT.resolve() / "tests"
    helpers = [
        path.relative_to(tests)
        for path in python_files("tests")
        if not path.name.startswith(("test_", "conftest.", "__init__."))
    ]
    assert {path.parts[0] for path in helpers} == {"support", "standin"}
