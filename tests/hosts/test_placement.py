"""GPUs and schedulers' requests. These check what each process is given, and need no GPU."""

import json
import os
import subprocess
import sys
from collections import Counter
from itertools import combinations_with_replacement, pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollstream.config.loading import load_recipe
from rollstream.log.control import portable
from rollstream.planning import gpus
from rollstream.planning.checks import models
from rollstream.planning.gpu_survey import Gpu, GpuSurvey
from rollstream.planning.gpus import assign_gpus, describe, limit_memory, visible_gpus
from rollstream.planning.placement import place_node
from rollstream.roles import process_counts
from rollstream.runtime import sglang_role
from rollstream.runtime.launcher import Launcher
from rollstream.schemas.errors import InputError
from tests.support.large import CONFIGS
from tests.support.placement import TASKS, started
from tests.support.records import recipe

EXAMPLES = Path(__file__).parents[2] / "examples"


def assignments(settings, count):
    return assign_gpus(settings, list(map(str, range(count))), list(process_counts(settings)))


def test_the_shipped_recipes_fit_their_machines():
    one, eight = (
        load_recipe(EXAMPLES / f"gsm8k/{name}.yaml") for name in ("one-gpu", "eight-gpus")
    )
    assert describe(assignments(one, 1)) == ["GPU 0: trainer (33%), sglang (33%), masker (33%)"]
    assert describe(assignments(eight, 8)) == [
        *(f"GPU {n}: trainer {n}" for n in range(4)),
        *(f"GPU {4 + n}: sglang {n}" for n in range(3)),
        "GPU 7: sglang 3 (50%), masker (50%)",
    ]
    with pytest.raises(InputError, match=r"the 2 visible GPU\(s\) have no room for rank 2"):
        assignments(eight, 2)


def test_without_settings_processes_spread_out_and_then_share():
    settings = recipe(**TASKS)
    for count in (2, 4):
        found = describe(assignments(settings, count))
        assert found == ["GPU 0: trainer", "GPU 1: rollout (50%), masker (50%)"]
    assert assignments(settings, 0) == {}


@pytest.mark.parametrize(
    "sections",
    [{"masker": {"spot_check": False}}, {"loss": {"kl_weight": 0.1}}, {"gpus": {"rollout": 1}}],
    ids=["scores all", "has a reference", "finds no room"],
)
def test_a_masker_gets_a_gpu_only_if_it_has_the_work_or_no_other_place(sections):
    whole = {"gpus": {"trainer": 1} | sections.get("gpus", {})}
    assert "GPU 2: masker" in describe(assignments(recipe(**TASKS, **sections | whole), 4))


def test_the_plans_shares_move_no_process():
    chosen = recipe(**TASKS).with_choices({"gpus.rollout": 0.8, "gpus.masker": 0.1})
    assert describe(assignments(chosen, 4)) == [
        "GPU 0: trainer",
        "GPU 1: rollout (80%), masker (10%)",
    ]


def test_stated_shares_overlap_only_in_turns():
    wishes = {"trainer": 0.8, "rollout": 0.7, "masker": 0.15}
    in_turns = recipe(**TASKS, gpus=wishes | {"take_turns": True})
    assert describe(assignments(in_turns, 1)) == [
        "GPU 0: trainer (80%), rollout (70%), masker (15%)"
    ]
    assert assignments(in_turns, 2)["rollout", 0].gpus == ("1",)
    for refused in (wishes, wishes | {"take_turns": True, "masker": 0.25}):
        with pytest.raises(InputError, match="no room"):
            assignments(recipe(**TASKS, gpus=refused), 1)


shares = st.sampled_from([None, 0, 0.1, 0.25, 0.5, 0.7, 1])


@given(shares, shares | st.just(2), shares, *[st.integers(1, 4)] * 2, st.integers(1, 8))
def test_no_gpu_is_overbooked_or_has_two_ranks(trainer, sglang, masker, ranks, servers, count):
    wishes = {"trainer": trainer, "sglang": sglang, "masker": masker}
    sizes = {"train": {"ranks": ranks}, "sglang": {"servers": servers}}
    try:
        found = assignments(
            recipe(**TASKS, **sizes, rollout={"engine": "sglang"}, gpus=wishes), count
        )
    except InputError:
        assert ranks + servers * max(1, sglang or 1) + 1 > count
        return
    booked = Counter()
    for (role, _), assignment in found.items():
        booked.update(dict.fromkeys(assignment.gpus, assignment.share))
        assert wishes[role] in (None, assignment.share * len(assignment.gpus))
    assert max(booked.values(), default=0) < 1.005
    of_ranks = [
        gpu
        for (role, _), assignment in found.items()
        if role == "trainer"
        for gpu in assignment.gpus
    ]
    assert len(of_ranks) == len(set(of_ranks))


def test_each_process_sees_its_own_gpus_among_the_visible_ones(monkeypatch, sglang_installed):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3,GPU-ab,-1")
    monkeypatch.setattr(gpus, "survey", lambda: GpuSurvey(type="cuda", gpus=[Gpu()] * 3))
    settings = recipe(**TASKS, rollout={"engine": "sglang"}, train={"ranks": 2})
    ranks = [given["env"] for _, given in started(settings, "trainer")]
    assert [(e["CUDA_VISIBLE_DEVICES"], e["LOCAL_RANK"]) for e in ranks] == [
        ("5,3", r) for r in "01"
    ]
    ((command, given),) = started(settings, "sglang", 0)
    assert (given["env"]["CUDA_VISIBLE_DEVICES"], command[-1]) == ("GPU-ab", "gpus.sglang=0.5")
    assert visible_gpus(recipe(model={"path": "m", "device": "cuda:1"})) == []
    with pytest.raises(InputError, match=r"say how many in gpus\.sglang"):
        Launcher(recipe(**TASKS, rollout={"engine": "sglang"}, sglang={"args": "--tp-size 2"}))


@pytest.mark.integration
def test_a_gpu_that_torch_cannot_use_is_not_placed(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    assert Launcher(recipe(train={"ranks": 2})).placement() == []
    assert gpus.survey().gpus == [] and gpus.survey().torch == torch.__version__


def test_a_stated_share_caps_torchs_allocator(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    limit_memory("masker", recipe(gpus={"masker": 0.25}))
    capped = "expandable_segments:True,per_process_memory_fraction:0.25"
    assert os.environ == {"PYTORCH_CUDA_ALLOC_CONF": capped}


@pytest.mark.gpu
def test_a_process_cannot_allocate_past_its_share(gpu):
    code = """
from rollstream.planning.gpus import limit_memory
from tests.support.records import recipe
limit_memory("masker", recipe(gpus={"masker": 0.01}))
import torch
from rollstream.model.device import memory_of, pick_device
device = pick_device("auto")
for part in (200, 50):
    torch.empty(memory_of(device) // part, dtype=torch.uint8, device=device)
    print("holds", part)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "holds 200\n" and "OutOfMemoryError" in result.stderr


@pytest.fixture
def server_flags(monkeypatch, sglang_installed, tmp_path):
    """Of a server for a 7B model on GPUs of 80 GB."""
    CONFIGS["Qwen/Qwen2.5-7B-Instruct"].save_pretrained(tmp_path)
    monkeypatch.setattr(models, "fetch_model", lambda path, weights: Path(path))
    monkeypatch.setattr(sglang_role, "pick_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(sglang_role, "memory_of", lambda _: 80e9)

    def flags(share, args=""):
        model = {"path": str(tmp_path), "dtype": "float16"}
        settings = recipe(model=model, gpus={"sglang": share}, sglang={"args": args})
        return sglang_role.server_command(settings, tmp_path, "10.0.0.1", 1, tmp_path)[0]

    return flags


@pytest.mark.parametrize(
    ("share", "args", "end"),
    [
        (0.4, "--mem-fraction-static=0.5", "warning --incremental-streaming-output"),
        (2, "--chunked-prefill-size 8", "--tp-size 2 --incremental-streaming-output"),
        (2, "--dp-size=2", "warning --incremental-streaming-output"),
    ],
)
def test_a_server_is_told_its_gpus(server_flags, share, args, end):
    command = " ".join(server_flags(share, args))
    assert command.endswith(f"{end} {args}") and "--dtype float16" in command


@pytest.mark.parametrize("share", [0.25, 0.5, 0.9])
def test_a_servers_cache_is_the_same_whenever_the_others_allocate(server_flags, share):
    flags = dict(pairwise(server_flags(share)))
    tokens, fraction = int(flags["--max-total-tokens"]), float(flags["--mem-fraction-static"])
    weights, token, others = 2 * 7.6156e9, 2 * 2 * 28 * 4 * 128, (1 - share) * 80e9
    assert weights + tokens * token == pytest.approx(0.85 * share * 80e9, rel=1e-3)
    for before, after in combinations_with_replacement((0, others / 2, others), 2):
        # As SGLang sizes it, from the free memory before and after it loads the weights.
        profiled = (80e9 - after - weights) - (80e9 - before) * (1 - fraction)
        assert profiled >= tokens * token


def test_a_share_too_small_for_the_weights_is_refused(server_flags):
    with pytest.raises(InputError, match=r"gpus\.sglang leaves the server 8\.0 GB"):
        server_flags(0.1)


def test_without_a_plan_an_engine_is_held_to_an_even_share(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(gpus, "survey", lambda: GpuSurvey(type="cuda", gpus=[Gpu()]))
    settings = recipe(**TASKS, masker={"score": False})
    assert started(settings, "rollout", 0)[0][0][-1] == "gpus.rollout=0.5"
    assert started(settings.with_choices({"gpus.rollout": 0.2}), "rollout", 0)[0][0][-1] == "/run"


def test_slurm_is_asked_for_whole_gpus_and_shown_no_secret(monkeypatch, sglang_installed):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
    cluster = ["scheduler.type=slurm", "kafka.bootstrap=kafka:9092", "scheduler.args=-p 'a b'"]
    settings = load_recipe(EXAMPLES / "gsm8k/eight-gpus.yaml", [*cluster, "train.nodes=2"])
    ((command, given),) = started(settings, "trainer")
    assert {"--ntasks=2", "--gpus-per-task=2", "--cpus-per-task=8", "a b"} <= set(command)
    assert command[-4:] == ["rollstream", "run", "trainer", "-"]
    assert json.loads(given["feed"])["env"]["AWS_SECRET_ACCESS_KEY"] == "hush"
    assert "hush" not in " ".join(command)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert ["--gres=none" in started(settings, r)[0][0] for r in ("grouper", "masker")] == [1, 0]


def test_moving_to_a_cluster_leaves_the_logged_recipe_as_it_is():
    moved = ["scheduler.type=ray", "kafka.host=10.0.0.1", "gpus.masker=0.5", "sglang.servers=9"]
    quickstart = EXAMPLES / "quickstart.yaml"
    assert portable(load_recipe(quickstart, moved)) == portable(load_recipe(quickstart))


def test_a_node_starts_its_own_ranks(monkeypatch):
    settings = recipe(train={"ranks": 4, "nodes": 2})
    monkeypatch.setenv("NODE_RANK", "1")
    ranks = [(each.env["RANK"], each.env["LOCAL_RANK"]) for each in place_node(settings)]
    assert ranks == [("2", "0"), ("3", "1")]
    monkeypatch.setenv("NODE_RANK", "2")
    with pytest.raises(InputError, match="from 0 to 1"):
        place_node(settings)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["scheduler.type=ray"], "cannot reach a broker on loopback"),
        (["scheduler.type=slurm", "kafka.host=a"], "needs srun"),
        (["scheduler.type=ray", "kafka.host=a", "scheduler.env=UNSET_ONE"], "names UNSET_ONE"),
        (["rollout.engine=sglang", "sglang.environment=/none"], "rollstream install sglang"),
        (["rollout.engine=other"], "must be local, sglang, vllm, or file.py:function"),
        (["train.ranks=3", "train.nodes=2"], "must be a multiple of nodes"),
        (["gpus.sglang=1.5"], "a fraction of one GPU, or a whole number"),
        (["sglang.args='--tp-size 2"], "no closing quotation"),
        (["sglang.args=--api-key=hush"], "must not hold --api-key: set SGLANG_API_KEY$"),
        (["kafka.password=hush"], "as ROLLSTREAM_KAFKA_PASSWORD"),
        (["sglang.urls=localhost:30000"], r"http\(s\)://host"),
    ],
)
def test_what_cannot_start_is_refused_by_name(monkeypatch, overrides, words):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=words) as refusal:
        Launcher(load_recipe(EXAMPLES / "quickstart.yaml", overrides))
    assert "hush" not in str(refusal.value)
