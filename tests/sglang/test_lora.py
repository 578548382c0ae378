"""LoRA adapters on a stand-in server: its flags, its follower, and those who sample and score."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import torch

from rollstream.consumers.masker.scoring import ServedPolicy
from rollstream.engines import InputError, Sampling
from rollstream.engines.servers import engine as engine_module
from rollstream.engines.servers import router, weight_sync
from rollstream.engines.servers.client import open_session
from rollstream.engines.servers.labels import new_adapter_label, version_in
from rollstream.engines.servers.staging import Staging
from rollstream.engines.sglang.api import SGLangApi
from rollstream.engines.sglang.lora import server_flags, takes_adapters
from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.model.adapter_files import AdapterLayout
from rollstream.planning.checks.preflight import read_inputs
from rollstream.runtime import sglang_role
from rollstream.schemas.records import Promotion, Rollback
from rollstream.store.tensors import write_tensors
from tests.support.architectures import write_model
from tests.support.kafka import running
from tests.support.records import recipe
from tests.support.sglang import (
    ABLE,
    RUN,
    Stub,
    branched_group,
    engine_on,
    ids,
    sampled_paths,
    spans_of,
    stub_logprob,
    tokens_of,
    until,
)
from tests.support.sglang_weights import UPDATE, noticed, publish

LORA = {"rank": 2, "target_modules": ["q_proj", "up_proj"]}
SWAP = ["/load_lora_adapter", "/update_weight_version"]
QUERY = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"
WITH_LORA = {"enable_lora": True, "max_lora_rank": 2, "dp_size": 1, "dtype": "bfloat16"}


def stored(folder, model, number, without=()):
    """Each of its numbers is `number` millionths, which no merge in bfloat16 would keep."""
    shapes = AdapterLayout(recipe(lora=LORA), model).shapes
    tensors = {
        name: torch.full(shape, number * 1e-6, dtype=torch.bfloat16)
        for name, shape in shapes.items()
        if not name.endswith(without or "none")
    }
    checksum = write_tensors(folder / f"v{number}", tensors)
    return {"version": number, "uri": str(folder / f"v{number}"), "checksum": checksum}


def served(server):
    """The version whose numbers the server's current adapter has."""
    adapter = server.adapters.get(server.label)
    return adapter and round(float(adapter[QUERY].float().mean()) * 1e6)


@pytest.fixture
async def server(tiny_model):
    stub = await Stub("default", tiny_model).start()
    stub.info |= WITH_LORA
    yield stub
    await stub.stop()


@pytest.fixture
def following(log, make_recipe, server, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_sync, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(weight_sync, "HEARTBEAT_SECONDS", 0.1)

    @asynccontextmanager
    async def follow(begins=True, **sections):
        settings = make_recipe(lora=LORA, **sections)
        if begins:
            await begin_run(log, settings)
        async with open_session() as session:
            api, staging = (
                SGLangApi(session, server.url),
                Staging(tiny_model, tmp_path / "s", settings),
            )
            async with running(
                weight_sync.WeightSync(settings, log, api, tiny_model, staging).run()
            ):
                yield

    return follow


async def test_a_server_gets_the_base_once_and_then_each_good_adapter(
    log, server, following, tiny_model, tmp_path
):
    def loaded():
        return [version_in(name, log.name) for name in server.adapters]

    server.adapters = {"a user's own": {}, new_adapter_label("earlier", 9): {}}
    async with following():
        await until(lambda: served(server) == 0 and len(server.adapters) == 2)
        assert [path for path, _ in server.calls[:5]] == UPDATE + SWAP
        assert version_in(server.calls[1][1]["weight_version"], log.name) is None
        del server.adapters["a user's own"], server.calls[:]
        for version in (1, 2, 3):
            await publish(log, stored(tmp_path, tiny_model, version))
            await until(lambda version=version: served(server) == version)
        await until(lambda: loaded() == [1, 2, 3])
        assert [path for path, _ in server.calls] == [*3 * SWAP, "/unload_lora_adapter"]
        assert server.calls[1][1]["abort_all_requests"] is False
        # SGLang joins these layers, and fails on an adapter for only some of them.
        adapter = server.adapters[server.label]
        zeros = {name.split(".")[-3] for name, each in adapter.items() if not each.any()}
        assert zeros == {"k_proj", "v_proj", "gate_proj"}

        await publish(log, stored(tmp_path, tiny_model, 4, "1.mlp.up_proj.lora_B.default.weight"))
        await noticed(log, "lack or misshape model.layers.1.mlp.up_proj.lora_B")
        assert served(server) == 3
        await publish(log, stored(tmp_path, tiny_model, 5))
        await until(lambda: served(server) == 5)

        await server.stop()
        await noticed(log, "does not answer")
        server.label, server.adapters, server.calls = "default", {}, []
        await server.start()
        await noticed(log, "is back, on version 5")
        assert ([path for path, _ in server.calls], served(server)) == (UPDATE + SWAP, 5)

    first = server.label
    async with following(begins=False):
        await until(lambda: server.label != first)
        assert server.calls[6][1]["weight_version"] == first
        assert (loaded(), served(server)) == ([5, 5], 5)


async def test_a_rollback_serves_the_earlier_adapter(log, server, following, tiny_model, tmp_path):
    one, two = (stored(tmp_path, tiny_model, number) for number in (1, 2))
    async with following(gateway={"serve": "promoted"}):
        for order in (Promotion(**one), Promotion(**two), Rollback(**one)):
            await log.write(Topic.CONTROL, order)
            await until(lambda order=order: served(server) == order.version)
            assert version_in(server.label, log.name) == order.version


async def test_a_server_without_lora_is_merged_into_only_in_float32(
    log, server, following, tiny_model, tmp_path
):
    server.info["enable_lora"] = None
    with pytest.RaisesGroup(pytest.RaisesExc(InputError, match="start it with --enable-lora")):
        async with following():
            await asyncio.sleep(30)
    assert not server.calls
    server.info["dtype"] = "float32"
    await publish(log, stored(tmp_path, tiny_model, 1))
    async with following(begins=False):
        await until(lambda: server.label == f"{log.name}/1")
    assert server.loaded == [["model.safetensors"]]


@pytest.mark.parametrize(
    ("info", "words"),
    [
        ({"max_lora_rank": 1}, "--max-lora-rank 2"),
        ({"dp_size": 2}, "--dp-size above 1"),
        ({"tokenizer_worker_num": 2}, "--tokenizer-worker-num above 1"),
        ({"enable_lora": None, "dtype": "auto"}, "--lora-target-modules q_proj up_proj"),
        ({"enable_lora": None, "dtype": "float32", "quantization": "fp8"}, "--enable-lora"),
    ],
)
def test_a_server_that_cannot_take_the_adapter_is_told_why(tiny_model, info, words):
    layout = AdapterLayout(recipe(lora=LORA), tiny_model)
    assert takes_adapters("it", WITH_LORA, layout)
    with pytest.raises(InputError, match=words):
        takes_adapters("it", WITH_LORA | info, layout)


def test_a_server_of_our_own_gets_flags_in_16_bits_or_is_refused(tiny_model, tmp_path):
    def flags(dtype=torch.float16, model=tiny_model, on_cpu=False, lora=LORA, args=""):
        settings = recipe(lora=lora, sglang={"args": args})
        return " ".join(server_flags(settings, model, dtype, on_cpu=on_cpu))

    assert flags().startswith(
        "--enable-lora --lora-target-modules q_proj up_proj --max-lora-rank 2"
    )
    assert flags(torch.float32, args="--dtype=bfloat16") == flags()
    assert flags(lora=None) == flags(torch.float32) == flags(args="--dtype float32 --dp 2") == ""
    with pytest.raises(InputError, match="only on a GPU"):
        flags(on_cpu=True)
    with pytest.raises(InputError, match=r"--dp-size above 1.*sglang\.servers"):
        flags(args="--dp-size=2")
    shared = write_model(tmp_path, "qwen2_moe")
    with pytest.raises(InputError, match=r"shared_expert.*modules=q_proj,k_proj,v_proj,o_proj;"):
        flags(model=shared, lora={})


def test_the_role_starts_its_server_with_those_flags(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(sglang_role, "server_python", lambda _: tmp_path / "bin/python")
    monkeypatch.setattr(sglang_role, "pick_device", lambda _: torch.device("cuda", 0))
    model, args = {"path": str(tiny_model)}, "--max-lora-rank 64"
    settings = recipe(model=model, lora=LORA, rollout={"engine": "sglang"}, sglang={"args": args})
    command, _ = sglang_role.server_command(settings, tiny_model, "127.0.0.1", 1, tmp_path)
    assert "--enable-lora --lora-target-modules q_proj up_proj" in " ".join(command)
    assert " ".join(command).endswith(args)


def test_layers_that_sglang_cannot_adapt_are_refused_before_a_run_starts(tmp_path):
    def check(device, **sglang):
        model = {"path": str(tmp_path / "model"), "device": device}
        sections = {"rollout": {"engine": "sglang"}, "run": {"name": "r", "dir": tmp_path}}
        read_inputs(recipe(model=model, lora={}, sglang=sglang, **sections), print)

    write_model(tmp_path / "model", "qwen2_moe")
    check("cpu")
    check("cuda", urls=["http://127.0.0.1:1"])
    with pytest.raises(InputError, match="SGLang has no adapter for"):
        check("cuda")


async def move_on(engine, server, version):
    server.label = new_adapter_label(RUN, version)
    server.adapters[server.label] = {}
    engine.router.hear(ABLE.announce(server.url, version, "sglang"))
    await until(lambda: engine.router.versions == [version])


@pytest.mark.parametrize("watch", [None, lambda _: False], ids=["whole", "streamed"])
async def test_tokens_name_the_adapter_that_they_asked_for(watch, monkeypatch):
    monkeypatch.setattr(engine_module, "TOKENS_PER_ADAPTER", 4)
    async with engine_on(server := Stub()) as engine:
        await move_on(engine, server, 1)
        server.hold_after = 2
        reply = asyncio.create_task(engine.generate(ids(5), Sampling(10), watch))
        await until(lambda: server.held)
        await move_on(engine, server, 2)
        server.hold_after = None
        assert (spans_of(await reply), (await reply).finish) == ([(1, 4), (2, 6)], "length")
        assert tokens_of(await reply) == list(range(6, 16))
        assert [version_in(each["lora_path"], RUN) for each in server.requests] == [1, 2, 2]

        await engine.generate(ids(5), Sampling(10, 0.5, presence_penalty=1))
        await engine.generate(ids(5), Sampling(10, 0, grammar="start: /a+/"))
        assert [each["sampling_params"]["max_new_tokens"] for each in server.requests[3:]] == [
            10,
            10,
        ]


@pytest.mark.parametrize("watch", [None, lambda _: False], ids=["whole", "streamed"])
async def test_a_request_for_an_adapter_that_is_gone_is_sent_again(watch, monkeypatch):
    monkeypatch.setattr(router, "PROBE_SECONDS", 0.3)
    async with engine_on(server := Stub()) as engine:
        await move_on(engine, server, 1)
        server.label = new_adapter_label(RUN, 5)
        server.adapters = {server.label: {}}
        assert spans_of(await engine.generate(ids(5), Sampling(3), watch)) == [(5, 3)]
        assert [version_in(each["lora_path"], RUN) for each in server.requests] == [1, 5]


async def test_a_group_is_scored_under_one_adapter_while_the_server_moves_on():
    group = branched_group()
    async with engine_on(server := Stub()) as engine:
        await move_on(engine, server, 1)
        expected = [stub_logprob(path, server.label) for path in sampled_paths(group)]
        server.next_labels = [new_adapter_label(RUN, 2)]
        policy = ServedPolicy(recipe(), engine.router, None)
        logprobs, version = await policy.score_group(group, SimpleNamespace(newest=1))
    assert (version, logprobs.tolist()) == (1, pytest.approx(expected))
