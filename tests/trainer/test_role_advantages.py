"""Each role of a multi-agent rollout is compared only with itself."""

from dataclasses import replace
from itertools import chain, product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rollstream.algorithms.roles import (
    MAX_BASELINES,
    lone_ratings,
    role_means,
    role_views,
    token_roles,
    updated_baselines,
)
from rollstream.cli.commands.online import read_rewards
from rollstream.consumers.grouper.group import OpenGroup, close_group
from rollstream.consumers.masker.masker import apply_masks
from rollstream.runs.export.trajectories import GroupOutcome, row_of
from rollstream.runs.progress import Reporter
from rollstream.schemas import wire
from rollstream.schemas.errors import InputError
from rollstream.schemas.rollouts import Segment, Trajectory
from rollstream.terminal import show_event
from rollstream.trainer.advantages import with_advantages
from rollstream.trainer.batch import Batch
from rollstream.trainer.objective import Update, policy
from tests.support.monitor import Story
from tests.support.records import recipe, weights


def game(moves, rewards, **fields):
    """`moves` are each a role and a length. A plain reward makes a rollout without roles."""
    by_role = rewards if isinstance(rewards, dict) else None
    segments = []
    for role, length in moves:
        reply = Segment(
            tokens=[7] * length, logprobs=[-1.0] * length, version=0, role=role if by_role else None
        )
        segments += [Segment(tokens=[2, 3]), reply]
    reward = float(np.mean(list(by_role.values())) if by_role else rewards)
    identity = {"group": "g", "group_size": 1, "rollout": "r"}
    return Trajectory(**identity, reward=reward, role_rewards=by_role, segments=segments, **fields)


def zero_sum(won):
    return game([("x", 1), ("o", 1)], {"x": won, "o": -won})


def closed(games, settings):
    group = OpenGroup(0, 0)
    for number, each in enumerate(games):
        group.add(each.model_copy(update={"group_size": len(games), "rollout": str(number)}))
    return [wire.decode(wire.encode(record)) for _, record in close_group("g", group, settings)]


def baselines_after(baseline, groups, settings):
    return updated_baselines(baseline, [lone_ratings(each, settings) for each in groups], settings)


def targets(groups, settings, final=None, **columns):
    """Through the grouper, the masker and the running baseline, as in a run."""
    samples = [apply_masks(closed(each, settings)[0], None, 0, None) for each in groups]
    baseline = baselines_after(None, [each.trajectories for each in samples], settings)
    return with_advantages(
        replace(Batch.of(samples), **columns), samples, settings, baseline, final
    )


def test_only_a_baseline_by_role_tells_a_usual_loss_from_a_bad_move():
    """x has the better side, and wins three games in four whatever o does."""
    outcomes, settings = [1, 1, 1, -1], recipe(algorithm="dr_grpo")
    by_role = targets([[zero_sum(won) for won in outcomes]], settings).advantages
    assert by_role.reshape(4, 2).T.tolist() == [[0.5, 0.5, 0.5, -1.5], [-0.5, -0.5, -0.5, 1.5]]

    # The same games as one agent's, whose turns earn what their players did.
    pooled = []
    for won in outcomes:
        played = game([("x", 1), ("o", 1)], 0.0)
        segments = list(played.segments)
        for index, earned in ((1, won), (3, -won)):
            segments[index] = segments[index].model_copy(update={"turn_return": earned})
        pooled.append(played.model_copy(update={"segments": segments}))
    assert closed(pooled, settings)[0].reason == "no_signal"
    unfiltered = recipe(algorithm="dr_grpo", advantage={"drop_no_signal": False})
    # Each move of x gains 0.5, and each of o loses as much, for the side that it is on.
    assert targets([pooled], unfiltered).advantages.reshape(4, 2).mean(0).tolist() == [0.5, -0.5]


SETTINGS = [
    {},
    {"reward_norm": None},
    {"reward_norm": {"mean_leave1out": True, "std_level": None}},
    {"reward_norm": {"mean_level": "batch", "std_level": "batch"}},
    {"reward_norm": {"std_level": "batch"}, "adv_norm": {}},
    {"adv_norm": {"mean_level": "group", "std_level": "group"}, "reward_bias": 1.0},
    {"overlong_reward_penalty": True, "overlong_tokens": 3, "mask_no_eos_with_zero": True},
    {"discount": 0.9, "gae_lambda": 0.8, "kl_ctl": 0.1},
    {"discount": 0.9, "gae_timestep_unit": "turn"},
    {"gae_lambda_by_length": "vapo", "gae_lambda_parameter": 0.5},
]


@pytest.mark.integration
@pytest.mark.parametrize(("advantage", "critic"), list(product(SETTINGS, (False, True))), ids=str)
def test_a_role_gets_the_targets_that_it_would_get_in_a_run_of_its_own(advantage, critic):
    settings = recipe(advantage=advantage, rollout={"max_new_tokens": 6})
    random = np.random.default_rng(0)

    def played():
        moves = [("xoz"[n % 3], int(random.integers(1, 4))) for n in range(random.integers(1, 7))]
        return moves, {role: random.normal() for role, _ in moves}, random.random() < 0.4

    plans = [[played() for _ in range(size)] for size in (4, 1, 5, 2, 1, 3)]
    groups = [[game(m, r, finish="length" if cut else "stop") for m, r, cut in p] for p in plans]
    roles, flat = token_roles(chain(*groups)), list(chain(*plans))
    columns = {"reference": -random.random(len(roles))}
    columns |= {"values": random.normal(size=len(roles))} if critic else {}
    final = random.normal(size=len(flat)) * critic
    together = targets(groups, settings, final, **columns)

    def alone(role, moves, rewards, cut):
        finish = "length" if cut and moves[-1][0] == role else "stop"
        return game([each for each in moves if each[0] == role], rewards[role], finish=finish)

    for role in "xoz":
        own = [[alone(role, *each) for each in plan if role in each[1]] for plan in plans]
        expected = targets(
            list(filter(None, own)),
            settings,
            final[[role in rewards for _, rewards, _ in flat]],
            **{name: column[roles == role] for name, column in columns.items()},
        )
        assert together.advantages[roles == role].tolist() == expected.advantages.tolist()
        assert together.returns[roles == role].tolist() == expected.returns.tolist()


def test_rollouts_without_roles_are_unmoved_by_those_with_them_in_the_batch():
    settings = recipe(algorithm="lite_ppo")
    plain = [game([("", 2)], reward) for reward in (0.0, 1.0, 5.0)]
    mixed = targets([plain, [zero_sum(9), zero_sum(-9)]], settings).advantages
    assert mixed[:6].tolist() == targets([plain], settings).advantages.tolist()


def test_a_group_has_signal_if_any_role_has():
    def verdict(*rewards):
        return closed([game([(role, 1) for role in each], each) for each in rewards], recipe())[0]

    assert verdict({"x": 1, "o": -1}, {"x": -1, "o": 1}).type == "group"
    assert verdict({"x": 1, "o": 0}, {"x": 1, "o": 2}).type == "group"
    dropped = verdict({"x": 1, "o": -1}, {"x": 1, "o": -1}, {"x": 1})
    assert (dropped.reason, dropped.detail[-9:]) == ("no_signal", "o -1, x 1")


def test_an_outside_producer_may_give_a_roles_reward_by_turn_alone():
    def sent(won):
        whole = zero_sum(won)
        own = [each.model_copy(update={"turn_return": won}) for each in whole.segments[:2]]
        return whole.model_copy(update={"role_rewards": None, "segments": own + whole.segments[2:]})

    assert role_means([sent(1)]) == {"x": 1, "o": 0}
    scores = targets([[sent(1), sent(-1)]], recipe(algorithm="dr_grpo")).advantages
    assert scores.tolist() == [1, 0, -1, 0]


def test_an_own_advantage_function_is_called_for_each_role(tmp_path):
    (tmp_path / "own.py").write_text(
        "def scores(rewards, rollouts):\n"
        "    (role,) = {each.role for each in rollouts}\n"
        "    return rewards * {'x': 10, 'o': 100}[role]\n"
    )
    settings = recipe(advantage={"function": f"{tmp_path}/own.py:scores"})
    scores = targets([[zero_sum(1), zero_sum(2)]], settings).advantages
    assert scores.tolist() == [10, -100, 20, -200]


def test_gspo_takes_each_roles_tokens_for_a_sequence():
    settings = recipe(algorithm="gspo", advantage={"reward_norm": None})
    moves = [("x", 1), ("o", 2), ("x", 1)]
    batch = targets([[game(moves, {"x": won, "o": -won}) for won in (1.0, -3.0)]], settings)
    logprobs = torch.full([8], -1.0, requires_grad=True)
    policy(lambda _: logprobs, batch, Update(settings, 0, 8, 2))[0].backward()
    assert (-8 * logprobs.grad).tolist() == [1, -1, -1, 1, -3, 3, 3, -3]


def test_each_role_has_a_running_baseline_that_the_log_keeps():
    settings, games = recipe(), [[zero_sum(won)] for won in (1, 1, -1, 1, 1)]
    games.insert(1, [game([("", 1)], 7.0)])
    event = weights(1).model_copy(update={"baseline": baselines_after(None, games[:3], settings)})
    resumed = baselines_after(wire.decode(wire.encode(event)).baseline, games[3:], settings)
    assert resumed == baselines_after(None, games, settings)
    means = [resumed.mean, resumed.roles["x"].mean, resumed.roles["o"].mean]
    assert means == pytest.approx([7, 0.6, -0.6], abs=0.01)
    assert baselines_after(None, games[1:2], settings).roles is None


def test_only_the_baselines_of_the_latest_roles_are_kept():
    baseline, settings = None, recipe()
    for first in range(0, MAX_BASELINES + 50, 50):
        names = ["x", *map(str, range(first, first + 50))]
        baseline = baselines_after(baseline, [[game([(n, 1)], {n: 1})] for n in names], settings)
    assert len(baseline.roles) == MAX_BASELINES
    assert "0" not in baseline.roles
    assert baseline.roles["x"].weight > 6


def test_the_terminal_shows_each_roles_mean_over_the_games_that_it_played(capsys):
    story, forfeit = Story(reporter=Reporter(recipe(), show_event)), game([("x", 1)], {"x": -1})
    for name, games in {"a": [zero_sum(1)] * 3, "b": [zero_sum(-1), forfeit, forfeit]}.items():
        metric = closed(games, recipe())[1]
        story.add(metric.model_copy(update={"message": name}))
    story.step("a", "b")
    assert "reward -0.33 (o -0.50, x 0.00)" in capsys.readouterr().out


def test_exports_keep_the_role():
    fate = GroupOutcome(*[""] * len(GroupOutcome._fields))
    row = row_of(zero_sum(1), fate, SimpleNamespace(decode=str))
    assert [each["role"] for each in row["segments"]] == ["", "x", "", "o"]
    assert row["role_rewards"] == '{"o": -1.0, "x": 1.0}'
    loser = role_views(zero_sum(1))["o"]
    assert (loser.reward, [each.sampled for each in loser.segments]) == (-1, [0, 0, 0, 1])


@pytest.mark.integration
def test_the_rate_command_reads_a_number_or_one_for_each_role():
    assert read_rewards(["-1"]) == -1
    assert read_rewards(["x=1", "o=-0.5"]) == {"x": 1, "o": -0.5}
    for words in (["good"], ["1", "2"], ["x=1", "2"], ["x="], ["x=1=2"], ["x=1", "x=2"]):
        with pytest.raises(InputError):
            read_rewards(words)
