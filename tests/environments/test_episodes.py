"""Episodes with tools and a user, from the recipe to the trajectory."""

import re
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from aiohttp import web

from rollstream.consumers.masker.masker import apply_masks
from rollstream.data import training_tasks
from rollstream.log.ports import free_ports
from rollstream.producers.evaluation.by_reward import RewardHarness
from rollstream.schemas.rollouts import Group
from tests.support.cli import wait_until
from tests.support.episodes import call, ending, in_turn, provider, results
from tests.support.scripted import sampled_tokens, trained_tokens

COUNTER = '''
import os, pathlib, re, time

TOTAL = {"total": 0}

def add(amount: int) -> dict:
    """Adds to the total."""
    if amount < 0:
        raise ValueError("the amount is negative")
    TOTAL["total"] += amount
    return TOTAL

def misbehave(how: str) -> str:
    if how == "raise once" and not pathlib.Path("raised").exists():
        pathlib.Path("raised").touch()
        raise ConnectionError("the database is away")
    if how == "raise":
        raise ConnectionError("the database is away")
    if how == "die":
        os._exit(1)
    if how == "hold the interpreter":
        re.fullmatch("(a+)+b", "a" * 100)
    if how == "dawdle":
        time.sleep(1)
    if how == "wait for the others":
        while len(list(pathlib.Path().glob("checked-*"))) < 20:
            time.sleep(0.01)
    return "start" + "x" * 5000 + "end" if how == "talk" else "fine"

class Counter:
    instructions = "Count."

    def __init__(self, task):
        self.tools, self.state = [add, misbehave], TOTAL

class Checked(Counter):
    def check(self, transcript):
        pathlib.Path(f"checked-{os.getpid()}").touch()
        return TOTAL["total"]

def check(task, state, transcript):
    return {"total": state["total"], "messages": len(transcript)}

def user(task, messages):
    assert [each["role"] for each in messages] == ["user", "assistant"] * (len(messages) // 2)
    return ["add two", "and three", "thanks ###STOP###"][len(messages) // 2]
'''
ASK = {"prompt": "go"}
WISH = {"user_scenario": {"persona": "Terse.", "instructions": "You want five."}}
FIVE = {"evaluation_criteria": {"actions": [{"name": "add", "arguments": {"amount": 5}}]}}
CUT_OFF = {"message": {"content": "I would"}, "finish_reason": "length"}
CHECKED = "environment.function=counter.py:Checked"


@pytest.fixture(autouse=True)
def counter(bench):
    bench.write("counter.py", COUNTER)


async def test_only_the_policys_own_tokens_are_trained_on(bench):
    settings = ["environment.function=counter.py:Counter", "user.script=counter.py:user"]
    replies = [call("add", amount=2), "two", call("add", amount=3), "five"]
    (rollout,) = await bench.play(bench.recipe([WISH | FIVE], *settings), in_turn(*replies))
    assert [(each["role"], each["content"]) for each in rollout.transcript if each["content"]] == [
        ("system", "Count."),
        ("user", "add two"),
        ("tool", '{"total": 2}'),
        ("assistant", "two"),
        ("user", "and three"),
        ("tool", '{"total": 5}'),
        ("assistant", "five"),
    ]
    assert bench.trained_text(rollout.record) == [f"{reply}<|im_end|>" for reply in replies]
    assert trained_tokens(rollout.record.segments) == sampled_tokens(bench.engine.sampled)
    assert rollout.record.reward == 1
    assert rollout.record.reward_parts == {"turns": 4, "tool_errors": 0, "overflow": 0}


async def test_each_rollout_has_its_own_state_even_in_a_modules_globals(bench):
    recipe = bench.recipe([ASK], CHECKED, "agent.concurrency=2")
    rollouts = await bench.play(recipe, in_turn(call("add", amount=2), "ok"), size=6)
    assert list(map(ending, rollouts)) == [2] * 6


@pytest.mark.parametrize(
    ("replies", "reward"),
    [
        ([call("add", amount=1) + call("add", amount=4), "It is 1,005."], 1),
        ([call("add", amount=4), "It is 1005."], 0),
        ([call("add", amount=5), "Done."], 0),
        (["It is 1005."], 0),
    ],
)
async def test_any_route_to_the_references_state_passes_if_the_user_is_told(bench, replies, reward):
    row = ASK | {
        "evaluation_criteria": FIVE["evaluation_criteria"] | {"communicate_info": ["1,005"]}
    }
    recipe = bench.recipe([row], "environment.function=counter.py:Counter")
    assert list(map(ending, await bench.play(recipe, in_turn(*replies)))) == [reward]


async def test_a_check_of_the_recipes_gets_the_final_state_and_the_transcript(bench):
    recipe = bench.recipe([ASK], CHECKED, "environment.check=counter.py:check")
    (rollout,) = await bench.play(recipe, in_turn(call("add", amount=7), "ok"))
    assert (rollout.record.reward, rollout.record.reward_parts["messages"]) == (12, 5)


@pytest.mark.parametrize("action", [{"name": "ad"}, {"name": "add", "arguments": {"amount": -1}}])
async def test_a_reference_that_fails_does_not_reward_idleness(bench, action):
    row = ASK | {"evaluation_criteria": {"actions": [action]}}
    recipe = bench.recipe([row], "environment.function=counter.py:Counter")
    (rollout,) = await bench.play(recipe, in_turn("No."))
    assert ending(rollout) == "bad_task"
    assert "evaluation_criteria.actions.0 fails" in rollout.record.detail


async def test_the_order_within_a_set_does_not_count(bench):
    code = """
    class Bag:
        def __init__(self, task):
            self.state, self.tools = {"bag": set()}, [self.put]
        def put(self, number: int):
            self.state["bag"].add(number)
    """
    bench.write("bag.py", code)
    actions = [{"name": "put", "arguments": {"number": number}} for number in (0, 8)]
    recipe = bench.recipe(
        [ASK | {"evaluation_criteria": {"actions": actions}}], "environment.function=bag.py:Bag"
    )
    assert (
        ending(
            *await bench.play(recipe, in_turn(call("put", number=8) + call("put", number=0), "ok"))
        )
        == 1
    )


async def test_an_answer_in_json_is_no_tool_call_and_may_be_all_that_is_checked(bench):
    row = ASK | {"evaluation_criteria": {"communicate_info": ["bob"]}}
    recipe = bench.recipe([row], "environment.function=counter.py:Counter")
    (rollout,) = await bench.play(recipe, in_turn('{"name": "Bob", "balance": 70}'))
    assert (ending(rollout), results(rollout)) == (1, [])
    assert ending(*await bench.play(recipe, in_turn("Ann"))) == 0


async def test_a_rows_context_stays_out_of_the_prompt(bench):
    rows = [ASK | FIVE | own for own in ({"context": "secret"}, {"context": {"seed": 1}})]
    recipe = bench.recipe(rows, "environment.function=counter.py:Counter")
    for rollout in await bench.play(recipe, in_turn(call("add", amount=5), "five")):
        assert (rollout.transcript[1]["content"], ending(rollout)) == ("go", 1)


async def test_a_reward_function_overrules_even_a_broken_checker(bench):
    bench.write("reward.py", "def reward(task, transcript): return len(transcript)")
    recipe = bench.recipe([ASK | {"checker": "("}], CHECKED, "reward.function=reward.py:reward")
    assert ending(*await bench.play(recipe, in_turn("ok"))) == 3


async def test_an_episode_that_nothing_checks_fails_and_says_so(bench):
    recipe = bench.recipe([ASK], "environment.function=counter.py:Counter")
    (rollout,) = await bench.play(recipe, in_turn("ok"))
    assert "has no check" in rollout.record.detail


WRONG_CALLS = {
    "<tool_call>{}</tool_call>": "malformed",
    '<tool_call>\n{"name": "add", "arguments": {"amount": ': "malformed",
    '{"name": "add", "arguments": {"amount": 1}}': "malformed",
    call("ad", amount=1): "there is no tool 'ad': did you mean add?",
    call("__init__"): "there are add, misbehave",
    call("add"): "amount: Field required",
    call("add", amount="many"): "amount: Input should be a valid integer",
    call("add", amount=1, twice=True): "twice: Extra inputs",
    call("add", amount=-1): "the amount is negative",
}


async def test_a_wrong_call_goes_back_to_the_model_which_can_then_mend_it(bench):
    replies = [*WRONG_CALLS, call("add", amount=1), "ok"]
    (rollout,) = await bench.play(bench.recipe([ASK], CHECKED), in_turn(*replies))
    for result, wanted in zip(results(rollout)[:-1], WRONG_CALLS.values(), strict=True):
        assert result.startswith("Error: ")
        assert wanted in result
    assert (ending(rollout), rollout.record.reward_parts["tool_errors"]) == (1, len(WRONG_CALLS))
    assert trained_tokens(rollout.record.segments) == sampled_tokens(bench.engine.sampled)


def as_asked(prompt):
    how = re.search(r"user\n(.*?)<", prompt)[1]
    return in_turn(call("misbehave", how=how) + call("add", amount=1), "ok")(prompt)


async def test_a_broken_environment_is_tried_again_and_never_scores_zero(bench):
    ways = ["raise once", "raise", "die", "hold the interpreter", "nothing"]
    limits = ["environment.tool_timeout=3", "environment.retries=1"]
    recipe = bench.recipe([{"prompt": how} for how in ways], CHECKED, *limits)
    rollouts = await bench.play(recipe, as_asked)
    assert list(map(ending, rollouts)) == [1, *["environment_error"] * 3, 1]
    details = [rollout.record.detail for rollout in rollouts[1:4]]
    assert re.search(
        r"misbehave raised ConnectionError: .* at .*counter.py:18, on tasks", details[0]
    )
    assert "ended its process" in details[1]
    assert "no answer within 3 s" in details[2]
    assert len(bench.trained_text(rollouts[0].record)) == 2, "the first try is not trained on"


async def test_slow_tools_hold_up_only_their_own_rollouts(bench):
    """The slow ones come first, and return only when all the others are through."""
    rows = [{"prompt": "wait for the others"}] * 20 + [{"prompt": "nothing"}] * 20
    rollouts = await bench.play(bench.recipe(rows, CHECKED, "environment.retries=0"), as_asked)
    assert list(map(ending, rollouts)) == [1] * 40


async def test_a_long_result_keeps_both_its_ends(bench):
    recipe = bench.recipe([{"prompt": "talk"}], CHECKED, "environment.max_tool_output=100")
    (rollout,) = await bench.play(recipe, as_asked)
    assert results(rollout)[0] == f"start{'x' * 45}\n[4,908 characters left out]\n{'x' * 47}end"


@pytest.mark.parametrize(
    ("limit", "calls"),
    [("max_turns=3", [3]), ("max_tokens=900", [7]), ("max_seconds=2.5", [1, 2, 3])],
)
async def test_each_limit_ends_an_episode_which_is_then_scored(bench, limit, calls):
    slow = call("misbehave", how="dawdle") if "seconds" in limit else ""
    recipe = bench.recipe([ASK], CHECKED, f"environment.{limit}")
    (rollout,) = await bench.play(recipe, in_turn(call("add", amount=1) + slow))
    assert rollout.record.reward_parts["overflow"] == 1
    assert rollout.record.reward in calls
    assert not rollout.record.masked
    assert rollout.record.depth() <= (900 if "tokens" in limit else 2000)


async def test_a_prompt_that_is_over_the_limit_is_the_tasks_fault(bench):
    recipe = bench.recipe([ASK], CHECKED, "environment.max_tokens=50")
    (rollout,) = await bench.play(recipe, in_turn("ok"))
    assert ending(rollout) == "bad_task"
    assert "environment.max_tokens (50)" in rollout.record.detail


def endless_if_asked(prompt):
    return call("add", amount=1) if "endless" in prompt else "ok"


async def test_a_masked_episode_keeps_its_reward_and_loses_its_tokens(bench):
    limits = ["environment.max_turns=2", "environment.overflow=mask"]
    recipe = bench.recipe([{"prompt": "endless"}, ASK], CHECKED, *limits)
    pair = [rollout.record for rollout in await bench.play(recipe, endless_if_asked)]
    assert [(each.reward, each.masked) for each in pair] == [(2, True), (0, None)]
    group = Group(group="g", trajectories=pair, advantages=[1.0, -1.0])
    wanted = np.repeat([False, True], [each.sampled_count for each in pair])
    for scored in (
        None,
        np.concatenate([s.logprobs for t in pair for s in t.segments if s.sampled]),
    ):
        assert (
            apply_masks(group, scored, 0, recipe.rejection_sampling).keep.tolist()
            == wanted.tolist()
        )


async def test_overflow_is_dropped_in_training_and_still_counts_in_evaluation(bench):
    limits = ["environment.max_turns=2", "environment.overflow=drop"]
    recipe = bench.recipe([{"prompt": "endless"}, ASK], CHECKED, *limits)
    assert list(map(ending, await bench.play(recipe, endless_if_asked))) == ["overflow", 0]
    judge = RewardHarness(recipe, training_tasks(recipe), bench.policy(endless_if_asked))
    measures = await judge.measure()
    assert (measures.evaluation(0).rows, measures.metrics["pass^1"].mean) == (2, 0.5)


async def test_a_model_plays_the_user_from_the_other_side_and_sees_no_tools(bench, monkeypatch):
    monkeypatch.setenv("USER_KEY", "secret")

    def answer(body):
        time.sleep(1.2)  # which is not counted against environment.max_seconds
        return "five, please" if len(body["messages"]) == 2 else "###STOP###"

    async with provider(answer) as (url, requests):
        user = [f"user.url={url}", "user.model=m", "user.key_env=USER_KEY"]
        recipe = bench.recipe([WISH], CHECKED, "environment.max_seconds=1", *user)
        (rollout,) = await bench.play(recipe, in_turn("wait " + call("add", amount=5), "done"))
    assert (ending(rollout), rollout.record.reward_parts["overflow"]) == (5, 0)
    system, _, *heard = requests[-1]["messages"]
    assert system["content"].endswith("Terse.\nYou want five.")
    assert heard == [
        {"role": "assistant", "content": "five, please"},
        {"role": "user", "content": "done"},
    ]
    assert (requests[-1]["key"], requests[-1]["model"]) == ("Bearer secret", "m")
    assert "You want five" not in str(rollout.transcript)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: web.Response(status=503), "answered 503"),
        (lambda: web.Response(status=401, text="secret is wrong"), "<key> is wrong"),
        (lambda: web.Response(text="<html>"), "no chat completion"),
        (lambda: " ", "said nothing"),
        (lambda: web.json_response({"choices": [CUT_OFF]}), "cut off by user.max_tokens"),
    ],
)
async def test_a_user_that_fails_drops_the_rollout(bench, monkeypatch, fault, cause):
    monkeypatch.setenv("USER_KEY", "secret")
    async with provider(lambda body: "hi" if len(body["messages"]) == 2 else fault()) as (
        url,
        seen,
    ):
        user = [f"user.url={url}", "user.model=m", "user.key_env=USER_KEY"]
        (rollout,) = await bench.play(bench.recipe([WISH], CHECKED, *user), in_turn("ok"))
    assert ending(rollout) == "user_error"
    assert cause in rollout.record.detail
    assert sum(len(body["messages"]) == 2 for body in seen) == 3


async def test_a_local_model_plays_the_user(bench):
    user = [f"user.path={bench.model}", "user.max_tokens=2000", "environment.max_turns=2"]
    (rollout,) = await bench.play(bench.recipe([WISH], CHECKED, *user), in_turn("ok"))
    assert [each["role"] for each in rollout.transcript] == ["system", *["user", "assistant"] * 2]
    assert bench.trained_text(rollout.record) == ["ok<|im_end|>"] * 2


SERVER = '''
import json, os
from mcp.server.mcpserver import MCPServer

server = MCPServer("notes", instructions="Keep notes.")
notes = [json.load(open(os.environ["ROLLSTREAM_TASK"]))["prompt"]]
assert not os.listdir(os.environ["ROLLSTREAM_STATE_DIR"])

@server.tool()
def note(text: str) -> str:
    """Keeps a note."""
    if text == "die":
        os._exit(1)
    notes.append(text)
    return f"{len(notes)} notes"

@server.resource("notes://all")
def everything() -> str:
    return json.dumps(notes)

server.run()
'''


async def test_an_mcp_server_is_started_for_each_rollout_and_its_resources_are_the_state(bench):
    bench.write("server.py", SERVER)
    wanted = {"evaluation_criteria": {"actions": [{"name": "note", "arguments": {"text": "milk"}}]}}
    rows = [{"prompt": word} | wanted for word in ("milk", "eggs", "die")]
    recipe = bench.recipe(rows, "environment.mcp=python server.py", "environment.retries=0")

    def react(prompt):
        word = re.search(r"user\n(.*?)<", prompt)[1]
        return in_turn(call("note", words=word), call("note", text=word), "ok")(prompt)

    rollouts = await bench.play(recipe, react)
    assert list(map(ending, rollouts)) == [1, 0, "environment_error"]
    assert rollouts[0].transcript[0]["content"] == "Keep notes."
    assert [text.startswith("Error") or text for text in results(rollouts[1])] == [True, "2 notes"]


HTTP_SERVER = """
import sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("doubler")

@server.tool()
def double(number: int) -> int:
    return 2 * number

server.run("streamable-http", port=int(sys.argv[1]))
"""


async def test_an_mcp_server_is_reached_by_its_url_and_its_absence_is_no_zero(bench):
    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}/mcp"
    row = {"prompt": "twice 21", "evaluation_criteria": {"communicate_info": ["42"]}}
    recipe = bench.recipe([row], f"environment.mcp={url}", "environment.retries=0")
    policy = in_turn(call("double", number=21), "42")
    with subprocess.Popen([sys.executable, "-c", HTTP_SERVER, str(port)]) as server:
        try:
            wait_until(listens)
            rollouts = await bench.play(recipe, policy, size=2)
        finally:
            server.kill()
    assert [(ending(each), results(each)) for each in rollouts] == [(1, ["42"])] * 2
    (lost,) = await bench.play(recipe, policy)
    assert ending(lost) == "environment_error"
    assert f"the MCP server {url}" in lost.record.detail


async def test_a_command_that_is_no_mcp_server_is_named(bench):
    recipe = bench.recipe([{"prompt": "hi"}], "environment.mcp=exit 1", "environment.retries=0")
    (lost,) = await bench.play(recipe, in_turn("hello"))
    assert "cannot reach the MCP server exit 1: Connection closed" in lost.record.detail


async def test_what_failed_in_a_task_group_is_named(bench):
    bench.write("broken.py", "def make(task): raise ExceptionGroup('some', [OSError('no disk')])")
    recipe = bench.recipe([{"prompt": "hi"}], "environment.function=broken.py:make")
    (lost,) = await bench.play(recipe, in_turn("hello"))
    assert "raised OSError: no disk" in lost.record.detail


async def test_a_model_that_is_both_user_and_judge_is_loaded_once(bench, monkeypatch):
    from rollstream.producers.chat_clients import local

    loads, load = [], local.open_policy
    monkeypatch.setattr(local, "open_policy", lambda recipe: loads.append(1) or load(recipe))
    models = [f"{who}={{path: {bench.model}, max_tokens: 4}}" for who in ("user", "judge")]
    await bench.play(bench.recipe([WISH], CHECKED, *models, "judge.rubric=Kind?"), in_turn("ok"))
    assert loads == [1]
