"""Models that bring their own Python code, which their files name under `auto_map`."""

import re
from collections.abc import Iterator
from pathlib import Path

from rollstream.schemas.errors import InputError
from rollstream.text.model_folder import CONFIG, TOKENIZER_CONFIG, read_json

_NAMING_FILES = (CONFIG, TOKENIZER_CONFIG, "preprocessor_config.json", "processor_config.json")
_REFERENCE = re.compile(r"(?:(?P<repository>.+)--)?(?P<module>[\w-]+)\.(?P<name>\w+)")
_WRITERS = ("AutoModelForCausalLM", "AutoModelForImageTextToText")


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
