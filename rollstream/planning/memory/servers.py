"""Holding a server to its share of a GPU, whatever the others on it do meanwhile.

SGLang's cache gets the memory that is free once the weights are loaded, less the part
`1 - mem_fraction_static` of what was free before. So it would shrink by all that a trainer
allocates between the two readings. We name its size in tokens, and leave it a fraction under which
that many always fit while the others keep to their shares. vLLM is told its cache in bytes.
"""

import math
from pathlib import Path

from rollstream.engines.servers.adapters import ADAPTER_SLOTS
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
    tokens, working = _cache_tokens(recipe, _sizes(recipe, folder), width, share * memory, ways)
    return {
        "--max-total-tokens": tokens,
        # Half of the working room, since graphs may have taken the other half by the last reading.
        "--mem-fraction-static": math.ceil(1000 * (1 - working / 2 / memory)) / 1000,
        "--chunked-prefill-size": _PREFILL_TOKENS,
    }


def vllm_memory_flags(
    recipe: Recipe, folder: Path, width: int, memory: float | None, ways: int = 1
) -> dict[str, object]:
    """The same for vLLM. `memory` is None on a CPU, where it would take most of the machine's."""
    share = recipe.gpus.vllm or 1
    sized = recipe.vllm.flags & {"--gpu-memory-utilization", "--kv-cache-memory-bytes"}
    if sized or (memory and share >= 1):
        return {}
    model = _sizes(recipe, folder)
    tokens = (
        _cache_tokens(recipe, model, width, share * memory, ways)[0] if memory else TOKENS_ON_A_CPU
    )
    flags: dict[str, object] = {
        "--kv-cache-memory-bytes": int(tokens * token_bytes(model, width, ways))
    }
    # It does not start unless this part of the GPU is free.
    shared = {"--gpu-memory-utilization": share, "--max-num-batched-tokens": _PREFILL_TOKENS}
    return flags | shared if memory else flags


def _sizes(recipe: Recipe, folder: Path) -> Sizes:
    images, trusted = recipe.model.images, recipe.model.trust_remote_code
    return Sizes.of(skeleton_of(str(folder), images=images, trusted=trusted), recipe.lora)


def _cache_tokens(
    recipe: Recipe, model: Sizes, width: int, room: float, ways: int
) -> tuple[int, float]:
    """The tokens that fit in `room` bytes beside the weights, and the working room left."""
    weights = weight_bytes(model, width, ways)
    working = max(_WORKING_SHARE * room, min(_LEAST_WORKING, room / 3))
    tokens = int((room - working - weights) / token_bytes(model, width, ways))
    if tokens < 1:
        raise InputError(
            f"gpus.{recipe.servers.engine} leaves the server {gigabytes(room)}, which is too "
            f"little for {gigabytes(weights)} of weights and a cache: raise it"
        )
    return tokens, working
