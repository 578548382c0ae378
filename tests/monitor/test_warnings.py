"""Each warning on the groups that should cause it, and on those that only look alike."""

import random

import pytest

from rollstream.log.control import portable
from rollstream.monitor.warnings import Announced, RunWarning
from rollstream.schemas.records import Estimate, Evaluation, Start
from tests.support.held_out import held_out_row, measures_of
from tests.support.monitor import Story
from tests.support.records import recipe

LABEL = [[40, 1]] * 8


def varied(story, count):
    for task in range(count):
        story.group([0, 1] * 4, task=task)


@pytest.mark.parametrize(("right", "wrong"), [(1, 0), (1.1, 0.1), (2, 1), (0, 0), (1, -1)])
@pytest.mark.parametrize("per_step", [4, 8, 64])
def test_one_label_for_all_tasks_is_told_within_three_steps_worth(right, wrong, per_step):
    story = Story(recipe(train={"groups_per_step": per_step, "lr": 0.01}))
    varied(story, 70)
    assert not story.warnings()
    for task in range(min(3 * per_step, 64)):
        story.group([wrong if task % 4 else right] * 8, LABEL, task=task)
    (text,) = story.warnings().values()
    assert "collapsed to one reply" in text
    assert "train.lr, which is 0.01" in text
    assert f"It earns {wrong} in" in text
    assert right == wrong or f"and {right} in" in text


def test_a_collapse_to_a_label_that_nine_tasks_in_ten_have_is_told_too():
    story = Story()
    for task in range(64):
        story.group([float(task % 10 > 0)] * 8, LABEL, task=task)
    assert story.warnings().keys() == {"collapse"}


@pytest.mark.parametrize(
    ("reward", "reply", "task"),
    [
        (lambda n: 1, lambda n: 40 + n % 4, lambda n: n),
        (lambda n: 1, lambda n: 40, lambda n: n),
        (lambda n: 1 + n % 3 / 10, lambda n: 40, lambda n: n),
        (lambda n: 0.5, lambda n: 40, lambda n: n),
        (lambda n: n % 2, lambda n: 40, lambda n: 0),
    ],
    ids=["solved", "right everywhere", "with a bonus", "the best there is", "one task"],
)
def test_sure_replies_that_are_no_collapse(reward, reply, task):
    story = Story()
    for n in range(80):
        story.group([reward(n)] * 8, [[reply(n)]] * 8, task=task(n))
        assert "collapse" not in story.warnings()


@pytest.mark.parametrize("seed", range(3))
def test_a_good_model_on_unbalanced_labels_gets_no_warning(seed):
    rng, story = random.Random(seed), Story()
    for task in range(300):
        label = 40 if rng.random() < 0.85 else 41
        story.group([float(rng.random() > 0.03)] * 2, [[label]] * 2, task=task)
        assert not story.warnings()


@pytest.mark.parametrize(
    ("earned", "warns"),
    [([0] * 8, True), ([0.1] * 7 + [0], True), ([0.3, 0] * 4, True), ([1, 0] * 4, False)],
)
def test_cut_replies_warn_unless_they_earn_more_than_a_format_reward(earned, warns):
    story = Story()
    story.group([1.1, 0.1] * 4)
    for task in range(49):
        story.group(earned, task=task, finish="length")
    text = story.warnings().get("cut", "")
    assert text.startswith("98% of the replies are cut") == warns
    assert ("rollout.max_new_tokens" in text) == warns


@pytest.mark.parametrize(("reward", "expected"), [(0.3, {"entropy", "no_signal"}), (1, set())])
def test_a_model_that_is_sure_of_itself_warns_unless_it_is_right(reward, expected):
    story = Story()
    story.step(story.group([0, 1]))
    for task in range(30):
        story.group([reward] * 8, task=task, logprob=-0.01)
    assert story.warnings().keys() == expected


@pytest.mark.parametrize("lost", [{20}, {2}, {2, 20}])
def test_drops_warn_only_if_they_take_the_longer_rollouts(lost):
    story = Story()
    for task, length in enumerate([2, 20] * 16):
        replies = [[50 + task] * length, [51 + task] * length]
        story.group([0, 1], replies, task=task, dropped="stale" * (length in lost))
    assert story.warnings().keys() == ({"long_dropped"} if lost == {20} else set())


def test_sampler_and_trainer_that_disagree():
    story = Story()
    story.step(lag_max=1, logprob_gap_mean=0.5)
    assert not story.warnings()
    story.step(lag_max=0, logprob_gap_mean=0.5)
    assert "model.dtype" in story.warnings()["disagreement"]


def evaluation(version, mean, setup="a"):
    metrics = {"reward": Estimate(mean=mean, low=mean - 0.05, high=mean + 0.05)}
    return Evaluation(version=version, metrics=metrics, rows=100, setup=setup)


@pytest.mark.parametrize(
    ("rise", "held_out", "setup", "warns"),
    [
        (0.05, 0.4, "a", True),
        (0.05, 0.56, "a", False),
        (0, 0.4, "a", False),
        (0.05, 0.4, "b", False),
    ],
    ids=["falls", "within its noise", "training is flat", "other rows"],
)
def test_training_reward_that_rises_while_held_out_reward_falls(rise, held_out, setup, warns):
    story = Story()
    story.add(evaluation(0, 0.6))
    for step in range(9):
        story.step(story.group([0.3 + rise * step] * 2, task=step))
    story.add(evaluation(9, held_out, setup))
    assert story.warnings().keys() == ({"held_out_falls"} if warns else set())
    if warns:
        expected = "from 0.35 to 0.65, while held-out reward has fallen from 0.60 at version 0"
        assert expected in story.warnings()["held_out_falls"]


def test_other_settings_start_with_no_warning():
    story = Story()
    for task in range(30):
        story.group([0] * 8, task=task)
    assert story.warnings()
    story.add(Start(recipe=portable(recipe()), rollstream="1"))
    assert not story.warnings()


def test_a_warning_comes_again_only_after_it_had_cleared():
    announced, warning, given = Announced(), RunWarning("cut", "text"), []
    for groups, present in {10: 1, 11: 1, 12: 0, 20: 1, 500: 1, 510: 0, 600: 0, 601: 1}.items():
        for each in announced.new([warning] * present, groups):
            announced.add(each)
            given.append(groups)
    assert given == [10, 601]


@pytest.mark.parametrize(
    ("base_varies", "rewards", "warns"),
    [(True, [1, 0, 0, 0] * 3, True), (True, [1] * 12, False), (False, [1, 0, 0, 0] * 3, False)],
)
def test_one_reply_to_all_held_out_rows_is_a_collapse_until_the_recipe_changes(
    base_varies, rewards, warns
):
    story = Story()
    for version, reply in ((0, None if base_varies else "city"), (4, "city")):
        measures = measures_of([held_out_row(*each, reply=reply) for each in enumerate(rewards)])
        update = {"commonest_reply": measures.commonest_reply(with_text=True)}
        story.add(measures.evaluation(version).model_copy(update=update))
    said = "version 4 gives 12 of 12 held-out rows the same, 'city', which fails 9 of them"
    assert [said in each for each in story.warnings().values()] == [True] * warns
    story.add(Start(recipe=portable(recipe()), rollstream="1"))
    assert not story.warnings()


def test_groups_that_are_stuck_on_mostly_one_reply_are_a_collapse_and_not_too_hard():
    story = Story()
    for task in range(32):
        story.group([0] * 4, [[7]] * 3 + [[100 + task]], task=task)
    assert story.warnings().keys() == {"collapse"}
