"""Engines turn token ids into token ids with log-probs. These names are all that one needs."""

from rollstream.engines.interface import (
    Engine,
    EngineSetup,
    Generation,
    Sampling,
    ScoredToken,
    Watch,
)
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.records import StoredVersion
from rollstream.schemas.rollouts import Segment

__all__ = [
    "Engine",
    "EngineSetup",
    "Generation",
    "InputError",
    "RollstreamError",
    "Sampling",
    "ScoredToken",
    "Segment",
    "StoredVersion",
    "Watch",
]
