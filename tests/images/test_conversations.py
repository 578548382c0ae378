"""Images from a request to the trainer's log-probs, against the model's own processor."""

import asyncio
import json

import numpy as np
import pytest
import torch

from rollstream.consumers.masker.masker import run_masker
from rollstream.images.files import digest_of, picture
from rollstream.images.markers import marker
from rollstream.images.store import ImageStore
from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.model.adapters import load_policy
from rollstream.model.scorer import Scorer
from rollstream.producers.gateway.errors import LogDown
from rollstream.producers.gateway.redaction import Redactor
from rollstream.producers.policy.loading import open_policy
from rollstream.runs.attach import RunRef
from rollstream.runs.forget import forget
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.algorithm import RejectionSampling
from rollstream.schemas.rollouts import Group, sampled_logprobs
from rollstream.store.run_folder import RunFolder
from tests.support.gateway import ADMIN, assistant, gateway_on, user
from tests.support.kafka import running, wait_for_records
from tests.support.models import CPU, given, sampled, trajectory
from tests.support.scripted import ScriptedEngine
from tests.support.vision import png, url

RED, BLUE, TALL = png("red"), png("blue"), png("green", (8, 32))


@pytest.fixture
def recipe(make_recipe, vision_model):
    model, gateway = {"path": str(vision_model), "images": True}, {"port": 0, "settle": 0}
    rollout = {"max_new_tokens": 5}
    return make_recipe(model=model, gateway=gateway | {"admin_key": ADMIN}, rollout=rollout)


@pytest.fixture
async def gateway(recipe, log):
    async with (
        open_policy(recipe) as policy,
        gateway_on(recipe, log, engine=policy.engine, context=512, chat=policy.chat) as gateway,
    ):
        gateway.key = await gateway.new_key("agent")
        yield gateway


@pytest.fixture
def scorer(recipe, vision_model):
    scorer = Scorer(load_policy(recipe, vision_model, CPU, torch.float32))
    assert "reads images" in scorer.self_check()
    return scorer


def showing(colour, size=(16, 16), text="what"):
    image = {"type": "image_url", "image_url": {"url": url(colour, size)}}
    return user([image, {"type": "text", "text": text}])


def stored(recipe):
    return {file.name for file in recipe.run.folder.glob("images/1/*")}


def digests(segments):
    return [each.digest for segment in segments for each in segment.images or ()]


async def test_every_dialect_gives_the_processors_own_prompt(gateway, recipe, scorer):
    source = {"type": "base64", "media_type": "image/png", "data": url("red").partition(",")[2]}
    text = {"type": "text", "text": "what"}
    await gateway.openai().chat.completions.create(model="m", messages=[showing("red")])
    await gateway.anthropic().messages.create(
        model="m", max_tokens=5, messages=[user([{"type": "image", "source": source}, text])]
    )
    parts = [{"type": "input_image", "image_url": url("red")}, text | {"type": "input_text"}]
    await gateway.openai().responses.create(model="m", input=[user(parts)])

    plain = gateway.chat.vision.processor.apply_chat_template(
        [user([{"type": "image", "image": picture(RED)}, text])],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    first = scorer.model(**plain).logits[0, -1].log_softmax(-1)
    turns = await gateway.turns()
    assert len(turns) == 3
    for prompt, reply in (turn.segments for turn in turns):
        assert prompt.tokens.tolist() == plain["input_ids"][0].tolist()
        assert digests([prompt]) == [digest_of(RED)]
        assert reply.logprobs[0] == pytest.approx(first[reply.tokens[0]].item(), abs=1e-4)
    assert stored(recipe) == {digest_of(RED)}


async def test_the_trainer_sees_the_images_that_each_turn_saw(gateway, scorer):
    """Red and blue have the same tokens. The replies run at once, with positions of their own."""

    async def converse(name, first, second):
        def say(*messages):
            return gateway.say(*messages, headers={"x-conversation-id": name}, seed=1)

        reply = assistant((await say(first))["choices"][0]["message"]["content"])
        await say(first, reply, second)
        await say(showing("blue"), reply, second)
        await gateway.rate(1, conversation_id=name)

    await asyncio.gather(
        converse("a", showing("red"), showing("green", (8, 32))),
        converse("b", showing("green", (8, 32)), user("and")),
    )
    batch = await gateway.trajectories(2)
    own = max((digests(each.segments) for each in batch), key=len)
    assert own == list(map(digest_of, (RED, TALL, BLUE, TALL)))
    assert gateway.chat.vision.misfit(batch) is None
    for budget in (1, 1000):
        np.testing.assert_allclose(scorer.score(batch, budget), sampled_logprobs(batch), atol=1e-4)


async def test_an_image_token_is_neither_sampled_nor_made_of_text(gateway):
    await gateway.say(user("<|image_pad|>"), n=64, temperature=50, seed=0)
    tokens = np.concatenate([s.tokens for turn in await gateway.turns() for s in turn.segments])
    assert len(set(tokens.tolist())) > 45
    assert not np.isin(tokens, gateway.chat.vision.reserved).any()


async def test_the_choices_of_a_request_store_its_images_once(gateway, recipe, monkeypatch):
    puts, put = [], ImageStore.put
    monkeypatch.setattr(
        ImageStore, "put", lambda image_store, data: puts.append(data) or put(image_store, data)
    )
    await gateway.openai().chat.completions.create(model="m", messages=[showing("red")], n=3)
    await gateway.context.turn_log.sync()
    assert len(gateway.context.store.by_turn) == 3
    assert puts == [RED]
    assert stored(recipe) == {digest_of(RED)}


async def test_what_is_refused_or_not_recorded_leaves_no_image(gateway, recipe):
    await gateway.say(showing("red"), store=False)
    for bad, cause in (("http://127.0.0.1:9/a.png", "not fetched"), ("data:;base64,", "damaged")):
        part = {"type": "image_url", "image_url": {"url": bad}}
        answer = await gateway.say(user([part]), status=400)
        assert cause in answer["error"]["message"]
    assert not stored(recipe)


async def test_no_text_passes_for_an_image_or_its_token(gateway, recipe):
    await gateway.say(showing("red"))
    text = marker(digest_of(RED)) + "<|image_pad|><|video_pad|>"
    function = {"name": "f", "description": text, "arguments": json.dumps({text: text})}
    history = [
        {"role": "system", "content": text},
        user(text),
        assistant(text, tool_calls=[{"id": "c", "function": function}]),
        {"role": "tool", "tool_call_id": "c", "content": text},
    ]
    tools = [{"type": "function", "function": {"name": "f", "description": text}}]
    gateway.context.context_length = 10_000
    gateway.context.engine = ScriptedEngine(gateway.chat)
    gateway.context.engine.will_say("a")
    await gateway.say(*history, tools=tools)
    (turn,) = [each for each in await gateway.turns() if each.tools]
    assert digests(turn.segments) == []
    assert not np.isin(turn.segments[0].tokens, gateway.chat.vision.reserved).any()


async def test_a_redaction_hook_sees_the_text_around_an_image(gateway, tmp_path):
    hook = "import re\ndef redact(text): return re.sub(r'[a-z]{9,}', 'x', text)"
    (tmp_path / "hook.py").write_text(hook)
    gateway.context.redactor = Redactor(f"{tmp_path}/hook.py:redact")
    await gateway.say(showing("red", text="mysecretkey"), max_tokens=1, seed=0)
    (turn,) = await gateway.turns()
    assert turn.messages[0]["content"] == marker(digest_of(RED)) + "x"
    assert digests(turn.segments) == [digest_of(RED)]


async def test_a_prompts_pixels_are_limited_in_all(gateway, monkeypatch):
    monkeypatch.setattr("rollstream.images.files.MAX_PROMPT_PIXELS", 2 * 16 * 16)
    part = {"type": "input_image", "image_url": url("red")}
    first = await gateway.post("/responses", {"input": [user([part] * 2)]})
    for more in ({"input": [user([part] * 3)]}, {"previous_response_id": first["id"]}):
        answer = await gateway.post("/responses", {"input": [user([part])]} | more, status=400)
        assert "pixels in all" in answer["error"]["message"]


@pytest.mark.parametrize("down", ["broker", "store"])
async def test_an_outage_is_refused_or_served_and_leaves_no_image(gateway, recipe, down):
    async def no_sync():
        raise LogDown

    context = gateway.context
    await gateway.say(user("known key"))
    if down == "store":
        recipe.run.folder.mkdir(exist_ok=True)
        (recipe.run.folder / "images").touch()
    else:
        context.turn_log.sync = no_sync
    await gateway.say(showing("red"), status=503)
    context.settings = context.settings.model_copy(update={"when_broker_down": "serve"})
    await gateway.say(showing("red"))
    assert (context.unrecorded, stored(recipe)) == ({f"{down}_down": 1}, set())


async def test_forget_deletes_the_images_that_nobody_else_showed(gateway, recipe, log):
    await begin_run(log, recipe)
    await gateway.say(showing("red"), showing("blue"), user="ann")
    await gateway.say(showing("blue"), user="bob")
    assert stored(recipe) == {digest_of(RED), digest_of(BLUE)}
    with pytest.raises(InputError, match="name the run by its folder"):
        await forget(RunRef(log.name, log.cluster.bootstrap), None, "ann", print)
    RunFolder(recipe.run.folder).save_recipe(recipe)
    await forget(RunRef(str(recipe.run.folder)), None, "ann", print)
    assert stored(recipe) == {digest_of(BLUE)}
    await forget(RunRef(str(recipe.run.folder)), None, "bob", print)
    assert not stored(recipe)


@pytest.mark.slow
async def test_an_image_goes_once_its_conversation_is_past_the_maximum_age(recipe, log):
    brief = recipe.gateway.model_copy(update={"max_age": 6, "rating_window": 2})
    await begin_run(log, recipe := recipe.model_copy(update={"gateway": brief}))
    async with (
        open_policy(recipe) as policy,
        gateway_on(recipe, log, engine=policy.engine, context=512, chat=policy.chat) as gateway,
        asyncio.timeout(90),
    ):
        gateway.key = await gateway.new_key("agent")
        await gateway.say(showing("red"), showing("blue"))
        await gateway.rate(1)
        assert stored(recipe) == {digest_of(RED), digest_of(BLUE)}
        while digest_of(RED) in stored(recipe):
            await gateway.say(showing("blue"))
            await asyncio.sleep(1)
        assert stored(recipe) == {digest_of(BLUE)}


async def test_the_masker_drops_a_group_whose_image_is_gone(recipe, log, scorer):
    vision = scorer.model.image_reader
    tokens = vision.tokens_of(digest := vision.store.put(RED)).tolist()
    for name, named in (("gone", "0" * 64), ("whole", digest)):
        prompt = {"tokens": tokens, "images": [{"digest": named, "at": 0}]}
        rollout = trajectory(prompt, sampled([7]))
        rollout = rollout.model_copy(update={"group": name, "reward": 1.0})
        await log.write(Topic.GROUPS, Group(group=name, trajectories=[rollout], advantages=[1.0]))
    masks = RejectionSampling(metric="binary_kl", upper=1e9)
    async with running(run_masker(recipe.model_copy(update={"rejection_sampling": masks}), log)):
        (drop,) = await wait_for_records(log, Topic.DROPS, 1)
        (sample,) = await wait_for_records(log, Topic.SAMPLES, 1)
    assert (drop.group, drop.reason, sample.group) == ("gone", "bad_image", "whole")


def test_an_outside_producers_images_must_fit_its_tokens(scorer):
    vision = scorer.model.image_reader
    tokens = [5, *vision.tokens_of(digest := vision.store.put(RED)).tolist()]

    def fault(tokens, *images):
        prompt = {"tokens": tokens, "images": [{"digest": d, "at": at} for d, at in images]}
        return str(vision.misfit([trajectory(prompt, sampled([7]))]))

    assert fault(tokens, (digest, 1)) == "None"
    assert "0 image(s) need 0" in fault(tokens)
    assert "need 4" in fault(tokens[:-1], (digest, 1))
    assert "does not begin" in fault(tokens, (digest, 0))
    assert "missing" in fault(tokens, ("0" * 64, 1))


@pytest.mark.parametrize("batch", [[], [trajectory(given([5, 6]), sampled([7]))]])
def test_a_pass_without_images_still_reaches_every_weight(scorer, batch):
    scorer(batch).sum().backward()
    assert all(parameter.grad is not None for parameter in scorer.parameters())
