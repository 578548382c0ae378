"""The masker as a real Faust app, with a real model."""

import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rollstream.consumers.masker.masker import run_masker
from rollstream.log.topics import Topic
from rollstream.model.loading import named_weights
from rollstream.schemas.base import ticket_group
from rollstream.schemas.rollouts import Group, Segment
from rollstream.store.tensors import write_tensors
from tests.support.kafka import records, running, send_raw, wait_for_records
from tests.support.records import group, trajectory, weights
from tests.support.tiny import write_tiny_model

PROMPT, REPLY, TEMPERATURE = [2, 20, 21, 3], [9, 14, 30, 7, 11, 25, 1], 0.7
KPOP = {"metric": "binary_kl", "upper": 2}
ICEPOP = {"metric": "ratio", "lower": 0.5, "upper": 5}


def true_logprobs(model):
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + REPLY])).logits[0, len(PROMPT) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(REPLY)), REPLY].numpy()


def group_with(name, logprobs, version=0):
    reply = Segment(tokens=REPLY, logprobs=logprobs, version=version, temperature=TEMPERATURE)
    rollout = trajectory(name, segments=[Segment(tokens=PROMPT), reply])
    return Group(group=name, trajectories=[rollout], advantages=[1.0])


def kpop_keeps(x, b):
    def kl(p, q):
        return p * math.log(p / q) + (1 - p) * math.log((1 - p) / (1 - q))

    return max(kl(math.exp(x), math.exp(b)), kl(math.exp(b), math.exp(x))) <= 2


def icepop_keeps(x, b):
    return 0.5 <= math.exp(x - b) <= 5


@pytest.mark.parametrize(
    ("settings", "formula", "masked"), [(KPOP, kpop_keeps, [1]), (ICEPOP, icepop_keeps, [1, 3, 5])]
)
async def test_planted_logprobs_are_masked_as_the_formula_says(
    log, make_recipe, tiny_model, settings, formula, masked
):
    truth = true_logprobs(AutoModelForCausalLM.from_pretrained(tiny_model))
    planted = truth + np.float32([0, 0, 0.5, -2, -1.5, 0.9, 0])
    planted[1] = -0.001
    expected = [formula(float(x), float(b)) for x, b in zip(truth, planted, strict=True)]
    assert [index for index, kept in enumerate(expected) if not kept] == masked

    await log.write(Topic.GROUPS, group_with("planted", planted))
    await log.write(Topic.GROUPS, group_with("hopeless", np.full(len(REPLY), -1e-4)))
    async with running(run_masker(make_recipe(rejection_sampling=settings), log)):
        (sample,) = await wait_for_records(log, Topic.SAMPLES, 1)
        (drop,) = await wait_for_records(log, Topic.DROPS, 1)
    assert sample.keep.tolist() == expected
    assert sample.scored_logprobs == pytest.approx(truth, abs=1e-5)
    assert (drop.group, drop.reason) == ("hopeless", "all_masked")


async def test_it_scores_under_the_newest_version_and_drops_by_age(log, make_recipe, tmp_path):
    newer = AutoModelForCausalLM.from_pretrained(write_tiny_model(tmp_path / "newer", seed=1))
    checksum = write_tensors(tmp_path / "v3", named_weights(newer))
    async with running(run_masker(make_recipe(staleness={"run_ahead": 1, "max_lag": 2}), log)):
        await wait_for_records(log, Topic.METRICS, 1)
        await log.write(Topic.WEIGHTS, weights(2, uri=tmp_path / "deleted"))
        await log.write(Topic.WEIGHTS, weights(3, uri=tmp_path / "v3", checksum=checksum))
        for name, version in [("old", 0), ("future", 4), ("fresh", 1)]:
            await log.write(Topic.GROUPS, group_with(name, true_logprobs(newer), version))
        (sample,) = await wait_for_records(log, Topic.SAMPLES, 1)
        drops = await wait_for_records(log, Topic.DROPS, 2)
    assert (sample.group, sample.scored_version) == ("fresh", 3)
    assert sample.scored_logprobs == pytest.approx(true_logprobs(newer), abs=1e-5)
    assert {d.group: d.reason for d in drops} == {"old": "stale", "future": "unknown_version"}


async def test_without_scoring_it_masks_missing_logprobs_alone(log, make_recipe):
    await send_raw(log, Topic.GROUPS, b"garbage")
    for each in (group("repeat"), group("repeat"), group_with("gap", [-9.0, None] + [-9.0] * 5)):
        await log.write(Topic.GROUPS, each, partition=0)
    async with running(run_masker(make_recipe(masker={"score": False}), log)):
        await wait_for_records(log, Topic.SAMPLES, lambda s: "gap" in {x.group for x in s})
        found = await records(log, Topic.SAMPLES)  # anew, since they lie in two partitions
    samples = sorted(found, key=lambda sample: sample.group)
    assert [sample.group for sample in samples] == ["gap", "repeat"]
    assert samples[0].keep.tolist() == [True, False] + [True] * 5
    assert samples[0].scored_logprobs is None
    assert [drop.reason for drop in await records(log, Topic.DROPS)] == ["unreadable"]


@pytest.mark.parametrize(
    ("names", "wrong", "version", "loss", "scored"),
    [
        (ticket_group, None, 0, {}, [0, 8]),
        (ticket_group, 8, 0, {}, [0, *range(8, 12)]),
        (ticket_group, 0, 0, {}, list(range(12))),
        (ticket_group, None, 1, {}, [0, 8]),
        (ticket_group, None, 1, {"use_decoupled_loss": False}, list(range(12))),
        ("outside-{}".format, None, 0, {}, list(range(12))),
    ],
    ids=["agreeing", "a later fails", "the first fails", "older", "older, no prox", "outside"],
)
async def test_spot_checks_spare_only_own_groups_of_a_sampler_that_agrees(
    log, make_recipe, tiny_model, tmp_path, names, wrong, version, loss, scored
):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    if version:
        checksum = write_tensors(tmp_path / "v1", named_weights(model))
        await log.write(Topic.WEIGHTS, weights(1, uri=tmp_path / "v1", checksum=checksum))
    for number in range(12):
        logprobs = true_logprobs(model) - 0.01 * (number == wrong)
        await log.write(Topic.GROUPS, group_with(names(number), logprobs), partition=0)
    async with running(run_masker(make_recipe(loss=loss), log)):
        samples = await wait_for_records(log, Topic.SAMPLES, 12)
    found = {sample.group for sample in samples if sample.scored_logprobs is not None}
    assert found == set(map(names, scored))
    assert all(sample.keep.all() for sample in samples)
    notices = [m.message for m in await records(log, Topic.METRICS) if "spot_check" in m.message]
    assert len(notices) == (wrong is not None)
    assert all(f"{names(wrong)} are a mean of 0.01 " in notice for notice in notices)
