"""Settings under which a role would fit."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

from rollstream.planning.checks.models import faults
from rollstream.planning.memory.need import gigabytes
from rollstream.planning.memory.roles import DeviceSpec, RoleMemory
from rollstream.roles import engine_of
from rollstream.schemas.recipe.hosts import SERVER_ENGINES
from rollstream.schemas.recipe.rules import conflicts
from rollstream.schemas.recipe.training import ParallelSettings, TrainSettings

_MOST_RANKS = 4096
_DEGREES = {
    "tensor": (1, 2, 4, 8),
    "context": (1, 2, 4, 8),
    "expert": (1, 2, 4, 8, 16, 32, 64),
    "pipeline": (1, 2, 4, 8, 16),
}
_SAFE_SHARE = 0.8
"""Ranks have been measured at a fifth above their plan."""
_ENGINE = "lower rollout.max_new_tokens, or use rollout.engine=sglang, which can span GPUs"
_OTHERS = {
    "masker": "masker.engine=sglang takes the policy out of it, and reference.sharded or "
    "teacher.sharded a frozen model",
    "rollout": _ENGINE,
    "gateway": _ENGINE,
    "evaluator": "lower rollout.max_new_tokens, or evaluate an export afterwards",
}


def advise(
    needs: RoleMemory, role: str, device: DeviceSpec, room: float, host_room: float | None
) -> str:
    """Says what to change. `room` is for one process, or on a CPU for all of the role's."""
    if role == "trainer":
        return _for_the_trainer(needs, device, room, host_room)
    if device.on_cpu and role in ("rollout", "gateway", "evaluator"):
        return "lower rollout.max_batch"
    recipe, engine = needs.recipe, engine_of(role, needs.recipe)
    if role == "evaluator" and engine == "local" and recipe.rollout.on_servers:
        return f"name a running server for it in {recipe.servers.engine}.eval_url"
    if engine not in SERVER_ENGINES:
        return _OTHERS.get(role, "give it a GPU of its own, or a smaller model")
    for gpus in (1, 2, 4, 8) if device.memory and not device.on_cpu else ():
        fits = needs.server(gpus, device, role).on_device <= (device.memory or 0)
        if fits and needs.trained[0].heads % gpus == 0:
            return f"it fits with gpus.{role}={gpus}"
    if role == "evaluator":
        return f"start a server on a larger machine or across several, for {engine}.eval_url"
    return f"start servers on larger machines or across several, and name them in {role}.urls"


def fitting_layout(
    needs: RoleMemory, device: DeviceSpec, room: float, host_room: float | None
) -> TrainSettings | None:
    """The plainest fitting layout of the fewest ranks. It offloads only to a host of known size."""
    recipe = needs.recipe
    refused: set[ParallelSettings] = set()
    for train in _layouts(
        recipe.train, device, bool(needs.trained[0].experts), host_room is not None
    ):
        if train.parallel in refused or any(conflicts(recipe.model_copy(update={"train": train}))):
            continue
        need = needs.rank(train, device)
        on_host = need.on_host * train.ranks / train.nodes
        if device.on_cpu and on_host > room:
            continue
        if need.on_device > room or (train.offload != "none" and on_host > (host_room or math.inf)):
            continue
        if not any(faults(recipe, train.parallel)):
            return train
        refused.add(train.parallel)
    return None


def overrides(old: TrainSettings, new: TrainSettings) -> list[str]:
    changed = {f"train.{key}": value for key, value in new if value != getattr(old, key)}
    changed.pop("train.parallel", None)
    changed |= {f"train.parallel.{k}": v for k, v in new.parallel if v != getattr(old.parallel, k)}
    return [f"{key}={str(value).lower()}" for key, value in changed.items()]


def _for_the_trainer(
    needs: RoleMemory, device: DeviceSpec, room: float, host_room: float | None
) -> str:
    layouts = (fitting_layout(needs, device, share * room, host_room) for share in (_SAFE_SHARE, 1))
    if (train := next(filter(None, layouts), None)) is None:
        lora = "" if needs.recipe.lora else ", train adapters with lora.rank=16"
        return f"no layout fits: lower train.micro_batch_tokens{lora}, or give it more memory"
    need = needs.rank(train, device)
    size = gigabytes(need.on_host if device.on_cpu else need.on_device)
    return f"a rank takes {size} with {' '.join(overrides(needs.recipe.train, train))}"


def _layouts(
    train: TrainSettings, device: DeviceSpec, has_experts: bool, may_offload: bool
) -> Iterator[TrainSettings]:
    def changed(**keys: Any) -> TrainSettings:
        return train.model_copy(update=keys)

    recomputing = sorted({train.gradient_checkpointing, True})
    if device.on_cpu:  # where more ranks only take more
        for ranks, again in product(dict.fromkeys((train.ranks, 1)), recomputing):
            plain = {"zero_stage": 0, "offload": "none", "parallel": ParallelSettings()}
            yield changed(ranks=ranks, gradient_checkpointing=again, **plain if ranks == 1 else {})
        return
    degrees = _DEGREES if has_experts else _DEGREES | {"expert": (1,)}
    plainest_first = sorted(product(*degrees.values()), key=lambda d: (-d.count(1), math.prod(d)))
    grids = [ParallelSettings(**dict(zip(degrees, each, strict=True))) for each in plainest_first]
    ranks, per_node = train.ranks, max(train.ranks // train.nodes, 8 if train.nodes == 1 else 1)
    while ranks <= _MOST_RANKS:
        fills_nodes = ranks > train.ranks and ranks % per_node == 0
        size = {"ranks": ranks, "nodes": ranks // per_node if fills_nodes else train.nodes}
        for again, stage in product(recomputing, range(train.zero_stage, 4)):
            yield changed(**size, zero_stage=stage, gradient_checkpointing=again)
        sharded = size | {"zero_stage": 3, "gradient_checkpointing": True}
        for grid in grids:
            if ranks % grid.ranks_per_copy == 0:
                yield changed(**sharded, parallel=grid)
        for offload in ("optimizer", "all") if may_offload else ():
            yield changed(**sharded, offload=offload)
        # Up to a whole node, and then twice as many.
        ranks = per_node if ranks < per_node < 2 * ranks else 2 * ranks
