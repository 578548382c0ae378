"""Against the real τ²-bench. ROLLSTREAM_TAU2 names its checkout, which has a `.venv`."""

import copy
import json
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from rollstream.data import training_tasks
from rollstream.producers.environments.episode import Environment
from rollstream.producers.evaluation.by_reward import RewardHarness
from rollstream.producers.synth.checks import check_task
from rollstream.producers.synth.steps import Rejected
from tests.support.cli import rollstream
from tests.support.episodes import call, ending, in_turn, provider, results
from tests.support.pages import ROOT
from tests.support.scripted import sampled_tokens, trained_tokens

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

USER = """
def user(task, messages):
    own = [a for a in task["evaluation_criteria"]["actions"] or () if a.get("requestor") == "user"]
    if not messages:
        return f"This is episode {task['id']}."
    if (done := sum(each["role"] == "tool" for each in messages)) < len(own):
        return {"tool_calls": [own[done]]}
    return "###STOP###"
"""
WRITES = ("cancel_", "exchange_", "modify_", "return_")


@pytest.fixture(scope="module")
def checkout():
    if not os.environ.get("ROLLSTREAM_TAU2"):
        pytest.skip("set ROLLSTREAM_TAU2 to a checkout of sierra-research/tau2-bench with a .venv")
    return Path(os.environ["ROLLSTREAM_TAU2"])


@pytest.fixture
def settings(bench, checkout):
    bench.write("user.py", USER)
    bench.context = 400_000  # a token is a byte here
    return [
        f"environment.tau2.python={checkout}",
        "user.script=user.py:user",
        "agent.concurrency=4",
    ]


def tasks_of(checkout, domain, name="tasks.json"):
    return json.loads((checkout / "data/tau2/domains" / domain / name).read_text())


def oracle(checkout, kind, question):
    command = [checkout / ".venv/bin/python", ROOT / "tests/support/tau2_oracle.py", kind]
    env = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    done = subprocess.run(
        command, input=json.dumps(question), env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def actions_of(task):
    return task["evaluation_criteria"]["actions"] or []


def acting(actions_by_id):
    """A policy that makes an episode's calls one by one, and then ends its turn."""

    def react(prompt):
        actions = actions_by_id(re.search(r"This is episode (.*?)\.<", prompt)[1])
        own = [call(a["name"], **a["arguments"]) for a in actions if a.get("requestor") != "user"]
        return in_turn("the benchmark's greeting", *own, "Done.")(prompt)

    return react


def spoiled(actions):
    """The last write gets another reason, another address, or an order or item of nobody's."""
    actions = copy.deepcopy(actions)
    arguments = [each for each in actions if each["name"].startswith(WRITES)][-1]["arguments"]
    if "reason" in arguments:
        other = {"no longer needed", "ordered by mistake"} - {arguments["reason"]}
        arguments["reason"] = other.pop()
    elif "address1" in arguments:
        arguments["address1"] += " rear"
    else:
        arguments["order_id"] = "#W0000000"
    return actions


async def test_the_114_retail_references_get_the_benchmarks_own_database_reward(
    bench, checkout, settings
):
    tasks = tasks_of(checkout, "retail")
    actions = {task["id"]: actions_of(task) for task in tasks}
    rollouts = await bench.play(bench.recipe(tasks, *settings), acting(actions.get))
    ours = [each.record.reward_parts["db"] for each in rollouts]
    assert ours == oracle(checkout, "db", list(actions.items())) == [1] * 114
    assert [len(results(each)) for each in rollouts] == list(map(len, actions.values()))
    assert not any("nl_assertion" in each.record.reward_parts for each in rollouts)


async def test_a_spoiled_write_gets_zero_as_it_does_from_the_benchmark(bench, checkout, settings):
    tasks = [
        t
        for t in tasks_of(checkout, "retail")
        if any(a["name"].startswith(WRITES) for a in actions_of(t))
    ]
    actions = {task["id"]: spoiled(actions_of(task)) for task in tasks}
    rollouts = await bench.play(bench.recipe(tasks, *settings), acting(actions.get))
    ours = dict(zip(actions, map(ending, rollouts), strict=True))
    assert list(ours.values()) == oracle(checkout, "db", list(actions.items()))
    # The benchmark refuses this task's own write, so its reference changes nothing.
    assert (ours.pop("105"), oracle(checkout, "db", [("105", [])])) == (1, [1])
    assert list(ours.values()) == [0] * 103


async def test_airline_references_pass_and_without_their_last_call_are_scored_alike(
    bench, checkout, settings
):
    if not (checkout / "data/tau2/domains/airline/db.json").exists():
        pytest.skip("the checkout lacks airline's db.json")
    tasks = tasks_of(checkout, "airline")

    async def rewards(actions):
        rollouts = await bench.play(bench.recipe(tasks, *settings), acting(actions.get))
        ours = [each.record.reward_parts["db"] for each in rollouts]
        assert ours == oracle(checkout, "airline_db", list(actions.items()))
        return ours

    assert await rewards({task["id"]: actions_of(task) for task in tasks}) == [1] * 50
    assert 0 in await rewards({task["id"]: actions_of(task)[:-1] for task in tasks})


async def test_our_pass_hat_k_is_the_benchmarks(bench, checkout, settings):
    tasks = tasks_of(checkout, "retail")[:5]
    passes = {task["id"]: number for number, task in enumerate(tasks)}
    begun = Counter()

    def react(prompt):
        name = re.search(r"This is episode (.*?)\.<", prompt)[1]
        if prompt.count("<|im_start|>assistant") > 2:
            return "Done."
        begun[name] += 1
        own = actions_of(tasks[passes[name]]) if begun[name] <= passes[name] else []
        return "".join(call(a["name"], **a["arguments"]) for a in own) or "No."

    recipe = bench.recipe(tasks, *settings, "eval.samples=4", "rollout.max_new_tokens=9000")
    ours = (
        await RewardHarness(recipe, training_tasks(recipe), bench.policy(react)).measure()
    ).metrics
    rewards = {name: [1] * count + [0] * (4 - count) for name, count in passes.items()}
    theirs = {f"pass^{k}": value for k, value in oracle(checkout, "pass_hat", rewards)}
    assert list(theirs) == ["pass^1", "pass^2", "pass^3", "pass^4"]
    assert {name: ours[name].mean for name in theirs} == pytest.approx(theirs, abs=1e-12)


async def test_in_telecom_the_user_calls_tools_of_its_own(bench, checkout, settings):
    tasks = tasks_of(checkout, "telecom", "tasks_small.json")
    tasks = [task | {"id": str(number)} for number, task in enumerate(tasks)]
    actions = {task["id"]: actions_of(task) for task in tasks}
    rollouts = await bench.play(bench.recipe(tasks, *settings), acting(actions.get))
    assert list(map(ending, rollouts)) == [1] * len(tasks)
    bench.write("user.py", "def user(task, messages): return '###STOP###' if messages else 'Hi'")
    assert (
        list(map(ending, await bench.play(bench.recipe(tasks[:3], *settings), lambda _: "No.")))
        == [0] * 3
    )


async def test_both_sides_of_the_check_start_from_a_tasks_own_database(bench, checkout, settings):
    database = tasks_of(checkout, "retail", "db.json")
    order = next(each for each in database["orders"].values() if each["status"] == "pending")
    database["orders"] = {"#W1": order | {"order_id": "#W1"}}
    bench.write("tau2_rl_database/one.json", json.dumps(database))
    action = {
        "name": "cancel_pending_order",
        "arguments": {"order_id": "#W1", "reason": "no longer needed"},
    }
    row = {
        "user_scenario": {
            "instructions": {"domain": "retail", "reason_for_call": "Cancel #W1: no longer needed"}
        },
        "evaluation_criteria": json.dumps({"actions": [action]}),
        "db_path": "tau2_rl_database/one.json",
    }
    recipe = bench.recipe([row | {"id": "does"}, row | {"id": "idles"}], *settings)
    rollouts = await bench.play(recipe, acting({"does": [action], "idles": []}.get))
    assert list(map(ending, rollouts)) == [1, 0]
    async with Environment.open(recipe) as environment:  # as `synth` checks a task
        task = training_tasks(recipe)[0].row
        assert await check_task(environment, task, 1)
        with pytest.raises(Rejected, match="doing nothing passes"):
            await check_task(environment, task | {"evaluation_criteria": {"actions": []}}, 1)


async def test_the_policys_mistakes_are_scored_and_its_calls_mended(bench, checkout, settings):
    task = tasks_of(checkout, "retail")[0]
    right = [call(a["name"], **a["arguments"]) for a in actions_of(task)]
    recipe = bench.recipe([task], *settings)
    wrong = ["<tool_call>{}</tool_call>", call("no_such_tool")]
    (mended,) = await bench.play(recipe, in_turn("", *wrong, *right, "Done."))
    assert ending(mended) == 1
    assert "malformed" in results(mended)[0]
    assert results(mended)[1].startswith("Error")
    assert trained_tokens(mended.record.segments) == sampled_tokens(bench.engine.sampled)
    for policy in (in_turn("", " "), in_turn("", wrong[0])):
        assert ending(*await bench.play(recipe, policy)) == 0
    endless = bench.recipe(
        [task], *settings, "environment.tau2.max_steps=6", "environment.overflow=drop"
    )
    assert ending(*await bench.play(endless, in_turn("", right[0]))) == "overflow"


async def test_a_judge_decides_the_assertions_and_models_play_the_user(bench, checkout, settings):
    task = next(
        t for t in tasks_of(checkout, "retail") if t["evaluation_criteria"].get("nl_assertions")
    )
    count = len(task["evaluation_criteria"]["nl_assertions"])
    verdicts = iter([[True] * count, [False] * count, []])

    def answer(body):
        if body["model"] == "user":
            return "###STOP###" if len(body["messages"]) > 2 else f"This is episode {task['id']}."
        return json.dumps({"results": [{"metExpectation": each} for each in next(verdicts)]})

    async with provider(answer) as (url, requests):
        models = [f"{who}={{url: '{url}', model: {who}}}" for who in ("user", "judge")]
        recipe = bench.recipe(
            [task], *settings, *models, "agent.concurrency=1", "environment.retries=0"
        )
        rollouts = await bench.play(recipe, acting(lambda _: actions_of(task)), size=3)
    assert list(map(ending, rollouts)) == [1, 0, "judge_error"]
    assert (
        task["user_scenario"]["instructions"]["known_info"] in requests[0]["messages"][0]["content"]
    )


def test_eval_labels_a_score_without_the_judge(bench, checkout, settings, tmp_path):
    mock = [
        f"data.eval={checkout}/data/tau2/domains/mock/tasks.json",
        "environment.tau2.domain=mock",
    ]
    bench.recipe(tasks_of(checkout, "mock"), *settings)
    short = ["rollout.max_new_tokens=8", "eval.samples=2", "eval.max_rows=2"]
    output = rollstream("eval", "recipe.yaml", *settings, *mock, *short, cwd=tmp_path).stdout
    assert "unofficial: no judge model" in output
    assert "pass^2" in output


CAST = """
import json, os

def writer(about, messages):
    if about["stage"] != "task":
        plan = {"synthesis": "people who cancel", "evaluation": "nothing else changes"}
        return json.dumps(plan | {"sound": True, "blame": "nobody"})
    order = os.listdir("orders")[0]
    os.remove(f"orders/{order}")
    wish = f"Cancel {order} as it is no longer needed"
    return json.dumps({"actions": [cancel(order)], "reason_for_call": wish})

def cancel(order):
    arguments = {"order_id": order, "reason": "no longer needed"}
    return {"name": "cancel_pending_order", "arguments": arguments}

def user(task, messages):
    return "###STOP###" if messages else task["user_scenario"]["instructions"]["reason_for_call"]

def agent(task, messages):
    if messages[-1]["role"] == "tool":
        return "Done."
    return {"tool_calls": [cancel(messages[-1]["content"].split()[1])]}
"""


def test_synth_writes_retail_tasks_that_can_be_trained_on(bench, checkout, settings, on_cluster):
    orders = tasks_of(checkout, "retail", "db.json")["orders"]
    by_status = {each["status"]: name for name, each in orders.items()}
    for status in ("pending", "delivered"):
        bench.write(f"orders/{by_status[status]}", "")
    bench.write("cast.py", CAST)
    bench.recipe(tasks_of(checkout, "retail")[:1], *settings)
    cast = [f"synth.{who}.script=cast.py:{who}" for who in ("writer", "agent")]
    cast += ["user.script=cast.py:user", "environment.tau2.domain=retail", "synth.concurrency=1"]
    size = ["synth.rounds=1", "synth.plans=1", "synth.tasks_per_plan=2"]
    done = rollstream(
        "synth", "recipe.yaml", *settings, *cast, *size, *on_cluster, cwd=bench.folder
    )
    assert "1 of 2 tasks kept (1 action_fails); 1 of 1 dialogues kept" in done.stdout
    (task,) = training_tasks(bench.recipe([], *settings, "data.train=run/rl.jsonl"))
    assert actions_of(task.row)[0]["arguments"]["order_id"] == by_status["pending"]
