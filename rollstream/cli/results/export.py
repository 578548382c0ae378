"""`rollstream export`: a version as a folder that `from_pretrained` loads, or the rollouts."""

import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rollstream.cli.interrupts import run_until_interrupted
from rollstream.cli.results.versions import find_version
from rollstream.cli.terminal import note, say
from rollstream.data.examples import Dialogue, Example, PlainText
from rollstream.producers.offline.encoding import whole_text
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.text.chat import Chat
from rollstream.text.model_files import fetch_model, read_template

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel

_NEEDS_QUANTIZED_BASE = (
    "it was trained over the 4-bit model: load that with "
    'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")'
)


def command(
    run: str,
    bootstrap: str | None,
    target: Path,
    version: int | str | None,
    adapter: bool,
    trajectories: bool = False,
    dtype: str | None = None,
) -> None:
    if dtype and (adapter or trajectories):
        raise InputError("--dtype is for a whole model: --adapter and --trajectories take none")
    if not trajectories:
        _export_model(run, bootstrap, target, version, adapter, dtype)
    elif version is not None or adapter:
        raise InputError("--version and --adapter choose a model: --trajectories takes neither")
    else:
        from rollstream.cli.results.export_trajectories import export_trajectories

        export_trajectories(run, bootstrap, target)


def _export_model(
    run: str,
    bootstrap: str | None,
    target: Path,
    version: int | str | None,
    adapter: bool,
    dtype: str | None,
) -> None:
    if target.suffix.lower() in (".jsonl", ".parquet") and not target.is_dir():
        raise InputError(
            f"a model is written to a folder: add --trajectories to write the rollouts to {target}"
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already: name a new or empty folder")
    logging.disable()
    # Imported first: on a run that is up, an old version is deleted within a few steps.
    from transformers import AutoTokenizer

    from rollstream.model.adapter_files import AdapterLayout
    from rollstream.model.architecture import vision_of
    from rollstream.store.tensors import inherit_permissions, read_tensors

    found = run_until_interrupted(find_version(run, bootstrap, version))
    recipe = found.recipe
    if adapter and recipe.lora is None:
        raise InputError("--adapter is for a run with a lora block: this one trained all weights")
    stored = found.fetch()
    tensors = read_tensors(stored.uri, stored.checksum)

    base = fetch_model(recipe.model.path)
    tokenizer = AutoTokenizer.from_pretrained(base)
    if recipe.model.chat_template:  # the one that it was trained with
        tokenizer.chat_template = read_template(recipe.model.chat_template)
    target.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.absolute().parent) as draft:
        if adapter:
            AdapterLayout(recipe, base).write(tensors, Path(draft))
            notes = [_NEEDS_QUANTIZED_BASE] if recipe.lora and recipe.lora.quantize else []
        else:
            model, notes = exported_model(recipe, base, tensors, dtype)
            if recipe.algorithm == "reward_model" and _may_end_in(
                model.config.pad_token_id, recipe
            ):
                # transformers would take that token for padding, and score the one before it.
                model.config.pad_token_id = None
            model.save_pretrained(draft)
            if vision := vision_of(model):
                vision.processor.save_pretrained(draft)
                if vision.processor.chat_template and not recipe.model.chat_template:
                    tokenizer.chat_template = vision.processor.chat_template
        tokenizer.save_pretrained(draft)
        target.mkdir(exist_ok=True)
        for file in Path(draft).iterdir():
            inherit_permissions(Path(shutil.move(file, target)))
    say(f"wrote version {stored.version} to {target}")
    for each in notes:
        note(each)


def exported_model(
    recipe: Recipe, base: Path, tensors: "Mapping[str, Tensor]", dtype: str | None
) -> "tuple[PreTrainedModel, list[str]]":
    """With what the user should know about how it differs from the version."""
    import torch

    from rollstream.model.adapters import RoundingError, whole_model

    narrow = dtype if dtype and dtype != "float32" else "bfloat16"
    rounding = RoundingError(getattr(torch, narrow))
    model, notes = whole_model(recipe, base, tensors, rounding), []
    if recipe.lora and recipe.lora.quantize:
        notes.append("it is the adapter over the 4-bit model that was trained, dequantised")
    error = f"an error of {rounding.share:.0%} in what was learned"
    if recipe.lora and dtype == narrow:
        notes.append(f"warning: rounding to {dtype} has made {error}, which float32 avoids")
    elif recipe.lora:
        notes.append(
            f"the adapter is merged in float32. Loading that in bfloat16 would make {error}: "
            "to serve in 16 bits, use --adapter"
        )
    elif dtype and dtype not in ("float32", published := str(model.dtype).removeprefix("torch.")):
        notes.append(f"warning: rounding from {published} to {dtype} can lose small updates")
    return model.to(getattr(torch, dtype)) if dtype else model, notes


def _may_end_in(token: int | None, recipe: Recipe) -> bool:
    """Whether that is the last token of the texts that a reward model was trained on."""
    chat = Chat(fetch_model(recipe.model.path), recipe.model)
    example: Example = PlainText("a", "b")
    if recipe.data.chat:
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        example = Dialogue(turns, [])
    return bool(whole_text(chat, example).ids[-1] == token)
