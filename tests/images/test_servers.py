"""What a server is sent of a prompt with images, and what is done when it sees something else."""

import base64
import io
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from aiohttp import web
from PIL import Image

from rollstream.consumers.masker.scoring import ServedPolicy
from rollstream.engines import InputError, Sampling
from rollstream.engines.servers import images as images_module
from rollstream.engines.servers.api import ServerRequest
from rollstream.engines.servers.client import ServerRefused, open_session
from rollstream.engines.servers.engine import DRAWS_BEFORE_A_BAN
from rollstream.engines.servers.image_check import examine_images
from rollstream.engines.servers.images import ServerImages
from rollstream.engines.servers.scoring import branches_of
from rollstream.engines.sglang import images as sglang_images
from rollstream.engines.sglang.api import SGLangApi
from rollstream.engines.sglang.frozen import FrozenServer
from rollstream.engines.vllm import images as vllm_images
from rollstream.engines.vllm import lora as vllm_lora
from rollstream.engines.vllm.api import VllmApi
from rollstream.images.files import picture
from rollstream.schemas.errors import BadRecord
from rollstream.schemas.rollouts import Group
from rollstream.text.chat import Chat
from rollstream.text.model_files import read_facts
from tests.support.gateway import ADMIN, assistant, gateway_on, user
from tests.support.models import sampled, trajectory
from tests.support.records import recipe
from tests.support.sglang import Stub, engine_on, stub_logprob, tokens_of
from tests.support.vision import asking, noise, png, url, write_smol_vision_model

RED, BLUE = png("red"), png("blue")
SMALL = {"size": {"shortest_edge": 64, "longest_edge": 256}}


class SeeingStub(Stub):
    """Gives each image its tokens by `vision`, as SGLang does."""

    def __init__(self, vision, model, **options):
        super().__init__(model=model, **options)
        self.vision, self.script, self.echoes = vision, [], True
        """`script` has the first token of each of the next replies."""
        flags = SGLangApi.image_flags(settings_for(model), model)
        self.info["mm_process_config"] = json.loads(flags[flags.index("--mm-process-config") + 1])

    async def _with_adapter(self, request, body):
        files, tokens = iter(map(decoded, body.get("image_data", ()))), []
        for token in body["input_ids"]:
            is_image = token == self.vision.reserved[0]
            own = self.vision.tokens_of(self.vision.admit(next(files))) if is_image else [token]
            tokens += map(int, own)
        start = [self.script.pop(0) - 1] if self.script else []
        answer = await super()._with_adapter(request, body | {"input_ids": tokens + start})
        if self.echoes and body.get("return_prompt_token_ids"):
            return web.json_response(json.loads(answer.body) | {"prompt_token_ids": tokens})
        return answer


def decoded(sent):
    return base64.b64decode(sent.removeprefix("data:image/png;base64,"), validate=True)


def settings_for(model, options=None, **sections):
    own = {"path": str(model), "images": True, "image_options": options or {}}
    return recipe(model=own, **sections)


def images_for(model, folder, options=None):
    return ServerImages(settings_for(model, options, run={"name": "r", "dir": str(folder)}), model)


@pytest.fixture
def images(vision_model, tmp_path):
    return images_for(vision_model, tmp_path)


@pytest.fixture
async def servers(vision_model, images):
    """An engine, and its two servers."""
    stubs = [SeeingStub(images.vision, vision_model) for _ in range(2)]
    model = {"path": str(vision_model), "images": True}
    async with engine_on(*stubs, facts=read_facts(vision_model), model=model) as engine:
        yield engine, stubs


def requests_to(stubs):
    return [each for stub in stubs for each in stub.requests]


@pytest.mark.parametrize("family", ["qwen2_vl", "smolvlm"])
def test_a_prompt_collapses_to_the_templates_own_tokens(family, vision_model, tmp_path):
    model = vision_model if family == "qwen2_vl" else write_smol_vision_model(tmp_path / "model")
    images, rng = images_for(model, tmp_path), random.Random(0)
    processor = images.vision.processor
    for count in (1, 2, 4):
        files = [noise(n, (rng.randint(8, 50), rng.randint(8, 50))) for n in range(count)]
        tokens = asking(images.vision, *files).tokens
        parts = [{"type": "image"}] * count + [{"type": "text", "text": "what"}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": parts}], add_generation_prompt=True
        )
        shown = images.in_prompt(tokens, files)
        assert shown.collapse(np.append(tokens, 7)) == [*processor.tokenizer.encode(text), 7]
        with pytest.raises(InputError, match="such tokens are there"):
            images.in_prompt(tokens, files[1:])


def test_a_server_is_sent_the_trainers_picture_up_to_a_limit(images, monkeypatch):
    (turned := Image.Exif())[0x0112] = 6
    files = [noise(0, format="JPEG", exif=turned), noise(1, mode="RGBA"), noise(2, mode="L")]
    tokens = asking(images.vision, *files).tokens
    for each, file in zip(urls := images.in_prompt(tokens, files).urls, files, strict=True):
        sent, own = Image.open(io.BytesIO(decoded(each))), picture(file)
        assert (sent.mode, sent.size, sent.tobytes()) == ("RGB", own.size, own.tobytes())
        assert not sent.getexif()
    monkeypatch.setattr(images_module, "MAX_ENCODED_BYTES", sum(map(len, urls)) - 1)
    with pytest.raises(InputError, match="the most that a server is sent"):
        images.in_prompt(tokens, files)


async def test_a_reply_that_goes_on_takes_its_images_along(servers, images):
    engine, stubs = servers
    for stub in stubs:
        stub.abort_after = 2
    prompt = asking(images.vision, RED, BLUE).tokens
    assert tokens_of(await engine.generate(prompt, Sampling(5, images=(RED, BLUE)))) == [
        4,
        5,
        6,
        7,
        8,
    ]
    first, *later = sorted(requests_to(stubs), key=lambda each: len(each["input_ids"]))
    assert [each["input_ids"] for each in later] == [
        first["input_ids"] + [4, 5],
        first["input_ids"] + [4, 5, 6, 7],
    ]
    assert all(each["image_data"] == first["image_data"] for each in later)


@pytest.mark.parametrize("streamed", [False, True])
async def test_no_token_is_taken_from_a_server_with_another_prompt(
    servers, images, vision_model, tmp_path, streamed
):
    engine, stubs = servers
    prompt, seen = asking(images.vision, file := noise(0)).tokens, []
    faults = {
        "makes other tokens": (images_for(vision_model, tmp_path, SMALL).vision, True),
        "does not say which tokens": (images.vision, False),
    }
    for words, fault in faults.items():
        for stub in stubs:
            stub.vision, stub.echoes = fault
        with pytest.raises(InputError, match=words):
            await engine.generate(
                prompt, Sampling(3, images=(file,)), seen.append if streamed else None
            )
    assert not seen


async def test_an_image_token_is_drawn_again_and_at_last_banned(servers, images):
    engine, stubs = servers
    opening = images.vision.processor.tokenizer.convert_tokens_to_ids("<|vision_start|>")
    prompt, reserved = asking(images.vision).tokens, [opening, *images.vision.reserved]
    stubs[0].script = stubs[1].script = script = [reserved[0] - 1, 9]
    reply = await engine.generate(prompt, Sampling(3), (seen := []).append)
    assert tokens_of(reply) == seen == [reserved[0] - 1, 9, 10]
    assert np.isfinite(reply.segments[0].logprobs).all()
    asked = [each["sampling_params"] for each in requests_to(stubs)]
    assert all({*reserved} < {*p["stop_token_ids"]} and "logit_bias" not in p for p in asked)

    script += [reserved[1]] * DRAWS_BEFORE_A_BAN
    (segment,) = (await engine.generate(prompt, Sampling(3))).segments
    assert np.isnan(segment.logprobs).tolist() == [True, False, False]
    (ban,) = [p for each in requests_to(stubs) if "logit_bias" in (p := each["sampling_params"])]
    assert ban["logit_bias"].keys() == {*map(str, reserved)}


async def test_the_masker_and_a_frozen_server_score_with_the_images(servers, images, vision_model):
    engine, stubs = servers
    prompt = asking(images.vision, RED)
    rollouts = [trajectory(prompt, sampled([9])).model_copy(update={"reward": 1.0})]
    policy = ServedPolicy(images.recipe, engine.router, None, images)
    group = Group(group="g", trajectories=rollouts, advantages=[1.0])
    scored, version = await policy.score_group(group, SimpleNamespace(newest=0))
    path = [*prompt.tokens.tolist(), 9]
    assert (scored.tolist(), version) == ([pytest.approx(stub_logprob(path, "0"))], 0)

    stubs[0].label = "frozen"
    frozen = FrozenServer("reference.url", stubs[0].url, vision_model, 5, images)
    assert await frozen.score(rollouts) == pytest.approx([stub_logprob(path, "frozen")])
    lost = prompt.model_copy(
        update={"images": [prompt.images[0].model_copy(update={"digest": "0" * 64})]}
    )
    with pytest.raises(BadRecord, match="is missing"):
        branches_of([trajectory(lost, sampled([9]))], images)


async def test_the_gateway_sends_every_turns_images(
    servers, images, vision_model, make_recipe, log
):
    engine, stubs = servers
    model, own = {"path": str(vision_model), "images": True}, {"port": 0, "admin_key": ADMIN}
    settings = make_recipe(model=model, gateway=own, rollout={"max_new_tokens": 2})
    chat = Chat(vision_model, settings.model, vision=images.vision)
    red, blue = (
        user([{"type": "image_url", "image_url": {"url": url(c)}}]) for c in ("red", "blue")
    )
    for stub in stubs:
        stub.script = [9] * 4
    async with gateway_on(settings, log, engine=engine, context=512, chat=chat) as gateway:
        gateway.key = await gateway.new_key("agent")
        said = (await gateway.say(red))["choices"][0]["message"]["content"]
        await gateway.say(red, assistant(said), blue)
        assert [turn.segments[-1].sampled for turn in await gateway.turns()] == [True, True]
    sent = max((each["image_data"] for each in requests_to(stubs)), key=len)
    assert [picture(decoded(each)).getpixel((0, 0)) for each in sent] == [(255, 0, 0), (0, 0, 255)]


async def test_a_server_is_examined_before_it_is_used(servers, vision_model, tmp_path):
    stub, settings = servers[1][0], settings_for(vision_model)
    sound = dict(stub.info)
    faults = {
        "size": {"mm_process_config": None},  # it has a size of its own for Qwen2-VL
        "resample": {
            "mm_process_config": {"image": sound["mm_process_config"]["image"] | {"resample": 0}}
        },
        "backend": {"image_processor_backend": "pil"},
    }
    async with open_session() as session:
        await examine_images(api := SGLangApi(session, stub.url), settings, vision_model)
        for key, fault in faults.items():
            stub.info = sound | fault
            with pytest.raises(
                InputError, match=f"other pixels.*its {key} is.*--mm-process-config"
            ):
                await examine_images(api, settings, vision_model)
        stub.info, stub.vision = sound, images_for(vision_model, tmp_path, SMALL).vision
        with pytest.raises(InputError, match=r"makes other tokens.*--enable-token-space"):
            await examine_images(api, settings, vision_model)


def test_vllm_must_echo_the_prompt_before_its_first_token_counts(images):
    prompt, api = asking(images.vision, RED).tokens, VllmApi(None, "http://127.0.0.1:1")
    shown = images.in_prompt(prompt, [RED])
    body = api.body_of(
        ServerRequest(prompt, Sampling(1), 1, frozenset(), True, True, None, shown, [5])
    )
    assert body["content_parts"] == [{"type": "image_url", "url": shown.urls[0]}]
    assert body["return_token_ids"] and body["sampling_params"]["logit_bias"] == {"5": -100}
    choice = dict.fromkeys(["weight_versions", "routed_experts", "finish_reason"])
    choice |= {"token_ids": [9], "logprobs": {"content": [{"token_id": 9, "logprob": -1}]}}
    event = {"request_id": "r", "choices": [choice]}

    def take(*events):
        (reply := api.reply(api, "run", 0)).unconfirmed = prompt
        for each in events:
            reply.take(each)

    take(event | {"prompt_token_ids": prompt.tolist()}, event)
    for echo in (None, prompt.tolist()[::-1], prompt.tolist()[:-1]):
        with pytest.raises(ServerRefused):
            take(event | {"prompt_token_ids": echo})


def test_servers_get_the_runs_options_and_fetch_nothing(vision_model):
    settings = settings_for(vision_model, options := SMALL | {"image_mean": 0.25})
    for module, given in ((sglang_images, {"image": options}), (vllm_images, options)):
        flags = module.image_flags(settings, vision_model)
        assert given in [json.loads(each) for each in flags if each.startswith("{")]
        assert "--allowed-media-domains" in flags
    assert "--no-mm-device-do-normalize" in flags
    info = {"model": "m", "image_settings": options, "normalizes_itself": True}
    assert vllm_images.image_settings(info) == ("m", SMALL)


@pytest.mark.integration
def test_an_adapter_in_the_vision_tower_is_refused_with_the_layers_that_fit(vision_model):
    def flags(**lora):
        settings = settings_for(vision_model, lora={"rank": 2} | lora)
        return vllm_lora.server_flags(settings, vision_model, torch.bfloat16, on_cpu=False)

    with pytest.raises(InputError, match=r"reads images, so set lora.target_modules=q_proj,k_"):
        flags()
    assert "--enable-lora" in flags(target_modules=["q_proj"])
