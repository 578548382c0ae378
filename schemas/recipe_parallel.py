"""The recipe's sections for models that are spread over devices, and for those with experts."""

from typing import Annotated

from pydantic import Field

from rollstream.schemas.recipe_base import Section

Degree = Annotated[int, Field(ge=1, le=4096)]


class ParallelSettings(Section):
    tensor: Degree = 1
    """Ranks that split each layer's heads and features. Keep them on one host."""
    context: Degree = 1
    """Ranks that split each pass's tokens. `train.micro_batch_tokens` is for all of them
    together."""
    expert: Degree = 1
    """Ranks that split each layer's experts."""
    pipeline: Degree = 1
    """Stages that split the layers, as evenly as they go."""

    @property
    def in_use(self) -> dict[str, int]:
        return {kind: degree for kind, degree in self if degree > 1}

    @property
    def ranks_per_copy(self) -> int:
        """How many ranks work on the same rollouts. Experts are dealt out over ranks that exist."""
        return self.tensor * self.context * self.pipeline


class MoeSettings(Section):
    aux_loss_weight: Annotated[float, Field(ge=0)] = 0.0
    """Weight of the load-balancing loss."""
    routing_replay: bool = False
    """Masker and trainer use the experts that the sampler used."""
