"""Giving each rank its share of a step's rollouts, from the ranks that hold their samples."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.arrays import Numbers
from rollstream.algorithms.roles import Role
from rollstream.schemas.errors import BadBatch, RunFailed
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Baseline
from rollstream.schemas.rollouts import Sample
from rollstream.trainer.advantages import token_scores
from rollstream.trainer.batch import Batch, share_out
from rollstream.trainer.batch_shares import BatchShares
from rollstream.trainer.outline import SampleOutline, outline_of
from rollstream.trainer.ranks import Ranks


class OwnShare(NamedTuple):
    batch: Batch
    """This share's rollouts of all minibatches, with their scores."""
    places: list[list[slice]]
    """By minibatch, each share's place among the step's rollouts."""
    groups: NDArray[np.intp]
    """For each rollout of `batch`, the place of its group in the step."""
    roles: set[Role]
    """Of the whole step."""


def own_share(
    shares: BatchShares,
    samples: Sequence[Sample | SampleOutline],
    recipe: Recipe,
    baseline: Baseline | None,
) -> OwnShare:
    """Every rank calls it with the same outlines. Of whole samples, each takes some for its own."""
    ranks, unit = shares.ranks, 2 if recipe.on_pairs else 1
    outlines = [outline_of(each, recipe, divided=shares.count > 1) for each in samples]
    held: dict[int, Sample] = {}
    for place, each in enumerate(samples):
        if isinstance(each, Sample):
            if place * ranks.size // len(samples) == ranks.rank:
                held[place] = each
        elif each.holder == ranks.rank and each.span:
            held[place] = shares.held[each.span]

    places = share_out(
        outlines, minibatches=recipe.train.minibatches, shares=shares.count, unit=unit
    )
    counts = [len(each.sizes) for each in outlines]
    starts = np.cumsum([0, *counts])
    share_of = np.empty(starts[-1], np.intp)
    for of_shares in places:
        for share, rollouts in enumerate(of_shares):
            share_of[rollouts] = share

    roles = set[Role]().union(*(each.roles for each in outlines))
    columns, scores = set.intersection(*(each.frozen for each in outlines)), {}
    if not recipe.offline:
        columns, scores = columns | {"scores"}, _scores(ranks, held, roles, recipe, baseline)
    pieces: dict[int, dict[int, Batch]] = defaultdict(dict)
    for place, sample in held.items():
        whole, start = replace(Batch.of([sample]), scores=scores.get(place)), 0
        for share, alike in groupby(share_of[starts[place] : starts[place + 1]].tolist()):
            pieces[share][place] = whole[start : (start := start + len(list(alike)))]

    own = {place: part for found in shares.deliver(pieces) for place, part in found.items()}
    batch = Batch.joined([own[place] for place in sorted(own)], columns)
    groups = np.repeat(np.arange(len(counts)), counts)[share_of == shares.own]
    return OwnShare(batch, places, groups, roles)


def _scores(
    ranks: Ranks,
    held: dict[int, Sample],
    roles: set[Role],
    recipe: Recipe,
    baseline: Baseline | None,
) -> dict[int, Numbers]:
    """If the user's function fails on one rank's group, all ranks raise `BadBatch`."""
    if not recipe.advantage.function:
        return token_scores(held, roles, recipe, baseline, ranks.gather)
    scores, failure = {}, None
    try:
        scores = token_scores(held, roles, recipe, baseline)
    except RunFailed as error:
        failure = error
    if message := next(filter(None, ranks.gather(failure and str(failure))), None):
        raise BadBatch(message) from failure
    return scores
