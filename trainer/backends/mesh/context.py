"""Context parallelism: each rank has a stretch of the tree, and in attention a share of the heads.

DeepSpeed's Ulysses trades the one for the other. It wraps the tree's own attention here, because
its adapter for transformers discards any mask that is not causal.
"""

import math
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial

from rollstream.model.sparse_attention import Attention


class Ulysses:
    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self.size, self.index = mesh.size(), mesh.get_local_rank()

    def around(self, attention: Attention) -> Attention:
        from deepspeed.sequence.layer import DistributedAttention

        def by_token(
            query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            query, key, value = (each.transpose(1, 2) for each in (query, key, value))
            return attention(query, key, value, scale, window).transpose(1, 2).contiguous()

        exchange: Any = DistributedAttention(by_token, self._mesh.get_group(), 2, 1)

        def attend(
            query: Tensor,
            key: Tensor,
            value: Tensor,
            scale: float | None,
            window: int | None = None,
        ) -> Tensor:
            # Ranks whose queries share a key head each need a copy of it.
            if (copies := self.size // math.gcd(self.size, key.shape[1])) > 1:
                key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
            tokens_first = (each.transpose(1, 2) for each in (query, key, value))
            mixed: Tensor = exchange(*tokens_first, 0, scale=scale, window=window)
            return mixed.transpose(1, 2)

        return attend

    def add_up(self, own: Tensor) -> Tensor:
        """All ranks go on to the same loss, so each takes back the slope of its own part."""
        return DTensor.from_local(own, self._mesh, [Partial()]).full_tensor()
