"""What one process of each role holds."""

import math
import shlex
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from rollstream.cli.checking.layout import sharded_models, skeleton_of, trained_models
from rollstream.cli.memory.need import Need
from rollstream.cli.memory.passes import in_a_layer, logits
from rollstream.cli.memory.sizes import Sizes
from rollstream.cli.memory.trainer import rank_need
from rollstream.cli.running.sglang_role import STATIC_SHARE, TOKENS_ON_A_CPU
from rollstream.engines.local.batch import CACHE_SHARE
from rollstream.model.precision import choose_dtype
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe_training import TrainSettings


@dataclass(frozen=True)
class Site:
    """The kind of device that a process runs on."""

    on_cpu: bool
    memory: float | None
    """All of it, if that is known."""


@dataclass(frozen=True)
class Roles:
    recipe: Recipe
    length: int
    """Of the longest rollout, in tokens."""

    @cached_property
    def trained(self) -> list[Sizes]:
        return [Sizes.of(each, self.recipe.lora) for each in trained_models(self.recipe).values()]

    @cached_property
    def sharded(self) -> list[Sizes]:
        return list(map(Sizes.of, sharded_models(self.recipe).values()))

    def need(self, role: str, site: Site) -> Need:
        if role == "trainer":
            return self.rank(self.recipe.train, site)
        if role == "sglang":
            return self.server(max(1, int(self.recipe.gpus.sglang or 1)), site)
        recipe, parts = self.recipe, []
        asks_the_gateway = role == "rollout" and recipe.agent is not None
        if role == "masker":
            parts.append(
                self._scoring([_sizes(path, recipe) for path in recipe.masker_models], site)
            )
        elif recipe.offline:  # the evaluator, which is done with a reference before it loads
            parts.append(self._scoring(self.trained[:1], site))
        elif role == "evaluator" or (recipe.rollout.engine != "sglang" and not asks_the_gateway):
            parts.append(self._engine(self.trained[0], site))
        if role in ("rollout", "evaluator"):
            paths = (each.path for each in recipe.speakers.values() if each.path)
            parts += [self._engine(_sizes(path, recipe), site) for path in paths]
            if recipe.reward.model:
                reward = Sizes.of(skeleton_of(recipe.reward.model, "scalar"))
                parts.append(self._scoring([reward], site))
        return sum(parts, Need()).as_process(site.on_cpu)

    def rank(self, train: TrainSettings, site: Site) -> Need:
        rollouts = math.ceil(train.groups_per_step / train.minibatches) * self._group_size
        tokens = self._pass_tokens(train, math.ceil(rollouts / train.data_ranks))
        width = self._width(site)
        return rank_need(
            self.trained, self.sharded, train, width=width, tokens=tokens, on_cpu=site.on_cpu
        )

    def server(self, gpus: int, site: Site) -> Need:
        """The least with which it serves. It fills the rest of its share with more cache."""
        model, width = self.trained[0], self._width(site)
        ways = max(1, gpus // _copies_in(self.recipe.sglang.args))
        tokens = TOKENS_ON_A_CPU if site.on_cpu else self.length
        static = {
            "weights": width * model.parameters / ways,
            "cache": width * tokens * model.cached_per_token / min(ways, model.key_heads),
        }
        working = {"working room": sum(static.values()) * (1 / STATIC_SHARE - 1)}
        merging = {"merged weights": float(width * model.parameters)} if model.adapters else {}
        return Need(static | working, merging).as_process(site.on_cpu)

    def _engine(self, model: Sizes, site: Site) -> Need:
        recipe, width = self.recipe, self._width(site)
        rows = recipe.rollout.max_batch
        if not recipe.gateway:
            tickets = (recipe.staleness.run_ahead + 1) * recipe.train.groups_per_step
            rows = min(rows, tickets * self._group_size)
        running = (
            1.25 * rows * self.length * width * model.cached_per_token
        )  # rows grow by a fourth
        prefixes = min(running, CACHE_SHARE * (site.memory or math.inf))
        terms = {
            "weights": width * (model.parameters + model.adapters),
            "cache": running + prefixes,
            "activations": self.length * in_a_layer(model, width),
            "logits": logits(model, rows, trains=False),
        }
        return Need(terms) + _loading([model], width, site)

    def _scoring(self, models: list[Sizes], site: Site) -> Need:
        width, tokens = self._width(site), self._pass_tokens(self.recipe.train, self._group_size)
        terms = {
            "weights": width * sum(each.parameters for each in models),
            "activations": tokens * max(in_a_layer(each, width) for each in models),
            "logits": max(logits(each, tokens, trains=False) for each in models),
        }
        return Need(terms) + _loading(models, width, site)

    def _pass_tokens(self, train: TrainSettings, rollouts: int) -> int:
        """A rollout is never cut, nor is a pair parted."""
        least = self.length * (1 + self.recipe.on_pairs)
        return max(least, min(train.micro_batch_tokens, rollouts * self.length))

    @property
    def _group_size(self) -> int:
        return self.recipe.rollout.group_size

    def _width(self, site: Site) -> int:
        return choose_dtype(self.recipe, on_cpu=site.on_cpu).itemsize


def _sizes(path: str, recipe: Recipe) -> Sizes:
    images = recipe.model.images and path in (recipe.model.path, *recipe.frozen_paths.values())
    return Sizes.of(skeleton_of(path, images=images))


def _loading(models: list[Sizes], width: int, site: Site) -> Need:
    """A whole model reaches its device by way of the host."""
    return Need(host={} if site.on_cpu else {"files": width * max(m.parameters for m in models)})


def _copies_in(arguments: str) -> int:
    """How many data-parallel copies of the model a server's GPUs hold."""
    words = [part for word in shlex.split(arguments) for part in word.split("=", 1)]
    flags = ("--dp", "--dp-size", "--data-parallel-size")
    counts = [int(value) for flag, value in pairwise(words) if flag in flags and value.isdecimal()]
    return max(counts[-1], 1) if counts and "--enable-dp-attention" not in words else 1
