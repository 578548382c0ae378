"""`rollstream best`: a run's best-rated trajectories, as rows of exact tokens for SFT."""

import json
import logging
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rollstream.algorithms.paths import token_paths
from rollstream.algorithms.roles import role_views
from rollstream.log.topics import Topic
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.runs.attach import AttachedRun, attach
from rollstream.runs.finished_rollouts import finished_rollouts
from rollstream.runs.ranking import Ranking
from rollstream.schemas.errors import InputError
from rollstream.schemas.rollouts import Trajectory
from rollstream.terminal import note
from rollstream.text.decoding import Decoder
from rollstream.text.model_files import fetch_model, read_facts, vocabulary_digest

DEFAULT_SHARE = 0.1


def command(run: str, bootstrap: str | None, top: int | None, min_reward: float | None) -> None:
    if min_reward is not None and math.isnan(min_reward):
        raise InputError("--min-reward must be a number")
    bar = -math.inf if min_reward is None else min_reward

    async def read(ranking: Ranking) -> tuple[Path, float]:
        async with attach(run, bootstrap) as attached:
            model = _model_of(attached)
            return model, await _rank(attached, model, ranking, bar)

    logging.disable()
    with Ranking.open(top) as ranking:
        model, highest = run_until_interrupted(read(ranking))
        if top is None and min_reward is None:
            bar = _default_bar(ranking, highest)
        _print_rows(ranking.best(bar), model)


def _model_of(run: AttachedRun) -> Path:
    if run.recipe.offline:
        raise InputError(
            f"the run {run.log.name!r} is offline ({run.recipe.algorithm}): it has no rollouts"
        )
    if run.recipe.model.images:
        raise InputError(f"the run {run.log.name!r} has images, and rows for SFT are text only")
    return fetch_model(run.recipe.model.path, weights=False)


async def _rank(run: AttachedRun, model: Path, ranking: Ranking, bar: float) -> float:
    """Returns the highest reward."""
    log, highest = run.log, -math.inf
    if any((await log.starts(Topic.TRAJECTORIES)).values()):
        note("forget, gateway.max_age or kafka.keep_gb has deleted the oldest rollouts")
    async for trajectory in finished_rollouts(log, read_facts(model)):
        if trajectory.unscored:  # its 0 is no reward, and would outrank negative ones
            continue
        for view in role_views(trajectory).values():  # or a loser's moves would be imitated too
            assert view.reward is not None
            highest = max(highest, view.reward)
            if view.reward >= bar:
                ranking.add(view)
    if highest == -math.inf:
        raise InputError(f"the log of {log.name!r} has no finished rollout with a reward")
    if highest < bar:
        raise InputError(f"no rollout is rated {bar:g} or more: the best has {highest!r}")
    return highest


def _default_bar(ranking: Ranking, highest: float) -> float:
    if (bar := ranking.bar_of_best(DEFAULT_SHARE)) is None:
        raise InputError(
            f"every distinct rollout is rated {highest:g}, so none is best: "
            "choose with --top or --min-reward"
        )
    return bar


def with_whole_replies(trajectory: Trajectory) -> Trajectory:
    """Makes targets of a trained reply's forced tokens, since SFT has no grammar to write them."""
    segments, edges = list(trajectory.segments), list(enumerate(trajectory.parents()))
    # Those after a free token, then those before one.
    for own, neighbour in (*edges, *((parent, child) for child, parent in reversed(edges))):
        if min(own, neighbour) >= 0 and segments[own].forced and segments[neighbour].sampled:
            certain = np.zeros(len(segments[own].tokens), np.float32)
            fields = {"logprobs": certain, "temperature": 1.0, "forced": None}
            segments[own] = segments[own].model_copy(update=fields)
    return trajectory.model_copy(update={"segments": segments})


def _print_rows(trajectories: Iterable[Trajectory], model: Path) -> None:
    decoder, tokenizer = Decoder(model), vocabulary_digest(model)
    rollouts = rows = cut_short = 0
    lowest = None
    for trajectory in trajectories:
        for path in token_paths(with_whole_replies(trajectory)):
            row = {
                "input_ids": path.tokens.tolist(),
                "completion_mask": path.trained.astype(int).tolist(),
                "tokenizer": tokenizer,
                "reward": trajectory.reward,
                "rollout": trajectory.rollout,
                "decoded": decoder.decode(path.tokens),
            }
            print(json.dumps(row))
            rows += 1
        rollouts += 1
        cut_short += trajectory.finish == "length"
        lowest = trajectory.reward
    note(f"rollouts: {rollouts:,}, rated {lowest:g} or more; rows: {rows:,}")
    if cut_short:
        note(f"cut at the length limit, and so without an end token: {cut_short:,}")
