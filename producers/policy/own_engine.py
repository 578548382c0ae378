"""An engine of the user's own, and the checks that name its mistakes."""

import asyncio
import inspect
import shutil
import uuid
from dataclasses import replace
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
from rollstream.producers.user_code.functions import is_async
from rollstream.schemas.base import MAX_ROUTE_LENGTH
from rollstream.schemas.errors import InputError, RunFailed
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import StoredVersion
from rollstream.schemas.rollouts import Segment
from rollstream.schemas.user_functions import Contract, describe, load_function
from rollstream.store.locks import ScratchFolder
from rollstream.store.run_files import cache_folder

ENGINE = Contract("engine", "rollout.engine", ("setup",))


async def start_own_engine(recipe: Recipe, setup: EngineSetup) -> Engine:
    name = recipe.rollout.engine
    # Off the event loop, whose heartbeats must go on while a model loads.
    make = await asyncio.to_thread(load_function, name, ENGINE)
    takes_adapters = bool(recipe.lora and getattr(make, "adapters", False))
    if recipe.lora and not takes_adapters:
        setup = replace(setup, dtype="float32")  # 16 bits would round a merged update away
    try:
        engine = await (make(setup) if is_async(make) else asyncio.to_thread(make, setup))
    except Exception as error:
        raise InputError(f"the engine {name} raised {describe(error)}") from error
    for method in ("generate", "load", "close"):
        if not inspect.iscoroutinefunction(getattr(engine, method, None)):
            raise InputError(f"the engine that {name} returns has no async method {method}")
    checked = _Checked(name, setup, engine)
    return _WithAdapters(recipe, checked, takes_adapters) if recipe.lora else checked


class _Checked:
    """Checks each request before the engine gets it, and each reply after."""

    def __init__(self, name: str, setup: EngineSetup, engine: Engine) -> None:
        self.name, self.setup, self.engine = name, setup, engine
        self.load, self.close = engine.load, engine.close

    async def generate(
        self, prompt: NDArray[np.int32], sampling: Sampling, watch: Watch | None = None
    ) -> Generation:
        check_request(prompt, sampling, self.setup.vocab_size, self.setup.context_length)
        reply = await self.engine.generate(prompt, sampling, watch)
        if fault := _fault_in(reply, len(prompt), sampling):
            raise RunFailed(f"the engine {self.name} returned {fault}")
        return reply


class _WithAdapters:
    """Writes each LoRA version again on this host: as PEFT's files, or merged into its model."""

    def __init__(self, recipe: Recipe, engine: _Checked, adapters: bool) -> None:
        self._recipe = recipe
        self._adapters = adapters
        self._engine = engine
        self._scratch = ScratchFolder(cache_folder(recipe))
        self.generate = engine.generate

    async def load(self, weights: StoredVersion) -> None:
        folder = self._scratch.path / uuid.uuid4().hex
        checksum = await asyncio.to_thread(self._rewrite, weights, folder)
        rewritten = weights.model_copy(update={"uri": str(folder), "checksum": checksum})
        await self._engine.load(rewritten)
        for old in set(self._scratch.path.glob("*/")) - {folder}:
            shutil.rmtree(old, ignore_errors=True)

    async def close(self) -> None:
        await self._engine.close()
        self._scratch.close()

    def _rewrite(self, weights: StoredVersion, folder: Path) -> str:
        from rollstream.model.adapter_files import AdapterLayout
        from rollstream.model.adapters import whole_model, write_version
        from rollstream.store.tensors import read_tensors

        published = read_tensors(weights.uri, weights.checksum)
        if self._adapters:
            AdapterLayout(self._recipe, self._engine.setup.model).write(published, folder)
            return weights.checksum
        model = whole_model(self._recipe, self._engine.setup.model, published)
        return write_version(model, folder)


def _fault_in(reply: object, prompt_length: int, sampling: Sampling) -> str | None:
    if not isinstance(reply, Generation):
        return f"a {type(reply).__name__}, not a Generation"
    if not reply.segments or not all(isinstance(each, Segment) for each in reply.segments):
        return "no list of Segments"
    if reply.finish not in ("stop", "length"):
        return f"the finish {reply.finish!r}, not stop or length"
    # Segment's default of 1 would skew every ratio without a word.
    if any(each.sampled and each.temperature != sampling.temperature for each in reply.segments):
        return f"a segment without the temperature that it was asked for ({sampling.temperature:g})"
    if (routes := reply.prompt_experts) is not None:
        width, rest = divmod(len(routes), prompt_length)
        if rest or not 0 < width <= MAX_ROUTE_LENGTH:
            return f"{len(routes)} prompt_experts for a prompt of {prompt_length} tokens"
    return None
