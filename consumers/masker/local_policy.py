"""The masker's own copy of a model."""

import numpy as np
import torch
from numpy.typing import NDArray

from rollstream.consumers.masker.spot_checks import rounding_bound
from rollstream.engines.follower import Follower
from rollstream.images.vision import vision_for
from rollstream.model.adapters import load_policy
from rollstream.model.device import pick_device
from rollstream.model.loading import assign_weights, load_model
from rollstream.model.precision import choose_dtype, pick_dtype
from rollstream.model.scorer import Scorer
from rollstream.model.thread import ModelThread
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.rules import quantizes
from rollstream.schemas.records import Weights
from rollstream.schemas.rollouts import Group, Trajectory
from rollstream.store.tensors import read_tensors
from rollstream.text.model_files import fetch_model


class LocalPolicy:
    def __init__(self, recipe: Recipe, frozen: str | None = None) -> None:
        """The run's own model, or the one at the path `frozen`."""
        device = pick_device(recipe.model.device)
        dtype = pick_dtype(recipe, device, frozen)
        folder = fetch_model(frozen or recipe.model.path)
        if frozen:
            vision, quantize = vision_for(recipe, folder), quantizes(recipe, frozen)
            trusted = recipe.model.trust_remote_code
            model = load_model(
                folder, device, dtype, vision=vision, quantize=quantize, trusted=trusted
            )
        else:
            model = load_policy(recipe, folder, device, dtype)
        self.rounding = _rounding(recipe, device)
        self._scorer = Scorer(model)
        self._scorer.replay_routes(recipe.moe.routing_replay and not frozen)
        self._budget = recipe.train.micro_batch_tokens
        self._thread = ModelThread("policy", recipe.run.work_timeout)
        self.notice = self._scorer.self_check()

    async def load(self, weights: Weights) -> None:
        def assign() -> None:
            assign_weights(self._scorer.model, read_tensors(weights.uri, weights.checksum))

        await self._thread.run(assign)

    async def score(self, trajectories: list[Trajectory]) -> NDArray[np.float32]:
        return await self._thread.run(lambda: self._scorer.score(trajectories, self._budget))

    async def score_group(
        self, group: Group, follower: Follower
    ) -> tuple[NDArray[np.float32], int]:
        await follower.load_newest(self.load)
        return await self.score(group.trajectories), follower.loaded


def _rounding(recipe: Recipe, device: torch.device) -> float:
    """The gap that rounding explains. A masker that is sent to the CPU checks a GPU's sampler."""
    sent_to_cpu = recipe.gpus.masker == 0 and recipe.model.device != "cpu"
    on_cpu = device.type == "cpu" and not sent_to_cpu
    dtype = str(choose_dtype(recipe, on_cpu=on_cpu)).removeprefix("torch.")
    return rounding_bound(dtype, on_cpu=on_cpu)
