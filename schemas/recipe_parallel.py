"""The recipe's sections for models that are spread over devices, and for those with experts."""

from typing import Annotated

from pydantic import Field

from rollstream.schemas.recipe_base import Section

Degree = Annotated[int, Field(ge=1, le=4096)]


class ParallelSettings(Section):
    tensor: Degree = 1
    context: Degree = 1
    expert: Degree = 1
    pipeline: Degree = 1

    @property
    def in_use(self) -> dict[str, int]:
        return {kind: degree for kind, degree in self if degree > 1}

    @property
    def ranks_per_copy(self) -> int:
        """How many ranks work on the same rollouts. Experts are dealt out over ranks that exist."""
        return self.tensor * self.context * self.pipeline


class MoeSettings(Section):
    aux_loss_weight: Annotated[float, Field(ge=0)] = 0.0
    routing_replay: bool = False
