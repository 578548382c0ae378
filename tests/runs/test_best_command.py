import json

import pytest

from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.runs import finished_rollouts as joining
from rollstream.runs.best import Ranking
from rollstream.schemas.records import Erasure
from rollstream.schemas.rollouts import Expiry, Failure, Reward, Segment
from rollstream.text.model_files import vocabulary_digest
from tests.support.cli import rollstream
from tests.support.records import FACTS, trajectory
from tests.support.tiny import END, VOCAB_SIZE


def reply(*tokens, version=0, **fields):
    return Segment(tokens=list(tokens), logprobs=[-1.0] * len(tokens), version=version, **fields)


def rated(rewards):
    """Distinct rollouts, each newer than the one before."""
    return [
        trajectory(f"g{n}", reward=reward, size=1, prompt=(6 + n // 30, 6 + n % 30), time=float(n))
        for n, reward in enumerate(rewards)
    ]


@pytest.fixture
async def best(log, make_recipe, tmp_path):
    await begin_run(log, make_recipe())

    def run(*options, code=0):
        where = [log.name, "--bootstrap", log.cluster.bootstrap]
        result = rollstream("best", *where, *options, cwd=tmp_path, code=code)
        return [json.loads(line) for line in result.stdout.splitlines()], result.stderr

    return run


async def write(log, *records):
    for record in records:
        await log.write(Topic.TRAJECTORIES, record)


async def finished(log):
    return sorted([(t.rollout, t.reward) async for t in joining.finished_rollouts(log, FACTS)])


async def test_a_tree_becomes_paths_that_train_each_reply_once(log, best, tiny_model):
    segments = [
        Segment(tokens=[2, 7, 3]),
        reply(8, END),
        Segment(tokens=[9]),
        reply(10, END),
        reply(11, parent=2),
        reply(12, version=1),
        reply(13, parent=2, temperature=0.0),
    ]
    await write(log, trajectory(reward=0.5, segments=segments, finish="length"))
    (first, second), notes = best("--top", 1)
    assert first == {
        "input_ids": [2, 7, 3, 8, END, 9, 10, END],
        "completion_mask": [0, 0, 0, 1, 1, 0, 1, 1],
        "tokenizer": vocabulary_digest(tiny_model),
        "reward": 0.5,
        "rollout": "g-0",
        "decoded": "<user>1<assistant>2<end>34<end>",
    }
    assert second["input_ids"] == [2, 7, 3, 8, END, 9, 11, 12]
    assert second["completion_mask"] == [0, 0, 0, 0, 0, 0, 1, 1]
    assert "without an end token: 1" in notes


async def test_a_constrained_reply_is_taught_whole_and_a_loop_not_at_all(log, best):
    def forced(*tokens):
        return Segment(tokens=list(tokens), forced=True)

    segments = [Segment(tokens=[2, 7, 3])]
    for role in ("loser", "winner"):
        segments += [forced(8), forced(9), reply(10, role=role), forced(11), forced(END)]
        segments.append(Segment(tokens=[3]))
    rewards = {"winner": -1.0, "loser": -3.0}
    game = trajectory(reward=-2.0, segments=segments[:-1], role_rewards=rewards)
    await write(log, game, trajectory(number=1, reward=0.0, unscored=True))
    (row,), _ = best("--top", 1)
    assert (row["rollout"], row["reward"]) == ("g-0", -1)
    assert row["completion_mask"] == [0] * 9 + [1] * 5


async def test_the_options_choose_and_the_best_come_first(log, best):
    await write(log, *rated([0.0, 3.0, -1.0, 2.0, 3.0, 1.0]))

    def chosen(*options):
        return [row["rollout"] for row in best(*options)[0]]

    assert chosen() == ["g4-0", "g1-0"]
    assert chosen("--min-reward", 0) == ["g4-0", "g1-0", "g3-0", "g5-0", "g0-0"]
    assert chosen("--min-reward", 0, "--top", 3) == ["g4-0", "g1-0", "g3-0"]


async def test_choosing_nothing_is_an_error_that_says_why(log, best):
    assert "no finished rollout" in best(code=2)[1]
    await write(log, *rated([0.0, 0.0]))
    assert "none is best" in best(code=2)[1]
    assert "the best has 0.0" in best("--min-reward", 1, code=2)[1]
    assert "must be a number" in best("--min-reward", "nan", code=2)[1]


async def test_every_finished_rollout_counts_once(log):
    all_right = [trajectory("right", number, 1.0) for number in range(2)]
    await write(log, *all_right, all_right[0])
    await write(
        log,
        Reward(group="apart", rollout="apart-0", reward=2.0),
        *(trajectory("apart", number, None, size=4) for number in range(3)),
        Reward(group="apart", rollout="apart-1", reward=3.0),
        Reward(group="apart", rollout="apart-1", reward=9.0),
    )
    await write(log, trajectory("expired", 0, 4.0), Expiry(group="expired"))
    await write(log, trajectory("retried", 0, 5.0, slot=0), trajectory("retried", 1, 9.0, slot=0))
    await write(log, trajectory("ticket-0", 0, 6.0))
    for number in range(1, 9):
        failure = {"group_size": 1, "rollout": "failed", "reason": "timeout", "floor": number}
        await write(log, Failure(group=f"ticket-{number}", **failure))
    await write(log, trajectory("ticket-0", 0, 6.0))
    assert await finished(log) == [
        ("apart-0", 2.0),
        ("apart-1", 3.0),
        ("expired-0", 4.0),
        ("retried-0", 5.0),
        ("right-0", 1.0),
        ("right-1", 1.0),
        ("ticket-0-0", 6.0),
    ]


async def test_what_was_erased_or_refused_does_not_count(log):
    greedy = [Segment(tokens=[2]), reply(8, temperature=0.0)]
    await write(
        log,
        trajectory("kept"),
        trajectory("erased"),
        trajectory("unknown token", prompt=[VOCAB_SIZE]),
        trajectory("greedy", segments=greedy),
        Expiry(group="late"),
        trajectory("late"),
    )
    astray = (log.partition_of(Topic.TRAJECTORIES, "kept") + 1) % log.partitions[Topic.TRAJECTORIES]
    await log.write(Topic.TRAJECTORIES, trajectory("kept"), astray)
    await log.write(Topic.CONTROL, Erasure(groups=["erased"]))
    assert await finished(log) == [("kept-0", 1.0)]


async def test_groups_that_never_finish_are_let_go_oldest_first(log, monkeypatch):
    monkeypatch.setattr(joining, "MAX_OPEN_TOKENS", 1)
    await write(log, trajectory(number=0), trajectory(number=1))
    assert await finished(log) == [("g-0", 1.0)]


def test_equal_tokens_come_once_at_their_best_reward():
    whole = [Segment(tokens=[2]), reply(8, 9)]
    across_a_swap = [Segment(tokens=[2]), reply(8), reply(9, version=1)]
    with Ranking.open(limit=2) as ranking:
        for number, (reward, segments) in enumerate([(2, whole), (3, across_a_swap), (2, whole)]):
            ranking.add(trajectory(number=number, reward=float(reward), segments=segments))
        ranking.add(trajectory(number=3, reward=1.0))
        assert [(t.rollout, t.reward) for t in ranking.best(0)] == [("g-1", 3), ("g-3", 1)]


@pytest.mark.parametrize(
    ("rewards", "chosen"),
    [
        (range(30), [29, 28, 27]),
        ([0, 1] * 15, [1] * 15),
        ([0] * 29 + [1], [1]),
    ],
    ids=["a tenth", "with its ties", "never the lowest"],
)
def test_the_default_choice(rewards, chosen):
    with Ranking.open(limit=None) as ranking:
        for each in rated(map(float, rewards)):
            ranking.add(each)
        assert [each.reward for each in ranking.best(ranking.bar_of_best(0.1))] == chosen
