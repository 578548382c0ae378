"""Handing a mixture of experts to a server, as the trainer publishes it."""

import pytest
from transformers import AutoModelForCausalLM

from rollstream.engines.servers.staging import Staging
from rollstream.schemas.errors import WeightsUnreadable
from tests.support.architectures import write_model
from tests.support.sglang_weights import published


@pytest.mark.parametrize(
    ("architecture", "expert"),
    [
        ("qwen3_moe", "model.layers.1.mlp.experts.7.up_proj.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.7.w3.weight"),
    ],
)
def test_a_version_is_linked_as_it_is_unless_it_lacks_an_expert(tmp_path, architecture, expert):
    folder = write_model(tmp_path / "model", architecture)
    model, staging = AutoModelForCausalLM.from_pretrained(folder), Staging(folder, tmp_path / "s")
    staged = staging.prepare(published(model, tmp_path / "whole"))
    assert (staged / "model.safetensors").samefile(tmp_path / "whole" / "model.safetensors")
    with pytest.raises(WeightsUnreadable, match=f"lack or misshape {expert}"):
        staging.prepare(published(model, tmp_path / "partial", without=expert))
