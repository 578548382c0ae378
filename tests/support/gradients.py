"""Reading the gradient that ranks applied, and comparing it with the reference trainer's."""

import pytest

from tests.support import reference_trainer as reference
from tests.support.reference_trainer import flat, relative_error

TOLERANCE = 1e-4
# With no momentum and a huge epsilon, AdamW moves each weight by RATE times its gradient.
RATE = 64
PLAIN_DESCENT = {"betas": (0, 0), "eps": 1e9, "lr": RATE * 1e9, "max_grad_norm": None}
# An epsilon well above rounding noise, which AdamW would otherwise blow up into whole steps.
ADAMW = {"lr": 1e-3, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.1}
TOLERANCES = {"float32": TOLERANCE, "float16": 0.02, "bfloat16": 0.1}


def applied_gradient(ranks, step, samples):
    (before, *_) = ranks.weights()
    metrics = step(samples)
    (after, *_) = ranks.weights()
    assert all(of_rank == metrics[0] for of_rank in metrics)
    return (flat(before) - flat(after)) / RATE, metrics[0]


def check(ranks, model, samples, weigh=reference.weigh_all, step=None, tolerance=TOLERANCE):
    gradient, metrics = applied_gradient(ranks, step or ranks.step, samples)
    expected = reference.backward(model, samples, weigh)
    error = relative_error(gradient, flat(reference.gradients(model)))
    print(f"relative L2 error {error:.1e}")
    assert error < tolerance, "the gradient is wrong"
    reported = {name: metrics[name] for name in expected}
    assert reported == pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
    return metrics


def weights_of(ranks):
    return flat(ranks.weights()[0])


def after_steps(ranks, *batches):
    for batch in batches:
        ranks.step(batch)
    return weights_of(ranks)
