"""The recipe's sections for the trainer, its layout, and evaluation."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rollstream.schemas.base import MAX_GROUP_SIZE
from rollstream.schemas.recipe.base import AtLeastOne, Positive, Section, Share

NO_STEP_LIMIT = 10**9

Beta = Annotated[float, Field(ge=0, lt=1)]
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


class TrainSettings(Section):
    steps: AtLeastOne = 100
    """Versions in the run. With `epochs`, there is no limit unless this is set."""
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """Passes over the data, or a fraction of one. Dropped groups count, and the last batch may be
    short. With `steps` too, the run ends at the earlier."""
    groups_per_step: Annotated[int, Field(ge=1, le=65_536)] = 4
    """Groups, or rows, in one step."""
    minibatches: AtLeastOne = 1
    """Updates in one step, at most one for each group."""
    batch_wait: Positive | None = None
    """Seconds after which a part-filled batch is trained. Unset, it is 60 online, and otherwise
    there is no such limit."""
    lr: Annotated[float, Field(ge=0)] = 1e-6
    """AdamW's learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How `lr` falls towards the run's end. Epochs are measured in rows, so the batch size may
    change on the way. A resume with more steps or epochs stretches the schedule."""
    warmup: Share = 0.0
    """The share of the run over which `lr` rises."""
    min_lr_ratio: Share = 0.0
    """The share of `lr` at which the schedule ends."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's β₁ and β₂."""
    eps: Positive = 1e-8
    """AdamW's ε."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive | None = 1.0
    """Clips the gradient; `null` for never."""
    micro_batch_tokens: AtLeastOne = 2048
    """Token budget of one forward and backward pass. It sets the memory needed and leaves the
    gradient unchanged. Unset on a GPU, [the memory plan](../concepts/memory.md) chooses it."""
    gradient_checkpointing: bool = False
    """Computes each layer again in the backward pass, to save memory. Unset on a GPU,
    [the memory plan](../concepts/memory.md) switches it on where that is needed."""
    ranks: Annotated[int, Field(ge=1, le=4096)] = 1
    """Trainer processes."""
    nodes: AtLeastOne = 1
    """[Hosts](../guides/clusters.md) that share the ranks evenly. A local `up` runs all of them
    itself."""
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 0
    """DeepSpeed's ZeRO stage, 0 to 3."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """`optimizer` keeps AdamW's state and the master weights in the host's memory, and needs ZeRO
    stage 1 or more. `all` keeps the weights there too, and needs stage 3."""
    parallel: ParallelSettings = ParallelSettings()
    """How the ranks [split a large model](../guides/large-models.md)."""
    checkpoint_every: AtLeastOne = 20
    """Steps between optimizer checkpoints. A resume trains the logged steps since the last one
    again."""
    keep_versions: Annotated[int, Field(ge=2)] = 3
    """Newest weight versions kept on disk. At least 2."""
    keep_every: AtLeastOne | None = None
    """Also keeps each version whose number is a multiple of this, for `eval`, `chat` and `export`.
    Those stay when the setting changes."""

    @property
    def length_key(self) -> str:
        return "train.epochs" if self.steps == NO_STEP_LIMIT else "train.steps"

    @property
    def data_ranks(self) -> int:
        """Among how many copies of the model a batch is divided."""
        return self.ranks // self.parallel.ranks_per_copy

    @property
    def layout(self) -> str:
        parts = [f"{self.ranks} rank(s) at ZeRO stage {self.zero_stage}"]
        parts += [f"{kind} {degree}" for kind, degree in self.parallel.in_use.items()]
        return ", ".join(parts + [f"offload {self.offload}"] * (self.offload != "none"))

    def planned_steps(self, rows: int) -> int:
        """How many steps the run makes on so many rows, unless groups are dropped."""
        by_epochs = math.ceil(self.tickets(rows) / self.groups_per_step) if self.epochs else None
        return min(self.steps, by_epochs or self.steps)

    def tickets(self, rows: int) -> int:
        return max(round((self.epochs or 0) * rows), 1)

    @model_validator(mode="before")
    @classmethod
    def _epochs_lift_the_default_steps(cls, fields: Any) -> Any:
        by_epochs = isinstance(fields, dict) and fields.get("epochs") is not None
        return {"steps": NO_STEP_LIMIT} | fields if by_epochs else fields

    @model_validator(mode="after")
    def _nodes_share_the_ranks_evenly(self) -> Self:
        if self.ranks % self.nodes:
            raise ValueError(f"ranks ({self.ranks}) must be a multiple of nodes ({self.nodes})")
        return self


class EvalSettings(Section):
    every: AtLeastOne = 10
    """Versions between evaluations."""
    samples: Annotated[int, Field(ge=1, le=MAX_GROUP_SIZE)] = 1
    """Rollouts for each task, in RL."""
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    """Unset, it is 0 for one sample. For more, and for an agent, which may vote or try again, it is
    that of training. It overrules an agent's requests."""
    max_rows: AtLeastOne | None = None
    """A fixed spread of so many rows, in place of all."""
