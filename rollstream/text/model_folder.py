"""Reads a Hugging Face model folder: its small files, what it lacks, and the code it brings."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from rollstream.schemas.errors import InputError, one_line

MAX_JSON_BYTES = 256_000_000

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

# In a config, they say how a copy was saved, and not what it computes.
BOOKKEEPING_KEYS = {"transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache"}

NO_CONFIG = f"has no {CONFIG}, so it is not a Hugging Face model"
NO_WEIGHTS = f"has no {WEIGHTS}: load it with transformers and write it with save_pretrained"
_NAMING_FILES = (CONFIG, TOKENIZER_CONFIG, "preprocessor_config.json", "processor_config.json")
_REFERENCE = re.compile(r"(?:(?P<repository>.+)--)?(?P<module>[\w-]+)\.(?P<name>\w+)")
_WRITERS = ("AutoModelForCausalLM", "AutoModelForImageTextToText")


def read_json(path: Path) -> dict[str, Any]:
    """The file's settings. A file that is absent has none."""
    if not os.path.exists(path):
        return {}
    try:
        settings = json.loads(read_file(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {one_line(error)}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold a JSON object")
    return settings


def text_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's settings, which a multimodal model keeps one level down."""
    nested = config.get("text_config")
    return config | nested if isinstance(nested, dict) else config


def read_tokenizer(folder: Path) -> Any:
    path = folder / TOKENIZER
    if not os.path.exists(path):
        raise InputError(
            f"the model in {folder} has no {TOKENIZER}: load its tokenizer with transformers "
            "and write it there with save_pretrained"
        )
    content = read_file(path)
    try:
        return Tokenizer.from_buffer(content)
    except Exception as error:  # `tokenizers` has no error class of its own
        raise InputError(f"{path} is not a tokenizer: {one_line(error)}") from None


def has_chat_template(folder: Path) -> bool:
    if os.path.exists(folder / CHAT_TEMPLATE):
        return bool(read_file(folder / CHAT_TEMPLATE).strip())
    files = (TOKENIZER_CONFIG, "chat_template.json")  # the second is a processor's
    return any(read_json(folder / name).get("chat_template") for name in files)


def what_is_missing(folder: Path, *, weights: bool) -> str | None:
    """Why the folder is not a whole model, worded to follow the model's name."""
    if not os.path.isfile(folder / CONFIG):
        return NO_CONFIG
    if not weights:
        return None
    names = [WEIGHTS]
    if not os.path.isfile(folder / WEIGHTS):
        shards = read_json(folder / WEIGHTS_INDEX).get("weight_map")
        if not shards or not isinstance(shards, dict):
            return NO_WEIGHTS
        names = sorted(set(map(str, shards.values())))
    for name in names:
        if not os.path.isfile(folder / name):
            return f"lacks {name}, which its {WEIGHTS_INDEX} lists"
        is_small = os.path.getsize(folder / name) < 1024
        if is_small and read_file(folder / name).startswith(b"version "):
            return f"has a Git LFS pointer in place of {name}: run `git lfs pull`"
    return None


def read_file(path: Path, limit: int = MAX_JSON_BYTES) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path} is larger than {limit // 10**6} MB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def has_own_code(folder: Path) -> bool:
    return any(_references(folder))


def lacks_needed_code(folder: Path) -> bool:
    absent = (each for each in _references(folder) if not _file(folder, each).exists())
    return any(not each["repository"] and _is_needed(folder, each) for each in absent)


def require_trust(folder: Path, trusted: bool) -> None:
    """Refuses code that is needed and not trusted, and trusted code that is not the model's own."""
    for found in _references(folder):
        repository, file = found["repository"], _file(folder, found)
        if not trusted and _is_needed(folder, found):
            raise InputError(
                f"the model in {folder} needs its own code ({found[0]}): read that code, "
                "and set model.trust_remote_code=true to run it"
            )
        if trusted and repository:
            if f"models--{repository.replace('/', '--')}" not in folder.parts:
                raise InputError(
                    f"the model in {folder} takes code from another repository ({found[0]}), "
                    f"which model.trust_remote_code does not cover: copy {file.name} into the "
                    f"model's folder, and take {repository}-- out of its auto_map"
                )
        elif trusted and not file.is_file():
            raise InputError(f"the model in {folder} lacks {file.name}, which its auto_map names")


def _references(folder: Path) -> Iterator[re.Match[str]]:
    """The references in `auto_map` to the classes that a run would load."""
    for file in _NAMING_FILES:
        settings = read_json(folder / file)
        named = settings.get("auto_map") or {}
        for kind, entry in (named if isinstance(named, dict) else {"AutoTokenizer": named}).items():
            is_other_head = kind.startswith("AutoModelFor") and kind not in _WRITERS
            for text in map(str, entry if isinstance(entry, list) else [entry]):
                found = _REFERENCE.fullmatch(text)
                if not found and "." in text:  # without a dot it names no code
                    raise InputError(f"{folder / file}: {text} in auto_map is no module.Class")
                if found and (not is_other_head or "SequenceClassification" in kind):
                    yield found


def _is_needed(folder: Path, found: re.Match[str]) -> bool:
    """Whether transformers lacks the class. Many models keep code from before it took them in."""
    import transformers  # slow to import

    config = read_json(folder / CONFIG)
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return True
    name = found["name"]
    if name.endswith("Classification") and name not in (config.get("architectures") or ()):
        return False
    known = {each.lower() for each in dir(transformers)}
    return not {name.lower(), name.lower().removesuffix("fast")} & known


def _file(folder: Path, found: re.Match[str]) -> Path:
    return folder / f"{found['module']}.py"
