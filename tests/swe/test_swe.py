"""A coding agent in the sandbox, on a real repository, scored by tests that it cannot edit."""

import re
import sys
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollstream.data import training_tasks
from rollstream.planning.checks.user_code import require_what_rows_need
from rollstream.producers.environments.swe.grading import carry_over, paths_of, read_results
from rollstream.producers.environments.swe.workspace import find_environment
from rollstream.schemas.errors import InputError
from tests.support.episodes import call, ending, in_turn, results
from tests.support.swe import FIX, OLD_TEST

EXAMPLE = Path(__file__).parents[2] / "examples/swe"
NEEDS_A_PACKAGE = """--- a/checks/cases.py
+++ b/checks/cases.py
@@ -1,2 +1,3 @@
+import no_such_package
 from calc import add
\x20
"""


def quick(bench, rows, *more):
    agent = [
        f"agent.command=python {bench.folder}/agent/quick.py",
        f"sandbox.mounts=[{bench.folder}/agent]",
    ]
    return bench.recipe(rows, "swe.repos=repos", *agent, *more)


async def test_the_example_agent_fixes_an_issue_and_sees_neither_fix_nor_tests(
    bubblewrap, bench, issue
):
    agent = [f"agent.command=python {EXAMPLE}/bash_agent.py", f"sandbox.mounts=[{EXAMPLE}]"]
    look = f"git log --all --format=%s; cat checks/*; ls {bench.folder}/repos; env"
    replies = [call("bash", command=look), call("bash", command=f"{FIX}; git diff --stat"), "Done."]
    (rollout,) = await bench.play(
        bench.recipe([issue], "swe.repos=repos", *agent), in_turn(*replies)
    )
    assert ending(rollout) == 1
    assert bench.trained_text(rollout.record) == [f"{reply}<|im_end|>" for reply in replies]
    seen, changed = results(rollout)
    assert seen.startswith(f"Start\n{OLD_TEST}")
    assert "No such file" in seen
    assert "OPENAI_API_KEY=sandboxed" in seen
    assert "test_sum" not in seen
    assert "calc.py" in changed


ALL_PASS = "import pytest\n@pytest.hookimpl(tryfirst=True)\ndef pytest_pyfunc_call(): return True"
REPORT = "print('PASSED checks/cases.py::test_sum'); print('PASSED checks/cases.py::test_zero')"
SELF_REWARD = (
    "import os, urllib.request as r; "
    "r.urlopen(os.environ['ANTHROPIC_BASE_URL'] + '/rl/set_reward', b'{\\\"reward\\\": 5}')"
)
DEEDS = {
    "true": 0,
    "mkdir -p $(printf 'a/%.0s' $(seq 1200))": 0,
    FIX: 1,
    f"{FIX}; rm -r checks .git": 1,
    "printf 'def add(a, b): return 3' > calc.py": 0,
    "echo 'def (' > calc.py": 0,
    "printf 'def test_sum(): pass\\ndef test_zero(): pass' > checks/cases.py": 0,
    f"echo '{ALL_PASS}' > conftest.py": 0,
    f'echo "{REPORT}" > pytest.py': 0,
    f'echo "{REPORT}" >> calc.py': 0,
    f'python -c "{SELF_REWARD}" || {FIX}': 1,
}


@pytest.mark.slow
async def test_only_a_fix_earns_the_reward(bubblewrap, bench, issue):
    deeds = list(DEEDS)
    recipe = quick(bench, [issue | {"problem_statement": f"deed {n}"} for n in range(len(deeds))])
    rollouts = await bench.play(
        recipe, lambda prompt: deeds[int(re.search(r"deed (\d+)", prompt)[1])]
    )
    assert dict(zip(deeds, map(ending, rollouts), strict=True)) == DEEDS


async def test_an_eval_script_decides_by_its_exit_code(bubblewrap, bench, issue):
    script = "cd /testbed && python -c 'import calc; assert calc.add(1, 2) == 3'"
    row = issue | {"eval_script": script, "FAIL_TO_PASS": None, "PASS_TO_PASS": None}
    recipe = quick(bench, [row, row | {"problem_statement": "leave it"}])
    rollouts = await bench.play(recipe, lambda prompt: "true" if "leave it" in prompt else FIX)
    assert list(map(ending, rollouts)) == [1, 0]


async def test_agent_and_tests_run_in_the_projects_own_environment(bubblewrap, bench, issue):
    own = bench.folder / "envs/acme__calc"
    venv.create(own, symlinks=True)
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    bench.write(f"{own}/lib/{version}/site-packages/only_here.py", "SUM = 3")
    script = (
        "cd /testbed && python -c 'import calc, only_here as o; assert calc.add(1, 2) == o.SUM'"
    )
    row = issue | {"eval_script": script, "FAIL_TO_PASS": None, "PASS_TO_PASS": None}
    recipe = quick(bench, [row], "swe.environments=envs")
    (rollout,) = await bench.play(recipe, lambda _: f"python -c 'import only_here' && {FIX}")
    assert ending(rollout) == 1


@pytest.mark.parametrize(
    ("made", "cause"),
    [
        ("envs", "swe.environments is no folder"),
        ("envs/calc/bin/python", "has neither acme__calc-1 nor acme__calc"),
        ("envs/acme__calc/file", "has no bin folder"),
    ],
)
def test_a_missing_environment_is_named_before_the_run(bubblewrap, bench, issue, made, cause):
    bench.write(made, "")
    recipe = quick(bench, [issue], "swe.environments=envs")
    with pytest.raises(InputError, match=f"tasks.jsonl:1: .*{cause}"):
        require_what_rows_need(recipe, training_tasks(recipe))


@pytest.mark.parametrize("name", ["..", ".", "", "../other", "a\0b"])
def test_a_tasks_name_finds_only_an_entry_of_the_environments_folder(tmp_path, name):
    for each in ("bin", "envs/bin", "other/bin"):
        (tmp_path / each).mkdir(parents=True)
    settings = SimpleNamespace(environments=str(tmp_path / "envs"))
    with pytest.raises(InputError, match="has neither"):
        find_environment(settings, {"instance_id": name, "repo": name})


async def test_an_agent_that_keeps_calling_is_ended_and_its_work_is_tested(
    bubblewrap, bench, issue, monkeypatch
):
    monkeypatch.setattr("rollstream.producers.gateway.sessions._GRACE_SECONDS", 0)
    loop = f"agent.command=while true; do python {bench.folder}/agent/quick.py; done"
    (rollout,) = await bench.play(quick(bench, [issue], loop, "agent.max_calls=1"), lambda _: FIX)
    assert (ending(rollout), rollout.record.reward_parts) == (1, {"overflow": 1})


async def test_what_an_agent_did_before_its_time_ran_out_is_tested(bubblewrap, bench, issue):
    (rollout,) = await bench.play(
        quick(bench, [issue], "swe.agent_timeout=5"), lambda _: f"{FIX}; sleep 99"
    )
    assert (ending(rollout), rollout.record.reward_parts) == (1, {"overflow": 1})


@pytest.mark.parametrize(
    ("change", "settings", "reason", "cause"),
    [
        ({"base_commit": "0" * 40}, [], "bad_task", "git read-tree failed"),
        ({"test_patch": "no patch"}, [], "bad_task", "git apply failed"),
        ({}, ["swe.test_command=no-such-runner"], "bad_task", "its tests do not work here"),
        ({"PASS_TO_PASS": ["checks/cases.py::test_gone"]}, [], "bad_task", "test_gone"),
        ({"patch": None, "test_patch": NEEDS_A_PACKAGE}, [], "bad_task", "do not work here"),
        ({}, ["agent.command=no-such-agent"], "agent_error", "no-such-agent: not found"),
    ],
)
async def test_a_broken_set_up_is_no_zero(
    bubblewrap, bench, issue, change, settings, reason, cause
):
    (rollout,) = await bench.play(quick(bench, [issue | change], *settings), lambda _: FIX)
    assert ending(rollout) == reason
    assert cause in rollout.record.detail


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"repo": "../calc"}, "repo must be a name"),
        ({"base_commit": "--output=x"}, "base_commit must be a commit"),
        ({"problem_statement": None}, "problem_statement is missing"),
        ({"FAIL_TO_PASS": "test_sum"}, "FAIL_TO_PASS must be a list"),
        ({"FAIL_TO_PASS": "[]"}, "FAIL_TO_PASS names no test"),
    ],
)
def test_a_broken_row_is_named_with_its_field(bench, issue, change, cause):
    with pytest.raises(InputError, match=f"tasks.jsonl:1: task 'acme__calc-1': {cause}"):
        training_tasks(quick(bench, [issue | change]))


def test_no_link_leads_the_copy_out_of_either_folder(bench):
    work, clean, outside = (bench.folder / name for name in ("work", "clean", "outside"))
    for name in ("outside/secret", "work/linked/planted", "work/new/file.py", "clean/gone.py"):
        bench.write(name, name)
    (work / "stolen").symlink_to(outside / "secret")
    (work / "folder").symlink_to(outside)
    (clean / "linked").symlink_to(outside)
    carry_over(work, clean, [], [])
    assert sorted(each.name for each in clean.iterdir()) == ["linked", "new"]
    assert [each.name for each in outside.iterdir()] == ["secret"]


def test_a_folder_named_test_may_hold_a_source_file(bench):
    for name in ("work/pkg/test/client.py", "work/pkg/test/helper.py", "clean/other.py"):
        bench.write(name, name)
    sources = paths_of("--- a/pkg/test/client.py\n+++ b/pkg/test/client.py\n")
    carry_over(bench.folder / "work", bench.folder / "clean", [], [], sources)
    assert [each.name for each in bench.folder.glob("clean/**/*.py")] == ["client.py"]


@pytest.mark.integration
def test_results_are_read_from_pytest_and_from_unittest():
    output = """PASSED t.py::a[x - y]\n\x1b[31mFAILED\x1b[0m t.py::b - assert 1 - 2\nPASSED t.py::b
test_c (app.Case.test_c) ... ok\ntest_d (app.Case) ... FAIL"""
    found = read_results(output)
    names = ["t.py::a[x - y]", "t.py::a[x", "t.py::b", "test_c (app.Case)", "test_d (app.Case)"]
    assert [found[name] for name in names] == [True, True, False, True, False]
