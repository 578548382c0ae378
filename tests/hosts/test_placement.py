"""GPUs and schedulers' requests. These check what each process is given, and need no GPU."""

import json
import os
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollstream.cli.hosts import gpus
from rollstream.cli.hosts.gpus import describe, limit_memory, seat_processes, visible_gpus
from rollstream.cli.hosts.schedulers import Launcher
from rollstream.cli.run_folder import RunFolder
from rollstream.cli.running import sglang_role
from rollstream.cli.running.launch import place_node, process_counts
from rollstream.log.control import portable
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe_file import load_recipe
from tests.support.records import recipe

EXAMPLES = Path(__file__).parents[2] / "examples"
TASKS = {"data": {"train": "tasks"}, "reward": {"function": "a:b"}}


def seats(settings, count):
    return seat_processes(settings, list(map(str, range(count))), list(process_counts(settings)))


def started(settings, role, index=None):
    calls = []
    children = SimpleNamespace(start=lambda _, command, **kw: calls.append((command, kw)))
    Launcher(settings).start(role, index, children, RunFolder(Path("/run")), "kafka:9092")
    return calls


@pytest.fixture
def sglang_installed(tmp_path, monkeypatch):
    (tmp_path / "lib/python3.11/site-packages/sglang-1.0.1.dist-info").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    for name in ("python", "srun"):
        (tmp_path / "bin" / name).touch(0o755)
    monkeypatch.setenv("ROLLSTREAM_SGLANG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


def test_the_shipped_recipes_fit_their_machines():
    one, eight = (
        load_recipe(EXAMPLES / f"gsm8k/{name}.yaml") for name in ("one-gpu", "eight-gpus")
    )
    assert describe(seats(one, 1)) == ["GPU 0: trainer (55%), sglang (30%), masker (12%)"]
    assert describe(seats(eight, 8)) == [
        *(f"GPU {n}: trainer {n}" for n in range(4)),
        *(f"GPU {4 + n}: sglang {n}" for n in range(3)),
        "GPU 7: masker",
    ]
    with pytest.raises(InputError, match=r"the 2 visible GPU\(s\) have no room for rank 2"):
        seats(eight, 2)


def test_without_settings_processes_spread_out_and_then_share():
    settings = recipe(**TASKS)
    assert describe(seats(settings, 4)) == ["GPU 0: trainer", "GPU 1: rollout", "GPU 2: masker"]
    assert describe(seats(settings, 2)) == ["GPU 0: trainer", "GPU 1: rollout (50%), masker (50%)"]
    assert seats(settings, 0) == {}


shares = st.sampled_from([None, 0, 0.1, 0.25, 0.5, 0.7, 1])


@given(shares, shares | st.just(2), shares, *[st.integers(1, 4)] * 2, st.integers(1, 8))
def test_no_gpu_is_overbooked_or_has_two_ranks(trainer, sglang, masker, ranks, servers, count):
    wishes = {"trainer": trainer, "sglang": sglang, "masker": masker}
    sizes = {"train": {"ranks": ranks}, "sglang": {"servers": servers}}
    try:
        found = seats(recipe(**TASKS, **sizes, rollout={"engine": "sglang"}, gpus=wishes), count)
    except InputError:
        assert ranks + servers * max(1, sglang or 1) + 1 > count
        return
    booked = Counter()
    for (role, _), seat in found.items():
        booked.update(dict.fromkeys(seat.gpus, seat.share))
        assert wishes[role] in (None, seat.share * len(seat.gpus))
    assert max(booked.values(), default=0) < 1.005
    of_ranks = [gpu for (role, _), seat in found.items() if role == "trainer" for gpu in seat.gpus]
    assert len(of_ranks) == len(set(of_ranks))


def test_each_process_sees_its_own_gpus_among_the_visible_ones(monkeypatch, sglang_installed):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3,GPU-ab,-1")
    monkeypatch.setattr(gpus, "ask_torch", lambda _: 3)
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


def test_a_gpu_that_torch_cannot_use_is_not_placed(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    assert Launcher(recipe(train={"ranks": 2})).placement() == []
    assert gpus.ask_torch("torch.cuda.is_available() * torch.cuda.device_count()") == 0


def test_a_stated_share_caps_torchs_allocator(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    limit_memory("masker", recipe(gpus={"masker": 0.25}))
    capped = "expandable_segments:True,per_process_memory_fraction:0.25"
    assert os.environ == {"PYTORCH_CUDA_ALLOC_CONF": capped}


@pytest.mark.gpu
def test_a_process_cannot_allocate_past_its_share():
    import subprocess

    code = """
from rollstream.cli.hosts.gpus import limit_memory
from tests.support.records import recipe
limit_memory("masker", recipe(gpus={"masker": 0.05}))
import torch
torch.empty(torch.cuda.mem_get_info()[1] // 10, dtype=torch.uint8, device="cuda")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "OutOfMemoryError" in result.stderr


@pytest.mark.parametrize(
    ("share", "args", "end"),
    [
        (0.4, "", "--mem-fraction-static 0.68 --incremental-streaming-output"),
        (
            2,
            "--chunked-prefill-size 8",
            "--tp-size 2 --incremental-streaming-output --chunked-prefill-size 8",
        ),
        (2, "--dp-size=2", "warning --incremental-streaming-output --dp-size=2"),
    ],
)
def test_a_server_is_told_its_gpus(monkeypatch, sglang_installed, tmp_path, share, args, end):
    monkeypatch.setattr(sglang_role, "pick_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(sglang_role, "free_share", lambda: 0.5)
    settings = recipe(gpus={"sglang": share}, sglang={"args": args})
    command, _ = sglang_role.server_command(settings, tmp_path, "10.0.0.1", 1, tmp_path)
    assert " ".join(command).endswith(end)
    assert "bfloat16" in command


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
        (["rollout.engine=vllm"], "must be local, sglang, or file.py:function"),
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
