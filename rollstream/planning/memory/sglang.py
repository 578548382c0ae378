"""Holding an SGLang server to its share of a GPU, whatever the others on it do meanwhile.

SGLang's cache gets the memory that is free once the weights are loaded, less the part
`1 - mem_fraction_static` of what was free before. So it would shrink by all that a trainer
allocates between the two readings. We name its size in tokens, and leave it a fraction under which
that many always fit while the others keep to their shares.
"""

import math
from pathlib import Path

from rollstream.engines.sglang.lora import ADAPTER_SLOTS
from rollstream.planning.checks.models import skeleton_of
from rollstream.planning.memory.need import GB, gigabytes
from rollstream.planning.memory.sizes import Sizes
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe

TOKENS_ON_A_CPU = 32_768
_WORKING_SHARE, _LEAST_WORKING = 0.15, 2 * GB
_PREFILL_TOKENS = 2048
"""SGLang's own default for small cards. It would size its passes for the whole GPU."""


def working_room(static: float) -> float:
    """For activations and graphs, beside so many bytes of weights and cache."""
    return max(static * _WORKING_SHARE / (1 - _WORKING_SHARE), min(_LEAST_WORKING, static / 2))


def weight_bytes(model: Sizes, width: int, ways: int) -> float:
    """On each of the `ways` GPUs that split the model. In float32 an adapter comes merged."""
    return width * (model.parameters / ways + ADAPTER_SLOTS * model.adapters * (width < 4))


def token_bytes(model: Sizes, width: int, ways: int) -> float:
    return width * model.cached_per_token / min(ways, model.key_heads)


def memory_flags(
    recipe: Recipe, folder: Path, width: int, memory: float, ways: int = 1
) -> dict[str, object]:
    """Flags for GPUs of `memory` bytes: none if the server has them alone, or the user sizes it."""
    share = recipe.gpus.sglang or 1
    if share >= 1 or recipe.sglang.flags & {"--mem-fraction-static", "--max-total-tokens"}:
        return {}
    model = Sizes.of(skeleton_of(str(folder), trusted=recipe.model.trust_remote_code), recipe.lora)
    room, weights = share * memory, weight_bytes(model, width, ways)
    working = max(_WORKING_SHARE * room, min(_LEAST_WORKING, room / 3))
    tokens = int((room - working - weights) / token_bytes(model, width, ways))
    if tokens < 1:
        raise InputError(
            f"gpus.sglang leaves the server {gigabytes(room)}, which is too little for "
            f"{gigabytes(weights)} of weights and a cache: raise it"
        )
    return {
        "--max-total-tokens": tokens,
        # Half of the working room, since graphs may have taken the other half by the last reading.
        "--mem-fraction-static": math.ceil(1000 * (1 - working / 2 / memory)) / 1000,
        "--chunked-prefill-size": _PREFILL_TOKENS,
    }
