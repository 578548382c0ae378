"""Dispatcher and rollout worker on a real broker."""

import asyncio
import json

import pytest
import torch

from rollstream.config.loading import override_recipe
from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.model.loading import load_model, named_weights
from rollstream.model.scorer import Scorer
from rollstream.producers.dispatcher.dispatcher import run_dispatcher
from rollstream.producers.rollout.worker import run_worker
from rollstream.schemas.recipe.data import DataSettings
from rollstream.schemas.recipe.run import StalenessSettings
from rollstream.schemas.records import Drop
from rollstream.schemas.rollouts import sampled_logprobs
from rollstream.store.tensors import write_tensors
from tests.support.kafka import records, running, wait_for_records
from tests.support.records import trajectory, weights
from tests.support.tiny import CONTEXT, write_tiny_model

REWARD = """
import asyncio

async def reward(task, transcript):
    if task["prompt"] == "hang":
        await asyncio.sleep(1000)
    return 1 / (task["prompt"] != "raise")
"""


@pytest.fixture
def recipe_for(make_recipe, tmp_path):
    def build(prompts, per_step=2, **rollout):
        data = tmp_path / "tasks.jsonl"
        data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        (tmp_path / "reward.py").write_text(REWARD)
        return make_recipe(
            data={"train": str(data)},
            reward={"function": f"{tmp_path / 'reward.py'}:reward"},
            rollout={"group_size": 3, "max_new_tokens": 4} | rollout,
            staleness={"run_ahead": 0},
            train={"groups_per_step": per_step},
        )

    return build


async def test_a_new_dispatcher_goes_on_where_the_log_ends(log, recipe_for):
    recipe = recipe_for([f"task {number}" for number in range(5)])
    async with running(run_dispatcher(recipe, log)):
        await wait_for_records(log, Topic.TASKS, 2)
        await log.write(Topic.DROPS, Drop(group="ticket-1", stage="grouper", reason="no_signal"))
        await wait_for_records(log, Topic.TASKS, 3)
    await log.write(Topic.WEIGHTS, weights(1, ["ticket-0", "ticket-2"]))
    async with running(run_dispatcher(recipe, log)):
        await wait_for_records(log, Topic.TASKS, 5)
        await asyncio.sleep(0.3)
    tickets = sorted(await records(log, Topic.TASKS), key=lambda ticket: ticket.number)
    facts = [(ticket.number, ticket.floor, ticket.min_version) for ticket in tickets]
    assert facts == [(0, 0, 0), (1, 0, 0), (2, 0, 0), (3, 3, 1), (4, 3, 1)]
    assert len({ticket.task.row["prompt"] for ticket in tickets}) == 5


async def test_the_staleness_limit_holds_after_a_resume(log, recipe_for):
    recipe = recipe_for(["a", "b"], per_step=4)
    recipe = recipe.model_copy(update={"staleness": StalenessSettings(run_ahead=1)})
    for version in range(1, 51):
        await log.write(Topic.WEIGHTS, weights(version))
    for _ in range(2):
        async with running(run_dispatcher(recipe, log)):
            await wait_for_records(log, Topic.TASKS, 8)
            await asyncio.sleep(1)
    assert [ticket.min_version for ticket in await records(log, Topic.TASKS)] == [50] * 8


async def test_the_last_version_opens_no_tickets_unless_the_run_is_extended(log, recipe_for):
    recipe = override_recipe(recipe_for(["a", "b"]), ["train.steps=1"])
    await begin_run(log, recipe)
    async with running(run_dispatcher(recipe, log)):
        await wait_for_records(log, Topic.TASKS, 2)
        await log.write(Topic.WEIGHTS, weights(1, ["ticket-0", "ticket-1"]))
        await asyncio.sleep(1)
        assert len(await records(log, Topic.TASKS)) == 2
        await begin_run(log, override_recipe(recipe, ["train.steps=2"]))
        tickets = await wait_for_records(log, Topic.TASKS, 4)
    assert sorted(ticket.min_version for ticket in tickets) == [0, 0, 1, 1]


async def test_the_epochs_are_those_of_the_newest_recipe(log, recipe_for):
    recipe = override_recipe(recipe_for(["a", "b"], per_step=8), ["train.epochs=1"])
    await begin_run(log, recipe)
    async with running(run_dispatcher(recipe, log)):
        await wait_for_records(log, Topic.CONTROL, 3)
        await begin_run(log, override_recipe(recipe, ["train.epochs=3"]))
        control = await wait_for_records(log, Topic.CONTROL, 6)
    assert [getattr(each, "tickets", None) for each in control] == [None, 2, 2, None, 6, 6]
    assert len(await records(log, Topic.TASKS)) == 6


async def test_a_rollout_that_never_returns_fails_alone(log, recipe_for):
    recipe = recipe_for(["hang", "fine"], deadline=2)
    async with running(run_dispatcher(recipe, log)):
        await wait_for_records(log, Topic.TASKS, 2)
    async with running(run_worker(recipe, log)):
        ended = await wait_for_records(log, Topic.TRAJECTORIES, 6)
    assert [getattr(each, "reason", "finished") for each in ended].count("expired") == 3
    assert [each.type for each in ended].count("trajectory") == 3


async def test_a_restarted_worker_samples_from_the_newest_version(log, recipe_for, tmp_path):
    newer = load_model(
        write_tiny_model(tmp_path / "new", seed=1), torch.device("cpu"), torch.float32
    )
    checksum = write_tensors(tmp_path / "v1", named_weights(newer))
    await log.write(Topic.WEIGHTS, weights(1, uri=tmp_path / "v1", checksum=checksum))
    recipe = recipe_for(["a", "b"])
    async with running(run_dispatcher(recipe, log)), running(run_worker(recipe, log)):
        sampled = await wait_for_records(log, Topic.TRAJECTORIES, 6)
    assert {version for each in sampled for version in each.versions} == {1}
    assert abs(Scorer(newer).score(sampled, 512) - sampled_logprobs(sampled)).max() < 1e-4


async def test_an_unanswered_ticket_gets_an_expiry(log, recipe_for):
    async with running(run_dispatcher(recipe_for(["a"], deadline=0.2), log)):
        found = await wait_for_records(log, Topic.TRAJECTORIES, 2)
    assert {(each.type, each.group) for each in found} == {
        ("expiry", f"ticket-{n}") for n in (0, 1)
    }


async def test_a_worker_that_takes_over_makes_only_the_missing_rollouts(log, recipe_for):
    recipe = recipe_for(["a"], per_step=1)
    async with running(run_dispatcher(recipe, log)):
        await wait_for_records(log, Topic.TASKS, 1)
    await log.write(Topic.TRAJECTORIES, trajectory("ticket-0", size=3, slot=1))
    async with running(run_worker(recipe, log)):
        await wait_for_records(log, Topic.TRAJECTORIES, 3)
        await asyncio.sleep(0.5)
    assert sorted(each.slot for each in await records(log, Topic.TRAJECTORIES)) == [0, 1, 2]


async def test_a_bad_task_fails_its_own_rollouts_and_no_others(log, recipe_for):
    recipe = recipe_for(["fine", "raise", "hang", "x" * CONTEXT], per_step=4, deadline=5)
    async with running(run_dispatcher(recipe, log)):
        tickets = await wait_for_records(log, Topic.TASKS, 4)
    async with running(run_worker(recipe, log)):
        found = await wait_for_records(log, Topic.TRAJECTORIES, 12)
    prompts = {ticket.group: ticket.task.row["prompt"][:5] for ticket in tickets}
    ends = {(prompts[each.group], getattr(each, "reason", each.type)) for each in found}
    assert ends == {
        ("fine", "trajectory"),
        ("raise", "reward_error"),
        ("hang", "expired"),
        ("xxxxx", "bad_task"),
    }


async def test_tickets_from_before_a_change_of_data_fail_without_stopping_the_run(log, recipe_for):
    recipe = recipe_for(["a"], per_step=10)
    async with running(run_dispatcher(recipe, log)):
        tickets = await wait_for_records(log, Topic.TASKS, 10)
    changed = recipe.model_copy(update={"data": DataSettings(prompt_field="question")})
    async with running(run_worker(changed, log)):
        failures = await wait_for_records(log, Topic.TRAJECTORIES, 30)
    assert {each.reason for each in failures} == {"bad_task"}
    async with running(run_dispatcher(recipe, log)):
        await wait_for_records(log, Topic.METRICS, lambda m: len(m) == 3)
        for ticket in tickets:
            await log.write(Topic.DROPS, Drop(group=ticket.group, stage="s", reason="bad_task"))
        await wait_for_records(log, Topic.TASKS, 20)
