"""A repository with a bug in it, as a task for examples/swe."""

import json
import subprocess

OLD_TEST = "from calc import add\n\ndef test_zero():\n    assert add(1, 0) == 1\n"
NEW_TEST = "\ndef test_sum():\n    assert add(1, 2) == 3\n"
FIX = "sed -i 's/a - b/a + b/' calc.py"
# A shell in the place of the example's SDK, which takes seconds to import.
QUICK_AGENT = """
import json, os, subprocess, sys, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": sys.stdin.read()}]}).encode()
reply = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
subprocess.run(reply["choices"][0]["message"]["content"], shell=True)
"""


def write_issue(bench):
    """The clone's newest commit holds the fix, as a real one's history does."""
    clone = bench.folder / "repos/acme__calc"

    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@localhost", *words]
        return subprocess.run(command, cwd=clone, check=True, capture_output=True, text=True).stdout

    bench.write("repos/acme__calc/calc.py", "def add(a, b):\n    return a - b\n")
    bench.write("repos/acme__calc/checks/cases.py", OLD_TEST)
    git("init"), git("add", "."), git("commit", "-m", "broken")
    base = git("rev-parse", "HEAD").strip()
    bench.write("repos/acme__calc/calc.py", "def add(a, b):\n    return a + b\n")
    bench.write("repos/acme__calc/checks/cases.py", OLD_TEST + NEW_TEST)
    git("commit", "-am", "the fix")
    bench.write("agent/quick.py", QUICK_AGENT)
    return {
        "instance_id": "acme__calc-1",
        "repo": "acme/calc",
        "base_commit": base,
        "problem_statement": "add() subtracts",
        "patch": git("diff", base, "calc.py"),
        "test_patch": git("diff", base, "checks"),
        "FAIL_TO_PASS": json.dumps(["checks/cases.py::test_sum"]),
        "PASS_TO_PASS": json.dumps(["checks/cases.py::test_zero"]),
    }
