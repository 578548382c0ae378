"""Recipes for vLLM, its install, the command of its server, and the guard inside that."""

from itertools import pairwise

import pytest
import torch

from rollstream.engines import InputError
from rollstream.engines.vllm.extension.rollstream_guard import KeyGuard
from rollstream.roles import process_counts
from rollstream.runtime import server_install, vllm_role
from rollstream.runtime.compose import prepare as compose
from tests.support.placement import TASKS
from tests.support.records import recipe

VLLM = {"engine": "vllm"}


@pytest.fixture
def command(tmp_path, tiny_model, monkeypatch):
    """With the makers' build."""
    (tmp_path / "lib/python3.12/site-packages/vllm-0.36.0.dist-info").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").touch()
    monkeypatch.setenv("ROLLSTREAM_VLLM", str(tmp_path))
    monkeypatch.setattr(vllm_role, "memory_of", lambda _: 80e9)
    monkeypatch.setattr(vllm_role, "pick_dtype", lambda *_: torch.bfloat16)

    def command(device="cuda", **sections):
        monkeypatch.setattr(vllm_role, "pick_device", lambda _: torch.device(device))
        settings = recipe(rollout=VLLM, model={"path": str(tiny_model)}, **sections)
        words, env = vllm_role.server_command(settings, tiny_model, "127.0.0.1", 1, tmp_path)
        return dict(pairwise(words)), env

    return command


def test_a_server_keeps_to_its_share_of_the_gpus(command):
    flags, env = command(gpus={"vllm": 0.25}, lora={"rank": 12})
    assert flags["--gpu-memory-utilization"] == "0.25"
    assert 15e9 < int(flags["--kv-cache-memory-bytes"]) < 20e9
    assert (flags["--max-lora-rank"], env["VLLM_NO_USAGE_STATS"]) == ("16", "1")
    flags, _ = command(gpus={"vllm": 2})
    assert flags["--tensor-parallel-size"] == "2"
    assert not flags.keys() & {"--kv-cache-memory-bytes", "--enable-lora"}


def test_the_makers_build_is_refused_on_a_cpu(command):
    with pytest.raises(InputError, match="no kernels for a CPU"):
        command("cpu")


def test_install_takes_the_makers_package(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(server_install, "_run", lambda *words: calls.append(words))
    server_install.install_server("vllm", tmp_path / "env", lambda _: None)
    assert calls[-1][-1] == "vllm==0.36.0"


def test_a_recipe_starts_the_servers_of_its_own_engine():
    counts = process_counts(recipe(rollout=VLLM, vllm={"servers": 3}, **TASKS))
    assert (counts["vllm"], "sglang" in counts) == (3, False)


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"rollout": VLLM | {"temperature": 3}}, "vLLM samples only from 0.01 to 2"),
        ({"rollout": VLLM, "masker": {"engine": "sglang"}}, "set rollout.engine=sglang"),
        ({"vllm": {"args": "--logprobs_mode=raw_logits"}}, "must not hold --logprobs-mode"),
        ({"vllm": {"args": "--api-key secret"}}, "set VLLM_API_KEY"),
    ],
)
def test_what_vllm_cannot_do_is_refused_in_the_recipe(sections, words):
    with pytest.raises((InputError, ValueError), match=words):
        recipe(**sections)


def test_compose_names_the_overlay_that_it_needs(monkeypatch, tmp_path):
    monkeypatch.setattr(compose, "load_recipe", lambda *_: recipe(rollout=VLLM))
    with pytest.raises(InputError, match=r"-f compose/vllm\.yaml"):
        compose.prepare_current(tmp_path, [], print)


@pytest.mark.parametrize(
    ("admin", "path", "key", "status"),
    [
        ("admin", "/collective_rpc", "admin", 200),
        ("admin", "/collective_rpc", "api", 401),
        ("admin", "/v1/load_lora_adapter", "api", 401),
        ("admin", "/a_route_of_a_later_release", None, 401),
        ("admin", "/inference/v1/generate", "api", 200),
        ("admin", "/weight_info", None, 401),
        ("", "/pause", None, 403),
    ],
)
async def test_the_guard_closes_every_route(monkeypatch, admin, path, key, status):
    monkeypatch.setenv("VLLM_API_KEY", "api")
    monkeypatch.setenv("VLLM_ADMIN_API_KEY", admin)
    sent = []

    async def send(message):
        sent.append(message)

    async def vllm(scope, receive, send):
        assert dict(scope["headers"])[b"authorization"] == b"Bearer api"
        await send({"status": 200})

    headers = [(b"authorization", f"Bearer {key}".encode())] if key else []
    await KeyGuard(vllm)({"type": "http", "path": path, "headers": headers}, None, send)
    assert sent[0]["status"] == status
