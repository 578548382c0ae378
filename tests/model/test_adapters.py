"""An adapter gives the same model on every way that it takes to an engine or out of a run."""

from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rollstream.cli.online.promote import _write_base_model
from rollstream.engines import Sampling
from rollstream.engines.sglang.staging import Staging
from rollstream.model.adapters import load_policy, whole_model, write_adapter
from rollstream.model.loading import named_weights
from rollstream.producers.setup import open_policy
from rollstream.store.run_files import RunFiles
from rollstream.store.tensors import checksum, write_tensors
from tests.support.records import recipe, weights
from tests.trainer import reference

CPU = torch.device("cpu")
PROMPT = [2, 20, 21, 1, 3]
THIRD_ENGINE = Path(__file__).parents[1] / "engines/third_engine.py"


@pytest.fixture
def settings(tiny_model, tmp_path):
    def make(**sections):
        run, model = (
            {"name": "r", "dir": tmp_path / "run"},
            {"path": str(tiny_model), "device": "cpu"},
        )
        return recipe(run=run, model=model, lora={"rank": 2}, **sections)

    return make


def trained(settings, folder, version):
    model = load_policy(settings, Path(settings.model.path), CPU, torch.float32)
    torch.manual_seed(version)
    for weight in named_weights(model).values():
        weight.normal_(std=0.05)
    uri = folder / f"v{version}"
    return model, weights(version, uri=uri, checksum=write_tensors(uri, named_weights(model)))


def logits(model):
    return model(torch.tensor([PROMPT])).logits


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


def test_sglang_is_handed_the_base_with_the_newest_adapter_merged(settings, tiny_model, tmp_path):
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
    write_adapter(own, tiny_model, named_weights(model), tmp_path / "adapter")
    base = kind.from_pretrained(tiny_model, num_labels=1)
    adapted = PeftModel.from_pretrained(base, tmp_path / "adapter")
    for exported in (kind.from_pretrained(tmp_path / "merged"), adapted):
        torch.testing.assert_close(logits(exported), logits(model), atol=1e-4, rtol=0)


def test_a_rollback_to_version_0_is_to_the_first_adapter(settings, tiny_model, tmp_path):
    first = named_weights(load_policy(settings(), tiny_model, CPU, torch.float32))
    assert _write_base_model(settings(), RunFiles(tmp_path))[1] == checksum(first)
