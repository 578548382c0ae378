"""An export that is written a few tensors at a time, against transformers' own of a whole model."""

import json

import pytest
import torch
from safetensors.torch import load_file

from rollstream.model import streamed
from rollstream.model.adapters import load_policy, whole_model, write_version
from rollstream.model.loading import named_weights
from rollstream.runs.export.model import write_weights
from rollstream.schemas.errors import RollstreamError
from rollstream.store.tensors import read_tensors
from tests.support import vision
from tests.support.architectures import write_model
from tests.support.models import CPU, build
from tests.support.records import recipe
from tests.support.stored_forms import FORMS
from tests.support.tensor_bytes import TensorBytes
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.integration

LORA, QLORA = {"lora": {"rank": 2}}, {"lora": {"rank": 2, "quantize": True}}
VISION = {
    "qwen2_vl": vision.write_vision_model,
    "qwen3_5": lambda folder: vision.write_vision_model(folder, hybrid=True),
    "gemma3": vision.write_gemma_vision_model,
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def version_of(own, folder, target, dtype=torch.float32):
    model = load_policy(own, folder, CPU, dtype)
    torch.manual_seed(0)
    for weight in named_weights(model).values():
        weight += 0.02 * torch.randn_like(weight)
    return read_tensors(str(target), write_version(model, target))


def weights_in(folder):
    files = (load_file(file) for file in folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in file.items()}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("architecture", "sections", "published", "dtype"),
    [
        ("llama", {}, "bfloat16", None),
        ("llama", {"lora": {"rank": 2, "embeddings": True}}, "bfloat16", "float16"),
        ("llama", LORA | {"algorithm": "reward_model"}, "float32", None),
        ("llama", QLORA, "bfloat16", None),
        ("qwen2_moe", LORA, "bfloat16", None),
        ("qwen2_vl", {"model": {"images": True}}, "float32", "bfloat16"),
        slow("gpt2", LORA, "float32", None),
        slow("gpt2", QLORA, "float16", None),
        slow("mixtral", {}, "float32", "bfloat16"),
        slow("gpt_oss", {}, "float16", None),
        slow("deepseek_v3", {}, "bfloat16", None),
        slow("gemma3n_text", LORA, "bfloat16", None),
        slow("gemma4_text", {}, "bfloat16", None),
        slow("qwen3_5_moe_text", {}, "bfloat16", None),
        slow("qwen3_5", {}, "bfloat16", None),
        slow("qwen3_5", LORA | {"model": {"images": True}}, "bfloat16", None),
        slow("qwen2_vl", LORA | {"model": {"images": True}}, "bfloat16", None),
        slow("gemma3", {"model": {"images": True}}, "bfloat16", None),
    ],
)
def test_the_files_are_those_of_the_whole_model(architecture, sections, published, dtype, tmp_path):
    base = tmp_path / "base"
    if architecture in VISION:
        VISION[architecture](base)
    elif architecture in ("llama", "gpt2", "deepseek_v3"):
        build(architecture, base)
    else:
        write_model(base, architecture)
    assert_like_the_whole_model(base, sections, published, dtype, tmp_path)


@pytest.mark.parametrize(
    ("form", "architecture", "sections", "published"),
    [
        ("4-bit", "llama", QLORA, "bfloat16"),
        ("fp8", "qwen2_moe", LORA, "bfloat16"),
        ("mxfp4", "gpt_oss", LORA, "float32"),
        ("adapter", "llama", LORA, "bfloat16"),
        slow("4-bit", "gpt2", LORA, "float16"),
        slow("fp8", "llama", {}, "float32"),
        slow("mxfp4", "gpt_oss", {}, "bfloat16"),
        slow("adapter", "llama", {}, "float32"),
        slow("adapter", "llama", QLORA, "bfloat16"),
    ],
)
def test_so_are_those_over_another_form_of_base(form, architecture, sections, published, tmp_path):
    base = tmp_path / "base"
    build(architecture, base) if architecture in ("llama", "gpt2") else write_model(
        base, architecture
    )
    assert_like_the_whole_model(FORMS[form](base), sections, published, None, tmp_path)


def assert_like_the_whole_model(base, sections, published, dtype, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    own = recipe(**sections | {"model": {"path": str(base)} | sections.get("model", {})})
    tensors = version_of(own, base, tmp_path / "version", getattr(torch, published))
    whole = whole_model(own, base, tensors)
    # Loading FP8 leaves a plan for scales that the model no longer has.
    vars(whole.config).pop("base_model_ep_plan", None)
    (whole.to(getattr(torch, dtype)) if dtype else whole).save_pretrained(theirs)
    write_weights(own, base, tensors, ours, dtype)
    assert {file.name for file in ours.iterdir()} == {file.name for file in theirs.iterdir()}
    assert (ours / "config.json").read_text() == (theirs / "config.json").read_text()
    torch.testing.assert_close(weights_in(ours), weights_in(theirs), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("sections", "form"),
    [
        ({}, None),
        (LORA, None),
        (QLORA, None),
        *(slow(LORA, f) for f in ("4-bit", "fp8", "adapter")),
    ],
)
def test_memory_does_not_grow_with_the_layers(sections, form, tmp_path, monkeypatch):
    monkeypatch.setattr(streamed, "SHARD_BYTES", 1e6)
    base = write_tiny_model(tmp_path / "base", num_hidden_layers=16)
    names = weights_in(base).keys()
    base = FORMS[form](base) if form else base
    own = recipe(model={"path": str(base)}, **sections)
    tensors = version_of(own, base, tmp_path / "version", torch.bfloat16)
    with TensorBytes() as count:
        write_weights(own, base, tensors, target := tmp_path / "export", "float32")
    written = weights_in(target)
    assert count.peak < sum(each.nbytes for each in written.values()) / 3
    index = json.loads((target / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == written.keys() == names


def test_a_version_that_does_not_fit_its_base_is_refused(tiny_model, tmp_path):
    own = recipe(model={"path": str(tiny_model)})
    tensors = dict(version_of(own, tiny_model, tmp_path / "version"))
    del tensors["model.norm.weight"]
    with pytest.raises(RollstreamError, match=r"missing: model\.norm\.weight"):
        write_weights(own, tiny_model, tensors, tmp_path / "export", None)
