"""What one process of each role holds."""

import math
import shlex
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from transformers import PreTrainedModel

from rollstream.engines.local.memory import CACHE_SHARE, LEAST_TOKENS, Footprint
from rollstream.model.precision import choose_dtype
from rollstream.planning.checks.models import sharded_models, skeleton_of, trained_models
from rollstream.planning.memory import servers as server_memory
from rollstream.planning.memory.need import Need
from rollstream.planning.memory.sizes import Sizes, in_a_layer, logits, scores
from rollstream.planning.memory.trainer import rank_need
from rollstream.roles import engine_of
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.hosts import SERVER_ENGINES
from rollstream.schemas.recipe.rules import quantizes
from rollstream.schemas.recipe.training import TrainSettings

_PAGES_ON_A_CPU = 1.2
"""There an engine takes pages as it needs them, and some ahead."""
_STATIC_FLAGS = {"sglang": "--mem-fraction-static", "vllm": "--gpu-memory-utilization"}
_STATIC_SHARE = 0.85
"""About what a server takes for weights and cache on GPUs that it has alone."""


@dataclass(frozen=True)
class DeviceSpec:
    """The kind of device that a process runs on."""

    on_cpu: bool
    memory: float | None
    """All of it, if that is known."""
    gpus: int = 1
    """How many a server has."""


@dataclass(frozen=True)
class RoleMemory:
    recipe: Recipe
    length: int
    """Of the longest rollout, in tokens."""
    cached: int | None = None
    """For how many rollouts an engine on a GPU has room, if not for its whole batch."""

    @cached_property
    def trained(self) -> list[Sizes]:
        return [Sizes.of(each, self.recipe.lora) for each in trained_models(self.recipe).values()]

    @cached_property
    def sharded(self) -> list[Sizes]:
        return list(map(Sizes.of, sharded_models(self.recipe).values()))

    @property
    def open_rollouts(self) -> float:
        """The most that are under way at once. A gateway's agents may bring any number."""
        recipe = self.recipe
        tickets = (recipe.staleness.least_ahead + 1) * recipe.train.groups_per_step
        return math.inf if recipe.gateway else tickets * self._group_size

    def update_tokens(self, train: TrainSettings) -> int:
        """The most that one copy of the model trains on in an update."""
        rollouts = math.ceil(train.groups_per_step / train.minibatches) * self._group_size
        return math.ceil(rollouts / train.data_ranks) * self.length

    def need(self, role: str, device: DeviceSpec) -> Need:
        if role == "trainer":
            return self.rank(self.recipe.train, device)
        if role in SERVER_ENGINES:
            return self.server(device.gpus, device)
        recipe, parts, own = self.recipe, [], self.recipe.model.path
        if role == "masker":
            models = [(path, self._frozen(path)) for path in recipe.masker_models]
            parts.append(self._scoring(role, models, device))
        elif recipe.offline:  # the evaluator, which is done with a reference before it loads
            parts.append(self._scoring(role, [(own, self.trained[0])], device))
        elif engine_of(role, recipe) in SERVER_ENGINES:
            server = self.server(device.gpus, device, role)
            others = self.scorers(role, device)
            # Beside the server, its own process uses the GPU only for those.
            return server + others.as_process(device.on_cpu or not others.device)
        elif engine_of(role, recipe):
            parts.append(self._engine(own, self.trained[0], device).in_its_turn)
        if role in ("rollout", "evaluator"):
            parts.append(self.scorers(role, device))
        return sum(parts, Need()).as_process(device.on_cpu)

    def scorers(self, role: str, device: DeviceSpec) -> Need:
        """The reward model, the judge and the simulated user of a process that makes rollouts."""
        recipe = self.recipe
        paths = (each.path for each in recipe.chat_models.values() if each.path)
        parts = [self._engine(path, self._frozen(path), device) for path in paths]
        if path := recipe.reward.model:
            rater = skeleton_of(path, "scalar", trusted=recipe.model.trust_remote_code)
            parts.append(self._scoring(role, [(path, Sizes.of(rater))], device))
        return sum(parts, Need())

    def rank(self, train: TrainSettings, device: DeviceSpec) -> Need:
        # Of two versions, for servers to fetch.
        shares = 2 * self._width(device) * self.trained[0].parameters / train.ranks
        offered = Need(host={"shares for servers": shares} if self.recipe.offers_shares else {})
        return offered + rank_need(
            self.trained,
            self.sharded,
            train,
            width=self._width(device),
            tokens=self._pass_tokens(train, self.update_tokens(train)),
            on_cpu=device.on_cpu,
            memory=self._allowed("trainer", device),
            group_size=self._group_size,
        )

    def server(self, gpus: int, device: DeviceSpec, role: str | None = None) -> Need:
        """The least that a server needs. It fills the rest of its share with more cache."""
        model, width = self.trained[0], self._width(device)
        own = self.recipe.for_evaluators_server() if role == "evaluator" else self.recipe
        ways = ways_of(own, gpus)
        tokens = server_memory.TOKENS_ON_A_CPU if device.on_cpu else self._live_tokens(device)
        static = {
            "weights": server_memory.weight_bytes(model, width, ways),
            "cache": tokens * server_memory.token_bytes(model, width, ways),
        }
        working = {"working room": server_memory.working_room(sum(static.values()))}
        merges = model.adapters and width == 4
        merging = {"merged weights": float(width * model.parameters)} if merges else {}
        return Need(static | working, merging).as_process(device.on_cpu)

    def _engine(self, path: str, model: Sizes, device: DeviceSpec) -> Need:
        width, tokens = self._width(device, path), self._live_tokens(device)
        batch = self.recipe.rollout.max_batch
        footprint = Footprint.of(self._skeleton(path), width, batch, device.on_cpu)
        # Each running reply of a hybrid model also holds a recurrent state.
        states = min(batch, self.open_rollouts) * footprint.state
        tokens += math.ceil(states / max(footprint.token, 1))
        weights = model.weight_bytes(width) + width * model.adapters
        terms = {
            "weights": weights,
            "activations": footprint.activations + scores(model, self.length),
            "logits": footprint.logits,
        }
        if device.on_cpu:
            live = tokens * footprint.token
            prefixes = min(live, CACHE_SHARE * (device.memory or math.inf))
            return Need(terms | {"cache": _PAGES_ON_A_CPU * (live + prefixes)})
        tokens = max(tokens, LEAST_TOKENS)
        terms["cache"] = tokens * footprint.token
        beside = weights + scores(model, self.length)
        terms["gaps"] = footprint.allowance_for(tokens, beside) - sum(terms.values())
        return Need(terms, {"files": weights})

    def _scoring(self, role: str, models: list[tuple[str, Sizes]], device: DeviceSpec) -> Need:
        tokens = self._pass_tokens(self.recipe.train, self._group_size * self.length)
        memory = self._allowed(role, device)
        widths = [(model, self._width(device, path)) for path, model in models]
        weights = [model.weight_bytes(width) for model, width in widths]
        terms = {
            "weights": sum(weights),
            "activations": max(
                tokens * in_a_layer(model, width) + scores(model, tokens) for model, width in widths
            ),
            "logits": max(logits(model, tokens, False, memory) for model, _ in widths),
        }
        # A whole model reaches its device by way of the host.
        return Need(terms, {} if device.on_cpu else {"files": max(weights)})

    def _live_tokens(self, device: DeviceSpec) -> int:
        # Rollouts share prompts and are seldom all at full length, so a GPU has room for half.
        rows = int(min(self.recipe.rollout.max_batch, self.open_rollouts))
        if device.on_cpu:
            return rows * self.length
        return math.ceil(min(rows, self.cached or rows) / 2) * self.length

    def _pass_tokens(self, train: TrainSettings, at_hand: int) -> int:
        # A rollout is never cut, nor is a pair parted.
        least = self.length * (1 + self.recipe.on_pairs)
        return max(least, min(train.micro_batch_tokens, at_hand))

    def _allowed(self, role: str, device: DeviceSpec) -> float | None:
        if device.on_cpu or device.memory is None:
            return None
        return device.memory * (self.recipe.gpus.shares[role] or 1)

    @property
    def _group_size(self) -> int:
        return self.recipe.rollout.group_size

    def _width(self, device: DeviceSpec, path: str | None = None) -> int:
        return choose_dtype(self.recipe, on_cpu=device.on_cpu, path=path).itemsize

    def _frozen(self, path: str) -> Sizes:
        # The policy's own base is quantised wherever it is held.
        is_base = path == self.recipe.model.path or quantizes(self.recipe, path)
        return Sizes.of(self._skeleton(path), self.recipe.lora if is_base else None)

    def _skeleton(self, path: str) -> PreTrainedModel:
        recipe = self.recipe
        images = recipe.model.images and path in (recipe.model.path, *recipe.frozen_paths.values())
        return skeleton_of(path, images=images, trusted=recipe.model.trust_remote_code)


def beside_scorers(recipe: Recipe, memory: float) -> Recipe:
    """A copy whose server leaves room for `RoleMemory.scorers` on its GPU of `memory` bytes."""
    engine, length = recipe.servers.engine, recipe.train.micro_batch_tokens
    needs = RoleMemory(recipe, max(recipe.rollout.max_new_tokens, length), 1)
    if not (others := needs.scorers("evaluator", DeviceSpec(False, memory))).device:
        return recipe
    share, taken = recipe.gpus.shares[engine] or 1, others.as_process(False).on_device / memory
    if share <= 1:
        return recipe.with_servers(max(share - taken, 0.01))
    flag = f"{_STATIC_FLAGS[engine]} {max(_STATIC_SHARE - taken, 0.01):.3f}"
    return recipe.with_servers(share, args=f"{flag} {recipe.servers.args}")


def ways_of(recipe: Recipe, gpus: int) -> int:
    """Among how many of a server's GPUs each data-parallel copy of the model is split."""
    words = [part for word in shlex.split(recipe.servers.args) for part in word.split("=", 1)]
    flags = ("--dp", "--dp-size", "--data-parallel-size")
    counts = [int(value) for flag, value in pairwise(words) if flag in flags and value.isdecimal()]
    copies = max(counts[-1], 1) if counts and "--enable-dp-attention" not in words else 1
    return max(1, gpus // copies)
