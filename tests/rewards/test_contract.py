"""What both runners promise."""

import io
import sys

import pytest

from rollstream.producers.rewards.interface import RewardFailed, Score
from rollstream.schemas.errors import InputError

pytestmark = pytest.mark.integration

both_runners = pytest.mark.parametrize("inline", [False, True], ids=["pool", "inline"])
both_kinds = pytest.mark.parametrize("kind", ["def", "async def"])

EVALUATE = """
import json, sys
import numpy as np
{kind} reward(task, transcript):
    print("noise")
    return eval(task["code"])
"""
SCORES = {
    "transcript[-1]['content'] == '18'": Score(1.0, {}),
    "np.float32(0.5)": Score(0.5, {}),
    "np.bool_(True)": Score(1.0, {}),
    "{'right': 1, 'short': np.float64(0.25)}": Score(1.25, {"right": 1.0, "short": 0.25}),
    "{'reward': 0, 'length': 9}": Score(0.0, {"reward": 0.0, "length": 9.0}),
}
FAILURES = {
    "task['answer']": "raised KeyError: 'answer' at {file}:5",
    "json.loads('')": "(char 0) at {file}:5",
    "sys.exit(3)": "raised SystemExit: 3 at {file}:5",
    "float('nan')": "returned nan",
    "1e31": "not a finite number",
    "10**400": "not a number",
    "None": "returned None",
    "'1.0'": "returned '1.0'",
    "np.str_('1')": "not a number",
    "np.ones(2)": "not a number",
    "{}": "returned 0 parts",
    "dict.fromkeys(map(str, range(257)), 0)": "returned 257 parts",
    "{'reward': 1, 'x': float('inf')}": "returned inf for the part 'x'",
    "{'x': None}": "returned None for the part 'x'",
    "{1: 1}": "is not text",
    "{'': 1}": "named a part ''",
}


@both_runners
@both_kinds
async def test_results_and_failures(start, inline, kind, tmp_path):
    score = await start(EVALUATE.format(kind=kind), inline)
    for code, message in FAILURES.items():
        with pytest.raises(RewardFailed) as failure:
            await score(code=code)
        assert failure.value.reason == "reward_error"
        assert message.format(file=tmp_path / "judge.py") in str(failure.value)
        assert str(failure.value).startswith("the reward judge.py:reward ")
        assert str(failure.value).endswith("train.jsonl:7")
    for code, expected in SCORES.items():
        assert await score(code=code) == expected


@both_runners
async def test_a_reward_that_needs_the_main_thread_is_not_a_wrong_answer(start, inline):
    code = """
        import asyncio, signal
        def reward(task, transcript):
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.alarm(5)
            right = asyncio.run(asyncio.sleep(0, transcript[-1]["content"] == "18"))
            signal.alarm(0)
            return right
    """
    assert (await (await start(code, inline))()).total == 1


@both_runners
@pytest.mark.parametrize(
    ("kind", "wait"),
    [("def", "time.sleep"), ("async def", "await asyncio.sleep"), ("async def", "time.sleep")],
)
async def test_the_time_out_ends_one_call(start, inline, kind, wait):
    code = f"""
        import asyncio, time
        {kind} reward(task, transcript):
            try:
                {wait}(task["seconds"])
            except BaseException:
                return 0
            return 1
    """
    score = await start(code, inline, timeout=0.3)
    with pytest.raises(RewardFailed, match=r"reward\.timeout \(0\.3 s\), on train") as failure:
        await score(seconds=1000)
    assert failure.value.reason == "reward_timeout"
    assert (await score(seconds=0)).total == 1


@both_runners
async def test_neighbours_and_a_decorated_async_function(start, inline, tmp_path):
    (tmp_path / "neighbour.py").write_text("async def check(row):\n    return 1 / row.pop()\n")
    code = "from neighbour import check\nreward = lambda task, transcript: check(task['n'])"
    score = await start(code, inline)
    divisors = [2]
    assert (await score(n=divisors)).total == 0.5
    assert divisors == [2]
    with pytest.raises(RewardFailed, match=r"ZeroDivisionError.*neighbour\.py:2"):
        await score(n=[0])


async def test_a_file_named_like_a_standard_module(start, tmp_path):
    (tmp_path / "math.PY").write_text("import math\nreward = lambda *_: math.sqrt(len(__file__))")
    score = await start("", function=f"{tmp_path}/math.PY:reward")
    assert (await score()).total > 1


@both_runners
async def test_a_module_can_be_named(start, inline):
    score = await start("", inline, function="rollstream.producers.rewards.maths:reward")
    assert (await score(answer=18)).total == 1
    assert (await score(answer=r"\sqrt{324}")).total == 1  # which starts math-verify's process


@pytest.mark.parametrize(
    ("code", "function", "message"),
    [
        ("x = 1\ndef reward(:", None, r"judge\.py:2: the reward has a syntax error"),
        (
            "x = 1\nimport absent_package",
            None,
            r"No module named 'absent_package' at .*judge\.py:2",
        ),
        ("raise SystemExit(1)", None, r"raised SystemExit: 1 at .*judge\.py:1"),
        ("def rewards(a, b): ...", None, "has no function reward: did you mean rewards?"),
        (
            "x = 1\ndef reward(reply): ...",
            None,
            r"judge\.py:2: a reward takes \(task, transcript\)",
        ),
        ("", "absent.module:f", "the module absent.module, which is neither installed"),
        ("", "/absent/file.py:f", "/absent/file.py does not exist"),
    ],
)
async def test_a_function_that_cannot_be_loaded(start, code, function, message):
    with pytest.raises(InputError, match=message):
        await start(code, inline=True, **({"function": function} if function else {}))


async def test_inline_the_time_out_waits_for_a_debugger(start, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("import time; time.sleep(0.4)\ncontinue\n"))
    code = """
        import pdb
        def reward(task, transcript):
            pdb.Pdb(nosigint=True, readrc=False).set_trace()
            return 1
    """
    assert (await (await start(code, inline=True, timeout=0.2))()).total == 1
