"""Which adapters vLLM can serve, and the flags that it needs for them."""

import shlex
from itertools import pairwise
from pathlib import Path

import torch

from rollstream.engines.servers.adapters import (
    ADAPTER_SLOTS,
    FLOAT32,
    vision_refusal,
    whole_layer_refusal,
)
from rollstream.engines.servers.client import Json, ServerClient
from rollstream.model.adapter_files import AdapterLayout
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_ADAPTERS_IN_MEMORY = 16
"""Asked for one that it has dropped, as by a request that waited long, vLLM reads its files."""


def server_flags(recipe: Recipe, model: Path, dtype: torch.dtype, *, on_cpu: bool) -> list[str]:
    """The LoRA flags for a server that we start. Refuses what it could not serve."""
    words = [part for word in shlex.split(recipe.vllm.args) for part in word.split("=", 1)]
    named = dict(pairwise(words)).get("--dtype", str(dtype).removeprefix("torch."))
    if not recipe.lora or named in FLOAT32:
        return []
    if fault := _layer_fault(layout := AdapterLayout(recipe, model)):
        raise InputError(
            f"{fault}; or set model.dtype=float32, in which the adapter is merged without loss"
        )
    return _flags(layout)


def takes_adapters(api: ServerClient, info: Json, layout: AdapterLayout) -> bool:
    fault = _layer_fault(layout)
    if not fault and info["max_lora_rank"] >= layout.rank:
        return True
    if info["dtype"] in FLOAT32 and not info["quantization"]:
        return False
    fault = (
        fault or f"start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and {' '.join(_flags(layout))}"
    )
    raise InputError(
        f"{api} cannot serve the run's LoRA adapter: {fault}. Merged weights would round small "
        "updates away, so only a server with --dtype float32 is given them"
    )


def _flags(layout: AdapterLayout) -> list[str]:
    rank = next(each for each in _RANKS if each >= layout.rank)
    return [
        *("--enable-lora", "--max-lora-rank", str(rank), "--max-loras", str(ADAPTER_SLOTS)),
        *("--max-cpu-loras", str(_ADAPTERS_IN_MEMORY)),
    ]


def _layer_fault(layout: AdapterLayout) -> str | None:
    if layout.whole_layers:
        return whole_layer_refusal("vLLM", layout)
    if refusal := vision_refusal("vLLM", layout):
        return refusal
    if unfit := [each for each in layout.adapted if each not in layout.linear]:
        return f"vLLM is given no adapter for {unfit[-1]}, so leave it out of lora.target_modules"
    if layout.rank > _RANKS[-1]:
        return f"vLLM takes no rank above {_RANKS[-1]}, so lower lora.rank"
    return None
