"""What `rollstream check` says of rows that hold their own replies."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from rollstream.data.examples import UnfitRow
from rollstream.producers.offline.examples import Examples
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task
from rollstream.schemas.rollouts import Trajectory
from rollstream.terminal import clip
from rollstream.text.decoding import Decoder

_WIDTH = 400


def describe_rows(recipe: Recipe, model: Path, sets: dict[str, Iterable[Task]]) -> dict[str, str]:
    """Encodes every row, so that the counts are those that the run will have."""
    examples, lines, shown = Examples(recipe), {}, None
    for label, tasks in sets.items():
        lengths, unfit, firsts = [], Counter[str](), dict[str, str]()
        for task in tasks:
            try:
                group = examples.group(task)
            except UnfitRow as error:
                unfit[error.reason] += 1
                firsts.setdefault(error.reason, str(error))
            else:
                lengths.append(max(trajectory.depth() for trajectory in group))
                shown = shown or group
        passed_over = "; ".join(f"{n:,} {why} (such as {firsts[why]})" for why, n in unfit.items())
        if not lengths:
            raise InputError(f"no {label} row is usable: {passed_over}")
        lines[label] = f"{len(lengths):,} usable rows, of up to {max(lengths):,} tokens" + (
            f". Passed over: {passed_over}" if unfit else ""
        )
    labels = ("chosen", "rejected") if recipe.on_pairs else ("sample",)
    decoder = Decoder(model)
    for label, trajectory in zip(labels, shown or (), strict=False):
        lines[label] = _marked(trajectory, decoder)
    scored = "differs between the two" if recipe.algorithm == "reward_model" else "has a loss"
    return lines | {"loss mask": f"⟦only this⟧ {scored}"}


def _marked(trajectory: Trajectory, decoder: Decoder) -> str:
    pieces = []
    for number, segment in enumerate(trajectory.segments):
        text = clip(decoder.decode(segment.tokens), _WIDTH)
        anew = " ∥ " if number and segment.parent == -1 else ""
        pieces.append(f"⟦{text}⟧" if segment.sampled else anew + text)
    return "".join(pieces)
