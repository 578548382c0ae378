"""Models that bring their own Python code, which their files name under `auto_map`."""

from pathlib import Path

from rollstream.schemas.errors import InputError
from rollstream.text.model_folder import CONFIG, TOKENIZER_CONFIG, read_json

_NAMING_FILES = (CONFIG, TOKENIZER_CONFIG, "preprocessor_config.json", "processor_config.json")


def own_classes(folder: Path) -> list[str]:
    """Each as `module.Class`, or as `repository--module.Class`."""
    found: list[object] = []
    for name in _NAMING_FILES:
        named = read_json(folder / name).get("auto_map") or []
        for entry in named.values() if isinstance(named, dict) else [named]:
            found += entry if isinstance(entry, list) else [entry]
    return [each for each in found if isinstance(each, str)]


def require_trust(folder: Path, trusted: bool) -> None:
    """Refuses code that is needed and not trusted, and trusted code that is not the model's own."""
    for reference in own_classes(folder):
        repository, _, local = reference.rpartition("--")
        module, _, name = local.rpartition(".")
        if not trusted:
            import transformers  # slow to import

            # Many models keep the code that they had before transformers took them in.
            known = {each.lower() for each in dir(transformers)}
            if name.lower() not in known and name.lower().removesuffix("fast") not in known:
                raise InputError(
                    f"the model in {folder} needs its own code ({reference}): read that code, "
                    "and set model.trust_remote_code=true to run it"
                )
        elif repository and f"models--{repository.replace('/', '--')}" not in folder.parts:
            raise InputError(
                f"the model in {folder} takes code from another repository ({reference}), which "
                f"model.trust_remote_code does not cover: copy {module}.py into the model's "
                f"folder, and name it {local} in auto_map"
            )
        elif not module.replace("-", "_").isidentifier() or not (folder / f"{module}.py").is_file():
            raise InputError(f"the model in {folder} lacks {module}.py, which its auto_map names")
