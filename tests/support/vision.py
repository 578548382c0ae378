"""Tiny random vision-language models, and images. Qwen's positions depend on images' shapes."""

import io
import random
from functools import partial

import numpy as np
from PIL import Image

from rollstream.images.files import as_data_url, picture
from rollstream.schemas.rollouts import Segment
from tests.support.architectures import OWN_SETTINGS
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


def write_vision_model(folder, hybrid=False, wide=False, seed=0):
    """A Qwen2-VL, or with `hybrid` a Qwen3.5. `wide` heads are what vLLM's kernels need."""
    import torch
    from transformers import (
        AutoTokenizer,
        Qwen2VLConfig,
        Qwen2VLForConditionalGeneration,
        Qwen2VLImageProcessor,
        Qwen2VLProcessor,
        Qwen2VLVideoProcessor,
        Qwen3_5Config,
        Qwen3_5ForConditionalGeneration,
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
    tower = {"depth": 1, "num_heads": 2, "patch_size": 4, "initializer_range": 0.1}
    if wide:
        text |= {"num_attention_heads": 2, "rope_parameters": rope | {"mrope_section": [4, 6, 6]}}
        tower |= {"num_heads": 1, "in_chans": 3}  # as published, and as SGLang reads it
    if hybrid:
        kind, settings = Qwen3_5ForConditionalGeneration, Qwen3_5Config
        text |= OWN_SETTINGS["qwen3_5_text"] | {"head_dim": 64}
        tower |= {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
        tower |= {"num_position_embeddings": 16}
    else:
        kind, settings = Qwen2VLForConditionalGeneration, Qwen2VLConfig
        tower |= {"embed_dim": 32, "hidden_size": 64}
    config = settings(
        text_config=text,
        vision_config=tower,
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    torch.manual_seed(seed)
    kind(config).save_pretrained(folder)
    return folder


def write_smol_vision_model(folder, **text):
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
        text_config=SETTINGS | {"model_type": "llama", "vocab_size": len(tokenizer)} | text,
        vision_config=tower | {"num_attention_heads": 2, "image_size": 16, "patch_size": 4},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=SETTINGS["pad_token_id"],
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    return folder


def write_gemma_vision_model(folder):
    """A Gemma 3, in which an image's tokens see each other."""
    import torch
    import transformers

    special = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        write_tiny_model(folder), extra_special_tokens=special
    )
    transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16}),
        tokenizer,
        image_seq_length=4,
        chat_template=TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", "<boi>"),
    ).save_pretrained(folder)
    text = SETTINGS | OWN_SETTINGS["gemma3_text"] | {"head_dim": 16, "vocab_size": len(tokenizer)}
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=tower | {"num_attention_heads": 2, "image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    model.save_pretrained(folder)
    return folder


WRITERS = {
    "qwen3_5": partial(write_vision_model, hybrid=True),
    "gemma3": write_gemma_vision_model,
    "qwen2_vl": write_vision_model,
    "smolvlm": write_smol_vision_model,
}


def load_vision_model(folder, device="cpu"):
    import torch

    from rollstream.model.adapters import load_policy
    from rollstream.schemas.recipe import Recipe

    recipe = Recipe(run={"name": "vision"}, model={"path": str(folder), "images": True})
    return load_policy(recipe, folder, torch.device(device), torch.float32)


def processed(model, text, images):
    """What the model's own processor makes of a question about the images."""
    parts = [{"type": "image", "image": picture(each)} for each in images]
    return model.image_reader.processor.apply_chat_template(
        [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


def own_logprobs(model, inputs, reply):
    """Of a reply to those inputs, from one pass of the stock model."""
    import torch

    from rollstream.model.sparse_attention import stock_attention

    reply = torch.tensor([reply], dtype=torch.long)
    inputs = {name: each for name, each in inputs.items() if name != "attention_mask"}
    for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], reply * (name == "input_ids")], 1)
    with torch.no_grad(), stock_attention(model):
        logits = model(**{name: each.to(model.device) for name, each in inputs.items()}).logits
    return logits[0, -reply.shape[1] - 1 : -1].cpu().log_softmax(-1).gather(1, reply.T)[:, 0]


def noise(seed, size=(40, 28), mode="RGB", format="PNG", **options):
    """An image that any other way to decode or resize it would change."""
    values = random.Random(seed).randbytes(size[0] * size[1] * len(mode))
    Image.frombytes(mode, size, values).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def asking(vision, *files, text="what"):
    """A prompt about the images, as a segment. They are kept where a scorer finds them."""
    parts = [*({"type": "image"} for _ in files), {"type": "text", "text": text}]
    question = vision.processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    pictures = [[*map(picture, files)]] if files else None
    tokens = np.array(vision.processor(text=[question], images=pictures)["input_ids"][0], np.int32)
    return Segment(
        tokens=tokens, images=vision.locate([*map(vision.store.put, files)], tokens) or None
    )
