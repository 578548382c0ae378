"""Which rollouts and drops make a step's numbers, and what else the reading knows."""

import random
from collections import Counter

import pytest

from rollstream.log.control import portable
from rollstream.monitor import steps
from rollstream.monitor.eta import in_time_units
from rollstream.monitor.groups import group_metric
from rollstream.monitor.step_line import step_line
from rollstream.runs.progress import Reporter
from rollstream.schemas.errors import BadRecord
from rollstream.schemas.records import Drop, Metric, Start, Stop
from tests.support.monitor import Story, rollouts
from tests.support.records import recipe


def metric(name, **values):
    return Metric(role="trainer", name=name, values=values)


def test_every_step_has_a_reward_however_far_sampling_runs_ahead():
    story = Story()
    a = story.group([0, 1])
    story.group([0, 0], dropped="no_signal")
    b = story.group([0.5, 1])
    story.group([1, 1], dropped="no_signal")
    c = story.group([0, 0.5])
    found = [story.step(each).values for each in (a, b, c)]
    assert [each["reward"] for each in found] == [0.5, 0.375, 0.625]
    assert [each["rollout/count"] for each in found] == [2, 4, 4]
    assert [each.get("drops/no_signal") for each in found] == [None, 1, 1]


def test_means_are_over_the_rollouts_and_tokens_that_have_the_figure():
    story, parts = Story(), {f"part{n}": float(n) for n in range(7)}
    own = rollouts("a", [1, 0], [[5], [6, 7, 8]], logprob=-2.0, finish="length")
    own[0] = own[0].model_copy(update={"reward_parts": parts})
    story.add(group_metric("a", own, {}, story.recipe))
    story.group([0] * 4, name="b", logprob=-1.0, reward_parts={"part6": 1.0})
    values = story.step("a", "b", tokens=30, seconds=2).values
    assert values == {
        **{f"reward/{name}": value for name, value in parts.items()},
        "reward": pytest.approx(1 / 6),
        "reward/part6": 2,
        "rollout/count": 6,
        "rollout/entropy": 1.5,
        "rollout/tokens": pytest.approx(8 / 6),
        "rollout/cut_share": pytest.approx(1 / 3),
        "tokens": 30,
        "seconds": 2,
        "tokens_per_second": 15,
        "dropped": 0,
    }


def test_repeats_count_once_and_a_step_wins_over_a_drop():
    story = Story()
    for _ in range(2):
        story.group([0, 0], name="a", dropped="no_signal")
        story.group([0, 1], name="b")
    story.drop("b", "stale")
    story.drop("c", "reward_error", scope="rollout")
    first = story.step("b")
    assert (first.values["rollout/count"], first.under("drops/")) == (4, {"no_signal": 1})
    assert story.step("b", version=1) is None
    story.drop("b", "forgotten")
    story.group([0, 1], name="b")
    assert story.step(story.group([1, 0.5])).values["reward"] == 0.75
    assert story.step().under("drops/") == {"no_signal": 0}


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("room", [4, steps.MAX_WAITING])
def test_each_rollout_and_drop_counts_once_in_any_order(seed, room, monkeypatch):
    monkeypatch.setattr(steps, "MAX_WAITING", room)
    rng, story = random.Random(seed), Story()
    waiting, rewards, reasons, points = [], [], Counter(), []
    for _ in range(60):
        if (choice := rng.random()) < 0.55 or not waiting:
            rewards += (own := [rng.random() for _ in range(rng.randint(1, 3))])
            waiting.append(story.group(own))
        elif choice < 0.75 and room > 4:
            reasons[reason := rng.choice(["stale", "no_signal"])] += 1
            story.drop(waiting.pop(rng.randrange(len(waiting))), reason)
        else:
            points.append(story.step(waiting.pop(rng.randrange(len(waiting)))))
        assert len(story.reading._totals._groups) <= room >= len(story.reading._totals._ended)
    rewards.append(1)
    points.append(story.step(*waiting, story.group([1])))
    totals = [(p.values.get("reward", 0), p.values.get("rollout/count", 0)) for p in points]
    assert sum(count for _, count in totals) == len(rewards)
    assert sum(mean * count for mean, count in totals) == pytest.approx(sum(rewards))
    assert sum((Counter(p.under("drops/")) for p in points), Counter()) == reasons


def test_a_first_release_log_goes_by_order_and_time():
    story = Story()
    story.add(metric("group", rollouts=6, reward=1, **{"reward/style": 0.5}))
    story.add(metric("group", rollouts=2, reward=0))
    for name, time in (("a", 5), ("b", 15)):
        story.add(Drop(group=name, stage="masker", reason="stale", time=time))
    first, second = (
        story.add(Metric(role="trainer", name="step", values={"version": n}, time=10 * n))
        for n in (1, 2)
    )
    drops = {"dropped": 1, "drops/stale": 1}
    assert first.values == {"reward": 0.75, "reward/style": 0.5, "rollout/count": 8} | drops
    assert second.values == drops


def test_a_run_that_samples_nothing_has_only_what_applies():
    story = Story(recipe(algorithm="dpo", data={"train": "pairs.jsonl"}))
    story.add(metric("group", rollouts=2, reward=1))
    story.drop("a", "too_long")
    point = story.step("b", loss=2, margin=0.5, kept_tokens=1)
    assert point.values.keys() == {"loss", "margin", "kept_tokens", "dropped", "drops/too_long"}
    line = "loss 2.000  margin 0.500  0 tokens/s  dropped 1 too_long"
    assert step_line(point, story.recipe, None).endswith(line)


def test_records_that_make_no_point_are_passed_over():
    story = Story()
    records = [
        BadRecord("unreadable", "garbage"),
        metric("heartbeat", version=3),
        metric("group", rollouts=0, reward=1),
        metric("group", rollouts=2),
        metric("step", loss=1),
        metric("step", version=1e300),
        metric("evaluation", reward=1),
    ]
    assert not any(map(story.add, records))
    assert story.step(loss=3).values == {"loss": 3, "dropped": 0}


def test_outside_producers_cannot_add_names_without_end():
    story = Story()
    for n in range(10):
        story.group([1], reward_parts={f"{n}-{m}": 1.0 for m in range(200)}, dropped="stale")
    for n in range(300):
        story.drop(f"failed-{n}", f"reason-{n}")
    values = story.step().values
    assert len(values) < steps.MAX_NAMES + steps.MAX_REASONS + 10
    assert (values["reward"], values["dropped"]) == (1, 310)


def test_a_new_start_brings_its_recipe_at_once():
    story = Story(recipe(train={"steps": 60}))
    story.step(planned_steps=60)
    story.add(Stop(outcome="failed", message="why"))
    assert (story.reading.planned_steps, story.reading.stop.message) == (60, "why")
    story.add(Start(recipe=portable(recipe(train={"steps": 24})), rollstream="1"))
    assert (story.reading.planned_steps, story.reading.stop) == (24, None)


def test_the_eta_leaves_out_start_ups_and_ends_with_the_run():
    story, etas = Story(recipe(train={"steps": 6})), []
    for seconds in (100, 10, 20, None, 500, 30, 30):
        if seconds is None:
            story.add(metric("ready"))
        else:
            story.step(seconds=seconds)
            etas.append(story.reading.eta)
    assert etas == [None, 40, 45, None, 30, None]
    point = story.step(kept_tokens=1)
    assert step_line(point, story.recipe, 750).endswith("dropped 0  ETA 12 min")
    said = [in_time_units(each) for each in (0.2, 99, 100, 3599, 11_100, 187_200)]
    assert said == ["1 s", "99 s", "2 min", "1 h 00 min", "3 h 05 min", "2 d 4 h"]


def test_the_activity_says_what_becomes_of_the_groups():
    story = Story()
    story.step(story.group([0, 1]))
    for _ in range(5):
        story.group([0, 0], dropped="no_signal")
    story.group([0, 1])
    assert story.reading.activity() == (
        "since step 1, 6 groups have finished; 5 dropped (5 no_signal); "
        "1 on the way to the trainer, and a step takes 4"
    )


def test_an_evaluation_of_several_sets_is_one_event_with_a_detail_for_each():
    events = []
    story = Story(reporter=Reporter(recipe(), events.append))
    story.add(Metric(role="evaluator", name="evaluation", message="all\n  easy\n  hard"))
    said = [(each.kind, each.message) for each in events]
    assert said == [("evaluation", "all"), ("detail", "  easy"), ("detail", "  hard")]
