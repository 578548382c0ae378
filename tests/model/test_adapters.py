"""An adapter gives the same model on every way that it takes to an engine or out of a run."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rollstream.engines import EngineSetup, Sampling
from rollstream.engines.servers.staging import Staging
from rollstream.model.adapter_files import AdapterLayout
from rollstream.model.adapters import load_policy, whole_model
from rollstream.model.loading import assign_weights, named_weights
from rollstream.producers.policy import local_engine
from rollstream.producers.policy.loading import open_policy
from rollstream.producers.policy.own_engine import start_own_engine
from rollstream.runs.export.model import write_weights
from rollstream.runs.promotion import _write_base_model
from rollstream.store.run_files import RunFiles
from rollstream.store.tensors import checksum, write_tensors
from tests.support import reference_trainer as reference
from tests.support.adapters import PROMPT, logits, trained
from tests.support.architectures import write_model
from tests.support.records import recipe, weights

pytestmark = pytest.mark.integration

CPU = torch.device("cpu")
THIRD_ENGINE = Path(__file__).parents[1] / "support/third_engine.py"


@pytest.fixture
def settings(tiny_model, tmp_path):
    def make(**sections):
        run, model = (
            {"name": "r", "dir": tmp_path / "run"},
            {"path": str(tiny_model), "device": "cpu"},
        )
        return recipe(run=run, model=model, lora={"rank": 2}, **sections)

    return make


@pytest.mark.parametrize("engine", ["local", f"{THIRD_ENGINE}:engine"], ids=["local", "own"])
async def test_an_engine_has_the_newest_adapter_alone(settings, tmp_path, engine):
    own = settings(rollout={"engine": engine, "engine_options": {"seed": 1}})
    async with open_policy(own) as policy:
        for version in (1, 2):
            model, event = trained(own, tmp_path, version)
            await policy.engine.load(event)
            (reply,) = (await policy.engine.generate(np.int32(PROMPT), Sampling(5))).segments
            expected = reference.logprobs(model, PROMPT, reply.tokens.tolist(), 1).tolist()
            assert (reply.version, reply.logprobs) == (version, pytest.approx(expected, abs=1e-4))


def test_sglang_in_float32_gets_the_newest_adapter_merged(settings, tiny_model, tmp_path):
    staging = Staging(tiny_model, tmp_path / "staged", settings())
    for version in (1, 2):
        model, event = trained(settings(), tmp_path, version)
        folder = staging.prepare(event)
        (folder / "config.json").write_bytes((tiny_model / "config.json").read_bytes())
        torch.testing.assert_close(logits(reference.load(folder)), logits(model), atol=1e-4, rtol=0)
    assert (logits(model) - logits(reference.load(tiny_model))).abs().max() > 0.5


@pytest.mark.parametrize(
    ("algorithm", "kind"),
    [("sft", AutoModelForCausalLM), ("reward_model", AutoModelForSequenceClassification)],
)
def test_merged_and_alone_an_export_is_the_trained_model(
    settings, tiny_model, tmp_path, algorithm, kind
):
    own = settings(algorithm=algorithm)
    model, _ = trained(own, tmp_path, 1)
    whole_model(own, tiny_model, named_weights(model)).save_pretrained(tmp_path / "merged")
    AdapterLayout(own, tiny_model).write(named_weights(model), tmp_path / "adapter")
    base = kind.from_pretrained(tiny_model, num_labels=1)
    adapted = PeftModel.from_pretrained(base, tmp_path / "adapter")
    for exported in (kind.from_pretrained(tmp_path / "merged"), adapted):
        torch.testing.assert_close(logits(exported), logits(model), atol=1e-4, rtol=0)


def test_the_adapters_of_fused_experts_are_merged(tmp_path):
    folder = write_model(tmp_path / "model", "qwen2_moe")
    own = recipe(model={"path": str(folder)}, lora={"rank": 2})
    model, _ = trained(own, tmp_path, 1)
    assert any(".experts." in name for name in named_weights(model))
    write_weights(own, folder, named_weights(model), tmp_path / "merged", None)
    merged = reference.load(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), logits(model), atol=1e-4, rtol=0)


def slightly_trained(settings, dtype):
    """The adapter in `dtype`, and its model in float32 with its logits before the update."""
    narrow = load_policy(settings, Path(settings.model.path), CPU, dtype)
    wide = load_policy(settings, Path(settings.model.path), CPU, dtype).float()
    before = logits(wide).detach()
    torch.manual_seed(0)
    for name, weight in named_weights(narrow).items():
        if ".lora_B." in name:
            weight.normal_(std=2e-6)
    assign_weights(wide, named_weights(narrow))
    return named_weights(narrow), wide, before


def error_in_update(model, trained, before):
    update = logits(trained) - before
    return float(((logits(model) - before - update).norm() / update.norm()).detach())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_export_keeps_a_small_update_or_says_what_is_lost(settings, tiny_model, tmp_path, dtype):
    tensors, trained, before = slightly_trained(settings(), getattr(torch, dtype))
    (said,) = write_weights(settings(), tiny_model, tensors, tmp_path / "merged", None)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert error_in_update(loaded, trained, before) < 0.02
    assert "merged in float32" in said

    (said,) = write_weights(settings(), tiny_model, tensors, tmp_path / "narrow", dtype)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "narrow")
    assert loaded.dtype == getattr(torch, dtype)
    told = re.fullmatch(rf"warning: rounding to {dtype} has made an error of (\d+)% .*", said)
    error = error_in_update(loaded.float(), trained, before)
    assert error > 0.5
    assert int(told[1]) / 100 == pytest.approx(error, abs=0.2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
async def test_the_local_engine_keeps_a_small_update_in_16_bits(
    settings, tiny_model, tmp_path, monkeypatch, dtype
):
    own = settings()
    own = own.model_copy(update={"model": own.model.model_copy(update={"dtype": dtype})})
    tensors, trained, before = slightly_trained(own, getattr(torch, dtype))
    held = load_policy(own, tiny_model, CPU, getattr(torch, dtype))
    monkeypatch.setattr(local_engine, "load_policy", lambda *_: held)
    async with open_policy(own) as policy:
        uri = tmp_path / "v1"
        await policy.engine.load(weights(1, uri=uri, checksum=write_tensors(uri, tensors)))
    wide = load_policy(own, tiny_model, CPU, torch.float32)
    wide.load_state_dict(held.state_dict())
    assert error_in_update(wide, trained, before) < 0.02


KEEPING = """
from types import SimpleNamespace


def engine(setup):
    async def load(weights):
        setup.options["seen"].append((setup.dtype, weights.uri))

    return SimpleNamespace(generate=load, load=load, close=close)


async def close(): ...
"""


@pytest.mark.parametrize("takes_adapters", [False, True])
async def test_an_own_engine_keeps_a_small_update(settings, tiny_model, tmp_path, takes_adapters):
    (file := tmp_path / "own.py").write_text(KEEPING + "engine.adapters = True" * takes_adapters)
    own, seen = settings(rollout={"engine": f"{file}:engine"}), []
    tensors, trained, before = slightly_trained(own, torch.bfloat16)
    setup = EngineSetup(tiny_model, "cpu", "bfloat16", 0, 0, frozenset(), 1, {"seen": seen})
    engine = await start_own_engine(own, setup)
    uri = tmp_path / "v1"
    await engine.load(weights(1, uri=uri, checksum=write_tensors(uri, tensors)))
    ((dtype, folder),) = seen
    assert dtype == ("bfloat16" if takes_adapters else "float32")
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.bfloat16).float()
    if takes_adapters:
        model = PeftModel.from_pretrained(model, folder)
    else:
        model.load_state_dict(load_file(f"{folder}/model.safetensors"), strict=False)
    await engine.close()
    assert error_in_update(model, trained, before) < 0.02


def test_a_rollback_to_version_0_is_to_the_first_adapter(settings, tiny_model, tmp_path):
    first = named_weights(load_policy(settings(), tiny_model, CPU, torch.float32))
    assert _write_base_model(settings(), RunFiles(tmp_path))[1] == checksum(first)
