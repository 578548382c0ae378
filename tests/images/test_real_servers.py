"""A vision model on real SGLang and real vLLM, beside the trainer's own scoring."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from rollstream.engines import InputError, Sampling
from rollstream.engines.remote import api_of
from rollstream.engines.servers.client import open_session
from rollstream.engines.servers.engine import ServerEngine
from rollstream.engines.servers.image_check import examine_images
from rollstream.engines.servers.labels import new_adapter_label
from rollstream.engines.servers.scoring import branches_of, score
from rollstream.engines.servers.staging import Staging
from rollstream.model.adapters import load_policy, whole_model
from rollstream.model.loading import named_weights
from rollstream.model.scorer import Scorer
from rollstream.schemas.records import Promotion
from rollstream.schemas.rollouts import sampled_logprobs
from rollstream.store.tensors import write_tensors
from rollstream.text.model_files import read_facts
from tests.support import real_sglang, real_vllm
from tests.support.models import CPU, given, trajectory
from tests.support.records import recipe
from tests.support.sglang import RUN, tokens_of, until
from tests.support.tiny import END
from tests.support.vision import asking, noise, write_vision_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

OPTIONS = {"size": {"shortest_edge": 64, "longest_edge": 512}, "image_mean": 0.25}
IMAGES = {"images": True, "image_options": OPTIONS}
LORA = {"rank": 2, "target_modules": ["q_proj", "up_proj"]}
TURNED = Image.Exif()
TURNED[0x0112] = 6
FIRST, OTHER = noise(0), noise(1)
PHOTO = noise(2, (70, 21), format="JPEG", exif=TURNED)
CLEAR = noise(3, (9, 9), "RGBA")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Those of an even and of an odd version. The end is never among their likeliest tokens."""
    folders = [write_vision_model(tmp_path_factory.mktemp("m"), wide=True, seed=n) for n in (0, 1)]
    for path in (each / "model.safetensors" for each in folders):
        tensors = {name: each.clone() for name, each in load_file(path).items()}
        tensors["lm_head.weight"][END] = 0
        save_file(tensors, path, {"format": "pt"})
    return folders


@pytest.fixture(scope="module", params=["sglang", "vllm"])
def server(request, folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "sglang":
        with real_sglang.real_server(folders[0], folder, IMAGES) as url:
            yield request.param, url
        return
    flags = {"args": "--enable-lora --max-lora-rank 8 --max-loras 2"}
    with (
        real_vllm.without_network(),
        real_vllm.real_server(folders[0], folder, IMAGES, vllm=flags, lora=LORA) as url,
    ):
        yield request.param, url


@pytest.fixture
def settings_with(server, folders, tmp_path):
    def settings_with(options=OPTIONS, **sections):
        model = {"path": str(folders[0]), "images": True, "image_options": options}
        run = {"name": RUN, "dir": str(tmp_path / "run")}
        return recipe(run=run, model=model, rollout={"engine": server[0]}, **sections)

    return settings_with


@pytest.fixture
async def api(server, settings_with, folders, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", real_vllm.API_KEY)
    async with open_session() as session:
        api = api_of(settings_with())(session, server[1], real_vllm.ADMIN_KEY)
        await api.update(folders[0], f"{RUN}/0", 60)
        yield api


@pytest.fixture
async def engine_with(api, folders):
    engines = []

    async def engine_with(settings):
        engines.append(engine := ServerEngine(type(api), settings, read_facts(folders[0])))
        engine.router.hear((await api.examine(folders[0])).announce(api.url, 0, api.kind.engine))
        await until(lambda: engine.router.versions)
        return engine

    yield engine_with
    for engine in engines:
        await engine.close()


@pytest.fixture
async def engine(engine_with, settings_with):
    return await engine_with(settings_with())


@pytest.fixture
def models(settings_with, folders):
    return [load_policy(settings_with(), each, CPU, torch.float32) for each in folders]


async def rollout_of(engine, files, sampling, watch=None, text="what"):
    prompt = asking(engine.images.vision, *files, text=text)
    reply = await engine.generate(prompt.tokens, replace(sampling, images=files), watch)
    assert not {*tokens_of(reply)} & engine.images.banned
    return trajectory(prompt, *reply.segments)


def gap(model, rollout, version=0):
    """The furthest that a log-prob of that version is from the trainer's."""
    own = [s.version == version for s in rollout.segments if s.sampled for _ in s.tokens]
    return np.abs(Scorer(model).score([rollout], 2048) - sampled_logprobs([rollout]))[own].max()


def published(tensors, folder, version):
    return Promotion(version=version, uri=str(folder), checksum=write_tensors(folder, tensors))


async def test_it_samples_from_the_trainers_tokens_and_pixels(engine, models):
    cases = [(FIRST,), (OTHER,), (PHOTO, CLEAR, FIRST), ()]
    rollouts = await asyncio.gather(
        *(
            rollout_of(engine, files, Sampling(24, temperature, seed=n), watch)
            for n, files in enumerate(cases)
            for temperature, watch in ((1.0, None), (1.7, lambda _: False))
        )
    )
    gaps = [gap(models[0], each) for each in rollouts]
    print(f"the largest gap to the trainer: {max(gaps):.2g}")
    assert max(gaps) < 1e-4
    prompt, *reply = max(rollouts[:2], key=lambda each: each.sampled_count).segments
    other = asking(engine.images.vision, OTHER)
    assert other.tokens.tolist() == prompt.tokens.tolist()
    assert gap(models[0], trajectory(other, *reply)) > 0.01


async def test_the_masker_scores_each_branch_with_its_own_images(engine, api, models):
    prompt, reply = (await rollout_of(engine, (FIRST,), Sampling(6))).segments
    vision = engine.images.vision
    fork = asking(vision, OTHER).model_copy(update={"parent": 1})
    batch = [trajectory(prompt, reply, asking(vision, PHOTO), reply, fork, reply, given([7]))]
    logprobs, labels = await score(api, branches_of(batch, engine.images), 500)
    assert labels == {f"{RUN}/0"}
    np.testing.assert_allclose(logprobs, Scorer(models[0]).score(batch, 2048), atol=1e-4)


async def test_a_reply_goes_on_under_each_version_with_that_versions_tower(
    engine, api, settings_with, folders, models, tmp_path
):
    staging = Staging(folders[0], tmp_path / "staged", settings_with())
    staged = [
        staging.prepare(published(named_weights(models[n % 2]), tmp_path / f"v{n}", n))
        for n in (1, 2)
    ]
    seen, enough = [], False

    def watch(token):
        seen.append(token)
        return enough

    async def some_more():
        before = len(seen)
        await until(lambda: len(seen) > before + 3 or running.done())

    sampling = Sampling(450, 0.8, top_k=3)
    running = asyncio.create_task(rollout_of(engine, (FIRST, PHOTO), sampling, watch))
    for version, folder in enumerate(staged, 1):
        await some_more()
        await api.update(folder, f"{RUN}/{version}", 60)
    await some_more()
    enough = True
    rollout = await running
    assert [each.version for each in rollout.segments[1:]] == [0, 1, 2]
    assert max(gap(models[n % 2], rollout, n) for n in range(3)) < 1e-4
    # Nothing is kept of the image from the versions before.
    await api.update(staged[0], f"{RUN}/3", 60)
    assert gap(models[1], await rollout_of(engine, (FIRST, PHOTO), Sampling(12)), 3) < 1e-4


async def test_a_server_that_sees_images_otherwise_is_refused(
    api, engine_with, settings_with, folders
):
    await examine_images(api, settings_with(), folders[0])
    smaller = settings_with(OPTIONS | {"size": {"shortest_edge": 64, "longest_edge": 256}})
    for settings, key in (
        (smaller, "size"),
        (settings_with({"size": OPTIONS["size"]}), "image_mean"),
    ):
        with pytest.raises(InputError, match=f"other pixels than the trainer: its {key} is"):
            await examine_images(api, settings, folders[0])
    engine, seen = await engine_with(smaller), []
    for watch in (None, seen.append):
        with pytest.raises(InputError, match="makes other tokens"):
            await rollout_of(engine, (FIRST,), Sampling(4), watch)
    assert not seen


async def test_an_adapter_of_the_language_model_is_applied(
    engine, api, settings_with, folders, tmp_path
):
    settings = settings_with(lora=LORA)
    staging = Staging(folders[0], tmp_path / "staged", settings)
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape) / 8 for name, shape in staging.adapter.shapes.items()}
    version = published(tensors, tmp_path / "v1", 1)
    if await api.takes_adapters(staging.adapter):
        await api.load_adapter(staging.prepare_adapter(version), new_adapter_label(RUN, 1), 60)
    else:
        await api.update(staging.prepare(version), f"{RUN}/1", 60)
    await until(lambda: engine.router.versions == [1])
    rollout = await rollout_of(engine, (FIRST,), Sampling(12))
    assert gap(whole_model(settings, folders[0], tensors), rollout, 1) < 1e-4
