"""Reference numbers computed by AReaL, against the functions that production calls.

The vectors are not part of the project. `ROLLSTREAM_VECTORS=FILE` names a file of them.
"""

import json
import os
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch

from rollstream.algorithms.advantages import normalize, rollout_scores, token_advantages
from rollstream.algorithms.losses import ppo_loss
from rollstream.algorithms.masks import reject
from rollstream.algorithms.staleness import capacity
from rollstream.schemas.recipe_algorithm import (
    AdvantageSettings,
    LossSettings,
    Normalization,
    RejectionSampling,
)


class Tokens:
    """Turns a case's per-token fields into production's flat arrays of sampled tokens."""

    def __init__(self, mask):
        self.trained = flatten(mask).astype(bool)
        self.lengths = [sum(row) for row in mask]

    def take(self, field):
        return flatten(field)[self.trained]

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


def judge(block, inputs, tokens):
    settings = block and RejectionSampling(**block)
    prox, behaviour = tokens.take(inputs["prox_logp"]), tokens.take(inputs["behav_logp"])
    return reject(prox, behaviour, tokens.lengths, settings)


def check_rejection(params, inputs, expected):
    tokens = Tokens(inputs["mask"])
    verdict = judge(params, inputs, tokens)
    assert tokens.spread(verdict.keep).tolist() == flatten(expected["mask"]).tolist()
    assert_close(tokens.spread(verdict.weight), flatten(expected["weight"]))
    assert_close(verdict.filtered / max(sum(tokens.lengths), 1), expected["filtered_fraction"])


def check_ppo_loss(params, inputs, expected):
    tokens = Tokens(inputs["mask"])
    verdict = judge(params["rejection_sampling"], inputs, tokens)
    logprobs = torch.tensor(tokens.take(inputs["logp"]), dtype=torch.float32, requires_grad=True)
    loss = ppo_loss(
        logprobs,
        logprobs.new_tensor(tokens.take(inputs["prox_logp"])),
        advantages=tokens.take(inputs["advantages"]),
        keep=verdict.keep,
        weight=verdict.weight,
        denominator=sum(tokens.lengths),
        settings=section(LossSettings, params),
    )
    loss.backward()
    assert_close(loss.item(), expected["loss"])
    assert_close(tokens.spread(logprobs.grad.numpy()), flatten(expected["grad"]))


def check_normalization(params, inputs, expected):
    settings, groups = Normalization(**params), inputs["group_sizes"]
    if inputs["mask"] is None:
        assert_close(normalize(inputs["values"], groups, settings), expected["normalized"])
        return
    tokens = Tokens(inputs["mask"])
    normalized = normalize(tokens.take(inputs["values"]), groups, settings, tokens.lengths)
    assert_close(tokens.spread(normalized), flatten(expected["normalized"]))


def check_advantages(params, inputs, expected):
    settings, groups = section(AdvantageSettings, params), inputs["group_sizes"]
    tokens = Tokens(inputs["mask"])
    scores = rollout_scores(inputs["rewards"], groups, settings)
    advantages = token_advantages(scores, tokens.lengths, groups, settings)
    assert_close(tokens.spread(advantages), flatten(expected["advantages"]))
    assert_close(tokens.spread(np.repeat(scores, tokens.lengths)), flatten(expected["returns"]))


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
    "normalization": check_normalization,
    "ppo_loss": check_ppo_loss,
    "rejection": check_rejection,
    "staleness": check_staleness,
}
UNBUILT_FAMILIES = {
    *("gspo", "m2po", "sapo", "cispo", "prox_approx", "overlong", "kl", "gae"),
    *("critic_loss", "distillation", "bradley_terry", "dpo"),
}


def what_is_missing(case):
    """Why the case cannot run, or None. A family that nobody has heard of must run, and fail."""
    params = case["params"]
    if case["family"] in UNBUILT_FAMILIES:
        return f"not built: {', '.join(sorted(UNBUILT_FAMILIES))}"
    if case["family"] == "advantages" and (
        params["kl_ctl"]
        or params["overlong_reward_penalty"]
        or case["inputs"]["values"] is not None
        or (params["discount"], params["gae_lambda"]) != (1, 1)
    ):
        return "not built: advantages with a KL reward, GAE, a critic or an overlong penalty"
    return None


def pytest_generate_tests(metafunc):
    named = os.environ.get("ROLLSTREAM_VECTORS")
    path = Path(named or Path(__file__).parents[3] / "shared" / "vectors" / "algorithms.json")
    if not named and not path.exists():
        absent = pytest.mark.skip(reason="no reference vectors: set ROLLSTREAM_VECTORS=FILE")
        metafunc.parametrize("case", [pytest.param(None, marks=absent)])
        return
    cases = json.loads(path.read_text())
    assert cases, f"{path} holds no cases"
    metafunc.parametrize("case", cases, ids=[case["name"] for case in cases])


def test_case(case):
    if missing := what_is_missing(case):
        pytest.skip(missing)
    assert case["family"] in CHECKS, f"unknown family {case['family']}"
    CHECKS[case["family"]](case["params"], case["inputs"], case["expected"])
