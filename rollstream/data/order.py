"""The order in which tasks are handed out, and which rows are set aside."""

import hashlib
from collections.abc import Mapping, Sequence
from fractions import Fraction
from math import lcm

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]


def shuffle(seed: int, epoch: int, count: int, dataset: str | None) -> Indices:
    """Each epoch is a fresh shuffle of all of a set's rows."""
    label = f"{seed}:{epoch}" if dataset is None else f"{seed}:{epoch}:{dataset}"
    return np.argsort(_keys(label, count), kind="stable")


def whose_turn(weights: Sequence[int], number: int) -> tuple[int, int]:
    """The set that ticket `number` draws from, and how many earlier tickets drew from it.

    The first set takes its share of the tickets, evenly spaced. The second takes its share of
    those that are left, and so on. Nothing is random, so every batch is close to the weights.
    """
    total = sum(weights)
    for index, weight in enumerate(weights):
        before, after = ((2 * n * weight + total) // (2 * total) for n in (number, number + 1))
        if after > before:
            return index, before
        number, total = number - before, total - weight
    raise ValueError("there is no set to draw from")


def whole_weights(weights: Sequence[float]) -> list[int]:
    """In the same proportions, so that rounding cannot differ from one machine to the next."""
    exact = [Fraction(str(weight)) for weight in weights]
    scale = lcm(*(each.denominator for each in exact))
    return [int(each * scale) for each in exact]


def fixed_choice(
    purpose: str, sizes: Mapping[str | None, int], count: int, *, leave_one: bool = False
) -> list[NDArray[np.bool_]]:
    """Marks `count` rows of all the sets, whatever the seed, and one of each set if it can."""
    keys = [_keys(f"{purpose}:{name or ''}", size).copy() for name, size in sizes.items()]
    for each in keys:
        first, last = each.argmin(), each.argmax()
        each[first] = 0
        if leave_one:
            each[last] = np.iinfo(each.dtype).max
    chosen = np.zeros(sum(sizes.values()), dtype=np.bool_)
    chosen[np.argsort(np.concatenate(keys), kind="stable")[:count]] = True
    return np.split(chosen, np.cumsum(list(sizes.values()))[:-1])


def _keys(label: str, count: int) -> NDArray[np.uint64]:
    # Stored runs depend on this order. A library's generator may change; a hash and a sort cannot.
    return np.frombuffer(hashlib.shake_256(label.encode()).digest(8 * count), dtype="<u8")
