"""Which tests passed, from what pytest or unittest printed."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PYTEST = re.compile(r"^(PASSED|XFAIL|FAILED|ERROR) ([^\s\[]+(?:\[.*?\](?= - |$))?)", re.MULTILINE)
_UNITTEST = re.compile(r"^(\S.*?) \.\.\. (ok|expected failure|FAIL|ERROR)$", re.MULTILINE)
# Since Python 3.11 the method's name is repeated within the brackets.
_REPEATED = re.compile(r"^(\w+) \((.*)\.\1\)$")
_GOOD = ("PASSED", "XFAIL", "ok", "expected failure")


def read_results(output: str) -> dict[str, bool]:
    """A test that is reported both ways has failed."""
    output = _COLOUR.sub("", output)
    reports = [(name, status) for status, name in _PYTEST.findall(output)]
    results: dict[str, bool] = {}
    for name, status in reports + _UNITTEST.findall(output):
        # SWE-bench's lists cut a pytest name at its first space.
        for spelling in {name, _REPEATED.sub(r"\1 (\2)", name), name.split()[0]}:
            results[spelling] = results.get(spelling, True) and status in _GOOD
    return results
