"""The recipes of examples/large at their true sizes, on torch's fake process group, without data.

DeepSpeed makes its shares in real memory. So a recipe that leaves ZeRO-3 to it is laid
out on the mesh here, which shares the weights out among the same ranks.
"""

from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from rollstream.config.loading import load_recipe
from rollstream.model.architecture import experts_in
from rollstream.model.scorer import Scorer
from rollstream.model.skeleton import skeleton
from rollstream.planning.memory.roles import DeviceSpec, RoleMemory
from rollstream.trainer.backends.mesh.pipeline import Pipeline
from rollstream.trainer.backends.mesh.rules import layout_faults
from rollstream.trainer.backends.mesh.sharding import meshes_for, shard_model
from tests.support.large import CONFIGS

RECIPES = sorted((Path(__file__).parents[2] / "examples/large").glob("*.yaml"))


@contextmanager
def as_rank(rank, size):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        meshes_for.cache_clear()
        dist.destroy_process_group()


def shares_of(rank, folder, train):
    """How many numbers of each parameter this rank holds."""
    with as_rank(rank, train.ranks):
        meshes = meshes_for("cpu", train.parallel, train.zero_stage > 0)
        scorer = Scorer(model := skeleton(folder, torch.bfloat16))
        scorer.compute_on(torch.device("meta"), model.dtype)
        if train.parallel.pipeline > 1:
            Pipeline(scorer, meshes.pipeline)
        shard_model(scorer, meshes, train)
        if experts_in(model):
            ranks = dist.get_process_group_ranks(meshes.expert.get_group())
            nodes = {each // (train.ranks // train.nodes) for each in ranks}
            assert (len(ranks), len(nodes)) == (train.parallel.expert, 1), "tokens leave their node"
        return {name: each.to_local().numel() for name, each in model.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize("file", RECIPES, ids=lambda file: file.stem)
def test_the_ranks_hold_each_weight_once_and_no_more_than_planned(file, tmp_path):
    CONFIGS[load_recipe(file, []).model.path].save_pretrained(tmp_path)
    recipe = load_recipe(file, [f"model.path={tmp_path}"])
    train, whole = recipe.train, skeleton(tmp_path, torch.bfloat16)
    assert not list(layout_faults(whole, train.parallel))

    of_a_stage = train.ranks // train.parallel.pipeline
    # The first rank of one stage, the second of the next, and so on.
    ranks = [stage * of_a_stage + stage for stage in range(train.parallel.pipeline)]
    stages = [shares_of(rank, tmp_path, train) for rank in ranks]
    held = [(name, size * of_a_stage) for stage in stages for name, size in stage.items()]
    assert sorted(held) == sorted((name, each.numel()) for name, each in whole.named_parameters())

    need = RoleMemory(recipe, 1024).need("trainer", DeviceSpec(False, recipe.gpus.memory_gb * 1e9))
    fullest = max(sum(stage.values()) for stage in stages)
    assert need.device["gradients"] == pytest.approx(4 * fullest, rel=0.01)
