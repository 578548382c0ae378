"""Brings a model from the Hugging Face hub into the local cache."""

import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    HfApi,
    errors,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)

from rollstream.schemas.errors import InputError, one_line
from rollstream.text.adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rollstream.text.model_folder import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    NO_CONFIG,
    NO_WEIGHTS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    has_chat_template,
    lacks_needed_code,
    what_is_missing,
)

HUB_TIMEOUT = 5.0

_SMALL_FILE = re.compile(
    r"(generation_|tokenizer_)?config\.json|(tokenizer|special_tokens_map|added_tokens|vocab)\.json"
    r"|(merges|vocab)\.txt|\w+\.model|chat_template\.(jinja|json)"
    r"|(video_)?(pre)?processor_config\.json|[\w-]+\.py"
)
_WEIGHT_FILE = re.compile(r"model[\w.-]*\.safetensors|model\.safetensors\.index\.json")
_EXPECTED = (TOKENIZER, TOKENIZER_CONFIG, GENERATION_CONFIG, CHAT_TEMPLATE)


def snapshot(name: str, *, weights: bool) -> Path:
    try:
        return _cached(name, weights) or _download(name, weights)
    except errors.GatedRepoError:
        raise InputError(
            f"the model {name} is gated: accept its terms on the hub, then run `hf auth login`"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"model.path {name} is not a folder, and the hub has no such model "
            "(for a private one, run `hf auth login`)"
        ) from None
    except InputError:
        raise
    except Exception as error:  # which errors a connection raises depends on the hub's client
        raise InputError(
            f"model.path {name} is not a folder or whole in the cache, and fetching it from "
            f"the hub at {HfApi().endpoint} failed: {one_line(error, 150)}"
        ) from None


def _cached(name: str, weights: bool) -> Path | None:
    config = try_to_load_from_cache(name, CONFIG)
    if not isinstance(config, str):
        adapter = try_to_load_from_cache(name, ADAPTER_WEIGHTS)  # which is fetched last
        return Path(adapter).parent if isinstance(adapter, str) else None
    folder = Path(config).parent
    if lacks_needed_code(folder):
        return None
    # A download that was cut short can leave any file out. The cache also records the files that
    # a model does not have, so None means that nobody has asked.
    unknown = {file for file in _EXPECTED if try_to_load_from_cache(name, file) is None}
    if has_chat_template(folder):
        unknown.discard(CHAT_TEMPLATE)
    return None if unknown or what_is_missing(folder, weights=weights) else folder


def _download(name: str, weights: bool) -> Path:
    listing = HfApi().model_info(name, timeout=HUB_TIMEOUT).siblings or []
    files = [sibling.rfilename for sibling in listing]
    weight_files = list(filter(_WEIGHT_FILE.fullmatch, files)) if weights else []
    if ADAPTER_WEIGHTS in files and not any(map(_WEIGHT_FILE.fullmatch, files)):
        small = [ADAPTER_CONFIG, *filter(_SMALL_FILE.fullmatch, files)]
        snapshot_download(name, allow_patterns=small)
        return Path(hf_hub_download(name, ADAPTER_WEIGHTS)).parent
    if CONFIG not in files:
        raise InputError(f"the model {name} {NO_CONFIG}")
    if weights and not weight_files:
        raise InputError(f"the model {name} {NO_WEIGHTS}")

    wanted = [*filter(_SMALL_FILE.fullmatch, files), *weight_files]
    folder = Path(snapshot_download(name, allow_patterns=wanted))
    for absent in set(_EXPECTED).difference(files):
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(name, absent)  # makes the cache record that there is no such file
    return folder
