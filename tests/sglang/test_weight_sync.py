"""The follower beside a server, on a real broker."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager

import pytest
import torch
from safetensors import safe_open

from rollstream.engines import InputError
from rollstream.engines.servers import weight_sync
from rollstream.engines.servers.client import open_session
from rollstream.engines.servers.staging import Staging
from rollstream.engines.sglang.api import SGLangApi
from rollstream.engines.sglang.identity import examine
from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.model.loading import load_model, named_weights
from rollstream.schemas.errors import WeightsUnreadable
from rollstream.schemas.records import Promotion, Rollback
from rollstream.store.tensors import write_tensors
from tests.support.kafka import running
from tests.support.sglang import Stub, until
from tests.support.sglang_weights import UPDATE, noticed, publish
from tests.support.tiny import write_tiny_model


def stored(folder, model, number, without=()):
    tensors = named_weights(load_model(model, torch.device("cpu"), torch.float32))
    tensors = {name: each for name, each in tensors.items() if name not in without}
    checksum = write_tensors(folder / f"v{number}", tensors)
    return {"version": number, "uri": str(folder / f"v{number}"), "checksum": checksum}


@pytest.fixture
async def server(tiny_model):
    stub = await Stub("default", tiny_model).start()
    yield stub
    await stub.stop()


@pytest.fixture
def following(log, make_recipe, server, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_sync, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(weight_sync, "HEARTBEAT_SECONDS", 0.1)

    @asynccontextmanager
    async def follow(**sections):
        await begin_run(log, recipe := make_recipe(**sections))
        async with open_session() as session:
            api, staging = SGLangApi(session, server.url), Staging(tiny_model, tmp_path / "staged")
            async with running(weight_sync.WeightSync(recipe, log, api, tiny_model, staging).run()):
                yield

    return follow


async def test_a_server_gets_each_good_version_and_no_bad_one(
    log, server, following, tiny_model, tmp_path
):
    async with following():
        await until(lambda: len(server.calls) == 3)
        assert server.label == f"{log.name}/0"
        await publish(log, stored(tmp_path, tiny_model, 1))
        await until(lambda: len(server.calls) == 6)
        assert [path for path, _ in server.calls] == 2 * UPDATE
        assert server.calls[3][1] == {"mode": "retract"}
        assert server.calls[4][1]["flush_cache"]
        assert server.loaded[1] == ["model.safetensors"]

        await publish(log, stored(tmp_path, tiny_model, 2, without=["model.norm.weight"]))
        await noticed(log, "lack or misshape model.norm.weight")
        await publish(log, stored(tmp_path, tiny_model, 3) | {"checksum": "other"})
        await noticed(log, "v3/model.safetensors do not match")
        await publish(log, {"version": 4, "uri": str(tmp_path / "v4")})
        await noticed(log, f"missing: the SGLang server at {server.url} goes on serving version 1")
        assert len(server.calls) == 6

        await publish(log, stored(tmp_path, tiny_model, 5))
        await until(lambda: server.label == f"{log.name}/5")
        await server.stop()
        await noticed(log, "does not answer")
        server.label = "default"
        await server.start()
        await noticed(log, "is back, on version 5")
        assert server.label == f"{log.name}/5"
        await until(lambda: [each.name for each in (tmp_path / "staged").iterdir()] == ["v000005"])


async def test_a_server_that_refuses_an_update_is_not_left_paused(
    log, server, following, tiny_model, tmp_path
):
    async with following():
        await until(lambda: len(server.calls) == 3)
        server.canned[UPDATE[1]] = (400, "application/json", '{"message": "out of memory"}')
        await publish(log, stored(tmp_path, tiny_model, 1))
        await noticed(log, "out of memory")
        assert [path for path, _ in server.calls[3:6]] == UPDATE
        server.canned.clear()
        await until(lambda: server.label == f"{log.name}/1")


async def test_a_follower_that_is_stopped_does_not_hang_up_on_an_update(tmp_path):
    sent, answer, done = asyncio.Event(), asyncio.Event(), []

    class Slow(SGLangApi):
        async def admin(self, path, *_):
            if path == UPDATE[1]:
                sent.set()
                await answer.wait()
            done.append(path)

    task = asyncio.create_task(Slow(None, "").update(tmp_path, "run/1", 60))
    await sent.wait()
    task.cancel()
    await asyncio.sleep(0.01)
    answer.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert done == UPDATE


async def test_a_guarded_gateways_servers_follow_orders_and_not_the_trainer(
    log, server, following, tiny_model, tmp_path
):
    versions = [stored(tmp_path, tiny_model, number) for number in (1, 2, 3)]
    await publish(log, versions[2])
    async with following(gateway={"serve": "promoted"}):
        for order in (None, Promotion(**versions[1]), Rollback(**versions[0])):
            if order:
                await log.write(Topic.CONTROL, order)
            label = f"{log.name}/{order.version if order else 0}"
            await until(lambda label=label: server.label == label)
    assert len(server.loaded) == 3


async def test_two_runs_cannot_share_a_server(server, following):
    with pytest.RaisesGroup(
        pytest.RaisesExc(weight_sync.ServerStateError, match="has put other/3")
    ):
        async with following():
            await until(lambda: len(server.calls) == 3)
            server.label = "other/3"
            await asyncio.sleep(30)


async def test_another_model_or_tokenizer_is_refused_by_name(server, tiny_model, tmp_path):
    deeper = write_tiny_model(tmp_path / "deeper", num_hidden_layers=3)
    swapped = shutil.copytree(tiny_model, tmp_path / "swapped")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    right = server.info
    async with open_session() as session:
        for info, words in [
            ({"model_path": str(deeper)}, "another model.* num_hidden_layers is 3.* has 2"),
            ({"json_model_override_args": '{"rms_norm_eps": 1}'}, "its rms_norm_eps is 1,"),
            ({"tokenizer_path": str(swapped)}, "another tokenizer"),
            ({"model_path": "/elsewhere"}, "/elsewhere, which is not here"),
            ({"max_req_input_len": None}, "does not describe itself"),
        ]:
            server.info = right | info
            with pytest.raises(InputError, match=words):
                await examine(SGLangApi(session, server.url), tiny_model)
        server.info = right | {"model_path": str(write_tiny_model(tmp_path / "other", seed=1))}
        assert (await examine(SGLangApi(session, server.url), tiny_model)).max_total == 512
    assert not server.calls


def test_fused_experts_are_handed_over_as_a_checkpoint_has_them(tmp_path):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "moe_intermediate_size": 8, "num_experts": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
    config = Qwen3MoeConfig(num_hidden_layers=1, **sizes, **heads)
    Qwen3MoeForCausalLM(config).save_pretrained(model := tmp_path / "model")
    version = Promotion(**stored(tmp_path, model, 1))
    staged = Staging(model, tmp_path / "staged").prepare(version)
    ours, theirs, published = (
        safe_open(folder / "model.safetensors", "pt") for folder in (staged, model, tmp_path / "v1")
    )
    assert ours.keys() == theirs.keys() != published.keys()
    names = ours.keys()
    assert all(torch.equal(ours.get_tensor(name), theirs.get_tensor(name)) for name in names)


def test_an_incomplete_base_model_or_a_half_deleted_version_is_refused(
    tiny_model, tmp_path, monkeypatch
):
    partial = stored(tmp_path, tiny_model, 1, without=["model.norm.weight"])["uri"]
    shutil.copy(tiny_model / "config.json", partial)
    with pytest.raises(InputError, match=r"lack model\.norm\.weight"):
        Staging(tmp_path / "v1", tmp_path / "staged")
    monkeypatch.setattr(shutil, "copytree", lambda _, target, **__: target.mkdir(parents=True))
    with pytest.raises(WeightsUnreadable, match="have lost"):
        Staging(tiny_model, tmp_path / "staged").prepare(
            Promotion(**stored(tmp_path, tiny_model, 2))
        )
