import pytest
from pydantic import ValidationError

from tests.support.records import recipe

IMAGES = {"model": {"path": "m", "images": True}}


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"train": {"ranks": 6, "parallel": {"tensor": 2, "context": 2}}}, r"multiple .* \(4\)"),
        ({"train": {"ranks": 4, "parallel": {"pipeline": 2, "expert": 4}}}, "divide the 2 rank"),
        ({"train": {"offload": "all", "zero_stage": 2}}, "needs train.zero_stage=3"),
        ({"train": {"offload": "optimizer"}}, "needs train.zero_stage 1"),
        ({"train": {"ranks": 2, "offload": "optimizer", "parallel": {"tensor": 2}}}, "FSDP"),
        ({"algorithm": "sft", "moe": {"routing_replay": True}}, "unset moe.routing_replay"),
        (IMAGES | {"algorithm": "reward_model"}, "a reward model reads text only"),
        (IMAGES | {"algorithm": "ppo"}, "a critic reads text only"),
        ({"model": {"path": "m", "image_options": {"do_resize": False}}}, "needs model.images"),
    ],
)
def test_settings_that_cannot_work_together(sections, cause):
    with pytest.raises(ValidationError, match=cause):
        recipe(**sections)
