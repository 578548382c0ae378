"""A repeated image goes through the tower once, and the stock model is the reference."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from rollstream.images.files import picture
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
