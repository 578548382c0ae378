"""QLoRA: every role holds the same 4-bit model, it learns, and its export is what was trained."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GPT2Config, GPT2LMHeadModel

from rollstream.consumers.masker.local_policy import LocalPolicy
from rollstream.engines import InputError, Sampling
from rollstream.model import quantization
from rollstream.model.adapter_files import AdapterLayout
from rollstream.model.adapters import load_policy
from rollstream.model.loading import load_model, named_weights
from rollstream.model.skeleton import skeleton
from rollstream.planning.checks.preflight import read_inputs
from rollstream.producers.policy.loading import open_policy
from rollstream.runs.export.model import write_weights
from rollstream.schemas.recipe.rules import quantizes
from rollstream.schemas.rollouts import Sample, Segment, Trajectory
from tests.support import reference_trainer as reference
from tests.support.adapters import PROMPT, logits, trained
from tests.support.architectures import write_model
from tests.support.models import CPU
from tests.support.records import recipe, weights
from tests.support.tiny import VOCAB_SIZE, write_tiny_model

pytestmark = pytest.mark.integration

QLORA = {"rank": 4, "quantize": True}


@pytest.fixture(autouse=True)
def stance(request):
    """bitsandbytes compiles a function for each shape, in seconds. Only the slow tests wait."""
    stance = "default" if request.node.get_closest_marker("slow") else "force_eager"
    with torch.compiler.set_stance(stance):
        yield stance


def settings(folder, dtype="float32", device="cpu", **sections):
    model = {"path": str(folder), "device": device, "dtype": dtype}
    return recipe(model=model, lora=QLORA, **sections)


def quantized_state(model):
    packed = [each for each in model.parameters() if each.dtype == torch.uint8]
    return [tensor.data for each in packed for tensor in (each, each.quant_state.absmax)]


def test_every_type_and_a_reference_hold_the_same_4_bits(tiny_model):
    own = settings(tiny_model)
    first = quantized_state(policy := load_policy(own, tiny_model, CPU, torch.float32))
    count = quantization.quantized_parameters(skeleton(tiny_model, torch.float32))
    assert sum(each.nbytes for each in first) == count * quantization.BYTES_PER_QUANTIZED > 0
    for dtype in (torch.bfloat16, torch.float16):
        other = load_policy(own, tiny_model, CPU, dtype)
        assert {each.dtype for each in other.parameters()} == {dtype, torch.uint8}
        assert all(torch.equal(*pair) for pair in zip(first, quantized_state(other), strict=True))
    frozen = load_model(tiny_model, CPU, torch.float32, quantize=quantizes(own, f"{tiny_model}/"))
    assert torch.equal(logits(frozen), logits(policy))
    assert (logits(frozen) - logits(reference.load(tiny_model))).abs().max() > 0.05
    assert not quantizes(own, str(tiny_model.parent))


async def test_the_maskers_reference_is_version_0(tiny_model):
    own = settings(tiny_model)
    reply = Segment(tokens=np.int32([30, 31, 32]), logprobs=np.zeros(3, np.float32), version=0)
    segments = [Segment(tokens=np.int32(PROMPT)), reply]
    rollouts = [Trajectory(group="g", group_size=1, rollout="0", reward=0, segments=segments)]
    policy = await LocalPolicy(own).score(rollouts)
    assert await LocalPolicy(own, str(tiny_model)).score(rollouts) == pytest.approx(policy)


@pytest.mark.parametrize("sections", [{"algorithm": "reward_model"}, {"algorithm": "ppo"}])
def test_a_scalar_head_is_trained_whole(tiny_model, sections):
    model = load_policy(
        settings(tiny_model, **sections), tiny_model, CPU, torch.float16, critic=True
    )
    head = named_weights(model)["score.weight"]
    assert (head.dtype, head.shape, bool(head.any())) == (torch.float16, (1, 64), False)


async def sample_group(engine, number):
    """The reward is the share of tokens in the vocabulary's upper half."""
    prompt, rollouts = np.int32(PROMPT), []
    for index in range(16):
        reply = await engine.generate(prompt, Sampling(4, seed=100 * number + index))
        reward = float((reply.segments[0].tokens > VOCAB_SIZE // 2).mean())
        segments = [Segment(tokens=prompt), *reply.segments]
        fields = {"group": f"g{number}", "group_size": 16, "rollout": str(index)}
        rollouts.append(Trajectory(**fields, reward=reward, segments=segments))
    rewards = np.array([each.reward for each in rollouts])
    advantages = (rewards - rewards.mean()).tolist()
    keep = np.ones(sum(each.sampled_count for each in rollouts), bool)
    sample = Sample(group=f"g{number}", trajectories=rollouts, advantages=advantages, keep=keep)
    return sample, rewards.mean()


async def assert_learns(ranks, own, folder):
    assert ranks.begin(own)[0] is None
    rewards, gaps = [], []
    async with open_policy(own) as policy:
        assert policy.notice is None
        for version in range(1, 9):
            sample, reward = await sample_group(policy.engine, version)
            rewards.append(reward)
            gaps.append(ranks.step([sample])[0]["logprob_gap_max"])
            checksum = ranks.publish(uri := folder / f"v{version}")[0]
            await policy.engine.load(weights(version, uri=uri, checksum=checksum))
    assert rewards[0] < 0.7 < 0.85 < max(rewards[-2:])
    assert max(gaps) < {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.15}[own.model.dtype]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("dtype", "stage", "size"),
    [
        slow("float32", 0, 1),
        ("float16", 1, 1),
        slow("bfloat16", 2, 1),
        slow("float32", 1, 2),
        slow("float16", 2, 2),
        slow("bfloat16", 0, 2),
    ],
)
async def test_it_learns_and_sampler_and_trainer_agree(
    pool, stance, tiny_model, tmp_path, dtype, stage, size
):
    train = {"lr": 5e-3, "zero_stage": stage, "ranks": size, "gradient_checkpointing": stage == 2}
    (ranks := pool(size)).set_compiler_stance(stance)
    try:
        await assert_learns(ranks, settings(tiny_model, dtype, train=train), tmp_path)
    finally:
        ranks.set_compiler_stance("default")


@pytest.mark.gpu
@pytest.mark.slow
async def test_it_learns_on_a_gpu(pool, gpu, tiny_model, tmp_path):
    own = settings(tiny_model, "float16", gpu.type, train={"lr": 5e-3})
    await assert_learns(pool(1, gpu.type), own, tmp_path)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_an_export_is_the_adapter_over_the_4_bit_model(tmp_path, architecture):
    folder = write_tiny_model(tmp_path / "model")
    if architecture == "gpt2":  # its layers hold their weights transposed
        config = GPT2Config(
            vocab_size=VOCAB_SIZE, n_embd=64, n_layer=1, n_head=2, initializer_range=0.1
        )
        GPT2LMHeadModel(config).save_pretrained(folder)
    model, _ = trained(own := settings(folder), tmp_path, 1)
    notes = write_weights(own, folder, named_weights(model), tmp_path / "merged", None)
    assert "4-bit model" in notes[0]
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    torch.testing.assert_close(
        logits(reference.load(tmp_path / "merged")), logits(model), atol=1e-4, rtol=0
    )

    AdapterLayout(own, folder).write(named_weights(model), tmp_path / "adapter")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )
    for layer in base.modules():
        layer.support_avx512bf16_for_cpu = False
    adapted = PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(logits(adapted), logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"train": {"zero_stage": 3}}, "stage 3 cannot share"),
        ({"train": {"ranks": 2, "parallel": {"tensor": 2}}}, "excludes train.parallel"),
        ({"rollout": {"engine": "sglang"}}, "sample from the unquantised"),
        ({"rollout": {"engine": "own.py:engine"}}, "sample from the unquantised"),
        ({"algorithm": "dpo", "reference": {"sharded": True}}, "unset reference.sharded"),
        ({"algorithm": "dpo", "reference": {"url": "http://127.0.0.1:1"}}, "unset reference.url"),
    ],
)
def test_what_would_not_see_the_same_model_is_refused(sections, words):
    recipe(lora={}, **sections)
    with pytest.raises(ValueError, match=words):
        recipe(lora=QLORA, **sections)


def test_a_model_that_cannot_be_quantised_is_refused(tiny_model, tmp_path, monkeypatch):
    def changed(**changes):
        folder = shutil.copytree(tiny_model, tmp_path / "changed", dirs_exist_ok=True)
        config = json.loads((tiny_model / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    def refused(folder, words):
        with pytest.raises(InputError, match=words):
            load_policy(settings(folder), folder, CPU, torch.float32)

    refused(write_model(tmp_path / "moe", "qwen3_moe"), "experts.*are fused")
    refused(changed(quantization_config={"quant_method": "gptq", "bits": 4}), "quantised with gptq")
    refused(changed(quantization_config={"quant_method": "fp8"}), "not quantised yet")
    refused(changed(intermediate_size=64), r"do not fit its config\.json")
    refused(changed(num_hidden_layers=3), "incomplete")
    monkeypatch.setattr(quantization, "find_spec", lambda _: None)
    refused(tiny_model, r"rollstream\[qlora\]")
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"text": "one two"}')
    with pytest.raises(InputError, match=r"^lora.quantize needs bitsandbytes"):
        read_inputs(settings(tiny_model, algorithm="sft", data={"train": str(rows)}), print)
