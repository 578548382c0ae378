"""Each rank reads and trains on its own share of a batch, and the result is that of the whole."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial

import numpy as np
import pytest

from rollstream.algorithms.masks import m2po_survivors, m2po_survivors_of_share
from rollstream.log import parts
from rollstream.log.retention import delete_below
from rollstream.log.stripes import Stripes, write_for_stripes
from rollstream.log.topics import Topic
from rollstream.schemas import wire
from rollstream.schemas.errors import BadBatch, RecordsGone
from rollstream.schemas.records import Baseline, Erasure, Progress, Span
from rollstream.schemas.rollouts import Sample, Segment, Trajectory
from rollstream.trainer.step import schedule
from tests.support.faults import harness
from tests.support.faults.harness import Fault
from tests.support.gradients import PLAIN_DESCENT, TOLERANCE, weights_of
from tests.support.kafka import records, send_raw
from tests.support.rank_reading import logged_step, new_step, on_the_log, replayed_step
from tests.support.records import group, sample
from tests.support.reference_trainer import relative_error
from tests.support.tiny import VOCAB_SIZE


def random_sample(seed, size=4, lengths=(3, 12), roles=(None,), experts=0):
    random = np.random.default_rng(seed)

    def reply(role):
        count = int(random.integers(*lengths))
        return Segment(
            tokens=random.integers(2, VOCAB_SIZE, count),
            logprobs=-random.uniform(2, 5, count),
            experts=random.integers(128, size=count * experts) if experts else None,
            version=0,
            role=role,
        )

    rollouts = [
        Trajectory(
            group=f"g{seed}",
            group_size=size,
            rollout=str(number),
            reward=random.normal(),
            segments=[Segment(tokens=[2, 7, 3]), *map(reply, roles[number % len(roles) :])],
        )
        for number in range(size)
    ]
    scores, keep = (
        random.normal(size=size).tolist(),
        [True] * sum(t.sampled_count for t in rollouts),
    )
    return Sample(group=f"g{seed}", trajectories=rollouts, advantages=scores, keep=keep)


def change_by(ranks, recipe, step):
    ranks.begin(recipe)
    before = weights_of(ranks)
    return step(), weights_of(ranks) - before


@pytest.mark.parametrize(
    ("count", "size", "experts"),
    [
        pytest.param(64, 4, 256, id="groups"),
        pytest.param(64, 1, 1024, id="lone", marks=pytest.mark.slow),
        pytest.param(256, 1, 512, id="many", marks=pytest.mark.slow),
    ],
)
async def test_no_rank_of_four_reads_or_sends_much_more_than_a_quarter(
    log, make_recipe, pool, count, size, experts
):
    """Replies differ in length by a factor of 3, and carry the routes of a mixture of experts."""
    train = {"groups_per_step": count, "micro_batch_tokens": 1024} | PLAIN_DESCENT
    one, four = (make_recipe(train=train | {"ranks": n}, rejection_sampling=None) for n in (1, 4))
    samples = [random_sample(seed, size, (30, 90), experts=experts) for seed in range(count)]
    write_for_stripes(four, log)
    # All at once, as from a masker that is behind.
    places = await asyncio.gather(*(log.write(Topic.SAMPLES, each) for each in samples))
    written = dict(zip(places, samples, strict=True))
    quarter = sum(len(wire.encode(each)) for each in samples) / 4
    ranks = pool(4)

    answers, change = change_by(ranks, four, lambda: ranks.call(on_the_log, four, new_step))
    (spans, state, baseline), _ = answers[0]
    assert (len(spans), set(spans)) == (count, set(written))
    assert state.offsets == [end for _, end in sorted((await log.ends(Topic.SAMPLES)).items())]
    logged = [written[each] for each in spans]
    for order in (samples, logged):  # one rank's, and a fork's
        assert baseline == schedule(one, order, 0, None, Progress(done=0, total=1)).baseline

    # Recovery has the ranks read the logged batch. In a replay, rank 0 reads it and hands it out.
    (again, same), (replay, replayed) = (
        change_by(ranks, four, partial(ranks.call, on_the_log, four, step, spans, baseline))
        for step in (logged_step, replayed_step)
    )
    for _, counts in (*answers, *again, *replay):
        print({name: round(bytes / quarter, 2) for name, bytes in counts.items()})
    for _, counts in (*answers, *again, *replay[1:]):
        assert 0.7 * quarter < counts["read"] <= 1.3 * quarter
        assert counts["sent"] <= 1.3 * quarter
    _, whole = change_by(ranks, four, lambda: ranks.step(logged, baseline))
    assert change.equal(same) and change.equal(replayed) and change.equal(whole)
    _, alone = change_by(pool(1), one, lambda: pool(1).step(samples, baseline))
    assert relative_error(change, alone) < TOLERANCE


async def test_ranks_that_read_between_them_drop_what_one_rank_would(log, make_recipe, pool):
    recipe = make_recipe(train={"groups_per_step": 2, "ranks": 2}, rejection_sampling=None)
    unfit = sample("unfit")
    unfit.trajectories[0].segments[0].tokens[0] = VOCAB_SIZE
    good = [sample("a"), sample("a"), unfit, group("misplaced"), sample("early", 5), sample("b")]
    spans = [await log.write(Topic.SAMPLES, each, 0) for each in good]
    await send_raw(log, Topic.SAMPLES, b"garbage")
    await log.write_messages(log.full_name(Topic.SAMPLES), 1, [(b"", b"")], [("part", b"1/2 x")])
    ranks = pool(2)
    ranks.begin(recipe)

    ((trained, state, _), _), _ = ranks.call(on_the_log, recipe, new_step)
    assert set(trained) == {spans[0], spans[-1]}
    assert (state.offsets, sorted(state.trained)) == ([7, 0], ["a", "b"])
    assert {drop.group: drop.reason for drop in await records(log, Topic.DROPS)} == {
        "unfit": "out_of_vocabulary",
        "misplaced": "wrong_topic",
        "early": "unknown_version",
        "raw": "unreadable",
    }
    for gone in (spans[3], Span(partition=0, first=99, last=99)):
        with pytest.raises(RecordsGone):
            ranks.call(on_the_log, recipe, logged_step, [spans[0], gone])


async def test_each_record_is_read_once_wherever_stripes_cut_its_parts(log, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 500)
    random, name = np.random.default_rng(0), log.full_name(Topic.SAMPLES)
    queues = [parts.split(random_sample(seed, size=1 + 2 * seed)) for seed in range(8)]
    assert {1, 2, 3} <= set(map(len, queues))
    async with log.cluster.producer() as producer:
        while queues := [each for each in queues if each]:
            value, headers = queues[random.integers(min(len(queues), 3))].pop(0)
            await producer.send(name, value, partition=0, headers=list(headers))
            if random.random() < 0.6:  # or else several share one of Kafka's batches
                await producer.flush()
    expected = [(each.span, each.record.group) async for each in log.scan(Topic.SAMPLES)]
    assert len(expected) == 8

    async with AsyncExitStack() as stack:
        readers = [await stack.enter_async_context(Stripes.open(log)) for _ in range(3)]
        last = (await log.ends(Topic.SAMPLES))[0]
        for width, reach in ((1, 2), (2, 5), (3, last)):
            found, positions = [], [{} for _ in readers]
            for start in range(0, last, reach):
                end = min(start + reach, last)
                stripes = [range(at, min(at + width, end)) for at in range(start, end, width)]
                for number, reader in enumerate(readers):
                    found += await reader.read({0: stripes[number::3]}, {0: end}, positions[number])
            found.sort(key=lambda each: each.span.last)
            assert [(each.span, each.record.group) for each in found] == expected


async def test_stripes_pass_over_what_was_erased_and_over_nothing_else(log):
    for name in "abc":
        await log.write(Topic.SAMPLES, sample(name), 0)
    await delete_below(log, {Topic.SAMPLES: {0: 2}})
    async with Stripes.open(log) as stripes:
        with pytest.raises(RecordsGone):
            await stripes.read({0: [range(3)]}, {0: 3}, {})
        await log.write(Topic.CONTROL, Erasure(below={"samples": [2, 0]}))
        found = await stripes.read({0: [range(1), range(2, 3)]}, {0: 3}, {})
    assert [each.record.group for each in found] == ["c"]


@pytest.mark.parametrize(
    "advantage",
    [
        {"reward_norm": {"mean_level": "batch", "std_level": "batch"}},
        {"adv_norm": {"mean_level": "group", "std_level": "batch"}, "discount": 0.9},
    ],
    ids=["rewards", "advantages"],
)
def test_roles_and_lone_rollouts_get_the_gradient_of_one_rank(pool, make_recipe, advantage):
    """The large group is parted, and one rank has no turn of the role z."""
    samples = [
        random_sample(0, 2, roles=("z", "x")),
        random_sample(1, 7, roles=("x", "o")),
        random_sample(2, 1),
        random_sample(3, 2, roles=("x",)),
    ]
    baseline, changes = Baseline(weight=9, mean=1, variance=4), []
    for size in (1, 2):
        ranks, train = pool(size), PLAIN_DESCENT | {"ranks": size}
        recipe = make_recipe(train=train, advantage=advantage, rejection_sampling=None)
        changes += change_by(ranks, recipe, lambda r=ranks: r.step(samples, baseline))[1:]
    assert relative_error(*changes) < TOLERANCE


def test_a_function_that_fails_on_one_ranks_group_fails_the_step_on_all(
    pool, make_recipe, tmp_path
):
    code = "def advantage(rewards, rollouts):\n    assert len(rewards) < 3\n    return rewards\n"
    (file := tmp_path / "own.py").write_text(code)
    ranks = pool(2)
    ranks.begin(make_recipe(advantage={"function": f"{file}:advantage"}))
    for answer in ranks.attempt("step", [random_sample(0, 2), random_sample(1, 3)]):
        assert isinstance(answer, BadBatch)
        assert "raised AssertionError" in str(answer)
    ranks.step([random_sample(0, 2)])


@pytest.mark.parametrize("seed", range(30))
def test_m2po_leaves_the_same_tokens_however_they_are_shared_out(seed):
    random, shares = np.random.default_rng(seed), 3
    gaps = random.normal(size=random.integers(1, 60))
    if seed % 2:  # many are equal
        gaps = gaps.round()
    gaps[random.random(len(gaps)) < 0.1] = random.choice([np.nan, np.inf, 1e200])
    threshold = 10 ** random.uniform(-4, 0.5)
    pieces = np.split(gaps, np.sort(random.integers(len(gaps) + 1, size=shares - 1)))
    barrier, posted = threading.Barrier(shares, timeout=60), [None] * shares

    def survivors(share):
        def total(values):
            barrier.wait()
            posted[share] = values
            barrier.wait()
            return sum(posted)

        return m2po_survivors_of_share(pieces[share], 0, threshold, total, share, shares)

    with ThreadPoolExecutor(shares) as threads:
        found = np.concatenate(list(threads.map(survivors, range(shares))))
    assert found.tolist() == m2po_survivors(gaps, 0, threshold).tolist()


@pytest.mark.slow
async def test_a_rank_that_is_killed_while_it_gets_its_share_loses_nothing(tmp_path, tiny_model):
    points = ("while_reading_samples", "while_getting_share")
    rounds = [[Fault("trainer", None, point=("trainer", point))] for point in points]
    overrides = ["train.ranks=2", "train.zero_stage=2", "masker.score=false"]
    evidence, output = await harness.run(tmp_path, tiny_model, rounds, overrides, extras=())
    assert harness.findings(evidence, output) == []
    assert output.count("resuming at version") >= 2
