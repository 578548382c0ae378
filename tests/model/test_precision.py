"""What `model.dtype` comes to."""

import pytest
import torch
from transformers import Gemma3TextConfig, Qwen2Config

from rollstream.model.device import pick_device
from rollstream.model.loading import load_model
from rollstream.model.precision import choose_dtype, pick_dtype
from rollstream.schemas.errors import InputError
from tests.support.records import recipe
from tests.support.tiny import write_tiny_model

CUDA = torch.device("cuda", 0)


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_model):
    """Only the configs are large."""
    found = {"small": tiny_model}
    for name, config in (("large", Qwen2Config), ("gemma", Gemma3TextConfig)):
        found[name] = write_tiny_model(tmp_path_factory.mktemp(name))
        config(num_hidden_layers=2).save_pretrained(found[name])
    return {name: str(folder) for name, folder in found.items()}


@pytest.mark.parametrize(
    ("model", "on_a_gpu"),
    [("small", torch.float32), ("large", torch.float16), ("gemma", torch.bfloat16)],
)
def test_auto_goes_by_the_model(models, model, on_a_gpu):
    settings = recipe(model={"path": models[model]})
    assert choose_dtype(settings, on_cpu=False) == on_a_gpu
    assert choose_dtype(settings, on_cpu=True) == torch.float32


def test_sglang_gets_16_bits_on_a_gpu(models):
    settings = recipe(model={"path": models["small"]}, rollout={"engine": "sglang"})
    assert choose_dtype(settings, on_cpu=False) == torch.float16


def test_a_teacher_has_its_own_type_unless_one_is_named(models):
    auto, named = (recipe(model={"path": models["small"], "dtype": d}) for d in ("auto", "float32"))
    assert choose_dtype(auto, on_cpu=False, path=models["large"]) == torch.float16
    assert choose_dtype(named, on_cpu=False, path=models["large"]) == torch.float32


@pytest.mark.parametrize(
    ("model", "setting", "remedy"),
    [("large", "bfloat16", "float16"), ("gemma", "auto", "float32")],
)
def test_an_older_card_refuses_bfloat16(models, model, setting, remedy, monkeypatch):
    settings = recipe(model={"path": models[model], "dtype": setting})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert pick_dtype(settings, CUDA) == torch.bfloat16
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.raises(InputError, match=f"no bfloat16.*model.dtype={remedy}"):
        pick_dtype(settings, CUDA)


@pytest.mark.gpu
@pytest.mark.parametrize(("setting", "least", "most"), [("auto", 1e-4, 1e-2), ("float32", 0, 1e-5)])
def test_only_auto_takes_tf32(gpu, tiny_model, setting, least, most):
    dtype = pick_dtype(recipe(model={"path": str(tiny_model), "dtype": setting}), gpu)
    left, right = torch.randn(2, 256, 256, dtype=dtype, generator=torch.manual_seed(0))
    error = (left.to(gpu) @ right.to(gpu)).cpu() - left @ right
    assert least <= error.norm() / (left @ right).norm() <= most


@pytest.mark.gpu
def test_tf32_does_not_blur_positions(gpu, tiny_model):
    """Rotary angles come from a matrix product, and ten bits cannot tell 30,000 from 30,001."""
    dtype = pick_dtype(recipe(model={"path": str(tiny_model)}), gpu)
    found = []
    for device in (torch.device("cpu"), gpu):
        positions = torch.arange(30_000, 30_064, device=device)[None]
        rotary = load_model(tiny_model, device, dtype).model.rotary_emb
        found.append(torch.stack(rotary(torch.ones(1, device=device), positions)).cpu())
    torch.testing.assert_close(*found, atol=1e-2, rtol=0)


@pytest.mark.gpu
def test_attention_stays_off_cudnn(gpu):
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert pick_device("auto") == gpu
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.flash_sdp_enabled()
    assert torch.backends.cuda.mem_efficient_sdp_enabled()
