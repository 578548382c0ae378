"""Evaluation on the data's own replies: the loss and the accuracy."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch

from rollstream.algorithms import estimates
from rollstream.algorithms.preferences import compare_pairs
from rollstream.data import demonstration, preference
from rollstream.data.examples import Dialogue, Example, PlainText, UnfitRow
from rollstream.data.media import images_of
from rollstream.model.adapters import load_policy
from rollstream.model.device import pick_device
from rollstream.model.loading import assign_weights, load_model
from rollstream.model.precision import pick_dtype
from rollstream.model.scorer import Scorer, ValueScorer
from rollstream.model.thread import ModelThread
from rollstream.model.tree import cut
from rollstream.producers.evaluation.harness import Measures, NothingMeasured, scored_by_set
from rollstream.producers.evaluation.row_text import shown_prompt, shown_reply, shown_task
from rollstream.producers.offline.examples import Examples
from rollstream.schemas.conversations import Message
from rollstream.schemas.held_out import HeldOutReply, HeldOutRow
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.rules import quantizes
from rollstream.schemas.records import Estimate, StoredVersion, Task
from rollstream.schemas.rollouts import Trajectory
from rollstream.store.tensors import read_tensors
from rollstream.text.decoding import Decoder
from rollstream.text.model_files import fetch_model


class LossHarness:
    def __init__(self, recipe: Recipe, tasks: Sequence[Task], thread: ModelThread) -> None:
        self._recipe, self._thread = recipe, thread
        self._rows: list[HeldOutRow] = []
        self._scored: list[list[int]] = []
        """The numbers of each pass's rows."""
        examples = Examples(recipe)
        self._passes = self._encode(tasks, examples)
        self._reference: list[torch.Tensor] = []
        self._at_reference = recipe.reference_path == recipe.model.path
        device = pick_device(recipe.model.device)
        dtype = pick_dtype(recipe, device)
        if path := recipe.reference_path:
            folder, own = fetch_model(path), pick_dtype(recipe, device, path)
            quantize, trusted = quantizes(recipe, path), recipe.model.trust_remote_code
            reference = Scorer(
                load_model(
                    folder, device, own, vision=examples.vision, quantize=quantize, trusted=trusted
                )
            )
            reference.self_check()
            with torch.no_grad():
                self._reference = list(map(reference, self._passes))
            del reference
        model: Any = load_policy(recipe, fetch_model(recipe.model.path), device, dtype)
        model.image_reader = examples.vision  # which holds the rows' images
        self._scorer = (ValueScorer if recipe.algorithm == "reward_model" else Scorer)(model)
        self.notice = self._scorer.self_check()

    @classmethod
    async def start(cls, recipe: Recipe, tasks: Sequence[Task]) -> Self:
        thread = ModelThread("evaluation", recipe.run.work_timeout)
        return await thread.run_untimed(lambda: cls(recipe, tasks, thread))

    async def load(self, weights: StoredVersion) -> None:
        def assign() -> None:
            assign_weights(self._scorer.model, read_tensors(weights.uri, weights.checksum))

        await self._thread.run(assign)
        self._at_reference = False

    async def measure(self) -> Measures:
        rows = list(self._rows)
        if not self._passes:
            reasons = dict.fromkeys(each.left_out or "" for each in rows)
            raise NothingMeasured(f"they are {' or '.join(reasons)}")
        for number, own in enumerate(self._scored):
            found = await self._thread.run(partial(self._by_row, number))
            table = np.array([values.tolist() for values in found.values()], np.float64)
            if not np.isfinite(table).all():
                raise NothingMeasured("the loss is not finite")
            for row, values in zip(own, table.T.tolist(), strict=True):
                figures = dict(zip(found, values, strict=True))
                update = {"figures": figures, "passed": figures["accuracy"] == 1}
                rows[row] = rows[row].model_copy(update=update)
        return Measures(self._metrics(rows), rows)

    def _metrics(self, rows: list[HeldOutRow]) -> dict[str, Estimate]:
        metrics: dict[str, Estimate] = {}
        for ending, own in scored_by_set(rows).items():
            columns = {n: np.array([each.figures[n] for each in own]) for n in own[0].figures}
            tokens = columns.pop("tokens", 1)
            found = {name: estimates.mean(each * tokens, tokens) for name, each in columns.items()}
            if self._recipe.on_pairs:
                found["accuracy"] = estimates.share(columns["accuracy"])
            metrics |= {name + ending: each for name, each in found.items()}
        return metrics

    @torch.no_grad()
    def _by_row(self, number: int) -> dict[str, torch.Tensor]:
        recipe, trajectories = self._recipe, self._passes[number]
        if recipe.algorithm == "reward_model":
            return compare_pairs(self._scorer(trajectories).final, None, trajectories, recipe)
        if recipe.on_pairs:
            reference = self._reference[number]
            logprobs = reference if self._at_reference else self._scorer(trajectories)
            return compare_pairs(logprobs, reference, trajectories, recipe)
        lengths = [t.sampled_count for t in trajectories]
        rows = self._scorer(trajectories, "is_top").double().split(lengths, 1)
        logprobs, right = torch.stack([row.mean(1) for row in rows], 1)
        return {"loss": -logprobs, "accuracy": right, "tokens": torch.tensor(lengths)}

    def _encode(self, tasks: Sequence[Task], examples: Examples) -> list[list[Trajectory]]:
        recipe, size = self._recipe, 1 + self._recipe.on_pairs
        decoder = Decoder.of_model(recipe.model.path)
        found: list[Trajectory] = []
        owners: list[int] = []
        for number, task in enumerate(tasks):
            row = HeldOutRow(row=number, task=shown_task(task), prompt=[], replies=[])
            try:
                found += examples.group(task)
                owners += [number] * size
                if vision := examples.vision:
                    for image in images_of(task, vision.store):
                        vision.store.hold(image)
                self._rows.append(_with_text(row, task, recipe, decoder))
            except UnfitRow as unfit:
                reply = HeldOutReply(messages=[], failure=unfit.reason, error=str(unfit))
                update = {"left_out": unfit.reason, "replies": [reply]}
                self._rows.append(row.model_copy(update=update))
        pieces = cut(found, recipe.train.micro_batch_tokens, size)
        self._scored = [[owners[index] for index in piece[::size]] for piece in pieces]
        return [[found[index] for index in piece] for piece in pieces]


def _with_text(row: HeldOutRow, task: Task, recipe: Recipe, decoder: Decoder) -> HeldOutRow:
    """The row with its prompt and the data's own replies."""
    sides: dict[Literal["data", "chosen", "rejected"], Example]
    if recipe.on_pairs:
        chosen, rejected = preference(task, recipe.data, recipe.model.images)
        sides = {"chosen": chosen, "rejected": rejected}
    else:
        sides = {"data": demonstration(task, recipe.data, recipe.model.images)}
    texts = {label: _messages(each, decoder) for label, each in sides.items()}
    first, *_ = every = list(texts.values())
    shared = min(map(len, every)) - 1
    shared = next((n for n in range(shared) if first[n] != every[-1][n]), shared)
    replies = [
        HeldOutReply(label=label, messages=shown_reply(each[shared:], len(texts)))
        for label, each in texts.items()
    ]
    return row.model_copy(update={"prompt": shown_prompt(first[:shared]), "replies": replies})


def _messages(example: Example, decoder: Decoder) -> list[Message]:
    if isinstance(example, Dialogue):
        return example.messages
    if isinstance(example, PlainText):
        prompt, reply = example.prompt, example.completion
    else:
        start = example.trained.index(True)
        prompt, reply = decoder.decode(example.ids[:start]), decoder.decode(example.ids[start:])
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
