"""Evaluation on the data's own replies: the loss and the accuracy."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np
import torch

from rollstream.algorithms import estimates
from rollstream.algorithms.preferences import compare_pairs
from rollstream.data.examples import UnfitRow
from rollstream.model.adapters import load_policy
from rollstream.model.device import pick_device
from rollstream.model.loading import assign_weights, load_model
from rollstream.model.precision import pick_dtype
from rollstream.model.scorer import Scorer, ValueScorer
from rollstream.model.thread import ModelThread
from rollstream.model.tree import cut
from rollstream.producers.evaluation.harness import Measures, NothingMeasured
from rollstream.producers.offline.examples import Examples
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.rules import quantizes
from rollstream.schemas.records import StoredVersion, Task
from rollstream.schemas.rollouts import Trajectory
from rollstream.store.tensors import read_tensors
from rollstream.text.model_files import fetch_model


class LossHarness:
    def __init__(self, recipe: Recipe, tasks: Sequence[Task], thread: ModelThread) -> None:
        self._recipe, self._thread = recipe, thread
        self._left_out: Counter[str] = Counter()
        self._passes = self._encode(tasks)
        self._reference: list[torch.Tensor] = []
        self._at_reference = recipe.reference_path == recipe.model.path
        device = pick_device(recipe.model.device)
        dtype = pick_dtype(recipe, device)
        if path := recipe.reference_path:
            folder, own = fetch_model(path), pick_dtype(recipe, device, path)
            quantize, trusted = quantizes(recipe, path), recipe.model.trust_remote_code
            reference = Scorer(load_model(folder, device, own, quantize=quantize, trusted=trusted))
            reference.self_check()
            with torch.no_grad():
                self._reference = list(map(reference, self._passes))
            del reference
        model = load_policy(recipe, fetch_model(recipe.model.path), device, dtype)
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
        if not self._passes:
            raise NothingMeasured(f"they are {' or '.join(self._left_out)}")
        rows: dict[str, list[float]] = defaultdict(list)
        for number in range(len(self._passes)):
            for name, values in (await self._thread.run(partial(self._by_row, number))).items():
                rows[name] += values.tolist()
        if not np.isfinite(rows["loss"]).all():
            raise NothingMeasured("the loss is not finite")
        tokens = rows.pop("tokens", 1)
        metrics = {name: estimates.mean(values, tokens) for name, values in rows.items()}
        if self._recipe.on_pairs:
            metrics["accuracy"] = estimates.share(rows["accuracy"])
        return Measures(metrics, len(rows["loss"]), self._left_out)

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
        logprobs, right = torch.stack([row.sum(1) for row in rows], 1)
        return {"loss": -logprobs, "accuracy": right, "tokens": torch.tensor(lengths)}

    def _encode(self, tasks: Sequence[Task]) -> list[list[Trajectory]]:
        recipe, examples = self._recipe, Examples(self._recipe)
        found: list[Trajectory] = []
        for task in tasks:
            try:
                found += examples.group(task)
            except UnfitRow as unfit:
                self._left_out[unfit.reason] += 1
        pieces = cut(found, recipe.train.micro_batch_tokens, 1 + recipe.on_pairs)
        return [[found[index] for index in piece] for piece in pieces]
