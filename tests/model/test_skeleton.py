import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from rollstream.model.loading import load_model
from rollstream.model.skeleton import open_model
from rollstream.schemas.errors import InputError
from tests.support.models import ARCHITECTURES, CPU, build
from tests.support.records import recipe


def opened(folder):
    return open_model(folder, torch.float32, "tokens", recipe())


@pytest.mark.integration
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_reads_what_transformers_does_and_holds_none_of_it(architecture, tmp_path):
    whole = build(architecture, tmp_path)
    stale = {name: each + 1 for name, each in load_file(tmp_path / "model.safetensors").items()}
    save_file(stale, tmp_path / "older.safetensors")
    model, values = opened(tmp_path)
    assert all(each.is_meta for each in model.parameters())
    torch.testing.assert_close(dict(values), dict(whole.named_parameters()), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(whole.named_buffers()))


def test_a_missing_expert_is_refused_by_both_loaders(tmp_path):
    build("qwen3_moe", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.2.down_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    for load in (opened, lambda folder: load_model(folder, CPU, torch.float32)):
        with pytest.raises(InputError, match=r"layers\.1\.mlp\.experts\.down_proj"):
            load(tmp_path)


def test_quantised_weights_are_not_taken_for_plain_ones(tmp_path):
    build("llama", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="is quantised"):
        opened(tmp_path)
