"""An engine of the user's own, and the checks that name its mistakes."""

import asyncio
import inspect
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.interface import (
    Engine,
    EngineSetup,
    Generation,
    Sampling,
    Watch,
    check_request,
)
from rollstream.producers.user_code.loading import is_async
from rollstream.schemas.errors import InputError, RunFailed
from rollstream.schemas.events import StoredVersion
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import Segment
from rollstream.schemas.user_functions import Contract, describe, load_function
from rollstream.store.scratch import Scratch
from rollstream.store.store_files import cache_folder

ENGINE = Contract("engine", "rollout.engine", ("setup",))


async def start_own_engine(recipe: Recipe, setup: EngineSetup) -> Engine:
    name = recipe.rollout.engine
    # Off the event loop, whose heartbeats must go on while a model loads.
    make = await asyncio.to_thread(load_function, name, ENGINE)
    try:
        engine = await (make(setup) if is_async(make) else asyncio.to_thread(make, setup))
    except Exception as error:
        raise InputError(f"the engine {name} raised {describe(error)}") from error
    for method in ("generate", "load", "close"):
        if not inspect.iscoroutinefunction(getattr(engine, method, None)):
            raise InputError(f"the engine that {name} returns has no async method {method}")
    checked = _Checked(name, setup, engine)
    return _Merging(recipe, checked) if recipe.lora else checked


@dataclass(frozen=True)
class _Checked:
    name: str
    setup: EngineSetup
    engine: Engine

    async def generate(
        self, prompt: NDArray[np.int32], sampling: Sampling, watch: Watch | None = None
    ) -> Generation:
        check_request(prompt, sampling, self.setup.vocab_size, self.setup.context_length)
        reply = await self.engine.generate(prompt, sampling, watch)
        if fault := _fault_in(reply, sampling):
            raise RunFailed(f"the engine {self.name} returned {fault}")
        return reply

    async def load(self, weights: StoredVersion) -> None:
        await self.engine.load(weights)

    async def close(self) -> None:
        await self.engine.close()


class _Merging:
    """Merges each adapter on this host, so that the engine is given whole weights as ever."""

    def __init__(self, recipe: Recipe, engine: _Checked) -> None:
        self._recipe = recipe
        self._engine = engine
        self._scratch = Scratch(cache_folder(recipe))
        self.generate = engine.generate

    async def load(self, weights: StoredVersion) -> None:
        folder = self._scratch.path / uuid.uuid4().hex
        checksum = await asyncio.to_thread(self._merge, weights, folder)
        await self._engine.load(
            weights.model_copy(update={"uri": str(folder), "checksum": checksum})
        )
        for old in set(self._scratch.path.glob("*/")) - {folder}:
            shutil.rmtree(old, ignore_errors=True)

    async def close(self) -> None:
        await self._engine.close()
        self._scratch.close()

    def _merge(self, weights: StoredVersion, folder: Path) -> str:
        from rollstream.model.adapters import write_merged
        from rollstream.store.tensors import read_tensors

        adapter = read_tensors(weights.uri, weights.checksum)
        return write_merged(self._recipe, self._engine.setup.model, adapter, folder)


def _fault_in(reply: object, sampling: Sampling) -> str | None:
    if not isinstance(reply, Generation):
        return f"a {type(reply).__name__}, not a Generation"
    if not reply.segments or not all(isinstance(each, Segment) for each in reply.segments):
        return "no list of Segments"
    if reply.finish not in ("stop", "length"):
        return f"the finish {reply.finish!r}, not stop or length"
    # Segment's default of 1 would skew every ratio without a word.
    if any(each.sampled and each.temperature != sampling.temperature for each in reply.segments):
        return f"a segment without the temperature that it was asked for ({sampling.temperature:g})"
    return None
