"""An engine of the user's own, and the checks that name its mistakes."""

import asyncio
import inspect
from dataclasses import dataclass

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
from rollstream.schemas.rollouts import Segment
from rollstream.schemas.user_functions import Contract, describe, load_function

ENGINE = Contract("engine", "rollout.engine", ("setup",))


async def start_own_engine(name: str, setup: EngineSetup) -> Engine:
    # Off the event loop, whose heartbeats must go on while a model loads.
    make = await asyncio.to_thread(load_function, name, ENGINE)
    try:
        engine = await (make(setup) if is_async(make) else asyncio.to_thread(make, setup))
    except Exception as error:
        raise InputError(f"the engine {name} raised {describe(error)}") from error
    for method in ("generate", "load", "close"):
        if not inspect.iscoroutinefunction(getattr(engine, method, None)):
            raise InputError(f"the engine that {name} returns has no async method {method}")
    return _Checked(name, setup, engine)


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
