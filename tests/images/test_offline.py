"""Images in SFT and DPO, against the model's own processor."""

import json

import pytest
import torch

from rollstream.data import evaluation_tasks, training_tasks
from rollstream.data.media import with_stored_images
from rollstream.images.files import digest_of, picture
from rollstream.model.scorer import Scorer
from rollstream.producers.evaluation.by_loss import LossHarness
from rollstream.producers.offline.examples import Examples
from rollstream.schemas.errors import InputError
from tests.support.cli import rollstream, tail
from tests.support.gateway import assistant, user
from tests.support.records import recipe
from tests.support.vision import load_vision_model, own_logprobs, png, processed, url

pytestmark = pytest.mark.integration

RED, TALL = png("red"), png("green", (8, 32))
PART = {"type": "image_url", "image_url": {"url": url("red")}}
ASKED = user([PART, {"type": "text", "text": "what"}])


@pytest.fixture
def settings(vision_model, tmp_path):
    def make(algorithm, *rows, **data):
        (tmp_path / "red.png").write_bytes(RED)
        (tmp_path / "tall.png").write_bytes(TALL)
        (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return recipe(
            algorithm=algorithm,
            run={"name": "r", "dir": tmp_path / "run"},
            model={"path": str(vision_model), "images": True, "device": "cpu"},
            data={"train": str(file), "eval": str(file)} | data,
        )

    return make


@pytest.fixture(scope="module")
def model(vision_model):
    return load_vision_model(vision_model)


def group_of(own):
    """The first row's trajectories, from its ticket."""
    examples = Examples(own)
    return examples.group(with_stored_images(training_tasks(own)[0], examples.vision.store))


def scores(own, trajectories, folder):
    model = load_vision_model(folder)
    model.image_reader = Examples(own).vision
    assert model.image_reader.misfit(trajectories) is None
    (scorer := Scorer(model)).self_check()
    with torch.no_grad():
        return scorer(trajectories)


def answered(model, images, answer):
    reply = model.image_reader.processor.tokenizer.encode(f"{answer}<end>")
    return own_logprobs(model, processed(model, "what", images), reply)


def test_a_dialogue_with_an_image_in_each_turn_is_the_processors_own(settings, model, vision_model):
    turns = [user("<image>what"), assistant("red"), user("and<image>"), assistant("tall")]
    own = settings("sft", {"messages": turns, "images": ["red.png", "tall.png"]})
    (trajectory,) = group_of(own)
    red, tall = ({"type": "image", "image": picture(each)} for each in (RED, TALL))
    what, said, more = ({"type": "text", "text": text} for text in ("what", "red", "and"))
    inputs = model.image_reader.processor.apply_chat_template(
        [user([red, what]), assistant([said]), user([more, tall])],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    last = own_logprobs(model, inputs, trajectory.segments[-1].tokens.tolist())
    expected = torch.cat([answered(model, [RED], "red"), last])
    torch.testing.assert_close(scores(own, [trajectory], vision_model), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "what", "chosen": "red", "rejected": "blue", "image": "red.png"},
        {"chosen": [ASKED, assistant("red")], "rejected": [ASKED, assistant("blue")]},
    ],
    ids=["column", "parts"],
)
def test_both_sides_of_a_pair_see_the_image(row, settings, model, vision_model):
    own = settings("dpo", row)
    expected = torch.cat([answered(model, [RED], each) for each in ("red", "blue")])
    torch.testing.assert_close(
        scores(own, group_of(own), vision_model), expected, atol=1e-4, rtol=0
    )


async def test_held_out_images_are_seen_and_not_stored(settings, model):
    rows = [{"prompt": "what", "completion": "a", "image": f"{n}.png"} for n in ("red", "tall")]
    own = settings("sft", *rows, {"prompt": "what", "completion": "a"})
    measures = await (await LossHarness.start(own, list(evaluation_tasks(own)))).measure()
    expected = [-answered(model, images, "a").mean().item() for images in ([RED], [TALL], [])]
    assert [row.figures["loss"] for row in measures.rows] == pytest.approx(expected, abs=1e-4)
    assert not (own.run.folder / "images").exists()


def test_in_a_reply_the_placeholder_is_text(settings):
    row = {"prompt": "<image>what", "completion": "an <image>", "image": "red.png"}
    (trajectory,) = group_of(settings("sft", row))
    assert [len(each.images or ()) for each in trajectory.segments] == [1, 0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "<image><image>", "completion": "a"}, "has 2 <image>, and the row 1"),
        ({"prompt": "draw", "completion": "<image>"}, "cannot write an image"),
        ({"text": "<image> is red"}, "needs messages"),
        ({"prompt": "what", "completion": "a" * 20}, "over 24"),
    ],
)
def test_images_that_have_no_place_are_refused(row, cause, settings):
    with pytest.raises(InputError, match=f"rows.jsonl.*{cause}"):
        group_of(settings("sft", row | {"image": "red.png"}, max_tokens=24))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_a_run_learns_what_only_the_image_says(algorithm, vision_model, tmp_path, on_cluster):
    rows = []
    for colour, right, wrong in (("red", "1", "b"), ("blue", "b", "1")):
        (tmp_path / f"{colour}.png").write_bytes(png(colour))
        rows.append({"prompt": "say", "chosen": right, "rejected": wrong, "image": f"{colour}.png"})
    for name, own in (("train", rows * 48), ("held", rows)):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, own)))
    sections = {
        "algorithm": algorithm,
        "model": {"path": str(vision_model), "images": True, "device": "cpu"},
        "data": {"train": "train.jsonl", "eval": "held.jsonl"},
        "train": {"epochs": 1, "groups_per_step": 4, "lr": 1e-3},
        "eval": {"every": 100},
    }
    (tmp_path / "vision.yaml").write_text(json.dumps(sections))
    rollstream("check", "vision.yaml", cwd=tmp_path)
    rollstream("up", "vision.yaml", *on_cluster, cwd=tmp_path)
    events = [each for each in tail("control", "run", cwd=tmp_path) if each["type"] == "evaluation"]
    first, last = (events[n]["metrics"]["accuracy"] for n in (0, -1))
    assert first["mean"] < last["mean"] == 1
    stored = {file.name for file in (tmp_path / "run/images/1").iterdir()}
    assert stored == {digest_of(png(colour)) for colour in ("red", "blue")}
