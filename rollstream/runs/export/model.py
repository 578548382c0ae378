"""Writing a version as a folder that behaves under plain transformers as it did in the run."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from rollstream.data.examples import Dialogue, Example, PlainText
from rollstream.images.vision import vision_for
from rollstream.model.adapter_files import AdapterLayout
from rollstream.model.adapters import RoundingError
from rollstream.model.loading import quiet_transformers
from rollstream.model.streamed import StreamedModel
from rollstream.producers.offline.encoding import whole_text
from rollstream.runs.export.model_card import ModelCard
from rollstream.runs.export.prompt_defaults import PromptDefaults, template_with
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Evaluation
from rollstream.text.chat import Chat
from rollstream.text.model_files import fetch_model, stored_quantization, template_for
from rollstream.text.model_folder import has_own_code, require_trust

_NEEDS_QUANTIZED_BASE = (
    "it was trained over the 4-bit model: load that with "
    'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")'
)
_READS_BASE_SETTINGS = (
    "transformers generates with the base model's settings and end tokens, unless it is given "
    "the adapter's as README.md shows"
)


def write_model(
    recipe: Recipe,
    tensors: Mapping[str, torch.Tensor],
    folder: Path,
    *,
    name: str,
    version: int,
    evaluations: Sequence[Evaluation] = (),
    adapter: bool = False,
    dtype: str | None = None,
) -> list[str]:
    """Fills the folder, which its card calls `name`. Returns what the user should know of it."""
    base = fetch_model(recipe.model.path)
    require_trust(base, recipe.model.trust_remote_code)
    chat = Chat(base, recipe.model, vision=vision_for(recipe, base))
    defaults, origin = PromptDefaults.of(recipe), recipe.model.path
    tokenizer, notes = _tokenizer(recipe, base, chat, defaults)
    generation = _generation_config(recipe, chat, tokenizer)
    quantize = bool(recipe.lora and recipe.lora.quantize and not stored_quantization(base))
    scores = recipe.algorithm == "reward_model"
    if adapter:
        (layout := AdapterLayout(recipe, base)).write(tensors, folder)
        origin, of_weights = layout.base, [_NEEDS_QUANTIZED_BASE] * quantize
        if not scores:
            of_weights.append(_READS_BASE_SETTINGS)
    else:
        # transformers would take a text's last token for padding, and score the one before it.
        ends_texts = partial(_may_end_in, recipe=recipe, chat=chat) if scores else None
        of_weights = write_weights(recipe, base, tensors, folder, dtype, ends_texts)
    if not scores:
        generation.save_pretrained(folder)
    if chat.vision:
        chat.vision.processor.save_pretrained(folder)
    tokenizer.save_pretrained(folder)  # last, since a processor saves a template too
    for file in base.glob("*.py") if has_own_code(base) else ():
        shutil.copyfile(file, folder / file.name)
    card = ModelCard(recipe, name, origin, version, defaults, evaluations, adapter, quantize)
    (folder / "README.md").write_text(card.text(), "utf-8")
    return of_weights + notes


def write_weights(
    recipe: Recipe,
    base: Path,
    tensors: Mapping[str, torch.Tensor],
    folder: Path,
    dtype: str | None,
    ends_texts: Callable[[int | None], bool] | None = None,
) -> list[str]:
    """Writes the whole model and its config. Returns how it differs from the version.

    A padding token that `ends_texts` is left out of the config.
    """
    narrow = dtype if dtype and dtype != "float32" else "bfloat16"
    rounding = RoundingError(getattr(torch, narrow))
    model = (source := StreamedModel(recipe, base, tensors, rounding)).model
    published, notes = str(model.dtype).removeprefix("torch."), []
    if dtype:
        model.to(getattr(torch, dtype))
    if ends_texts and ends_texts(model.config.pad_token_id):
        model.config.pad_token_id = None
    model.generation_config = GenerationConfig()  # the base's may be invalid
    with quiet_transformers():
        source.save_pretrained(folder)
    if (recipe.lora and recipe.lora.quantize) or stored_quantization(base) == "4-bit":
        notes.append("it is the adapter over the 4-bit model that was trained, dequantised")
    error = f"an error of {rounding.share:.0%} in what was learned"
    if recipe.lora and dtype == narrow:
        notes.append(f"warning: rounding to {dtype} has made {error}, which float32 avoids")
    elif recipe.lora:
        notes.append(
            f"the adapter is merged in float32. Loading that in bfloat16 would make {error}: "
            "to serve in 16 bits, use --adapter"
        )
    elif dtype and dtype not in ("float32", published):
        notes.append(f"warning: rounding from {published} to {dtype} can lose small updates")
    return notes


def _tokenizer(
    recipe: Recipe, base: Path, chat: Chat, defaults: PromptDefaults
) -> tuple[Any, list[str]]:
    """The tokenizer with the run's template and defaults, and warnings of what that lacks."""
    trusted = recipe.model.trust_remote_code
    tokenizer: Any = AutoTokenizer.from_pretrained(base, trust_remote_code=trusted)
    template = template_for(base, recipe.model)
    if chat.vision and not recipe.model.chat_template:
        template = chat.vision.processor.chat_template or template
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.chat_template, is_same = template_with(defaults, tokenizer, chat)
    notes = [f"warning: the chat template leaves out {each}" for each in defaults.left_out]
    if not is_same:
        notes.append("warning: the chat template does not give the run's prompt: see README.md")
    return tokenizer, notes


def _generation_config(recipe: Recipe, chat: Chat, tokenizer: Any) -> Any:
    """Greedy settings. The base model's are left out, as the run used none of its penalties."""
    # The tokenizer's own comes first, since some programs read only one.
    ends = sorted(chat.end_tokens, key=lambda token: (token != tokenizer.eos_token_id, token))
    padding = tokenizer.pad_token_id
    return GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=ends or None,
        pad_token_id=next(iter(ends), None) if padding is None else padding,
        do_sample=False,
        max_new_tokens=recipe.rollout.max_new_tokens,
    )


def _may_end_in(token: int | None, recipe: Recipe, chat: Chat) -> bool:
    """Whether that is the last token of the texts that a reward model was trained on."""
    example: Example = PlainText("a", "b")
    if recipe.data.chat:
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        example = Dialogue(turns, [])
    return bool(whole_text(chat, example).ids[-1] == token)
