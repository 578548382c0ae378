"""How many adapters a server holds, and the layers that it joins into one."""

import re
from collections.abc import Mapping

import torch

from rollstream.model.adapter_files import AdapterLayout

ADAPTERS_KEPT = 3
"""The newest, and two before it for the requests that are still running."""
ADAPTER_SLOTS = ADAPTERS_KEPT + 2
"""On the device: also one for the adapter that arrives, and one that SGLang keeps for the base."""

# Each group is one layer in a server, and SGLang's adapter for it needs all of the parts.
_GROUPS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"),
    ("mlp.gate_proj", "mlp.up_proj"),
    *((f"self_attn.{name}",) for name in ("qkv_proj", "o_proj", "q_b_proj", "kv_b_proj")),
    ("mlp.gate_up_proj",),
    ("mlp.down_proj",),
)
_LAYER = re.compile(r"(.*\.layers\.\d+)\.(.+)")
FLOAT32 = ("float32", "float")


def padded(layout: AdapterLayout, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The adapter, with zeros for the parts of a server's joined layers that it does not adapt."""
    dtype = next(iter(tensors.values())).dtype
    parts = {part for layer in layout.adapted for part in joined_with(layer, layout)}
    return layout.zeros(parts - set(layout.adapted), dtype) | dict(tensors)


def joined_with(layer: str, layout: AdapterLayout) -> list[str]:
    """The layers that are one with it in a server, itself included. None for an unknown kind."""
    if match := _LAYER.fullmatch(layer):
        for group in (each for each in _GROUPS if match[2] in each):
            parts = [f"{match[1]}.{name}" for name in group]
            if all(part in layout.linear for part in parts):
                return parts
    return []


def whole_layer_refusal(server: str, layout: AdapterLayout) -> str:
    """Why that kind of server cannot take an adapter that has `whole_layers`, and what to do."""
    return (
        f"{server} loads no adapter that holds all of {layout.whole_layers[0]}, which "
        "lora.embeddings trains for tokens that the model has not learned, so use "
        "rollout.engine=local, or lora.embeddings=false if it knows them"
    )


def vision_refusal(server: str, layout: AdapterLayout) -> str | None:
    """Why that kind of server cannot take the adapter, if it has a part in the vision tower."""
    if not (unfit := [each for each in layout.adapted if each in layout.vision]):
        return None
    shared = {each.rpartition(".")[2] for each in layout.vision}
    names = dict.fromkeys(each.rpartition(".")[2] for each in layout.adapted)
    fit = ",".join(name for name in names if name not in shared)
    advice = f"set lora.target_modules={fit}" if fit else "use rollout.engine=local"
    return f"{server} has no adapter for {unfit[-1]}, which reads images, so {advice}"
