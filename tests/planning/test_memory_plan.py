"""The memory plan's arithmetic, verdicts and advice. benchmarks/memory.py measures it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rollstream.cli.commands import starting, trying
from rollstream.config.loading import load_recipe, override_recipe
from rollstream.model.adapters import load_policy
from rollstream.model.loading import trained_parameters
from rollstream.planning.checks.models import faults, skeleton_of
from rollstream.planning.gpus import assign_gpus, may_have_gpus
from rollstream.planning.memory.machine import Machine
from rollstream.planning.memory.need import GB
from rollstream.planning.memory.plan import MemoryPlan
from rollstream.planning.memory.sizes import Sizes
from rollstream.roles import process_counts
from rollstream.schemas.errors import InputError
from tests.support.architectures import write_model
from tests.support.records import recipe

LARGE = Path(__file__).parents[2] / "examples/large"
SMALL, HUGE = "7b-on-8-gpus", "qwen3-235b-on-80-gpus"
LAPTOP = Machine(memory=16 * GB)
SERVER = Machine(memory=1000 * GB, gpu_memory=80 * GB)
STATED = ["train.micro_batch_tokens=8192", "train.gradient_checkpointing=true"]

pytestmark = pytest.mark.usefixtures("shapes")


def example(name, *overrides):
    return load_recipe(
        LARGE / f"{name}.yaml", [*STATED * (name == SMALL), "gpus.count=null", *overrides]
    )


def plan(settings, machine=LAPTOP, gpus=0):
    assignments = assign_gpus(settings, list(map(str, range(gpus))), list(process_counts(settings)))
    return MemoryPlan(settings, settings.rollout.max_new_tokens + 256, machine, assignments)


def rank(*overrides):
    return plan(example(SMALL, *overrides)).planned["trainer"].need


def state(terms):
    return sum(terms.get(name, 0) for name in ("weights", "gradients", "optimizer"))


def advised(settings, warning):
    return override_recipe(settings, warning.rpartition(" with ")[2].split())


@pytest.mark.integration
@pytest.mark.parametrize(("name", "billions", "gpus"), [(SMALL, 7.6, 8), (HUGE, 235.1, 80)])
def test_the_large_examples_fit_their_cards(name, billions, gpus):
    settings = example(name)
    assert round(Sizes.of(skeleton_of(settings.model.path)).parameters / 1e9, 1) == billions
    assert list(plan(settings).misfits()) == list(faults(settings, settings.train.parallel)) == []
    assignments = assign_gpus(settings, list(map(str, range(gpus))), list(process_counts(settings)))
    assert len({gpu for assignment in assignments.values() for gpu in assignment.gpus}) == gpus
    assert "has not been run" in (LARGE / f"{name}.yaml").read_text()


@pytest.mark.parametrize(
    ("overrides", "on_device", "on_host"),
    [
        (["train.zero_stage=0", "model.dtype=float32"], 16, 0),
        (["train.zero_stage=0"], 2 + 4 + 12 / 4, 0),  # bfloat16 runs at stage 1
        (["train.zero_stage=2"], 2 + 16 / 4, 0),
        ([], 18 / 4, 0),
        (["train.offload=optimizer"], 2 / 4, 16 / 4),
        (["train.offload=all"], 0, 18 / 4),
        (["train.parallel.tensor=2"], 16 / 4, 0),
        (["train.parallel.pipeline=2", "train.zero_stage=0"], 16 / 2, 0),
        (["train.parallel.context=2", "train.offload=all"], 0, 16 / 4),
    ],
)
def test_bytes_for_each_parameter_follow_the_layout(overrides, on_device, on_host):
    need, count = rank(*overrides), 7.6156e9
    found = state(need.device) / count, state(need.host) / count
    assert found == pytest.approx((on_device, on_host), rel=1e-3)


def test_a_critic_and_a_sharded_reference_are_the_trainers():
    alone, with_critic = rank().device, rank("critic.lr=1e-5").device
    assert state(with_critic) == pytest.approx(state(alone) * (1 + 7.07 / 7.62), rel=0.01)
    assert with_critic["activations"] == alone["activations"]
    beside = plan(example(SMALL, "loss.kl_weight=0.1")).planned
    sharded = plan(example(SMALL, "loss.kl_weight=0.1", "reference.sharded=true")).planned
    moved = beside["masker"].size - sharded["masker"].size
    assert sharded["trainer"].need.device["frozen models"] == pytest.approx(moved / 4)


@pytest.mark.integration
@pytest.mark.parametrize("targets", [[], ["q_proj", "down_proj"]])
def test_adapters_are_counted_as_peft_makes_them(tiny_model, targets):
    settings = recipe(lora={"rank": 4, "target_modules": targets})
    model = load_policy(settings, tiny_model, torch.device("cpu"), torch.float32)
    made = sum(each.numel() for each in trained_parameters(model).values())
    assert Sizes.of(skeleton_of(str(tiny_model)), settings.lora).adapters == made


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        (SMALL, ["train.zero_stage=0", "train.gradient_checkpointing=false"]),
        (SMALL, ["train.ranks=1", "critic.lr=1e-5"]),
        (SMALL, ["train.micro_batch_tokens=200000", "train.groups_per_step=1024"]),
        (HUGE, ["train.parallel.pipeline=1", "train.parallel.expert=1", "gpus.memory_gb=80"]),
    ],
)
def test_the_advised_layout_fits_and_is_accepted(name, overrides):
    settings = example(name, *overrides)
    (warning,) = plan(settings).misfits()
    assert warning.startswith("the trainer needs about")
    better = advised(settings, warning)
    assert list(plan(better).misfits()) == list(faults(better, better.train.parallel)) == []
    assert better.train.offload == "none"
    assert plan(better).planned["trainer"].size <= 0.8 * better.gpus.memory_gb * GB


def test_offload_is_advised_only_to_a_host_with_room():
    settings = example(SMALL, "train.ranks=1")
    assert "train.offload=optimizer" in next(plan(settings, SERVER, 8).misfits())
    assert "offload" not in next(plan(settings, Machine(100 * GB, 80 * GB), 8).misfits())


def test_the_other_roles_get_advice_of_their_own():
    server, masker = plan(example(HUGE, "gpus.sglang=1", "masker.engine=local")).misfits()
    assert server.endswith("it fits with gpus.sglang=4")
    assert "masker.engine=sglang" in masker
    (copies,) = plan(example(HUGE, "sglang.args=--tp 2 --dp-size=4")).misfits()
    assert copies.startswith("SGLang needs")
    (share,) = plan(example(SMALL, "gpus.masker=0.1")).misfits()
    assert "gpus.masker leaves it 8.0 GB" in share


def test_a_huge_model_is_evaluated_on_a_server_across_gpus():
    (misfit,) = plan(example(HUGE, "data.holdout=64")).misfits()
    assert misfit.startswith("the evaluator needs") and misfit.endswith("gpus.evaluator=4")
    assert not list(plan(example(HUGE, "data.holdout=64", "gpus.evaluator=4")).misfits())
    attached = ["data.holdout=64", "sglang.urls=http://gpu-7:30000"]
    assert next(plan(example(HUGE, *attached)).misfits()).endswith("in sglang.eval_url")
    assert not list(plan(example(HUGE, *attached, "sglang.eval_url=http://gpu-8:1")).misfits())


def test_roles_that_fit_alone_may_not_fit_together():
    settings = example(SMALL, "rollout.engine=local", "train.ranks=1", "lora.rank=8")
    machine = Machine(1000 * GB, 48 * GB)
    assert list(plan(settings, machine, 4).misfits()) == []
    (warning,) = plan(settings, machine, 1).misfits()
    assert "together on GPU 0, which has 48.0 GB" in warning


def test_on_a_cpu_all_roles_share_the_host():
    (warning,) = plan(example(SMALL, "model.device=cpu")).warnings()
    assert "of this host's 16.0 GB" in warning and "no layout fits" in warning


def test_a_schedulers_gpus_are_judged_only_with_their_size():
    found = plan(example(HUGE, "scheduler.type=ray", "gpus.memory_gb=null"), SERVER)
    assert list(found.misfits()) == []
    assert "set gpus.memory_gb" in list(found.lines())[-1]


@pytest.fixture
def tiny(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"model": {"path": str(tiny_model), "device": "cpu"}, "train": {"ranks": 4}}
    (tmp_path / "tiny.yaml").write_text(json.dumps(settings))
    return tmp_path / "tiny.yaml"


def test_check_prints_the_layout_and_the_memory(tiny, capsys):
    trying.check(tiny, ["train.parallel.tensor=2"])
    output = capsys.readouterr().out
    assert "on 4 rank(s) at ZeRO stage 0, tensor 2" in output
    assert "memory     4 x trainer: " in output and "on this host" in output


def test_a_model_that_cannot_be_planned_passes_check(tiny, tiny_model, capsys):
    config = shutil.copytree(tiny_model, tiny.parent / "odd") / "config.json"
    recurrent = {"model_type": "mamba", "hidden_size": 16, "num_hidden_layers": 1}
    config.write_text(json.dumps(recurrent | {"vocab_size": 45, "max_position_embeddings": 512}))
    trying.check(tiny, ["model.path=./odd"])
    output = capsys.readouterr().out
    assert "not planned: " in output and "the recipe is valid" in output


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("train.parallel.tensor=4", "the 2 key-value heads$"),
        ("moe.routing_replay=true", "needs a mixture of experts"),
        ("train.parallel.context=2 critic.path=./other", r"window .*\(it is the critic\)"),
        ("train.parallel.context=2 teacher.path=./other teacher.sharded=true", "is the teacher"),
        ("train.parallel.tensor=2 model.path=./fp8", "fp8 is quantised"),
        ("teacher.path=./fp8 teacher.sharded=true", "fp8 is quantised"),
    ],
)
@pytest.mark.integration
def test_check_and_up_refuse_a_layout_that_a_model_cannot_take(tiny, overrides, words):
    write_model(tiny.parent / "other", "mistral")
    write_model(tiny.parent / "fp8", "llama", quantization_config={"quant_method": "fp8"})
    with pytest.raises(InputError, match=words):
        trying.check(tiny, overrides.split())
    with pytest.raises(InputError, match=words):
        starting.up(tiny, overrides.split(), fresh=False)
    assert not (tiny.parent / "runs").exists()


@pytest.mark.integration
@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_on_a_cpu_the_checks_of_up_choose_nothing_and_import_no_torch(tiny, device):
    script = """
import sys, pathlib
import rollstream.cli.commands.starting, rollstream.runtime.up
from rollstream.config.loading import load_recipe
from rollstream.runtime.prepare import fit_to_this_machine, read_inputs
recipe = load_recipe(pathlib.Path("tiny.yaml"), [*sys.argv[1:], "gpus.memory_gb=80"])
assert fit_to_this_machine(recipe, read_inputs(recipe, print), print) is recipe
sys.exit("torch" in sys.modules)
"""
    if may_have_gpus(load_recipe(tiny, [setting := f"model.device={device}"])):
        pytest.skip("needs a machine without a GPU")
    assert subprocess.run([sys.executable, "-c", script, setting]).returncode == 0
