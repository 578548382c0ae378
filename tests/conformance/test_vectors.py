"""Our algorithms against reference numbers, through the functions that production calls.

AReaL's own functions computed the numbers in vectors.json (areal-project/AReaL at commit cbff54d,
on a CPU with PyTorch 2.13), and autograd their gradients. A case has a family, settings, inputs
and the expected results. These cases are a selection of 160: they have every family, and take
every branch of our code that the 160 take. `ROLLSTREAM_VECTORS=FILE` runs another set instead.
"""

import json
import os
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch

from rollstream.algorithms.advantages import length_penalty, normalize, rollout_scores
from rollstream.algorithms.credit import gae
from rollstream.algorithms.kl import kl_estimate, unlimited_kl
from rollstream.algorithms.losses import critic_loss, distillation_losses, surrogate_loss
from rollstream.algorithms.masks import m2po_survivors, reject
from rollstream.algorithms.preferences import bradley_terry, dpo, reply_gains
from rollstream.algorithms.staleness import approximate_prox, capacity
from rollstream.schemas.recipe.algorithm import (
    AdvantageSettings,
    CriticSettings,
    LossSettings,
    Normalization,
    RejectionSampling,
)
from rollstream.schemas.rollouts import Sample, Segment, Trajectory
from rollstream.trainer.advantages import with_advantages
from rollstream.trainer.batch import Batch
from tests.support.records import recipe

SELECTION = Path(__file__).with_name("vectors.json")
WHOLE_SET = Path(__file__).parents[3] / "shared" / "vectors" / "algorithms.json"
SIDES = ("chosen", "rejected")


class Tokens:
    """Turns a case's per-token fields into production's flat arrays of sampled tokens."""

    def __init__(self, mask):
        self.trained = flatten(mask).astype(bool)
        self.lengths = [sum(row) for row in mask]

    def take(self, field):
        return flatten(field)[self.trained]

    def leaf(self, field):
        return torch.tensor(self.take(field), dtype=torch.float32, requires_grad=True)

    def spread(self, values):
        full = np.zeros(len(self.trained))
        full[self.trained] = values
        return full


def flatten(field):
    return np.array(list(chain.from_iterable(field)), np.float64)


def assert_close(got, expected):
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, equal_nan=False)


def section(kind, params):
    return kind(**{key: params[key] for key in kind.model_fields if key in params})


def judge(block, inputs, tokens, among=None):
    settings = block and RejectionSampling(**block)
    prox, behaviour = tokens.take(inputs["prox_logp"]), tokens.take(inputs["behav_logp"])
    return reject(prox, behaviour, tokens.lengths, settings, among)


def check_rejection(params, inputs, expected):
    tokens = Tokens(inputs["mask"])
    verdict = judge(params, inputs, tokens)
    assert tokens.spread(verdict.keep).tolist() == flatten(expected["mask"]).tolist()
    assert_close(tokens.spread(verdict.weight), flatten(expected["weight"]))
    assert_close(verdict.filtered / max(sum(tokens.lengths), 1), expected["filtered_fraction"])


def assert_loss(loss, leaf, tokens, expected):
    loss.backward()
    assert_close(loss.item(), expected["loss"])
    assert_close(tokens.spread(leaf.grad.numpy()), flatten(expected["grad"]))


def check_surrogate(params, inputs, expected, **kind):
    inputs = {"prox_logp": inputs["behav_logp"]} | inputs
    tokens, counted = Tokens(inputs["mask"]), None
    prox = tokens.take(inputs["prox_logp"])
    if threshold := params.get("m2_threshold"):
        counted = m2po_survivors(prox, tokens.take(inputs["behav_logp"]), threshold)
        assert tokens.spread(counted).tolist() == flatten(expected["m2_mask"]).tolist()
    verdict = judge(params.get("rejection_sampling"), inputs, tokens, counted)
    logprobs = tokens.leaf(inputs["logp"])
    loss = surrogate_loss(
        logprobs,
        logprobs.new_tensor(prox),
        advantages=tokens.take(inputs["advantages"]),
        keep=verdict.keep,
        weight=verdict.weight,
        denominator=len(prox) if counted is None else counted.sum(),
        settings=section(LossSettings, params | kind),
        lengths=tokens.lengths,
    )
    assert_loss(loss, logprobs, tokens, expected)


def check_distillation(params, inputs, expected):
    tokens = Tokens(inputs["mask"])
    logprobs = tokens.leaf(inputs["logp"])
    # As in a step's first update: the proximal policy is the one in training.
    verdict = judge(None, inputs | {"prox_logp": inputs["logp"]}, tokens)
    losses = distillation_losses(logprobs, logprobs, tokens.leaf(inputs["teacher_logp"]))
    loss = params["distill_loss_weight"] * (torch.tensor(verdict.weight) * losses).mean()
    assert_loss(loss, logprobs, tokens, expected)


def check_critic_loss(params, inputs, expected):
    tokens = Tokens(inputs["mask"])
    values, settings = tokens.leaf(inputs["values"]), CriticSettings(**params)
    old, returns = tokens.take(inputs["old_values"]), tokens.take(inputs["returns"])
    loss = critic_loss(values, old, returns, denominator=len(old), settings=settings)
    assert_loss(loss, values, tokens, expected)


def assert_pairs(each, leaves, sides, expected, names):
    each["loss"].mean().backward()
    for theirs, ours in names.items():
        assert_close(each[ours].mean().item(), expected[theirs])
    for name, leaf, tokens in zip(SIDES, leaves, sides, strict=True):
        assert_close(tokens.spread(leaf.grad.numpy()), flatten(expected[f"{name}_grad"]))


def check_bradley_terry(params, inputs, expected):
    fields = [inputs[f"{name}_scores"] for name in SIDES]
    sides = [Tokens([[0] * (len(row) - 1) + [1] for row in field]) for field in fields]
    leaves = [tokens.leaf(field) for tokens, field in zip(sides, fields, strict=True)]
    names = {"loss": "loss", "correct_ratio": "accuracy"}
    names |= {"pos_score": "chosen_reward", "neg_score": "rejected_reward"}
    assert_pairs(bradley_terry(torch.stack(leaves, 1)), leaves, sides, expected, names)


def check_dpo(params, inputs, expected):
    sides = [Tokens(inputs[f"{name}_mask"]) for name in SIDES]
    leaves, gains = [], []
    for name, tokens in zip(SIDES, sides, strict=True):
        leaves.append(tokens.leaf(inputs[f"{name}_logp"]))
        reference = tokens.leaf(inputs[f"{name}_ref_logp"])
        gains.append(reply_gains(leaves[-1], reference, tokens.lengths))
    lengths = torch.tensor([tokens.lengths for tokens in sides]).T
    each = dpo(torch.stack(gains, 1), lengths, params["beta"], ipo=params["loss_type"] == "ipo")
    names = {name: name for name in ("loss", "chosen_reward", "rejected_reward")}
    names |= {"reward_margin": "margin", "reward_accuracy": "accuracy"}
    assert_pairs(each, leaves, sides, expected, names)


def check_prox_approx(params, inputs, expected):
    columns = [flatten(inputs[name]) for name in ("logp", "behav_logp", "versions")]
    prox = approximate_prox(params["method"], *columns, params["current_version"])
    assert_close(prox, flatten(expected["prox_logp"]))


def check_kl(params, inputs, expected):
    logprobs, reference = flatten(inputs["logp"]), flatten(inputs["ref_logp"])
    for kind in (np.array, torch.tensor):
        if params["clamp"]:
            found = kl_estimate(kind(logprobs), kind(reference), params["kl_estimator"])
        else:
            found = unlimited_kl(kind(logprobs - reference), params["kl_estimator"])
        assert_close(found.tolist(), flatten(expected["kl"]))


def recipe_with(params):
    known = {key: params[key] for key in AdvantageSettings.model_fields if key in params}
    if known.get("overlong_penalty_factor", 0) is None:
        del known["overlong_penalty_factor"]
    return recipe(advantage=known, rollout={"max_new_tokens": params["max_new_tokens"]})


def check_overlong(params, inputs, expected):
    settings = recipe_with(params | {"overlong_reward_penalty": True})
    penalties = [length_penalty(length, settings) for length in inputs["lengths"]]
    assert_close(np.add(inputs["rewards"], penalties), expected["rewards"])


def check_gae(params, inputs, expected):
    if isinstance(rule := params["gae_lambda"], str):
        (parameter,) = params["gae_lambda_kwargs"].values()
        by_length = "vapo" if rule.startswith("vapo") else "relative_position"
        params = params | {"gae_lambda": 1, "gae_lambda_by_length": by_length}
        params["gae_lambda_parameter"] = parameter
    for row, mask in enumerate(inputs["mask"]):
        tokens = Tokens([mask])
        rewards, values = (tokens.take([inputs[name][row]]) for name in ("rewards", "values"))
        turns = np.unique(tokens.take([inputs["turn_ids"][row]]), return_counts=True)[1]
        settings = section(AdvantageSettings, params)
        found = gae(rewards, values, inputs["bootstrap"][row], turns, settings)
        for name, column in zip(("advantages", "returns"), found, strict=True):
            assert_close(tokens.spread(column), expected[name][row])


def check_normalization(params, inputs, expected):
    settings, groups = Normalization(**params), inputs["group_sizes"]
    if inputs["mask"] is None:
        assert_close(normalize(inputs["values"], groups, settings), expected["normalized"])
        return
    tokens = Tokens(inputs["mask"])
    normalized = normalize(tokens.take(inputs["values"]), groups, settings, tokens.lengths)
    assert_close(tokens.spread(normalized), flatten(expected["normalized"]))


def as_trajectory(reward, logprobs, turn_ids):
    segments = []
    for turn in sorted(set(turn_ids) - {-1}):
        own = [b for b, each in zip(logprobs, turn_ids, strict=True) if each == turn]
        segments += [Segment(tokens=[0]), Segment(tokens=[0] * len(own), logprobs=own, version=0)]
    return Trajectory(group="g", group_size=1, rollout="r", reward=float(reward), segments=segments)


def check_advantages(params, inputs, expected):
    """Through the grouper's scores and the trainer's own function."""
    settings, tokens = recipe_with(params), Tokens(inputs["mask"])
    rollouts = map(as_trajectory, inputs["rewards"], inputs["behav_logp"], inputs["turn_ids"])
    samples = []
    for size in inputs["group_sizes"]:
        group = list(islice(rollouts, size))
        rewards = [t.reward + length_penalty(t.sampled_count, settings) for t in group]
        scores = rollout_scores(rewards, [size], settings.advantage).tolist()
        keep = [True] * sum(t.sampled_count for t in group)
        samples.append(Sample(group="g", trajectories=group, advantages=scores, keep=keep))
    values = inputs["values"] and tokens.take(inputs["values"])
    batch = replace(Batch.of(samples), reference=tokens.take(inputs["ref_logp"]), values=values)
    batch = with_advantages(batch, samples, settings)
    assert_close(tokens.spread(batch.advantages), flatten(expected["advantages"]))
    assert_close(tokens.spread(batch.returns), flatten(expected["returns"]))


def check_staleness(params, inputs, expected):
    states = zip(inputs["version"], inputs["accepted"], inputs["running"], strict=True)
    assert expected["capacity"] == [
        capacity(
            version=version,
            accepted=accepted,
            running=running,
            groups_per_step=params["consumer_batch_size"],
            run_ahead=params["max_head_offpolicyness"],
            max_concurrent=params["max_concurrent_rollouts"],
        )
        for version, accepted, running in states
    ]


CHECKS = {
    "advantages": check_advantages,
    "bradley_terry": check_bradley_terry,
    "cispo": partial(check_surrogate, type="cispo"),
    "critic_loss": check_critic_loss,
    "distillation": check_distillation,
    "dpo": check_dpo,
    "gae": check_gae,
    "gspo": check_surrogate,
    "kl": check_kl,
    "m2po": check_surrogate,
    "normalization": check_normalization,
    "overlong": check_overlong,
    "ppo_loss": check_surrogate,
    "prox_approx": check_prox_approx,
    "rejection": check_rejection,
    "sapo": partial(check_surrogate, type="sapo", use_decoupled_loss=False),
    "staleness": check_staleness,
}


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        default = WHOLE_SET if WHOLE_SET.exists() else SELECTION
        path = Path(os.environ.get("ROLLSTREAM_VECTORS") or default)
        cases = json.loads(path.read_text())
        assert cases, f"{path} holds no cases"
        if path == WHOLE_SET:
            assert all(case in cases for case in json.loads(SELECTION.read_text()))
        metafunc.parametrize("case", cases, ids=[case["name"] for case in cases])


def test_the_selection_has_every_family():
    assert {case["family"] for case in json.loads(SELECTION.read_text())} == CHECKS.keys()


def test_case(case):
    assert case["family"] in CHECKS, f"unknown family {case['family']}"
    CHECKS[case["family"]](case["params"], case["inputs"], case["expected"])
