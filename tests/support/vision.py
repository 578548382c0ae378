"""A tiny random Qwen2-VL, whose positions depend on its images' shapes, and images for it."""

import io

from PIL import Image

from rollstream.images.files import as_data_url
from tests.support.tiny import SETTINGS, write_tiny_model

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% for part in m.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def png(colour, size=(16, 16), mode="RGB", format="PNG", **options):
    Image.new(mode, size, colour).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def url(colour, size=(16, 16)):
    return as_data_url(png(colour, size))


def write_vision_model(folder):
    import torch
    from transformers import (
        AutoTokenizer,
        Qwen2VLConfig,
        Qwen2VLForConditionalGeneration,
        Qwen2VLImageProcessor,
        Qwen2VLProcessor,
        Qwen2VLVideoProcessor,
    )

    tokenizer = AutoTokenizer.from_pretrained(write_tiny_model(folder))
    names = ["vision_start", "vision_end", "image_pad", "video_pad"]
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    start, end, image, video = (tokenizer.convert_tokens_to_ids(f"<|{n}|>") for n in names)
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
    parts = Qwen2VLImageProcessor(**sizes), tokenizer, Qwen2VLVideoProcessor()
    Qwen2VLProcessor(*parts, chat_template=TEMPLATE).save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = SETTINGS | {"vocab_size": len(tokenizer), "rope_parameters": rope}
    config = Qwen2VLConfig(
        text_config=text,
        vision_config={
            "depth": 1,
            "embed_dim": 32,
            "hidden_size": 64,
            "num_heads": 2,
            "patch_size": 4,
            "initializer_range": 0.1,
        },
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    torch.manual_seed(0)
    Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    return folder


def write_smol_vision_model(folder):
    """An Idefics3, as SmolVLM is. It cuts an image into tiles, unless told not to."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(write_tiny_model(folder))
    names = ["image", "fake_token_around_image", "global-img", "end_of_utterance"]
    tokenizer.add_tokens([f"<{name}>" for name in names], special_tokens=True)
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(**sizes),
        tokenizer,
        image_seq_len=4,
        chat_template=TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", "<image>"),
    ).save_pretrained(folder)
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.Idefics3Config(
        text_config=SETTINGS | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=tower | {"num_attention_heads": 2, "image_size": 16, "patch_size": 4},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=SETTINGS["pad_token_id"],
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    return folder
