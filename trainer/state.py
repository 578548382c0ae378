"""Where the trained models' weights and moments lie among the ranks."""

from collections.abc import Mapping
from functools import cached_property

import torch

from rollstream.model.weight_names import Publication
from rollstream.store.versions import ShardPlan
from rollstream.trainer.backends.base import MOMENTS, PUBLISHED, WEIGHT
from rollstream.trainer.pieces import Holders, balanced, holders_of
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.sharded_model import ShardedModel

KINDS = (WEIGHT, *MOMENTS)
"""What a checkpoint has of each parameter."""


class TrainedState:
    """Its properties are collective when first used, and then the same on every rank."""

    def __init__(self, models: Mapping[str, ShardedModel], ranks: Ranks) -> None:
        """`models` are by the prefix of their names in a checkpoint. The policy has none."""
        self.ranks, self.models, self.policy = ranks, list(models.values()), models[""]
        self.parameters = {
            prefix + name: (model, name)
            for prefix, model in models.items()
            for name in model.optimized
        }
        """By its name in a checkpoint, each optimized parameter's model and its name there."""
        self.publication = Publication(self.policy.published, self.policy.meta_model)
        sizes = dict.fromkeys(self.publication.made_of.values(), 0)
        for name, tensor in self.publication.plan.items():
            sizes[self.publication.made_of[name]] += tensor.nbytes
        owners = balanced(sizes, ranks.size)
        self.owners = {name: rank for names, rank in owners.items() for name in names}
        """By parameter, the rank that writes it into a version."""

    def shard_plan(self, shard_bytes: float) -> ShardPlan:
        owned: list[dict[str, torch.Tensor]] = [{} for _ in range(self.ranks.size)]
        for name, tensor in self.publication.plan.items():
            owned[self.owners[self.publication.made_of[name][0]]][name] = tensor
        return ShardPlan.of(owned, shard_bytes)

    @cached_property
    def published(self) -> dict[str, Holders]:
        """Who has the policy's weights as a version holds them."""
        policy = self.policy
        own = {name: list(policy.backend.pieces(name, PUBLISHED)) for name in policy.published}
        return holders_of(self.ranks.gather(own))

    @cached_property
    def masters(self) -> dict[str, Holders]:
        """Who has the master weights and their moments, and the policy's weights without any."""
        named = {name: (self.policy, name) for name in self.policy.published} | self.parameters
        own = {
            key: list(model.backend.pieces(name, WEIGHT)) for key, (model, name) in named.items()
        }
        return holders_of(self.ranks.gather(own))
