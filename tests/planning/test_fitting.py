"""What the memory plan chooses where a recipe is silent, and what it refuses."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rollstream.cli.commands import starting, trying
from rollstream.config.loading import flatten, load_recipe
from rollstream.log.control import portable
from rollstream.model.accelerator import kind_for
from rollstream.planning import gpu_survey as survey
from rollstream.planning.gpu_survey import Gpu, GpuSurvey
from rollstream.planning.gpus import assign_gpus, describe
from rollstream.planning.memory import fitting
from rollstream.planning.memory.choosing import Chooser
from rollstream.planning.memory.machine import Machine
from rollstream.planning.memory.need import DEVICE_CONTEXT, GB, Demand, divide, peak
from rollstream.processes.limits import container_limit
from rollstream.roles import process_counts
from rollstream.runtime import role_process as role
from rollstream.runtime.launcher import Launcher
from rollstream.schemas.errors import InputError
from tests.support.cli import rollstream

GSM8K = Path(__file__).parents[2] / "examples/gsm8k"
SMALL, LARGE = "Qwen/Qwen2.5-1.5B-Instruct", "Qwen/Qwen2.5-7B-Instruct"
LONGEST_PROMPT = 300
"""GSM8K's longest question has 985 characters, and the template adds some 50 tokens."""

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("shapes")]


def chooser(gigabytes, *overrides, gpus=1, taken=0):
    recipe = load_recipe(GSM8K / "grpo.yaml", overrides)
    names = list(map(str, range(gpus)))
    assignments = assign_gpus(recipe, names, list(process_counts(recipe)))
    idle = tuple(
        n for n in names if all(n not in assignment.gpus for assignment in assignments.values())
    )
    machine = Machine(1000 * GB, gigabytes * GB, dict.fromkeys(names, taken * GB))
    return Chooser(
        recipe, recipe.rollout.max_new_tokens + LONGEST_PROMPT, machine, assignments, idle
    )


def chosen(*given, **more):
    return chooser(*given, **more).plan().recipe


def fit(*given, **more):
    each = chooser(*given, **more)
    return fitting.fit(each.recipe, each.length, each.machine, each.assignments)


@pytest.fixture
def real_sizes(shapes, chat_model, tmp_path, monkeypatch):
    """Overrides for a model of the true sizes, and rows as long as GSM8K's, without the hub."""
    folder = shutil.copytree(chat_model, tmp_path / "m", ignore=lambda *_: ["*.safetensors"])
    shutil.copy(shapes[SMALL] / "config.json", folder)
    rows = [{"question": "7" * length, "answer": "#### 7"} for length in (9, LONGEST_PROMPT - 70)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return ["model.path=./m", "data.train=./rows.jsonl", "data.subset=null"]


@pytest.mark.parametrize(
    ("name", "card", "overrides"),
    [
        ("one-gpu-16gb", 15.6, []),
        ("one-gpu-24gb", 23.5, []),
        ("one-gpu", 80, []),
        ("grpo", 80, ["gpus.memory_gb=80", "gpus.count=1"]),
    ],
)
@pytest.mark.usefixtures("sglang_installed")
def test_each_one_card_recipe_fits_its_card_with_a_tenth_to_spare(
    real_sizes, capsys, name, card, overrides
):
    recipe = load_recipe(GSM8K / f"{name}.yaml")
    assert recipe.model.path == SMALL
    trying.check(GSM8K / f"{name}.yaml", [*real_sizes, *overrides])
    said, warned = capsys.readouterr()
    length = int(re.search(r"rollouts of up to ([\d,]+)", said)[1].replace(",", ""))
    assert length >= recipe.rollout.max_new_tokens + LONGEST_PROMPT
    ((used, memory, roles),) = re.findall(r"on GPU \d+: ([\d.]+) GB of ([\d.]+) GB for (.*)", said)
    assert float(memory) == card and float(used) <= 0.9 * card
    assert "trainer" in roles and "taking turns" not in roles
    assert len(re.findall("of a GPU's", said)) == roles.count(",")  # all are on that card
    assert "warning" not in warned
    assert "cpu, in float32; the memory is planned for GPUs, in float16" in said


def test_a_larger_card_gets_larger_passes_and_batches_and_no_recomputation():
    small, middle, large = (chosen(size, "lora.rank=16") for size in (23.5, 40, 141))
    assert small.train.gradient_checkpointing and not large.train.gradient_checkpointing
    assert small.rollout.max_batch < large.rollout.max_batch == 256
    assert middle.train.micro_batch_tokens < large.train.micro_batch_tokens == 16_384


def test_nothing_grows_past_what_a_step_can_fill():
    tiny = ["train.groups_per_step=1", "rollout.max_new_tokens=8"]
    recipe = chosen(141, *tiny)
    assert (recipe.train.micro_batch_tokens, recipe.rollout.max_batch) == (2048, 64)


STATEMENTS = {
    "train.micro_batch_tokens": [256, 2048],
    "train.gradient_checkpointing": [False, True],
    "rollout.max_batch": [3, 64],
    "gpus.take_turns": [False, True],
    "gpus.trainer": [0.5],
    "gpus.masker": [0, 0.2],
    "gpus.rollout": [0.25],
}


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in STATEMENTS.items()}),
    st.sampled_from([15.6, 23.5, 48, 85]),
    st.sampled_from([[], ["lora.rank=16"], ["data.holdout=8"], ["rollout.engine=sglang"]]),
    st.integers(1, 3),
)
def test_what_is_stated_stays_and_nothing_else_is_chosen(stated, size, more, gpus):
    each = chooser(size, *more, *(f"{k}={json.dumps(v)}" for k, v in stated.items()), gpus=gpus)
    recipe = each.plan().recipe
    assert recipe.choices.keys().isdisjoint(stated)
    assert recipe.choices.keys() <= {*STATEMENTS, "gpus.sglang", "gpus.evaluator"}
    assert recipe.as_stated == each.recipe and portable(recipe) == portable(each.recipe)
    assert all(value > 0 for key, value in recipe.choices.items() if not isinstance(value, bool))


@pytest.mark.parametrize(("size", "gpus"), [(45, 1), (80, 1), (48, 2)])
def test_the_printed_choices_can_be_stated(size, gpus):
    given = ["masker.score=false"] * (size == 45)
    first = fit(size, *given, gpus=gpus)
    again = fit(size, *given, *first.chosen.split(), gpus=gpus)
    assert first.chosen and (again.chosen, again.refusal) == ("", None)
    assert flatten(again.recipe) == flatten(first.recipe)


def test_turns_are_taken_only_where_both_do_not_fit_at_once():
    model = [f"model.path={LARGE}", "lora.rank=16", "masker.score=false"]
    assert not chosen(48, *model).gpus.take_turns
    assert chosen(48, *model, gpus=2).gpus.take_turns is None
    whole = ["masker.score=false"]
    in_turns = chooser(45, *whole).plan()
    assert in_turns.recipe.gpus.take_turns and max(in_turns.loads().values()) <= 0.9
    assert in_turns.recipe.gpus.trainer + in_turns.recipe.gpus.rollout > 1
    assert max(chooser(45, *whole, "gpus.take_turns=false").plan().loads().values()) > 0.9


def test_qlora_shrinks_the_linear_layers_in_every_role():
    def weights(*more):
        plan = chooser(80, f"model.path={LARGE}", "lora.rank=1", "data.holdout=8", *more).plan()
        return {role: each.need.device["weights"] for role, each in plan.planned.items()}

    linear, rest = 6.525e9, 1.09e9
    whole, quantized = weights(), weights("lora.quantize=true")
    assert set(quantized) == {"trainer", "masker", "rollout", "evaluator"}
    assert list(whole.values()) == pytest.approx([2 * (linear + rest)] * 4, rel=0.01)
    assert list(quantized.values()) == pytest.approx([4.5 / 8 * linear + 2 * rest] * 4, rel=0.01)


def test_the_masker_takes_an_idle_gpu_only_where_it_finds_no_room():
    def placed(size):
        recipe = chosen(size, f"model.path={LARGE}", "lora.rank=16", gpus=3)
        return describe(assign_gpus(recipe, list("012"), list(process_counts(recipe))))

    assert re.fullmatch(r"GPU 1: rollout \(\d+%\), masker \(\d+%\)", placed(80)[-1])
    assert placed(28) == ["GPU 0: trainer", "GPU 1: rollout", "GPU 2: masker"]


def test_what_other_programs_hold_is_left_to_them():
    shares = chosen(80, "lora.rank=16", taken=40).gpus.shares.values()
    assert sum(filter(None, shares)) * 80 <= 40 - 3
    assert "other programs hold 40.0 GB" in fit(80, taken=40).refusal


@pytest.fixture
def fit_beside(monkeypatch):
    """On a machine whose visible GPUs, from 4 on, have so many GB in other programs' use."""

    def fit_beside(size, used, *overrides):
        cards = [Gpu(memory=size * 10**9, used=each * 10**9) for each in used]
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(str(4 + n) for n in range(len(used))))
        monkeypatch.setattr(survey, "_survey", lambda _: GpuSurvey(type="cuda", gpus=cards))
        recipe = load_recipe(GSM8K / "grpo.yaml", overrides)
        return fitting.fit(recipe, 1324, Machine.here(recipe))

    return fit_beside


def test_a_busy_gpu_counts_only_if_the_run_has_a_process_on_it(fit_beside):
    free, beside = fit_beside(80, [0, 0, 0]), fit_beside(80, [0, 0, 75])
    assert (beside.refusal, beside.chosen) == (None, free.chosen)
    refusal = fit_beside(80, [0, 77, 0]).refusal
    assert "on GPU 5, which has 4.0 GB (other programs hold 76.0" in refusal
    assert "GPU 4" not in refusal
    assert fit_beside(80, [75, 0], "model.device=cuda:1").refusal is None
    assert "other programs" in fit_beside(80, [0, 75], "model.device=cuda:1").refusal


def test_the_masker_is_not_moved_to_a_busy_gpu(fit_beside):
    model = [f"model.path={LARGE}", "lora.rank=16"]
    assert fit_beside(38, [0, 0, 0], *model).recipe.gpus.masker == 1
    found = fit_beside(38, [0, 0, 30], *model)
    assert found.refusal is None and found.recipe.gpus.masker < 1


def test_what_cannot_fit_is_refused_with_a_remedy_that_does():
    refusal = fit(23.5).refusal
    assert refusal.startswith("the trainer needs about")
    remedy = re.search(r"all would fit these GPUs with (.*?)\. These", refusal)[1]
    assert (fit(23.5, *remedy.split()).refusal, fit(23.5, *remedy.split()).warnings) == (None, [])
    anyway = fit(23.5, "gpus.must_fit=false")
    assert anyway.refusal is None and anyway.warnings[0].startswith("the trainer needs about")


def test_a_stated_share_that_crowds_another_role_out_is_refused():
    assert "the shares of the others leave it" in fit(80, "gpus.trainer=0.95").refusal


def test_ray_is_asked_for_no_gpu_of_the_maskers_own():
    recipe = load_recipe(GSM8K / "grpo.yaml", ["scheduler.type=ray", "kafka.host=a"])
    assert fitting.fit(recipe, 1000, Machine(16 * GB)).recipe.choices == {}
    sized = load_recipe(GSM8K / "grpo.yaml", ["scheduler={type: ray}", "gpus.memory_gb=80"])
    sized = sized.model_copy(update={"kafka": recipe.kafka})
    requests = Launcher(fitting.fit(sized, 1000, Machine(16 * GB)).recipe).requests
    assert requests["trainer"].gpus == 1 > requests["rollout"].gpus + requests["masker"].gpus


def test_check_and_up_refuse_what_cannot_fit_a_schedulers_gpus(real_sizes):
    overrides = [*real_sizes, "scheduler.type=ray", "kafka.host=a", "gpus.memory_gb=16"]
    for command in (trying.check, lambda *given: starting.up(*given, fresh=False)):
        with pytest.raises(InputError, match=r"the trainer needs about .* a GPU has 16\.0 GB"):
            command(GSM8K / "grpo.yaml", overrides)
    assert not Path("runs").exists()


def test_a_tiny_models_roles_have_room_for_their_libraries():
    demands = [Demand("trainer", 7e6), Demand("masker", 1e6), Demand("rollout", 3e8)]
    assert min(divide(demands, 12 * GB)) >= 1 * GB


sizes = st.floats(0.1 * GB, 40 * GB)


@given(st.lists(st.tuples(sizes, st.none() | st.floats(0, 1)), min_size=1, max_size=5), sizes)
def test_shares_cover_the_needs_that_fit_and_never_overbook(needs, spare):
    roles = ["trainer", "masker", "rollout", "gateway", "evaluator"]
    demands = [
        Demand(role, need, None if kept is None or role == "masker" else kept * need)
        for role, (need, kept) in zip(roles, needs, strict=False)
    ]
    memory = peak(demands) + spare
    parts = divide(demands, memory)
    assert all(part >= each.need for part, each in zip(parts, demands, strict=True))
    at_their_caps = [
        Demand(g.role, part, g.waiting) for g, part in zip(demands, parts, strict=True)
    ]
    assert peak(at_their_caps) <= memory + 1
    assert peak(demands) >= len(demands) * DEVICE_CONTEXT + max(need for need, _ in needs) - 1


@pytest.mark.gpu
@pytest.mark.slow
def test_up_runs_on_a_gpu_with_the_choices_that_it_prints(gpu, task):
    kind = kind_for(gpu.type)
    one_card = kind.showing(os.environ.get(kind.visible, "0").split(",")[:1])
    arguments = ["tiny.yaml", "model.device=auto", "train.steps=2", "rollout.max_batch=5"]
    said = rollstream("up", *arguments, cwd=task, env=one_card).stdout
    printed = dict(word.split("=") for word in re.search("to fit the GPUs: (.*)", said)[1].split())
    in_force = role._recipe(task / "runs/tiny", [])
    assert in_force.choices == {key: json.loads(value) for key, value in printed.items()}
    assert {"train.micro_batch_tokens", "gpus.trainer", "gpus.rollout"} < printed.keys()
    assert in_force.rollout.max_batch == 5 and "rollout.max_batch" not in printed
    assert f"trainer ({in_force.gpus.trainer:.0%}), rollout ({in_force.gpus.rollout:.0%})" in said
    assert re.search(r"step +2/2", said)


def test_the_hosts_memory_is_the_least_limit_above_the_process(tmp_path):
    assert container_limit(tmp_path) == float("inf")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("1:net_cls:/\n0::/slurm/job_7/step_0\n")
    (step := tmp_path / "sys/fs/cgroup/slurm/job_7/step_0").mkdir(parents=True)
    for group, limit in zip([step, *step.parents], ["max", "4000", "9000"], strict=False):
        (group / "memory.max").write_text(f"{limit}\n")
    assert container_limit(tmp_path) == 4000
