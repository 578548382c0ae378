"""Groups that a step fails on, with a real trainer on a real broker."""

import pytest

from rollstream.log.topics import Topic
from tests.support.cli import sabotage
from tests.support.kafka import open_log, records
from tests.support.records import sample
from tests.support.trainer_role import train

pytestmark = pytest.mark.slow

OUT_OF_MEMORY = """
import rollstream.trainer.objective as objective

def policy(model, part, update, _policy=objective.policy):
    found = _policy(model, part, update)
    if any(each.group == "long" for each in part.trajectories):
        raise MemoryError("12 GB")
    return found

objective.policy = policy
"""
NEVER_FINITE_AFTER_A_STEP = """
import rollstream.trainer.objective as objective

def policy(model, part, update, _policy=objective.policy):
    loss, metrics = _policy(model, part, update)
    return loss * (float("nan") if update.version else 1), metrics

objective.policy = policy
"""


async def write(log, *names):
    for name in names:
        scores = [-5e20, 5e20] if name.startswith("huge") else [-0.7, 0.7]
        await log.write(Topic.SAMPLES, sample(name).model_copy(update={"advantages": scores}), 0)


async def steps(log):
    return [(event.groups, event.checksum) for event in await records(log, Topic.WEIGHTS)]


async def drops(log):
    return {drop.group: drop.reason for drop in await records(log, Topic.DROPS)}


@pytest.mark.parametrize(
    "layout", [{}, {"ranks": 2, "zero_stage": 2, "minibatches": 2}], ids=["one rank", "two updates"]
)
async def test_the_run_is_bit_for_bit_that_without_the_bad_groups(
    log, make_recipe, tmp_path, layout
):
    settings = {"train": {"groups_per_step": 2} | layout, "rejection_sampling": None}
    clean = make_recipe(run={"name": f"{log.name}-clean", "dir": tmp_path / "clean"}, **settings)
    async with open_log(clean) as other:
        await write(other, *"abcdef")
        assert (await train(other, clean, 3))[0] == 0
        expected = await steps(other)

    bad = {"huge": "not_finite"} | ({} if layout else {"long": "out_of_memory"})
    await write(log, *"abc", *bad, *"def")
    recipe, env = make_recipe(**settings), sabotage(tmp_path, "trainer", OUT_OF_MEMORY)
    code, output = await train(log, recipe, 3, env)
    assert "dropped the group huge (rollouts of up to 5 tokens" in output
    if layout:
        assert (code, "the trainer must recover version 1" in output) == (1, True)
        code, output = await train(log, recipe, 3, env)
    assert code == 0, output
    assert (await drops(log), await steps(log)) == (bad, expected)


async def test_when_the_weights_are_at_fault_it_stops_and_drops_nothing(log, make_recipe, tmp_path):
    await write(log, *"abc")
    recipe = make_recipe(train={"groups_per_step": 1}, rejection_sampling=None)
    env = sabotage(tmp_path, "trainer", NEVER_FINITE_AFTER_A_STEP)
    code, output = await train(log, recipe, 3, env)
    assert (code, "the loss is not finite" in output) == (1, True)
    assert (await drops(log), len(await steps(log))) == ({}, 1)


async def test_when_every_group_is_at_fault_it_stops_with_the_cause(log, make_recipe):
    await write(log, "a", *(f"huge-{number}" for number in range(12)))
    recipe = make_recipe(train={"groups_per_step": 1}, rejection_sampling=None)
    code, output = await train(log, recipe, 3)
    assert code == 1
    assert "8 items in a row have failed, the last the group huge-7" in output
    assert "the gradient is not finite" in output
