"""A PEFT adapter as a model: a folder of links to its base model's files and to its own."""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import xxhash

from rollstream.schemas.errors import InputError
from rollstream.text.model_folder import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    TOKENIZER,
    has_chat_template,
    read_json,
    what_is_missing,
)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_LINK = "peft-adapter"
_TOKENIZER_FILE = re.compile(r"tokenizer.*|special_tokens_map\.json|added_tokens\.json")


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and bool(what_is_missing(folder, weights=True))


def adapter_in(model: Path) -> Path | None:
    """The adapter's own folder, if `model` is one that `linked_model` made."""
    return model / _LINK if (model / _LINK).is_dir() else None


def base_of(adapter: Path) -> str:
    """The folder or hub name of the model that the adapter was trained over."""
    config = read_json(adapter / ADAPTER_CONFIG)
    if (kind := config.get("peft_type")) != "LORA":
        raise InputError(f"the adapter in {adapter} is {kind}, not LoRA: merge it with PEFT")
    if not (adapter / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"the adapter in {adapter} has no {ADAPTER_WEIGHTS}")
    base = config.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise InputError(f"{adapter / ADAPTER_CONFIG} names no base_model_name_or_path")
    folders = (Path(base), adapter.parent / base, adapter / base)
    return next((str(each) for each in folders if os.path.isdir(each)), base)


def linked_model(adapter: Path, base: Path) -> Path:
    """A folder of links to both. The adapter's tokenizer, template and end tokens come first."""
    links = {each.name: each for each in base.absolute().iterdir() if each.is_file()}
    own = {each.name: each for each in adapter.absolute().iterdir()}
    if TOKENIZER in own:
        links = {name: file for name, file in links.items() if not _TOKENIZER_FILE.fullmatch(name)}
        links |= {name: file for name, file in own.items() if _TOKENIZER_FILE.fullmatch(name)}
        if has_chat_template(adapter):
            links.pop(CHAT_TEMPLATE, None)
    links |= {name: own[name] for name in (CHAT_TEMPLATE, GENERATION_CONFIG) if name in own}
    links.pop(ADAPTER_CONFIG, None)
    links[_LINK] = adapter.absolute()

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollstream/adapters")
    folder = cache / xxhash.xxh3_64_hexdigest(repr(sorted(links.items())).encode())
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            (draft := Path(scratch, "model")).mkdir()
            for name, file in links.items():
                (draft / name).symlink_to(file)
            with suppress(OSError):  # another role was quicker
                draft.rename(folder)
    return folder
