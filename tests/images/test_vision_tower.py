"""A repeated image goes through the tower once, and the stock model is the reference."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText
from transformers.modeling_layers import GradientCheckpointingLayer

from rollstream.images.files import picture
from rollstream.planning.memory.sizes import Sizes
from tests.support import vision

pytestmark = pytest.mark.integration

RED, BLUE = vision.png("red", (16, 16)), vision.png("blue", (48, 32))
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("gemma3", "qwen3_5")]


def batch_of(processor, rows):
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": picture(e)} for e in row]}]
        for row in rows
    ]
    texts = processor.apply_chat_template(chats, tokenize=False)
    images = [list(map(picture, row)) for row in rows]
    return processor(text=texts, images=images, padding=True, return_tensors="pt")


def run(model, inputs):
    """The logits, the gradient, and how many numbers the tower's first layer was given."""
    tower, seen = model.get_encoder("image"), []
    first = next(m for m in tower.modules() if isinstance(m, torch.nn.Conv2d | torch.nn.Conv3d))
    with first.register_forward_pre_hook(lambda _, args: seen.append(args[0].numel())):
        logits = model(**inputs).logits
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    (gradient,) = torch.autograd.grad((logits * weights).sum(), first.weight)
    return logits, gradient, sum(seen)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl", *SLOW])
def test_repeated_images_cost_nothing_and_change_nothing(family, tmp_path):
    model = vision.load_vision_model(folder := vision.WRITERS[family](tmp_path))
    stock = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = model.image_reader.processor
    repeated = batch_of(processor, [[BLUE], [RED, BLUE], [RED], [BLUE]])
    logits, gradient, work = run(model, repeated)
    expected, expected_gradient, stock_work = run(stock, repeated)
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=1e-4)
    assert (gradient - expected_gradient).norm() <= 1e-4 * expected_gradient.norm() > 0
    assert work <= run(stock, batch_of(processor, [[RED, BLUE]]))[2] < stock_work


def test_a_published_configs_name_for_its_tower_does_not_matter(tmp_path):
    """SmolVLM's own config.json calls its tower `idefics3`."""
    file = vision.write_smol_vision_model(tmp_path) / "config.json"
    file.write_text(file.read_text().replace('"idefics3_vision"', '"idefics3"'))
    model = vision.load_vision_model(tmp_path)
    assert model.config.vision_config.model_type == "idefics3"
    twice, once = (batch_of(model.image_reader.processor, [[RED]] * n) for n in (2, 1))
    assert run(model, twice)[2] == run(model, once)[2]


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl", *SLOW])
def test_the_memory_plan_counts_what_a_tower_saves(family, tmp_path):
    model = vision.load_vision_model(vision.WRITERS[family](tmp_path))
    noise = np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "PNG")  # so that no two tiles are alike
    inputs = batch_of(model.image_reader.processor, [[file.getvalue()]])
    weights, saved = {each.data_ptr() for each in model.parameters()}, {}

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    for block in model.get_encoder("image").modules():
        if isinstance(block, GradientCheckpointingLayer):
            block.register_forward_pre_hook(lambda *_: hooks.__enter__())
            block.register_forward_hook(lambda *_: hooks.__exit__())
    model(**inputs)
    tokens = int((inputs["input_ids"] == model.config.image_token_id).sum())
    assert 0.7 < sum(saved.values()) / (4 * tokens * sum(Sizes.of(model).tower)) < 1.3
