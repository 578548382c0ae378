"""Which adapters SGLang can serve, and the flags that it needs for them.

A merge in 16 bits would round small updates away, so only a server in float32 gets merged weights.
"""

import shlex
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import torch

from rollstream.engines.servers.adapters import (
    ADAPTER_SLOTS,
    FLOAT32,
    joined_with,
    vision_refusal,
    whole_layer_refusal,
)
from rollstream.engines.servers.client import Json, ServerClient
from rollstream.model.adapter_files import AdapterLayout
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe

_OR_MERGE = (
    "or set model.dtype=float32, in which the adapter is merged without loss (on a GPU, with "
    "--attention-backend torch_native in sglang.args)"
)


def server_flags(recipe: Recipe, model: Path, dtype: torch.dtype, *, on_cpu: bool) -> list[str]:
    """The LoRA flags for a server that we start. Refuses what it could not serve."""
    words = [part for word in shlex.split(recipe.sglang.args) for part in word.split("=", 1)]
    given = dict(pairwise(words))
    if not recipe.lora or given.get("--dtype", str(dtype).removeprefix("torch.")) in FLOAT32:
        return []
    if on_cpu:
        raise InputError(f"SGLang serves LoRA adapters only on a GPU; {_OR_MERGE}")
    layout = AdapterLayout(recipe, model)
    copies = [given.get(flag, "1") for flag in ("--dp", "--dp-size", "--data-parallel-size")]
    if set(copies) != {"1"}:
        raise InputError(
            "sglang.args: SGLang loads no LoRA adapter with --dp-size above 1, so start that "
            f"many servers with sglang.servers; {_OR_MERGE}"
        )
    if fault := _layer_fault(layout):
        raise InputError(f"{fault}; {_OR_MERGE}")
    return _flags(layout)


def takes_adapters(api: ServerClient, info: Json, layout: AdapterLayout) -> bool:
    """Whether the server gets adapters, or else merged weights. Raises if those would round."""
    if (fault := next(_faults(info, layout), None)) is None:
        return True
    if info.get("dtype") in FLOAT32 and not info.get("quantization"):
        return False
    raise InputError(
        f"{api} cannot serve the run's LoRA adapter: {fault}. Merged weights would round small "
        "updates away, so only a server with --dtype float32 is given them"
    )


def _faults(info: Json, layout: AdapterLayout) -> Iterator[str]:
    if fault := _layer_fault(layout):
        yield fault
    if (info.get("dp_size") or 1) > 1:
        yield "SGLang loads none with --dp-size above 1, so start that many servers instead"
    if (info.get("tokenizer_worker_num") or 1) > 1:
        yield "with --tokenizer-worker-num above 1, only one of its workers would know the adapter"
    if not info.get("enable_lora") or (info.get("max_lora_rank") or layout.rank) < layout.rank:
        yield f"start it with {' '.join(_flags(layout))}"


def _flags(layout: AdapterLayout) -> list[str]:
    return [
        *("--enable-lora", "--lora-target-modules", *_last_names(layout.adapted)),
        *("--max-lora-rank", str(layout.rank), "--max-device-loras", str(ADAPTER_SLOTS)),
        "--lora-strict-loading",
    ]


def _layer_fault(layout: AdapterLayout) -> str | None:
    if layout.whole_layers:
        return whole_layer_refusal("SGLang", layout)
    if refusal := vision_refusal("SGLang", layout):
        return refusal
    if not (unfit := [each for each in layout.adapted if not joined_with(each, layout)]):
        return None
    others = _last_names([n for n in (*layout.linear, *unfit) if not joined_with(n, layout)])
    fit = [name for name in _last_names(layout.adapted) if name not in others]
    advice = f"set lora.target_modules={','.join(fit)}" if fit else "use rollout.engine=local"
    return f"SGLang has no adapter for {unfit[-1]}, so {advice}"


def _last_names(layers: list[str]) -> list[str]:
    return list(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
