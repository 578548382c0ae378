"""An agent that loops is refused, ended if need be, and trained on."""

import asyncio
import json

import numpy as np
import openai
import pytest

from rollstream.algorithms.advantages import with_lowest_rewards
from rollstream.cli.commands import trying
from rollstream.consumers.grouper.group import OpenGroup, close_group
from rollstream.data import training_tasks
from rollstream.planning.trial import trial_group
from rollstream.producers.agents import gateway_client
from rollstream.producers.evaluation.by_reward import RewardHarness
from rollstream.producers.gateway import sessions
from rollstream.producers.jobs import Job
from rollstream.producers.rollout.in_process import local_rollouts
from rollstream.producers.rollout.single_turn import FinishedRollout
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Task
from tests.support.episodes import Bench
from tests.support.gateway import in_memory, user
from tests.support.records import recipe, trajectory

AGENT = """
import asyncio, contextlib, json, os, sys, time, urllib.error, urllib.request

def ask(url, key, text, **headers):
    body = json.dumps({"messages": [{"role": "user", "content": text}], "temperature": 0}).encode()
    headers = {"x-api-key": key} | {name.replace("_", "-"): n for name, n in headers.items()}
    urllib.request.urlopen(urllib.request.Request(f"{url}/chat/completions", body, headers))

def goes_on(task, url, key):
    try:
        ask(url, key, str(time.time()))
    except urllib.error.HTTPError:
        if task["plan"] == "raises":
            raise
        return task["plan"] == "insists"
    return task["plan"] != "behaves"

def act(task, url, key):
    if task["plan"] == "retries":
        ask(url, key, "a"), ask(url, key, "a", x_stainless_retry_count="1"), ask(url, key, "b")
        return 1
    if task["plan"] in ("overflows", "compacts"):
        ask(url, key, "a")
        with contextlib.suppress(*[OSError] * (task["plan"] == "compacts")):
            ask(url, key, "a " * 20_000)
        ask(url, key, "b")
        raise KeyError("a fault of its own")
    while goes_on(task, url, key):
        time.sleep(0.01)
    return -2

async def run(task, url, key):
    while await asyncio.to_thread(goes_on, task, url, key):
        await asyncio.sleep(0.01)
    return -2

def reward(task, transcript):
    return 7

if __name__ == "__main__":
    print(act(json.load(sys.stdin), os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]))
"""
REMOTE = {"agent": {"remote": True, "max_calls": 3}, "data": {"train": "tasks"}}


@pytest.fixture
def bench(tmp_path, chat_model, monkeypatch):
    monkeypatch.setattr(sessions, "_GRACE_SECONDS", 0)
    monkeypatch.setattr(gateway_client, "_POLL_SECONDS", 0.02)
    bench = Bench(tmp_path, chat_model)
    bench.write("agent.py", AGENT)
    return bench


def with_plans(bench, plans, *overrides):
    return bench.recipe([{"plan": plan, "prompt": "hi"} for plan in plans], *overrides)


@pytest.mark.parametrize("way", ["function=agent.py:run", "function=agent.py:act", "command"])
async def test_a_loop_is_trained_with_the_agents_reward_or_as_unscored(bench, way):
    way = f"command=python {bench.folder}/agent.py" if way == "command" else way
    plans = ["gives up", "raises", "insists"]
    settings = with_plans(bench, plans, f"agent.{way}", "agent.max_calls=3")
    records = [each.record for each in await bench.play(settings, lambda _: "ok")]
    assert [(each.reward, each.unscored) for each in records] == [(-2, None), (0, True), (0, True)]
    assert [len(each.turn_lengths()) for each in records] == [3, 3, 3]


async def test_outgrowing_the_context_is_a_loop_too_unless_the_agent_goes_on(bench):
    settings = with_plans(bench, ["overflows", "compacts"], "agent.function=agent.py:act")
    looped, crashed = (each.record for each in await bench.play(settings, lambda _: "ok"))
    assert (looped.unscored, looped.turn_lengths() != []) == (True, True)
    assert crashed.reason == "agent_error"


async def test_a_reward_function_scores_a_loop_and_an_ended_agent_frees_its_process(bench):
    settings = ["agent.function=agent.py:act", "reward.function=agent.py:reward"]
    settings += ["agent.max_calls=2", "agent.concurrency=1"]
    rollouts = await bench.play(with_plans(bench, ["insists", "raises"], *settings), lambda _: "ok")
    assert [(each.record.reward, each.record.unscored) for each in rollouts] == [(7, None)] * 2


async def test_evaluation_counts_a_loop_as_its_lowest_and_samples_by_its_own_settings(bench):
    overrides = ["agent.function=agent.py:run", "agent.max_calls=2", "eval.temperature=0"]
    settings = with_plans(bench, ["behaves", "raises"], *overrides, "gateway.temperature=0.5")
    judge = RewardHarness(settings, list(training_tasks(settings)), bench.policy(lambda _: "ok"))
    measures = await judge.measure()
    assert (measures.evaluation(0).rows, measures.metrics["reward"].mean) == (2, -2)
    assert {each.temperature for each in bench.engine.samplings} == {0}


def test_try_shows_an_answer_that_is_a_call(capsys):
    call = {"function": {"name": "final_result", "arguments": {"response": 4}}}
    transcript = [user("2 + 2?"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    finished = [FinishedRollout(trajectory(), transcript)]
    trying.show_group(trial_group(0, Task(row={}, source="row 1"), finished, recipe()))
    assert f"1.00  {json.dumps(call['function'])}" in capsys.readouterr().out


async def test_try_has_a_small_limit_and_says_what_becomes_of_each_turn(bench, capsys):
    settings = with_plans(bench, ["raises", "retries"], "agent.function=agent.py:act")
    async with local_rollouts(settings, bench.policy(len_of), debugging=True, say=print) as run:
        for number, task in enumerate(training_tasks(settings)):
            finished = [await run(Job(task, f"ticket-{number}", 1, 0))]
            trying.show_group(trial_group(number, task, finished, settings))
    output = capsys.readouterr().out
    for words in (
        "the end of the context, with no reward]\n          all 16 turns would be trained",
        "turn 1 would not be trained: the client retried",
        "turns 2, 3 would be trained",
        "gateway: a rollout has reached agent.max_calls (16)",
        "gateway: in a task's rollout, a request's temperature is passed over",
    ):
        assert output.count(words) == 1


def len_of(prompt):
    return str(len(prompt))


async def test_a_scaffolds_own_limit_holds_in_a_try(bench):
    bench.write("flow.py", "from rollstream.agents import Vote\nflow = Vote(4, inner=Vote(5))")
    overrides = ["agent.function=flow.py:flow", "reward.function=agent.py:reward"]
    settings = with_plans(bench, ["any"], *overrides)
    async with local_rollouts(settings, bench.policy(len_of), debugging=True) as run:
        rollout = await run(Job(next(iter(training_tasks(settings))), "ticket-0", 1, 0))
    assert rollout.turns == [None] * 20


def test_an_environment_takes_no_second_limit(bench):
    with pytest.raises(InputError, match=r"environment\.max_turns"):
        with_plans(bench, ["any"], "environment.function=agent.py:act", "agent.max_calls=5")


async def test_calls_at_once_count_and_an_sdk_does_not_retry_the_refusal(chat_model):
    async with in_memory(chat_model, **REMOTE) as gateway:
        client = gateway.openai(await gateway.start_task()).with_options(max_retries=5)
        calls = (client.chat.completions.create(model="m", messages=[user("a")]) for _ in range(5))
        answers = await asyncio.gather(*calls, return_exceptions=True)
        for _ in range(4):  # an agent's own key has no limit
            await gateway.say(user("hi"))
    refusals = [each for each in answers if isinstance(each, openai.BadRequestError)]
    assert ["agent.max_calls (3)" in each.message for each in refusals] == [True, True]
    assert {each.request.headers["x-stainless-retry-count"] for each in refusals} == {"0"}


async def test_a_remote_agent_that_keeps_calling_loses_its_session(bench):
    async with in_memory(bench.model, **REMOTE) as gateway:
        key = await gateway.start_task()
        for number, status in enumerate([200] * 3 + [400] * 3 + [403, 401]):
            await gateway.say(user(str(number)), key=key, status=status)
        (ended,) = await gateway.written("trajectory")
    assert (ended.unscored, len(ended.turn_lengths())) == (True, 3)


@pytest.mark.parametrize(("others", "reward"), [([1, 3], 0), ([-1, -4], -4), ([-2, 5], -2)])
def test_an_unscored_rollout_never_does_better_than_its_group(others, reward):
    base = trajectory("g", 0)
    rollouts = [base.model_copy(update={"reward": float(each)}) for each in others]
    rollouts.append(base.model_copy(update={"reward": 0.0, "unscored": True}))
    group = OpenGroup(0, 0.0, size=3, slots=dict(enumerate(rollouts)))
    (_, closed), _ = close_group("g", group, recipe())
    assert closed.rewards == [*others, reward]
    assert closed.advantages[-1] == np.min(closed.advantages) < 0


def test_no_role_of_an_unscored_rollout_does_better():
    game = trajectory("g", 0).model_copy(update={"reward": 0.0, "role_rewards": {"x": 1, "o": -1}})
    loop = game.model_copy(update={"role_rewards": {"x": 0, "o": 0}, "unscored": True})
    assert with_lowest_rewards([game, loop], recipe())[1].role_rewards == {"x": -1, "o": -1}
