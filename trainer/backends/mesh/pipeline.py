"""Pipeline parallelism on a stock model: each rank runs all of it, with others' layers left out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from rollstream.model.tree_model import TreeModel
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.rollouts import Trajectory


def layers_of_stage(layers: int, stage: int, stages: int) -> range:
    return range(layers * stage // stages, layers * (stage + 1) // stages)


class Pipeline:
    def __init__(self, scorer: TreeModel, mesh: DeviceMesh) -> None:
        """Takes the other stages' weights out of the model."""
        self._scorer, self._mesh = scorer, mesh
        self._stage, self._stages = mesh.get_local_rank(), mesh.size()
        self._width = scorer.model.config.hidden_size
        self._received: Tensor | None = None
        model, base = scorer.model, scorer.model.base_model
        plan, count = list(model.config.base_model_pp_plan or ()), model.config.num_hidden_layers
        own = layers_of_stage(count, self._stage, self._stages)
        for number in set(range(count)) - set(own):
            stand_in = self._arrival if number == own.start - 1 else lambda hidden: hidden
            base.set_submodule(f"layers.{number}", _StageCall(stand_in))
        if self._stage > 0:
            model.set_input_embeddings(_StageCall(self._any_embedding))
        if self._stage < self._stages - 1:
            scorer.remove_head()
            for name in plan[plan.index("layers") + 1 :]:
                base.set_submodule(name, torch.nn.Identity())

    def run(
        self,
        parts: Sequence[Sequence[Trajectory]],
        finish: Callable[[int], Tensor],
        before_backward: Callable[[Tensor], None],
        trains: bool,
    ) -> None:
        """Runs the parts through all stages. On the last, `finish` gives a numbered part's loss."""
        scorer, is_last = self._scorer, self._stage == self._stages - 1
        # A schedule sends tensors of one shape. The padding is sent, but never computed on.
        rows = max(map(scorer.places_in, parts))

        def forward(received: Tensor, number: Tensor) -> Tensor:
            self._received = received
            try:
                if is_last:
                    output = finish(int(number))
                else:
                    hidden = scorer(parts[int(number)])
                    output = torch.nn.functional.pad(hidden, (0, 0, 0, rows - len(hidden)))
            finally:
                self._received = None
            if output.requires_grad:
                output.register_hook(before_backward)
            return output

        numbers = torch.arange(len(parts))
        between = torch.empty(
            rows, self._width, dtype=scorer.dtype, device="meta", requires_grad=trains
        )
        stage = PipelineStage(
            _StageCall(forward, keywords=True),
            self._stage,
            self._stages,
            scorer.device,
            input_args=between if self._stage else numbers[:1],
            output_args=torch.empty(()) if is_last else between,
            group=self._mesh.get_group(),
        )
        kind = Schedule1F1B if trains and len(parts) >= self._stages else ScheduleGPipe
        loss = (lambda own, _: own) if trains else None
        schedule = kind(stage, len(parts), loss_fn=loss, scale_grads=False)
        first = () if self._stage else (numbers,)
        try:
            schedule.step(*first, number=numbers, target=numbers, return_outputs=False)
        except RuntimeError as error:
            if isinstance(error.__cause__, RollstreamError):  # from the user's own loss, say
                raise error.__cause__ from None
            raise

    def _arrival(self, hidden: Tensor) -> Tensor:
        if self._received is None:
            return hidden
        return self._received[: hidden.shape[:-1].numel()].view_as(hidden)

    def _any_embedding(self, tokens: Tensor) -> Tensor:
        """A stand-in embedding: the model needs shapes, and the self-check tokens that differ."""
        features = torch.arange(1, self._width + 1, device=tokens.device)
        return (tokens[..., None] * features).sin().to(self._scorer.dtype)


class _StageCall(torch.nn.Module):
    def __init__(self, function: Callable[..., Tensor], keywords: bool = False) -> None:
        super().__init__()
        self._function, self._keywords = function, keywords

    def forward(self, first: Tensor, *_: Any, **named: Any) -> Tensor:
        return self._function(first, **named) if self._keywords else self._function(first)
