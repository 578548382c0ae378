"""`rollstream export`: a version as a folder that `from_pretrained` loads, or the rollouts."""

import logging
import shutil
import tempfile
from pathlib import Path

from rollstream.cli.interrupts import run_until_interrupted
from rollstream.cli.results.versions import find_version
from rollstream.cli.terminal import say
from rollstream.data.examples import Dialogue, Example, PlainText
from rollstream.producers.offline.encoding import whole_text
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.text.chat import Chat
from rollstream.text.model_files import fetch_model, read_template


def command(
    run: str,
    bootstrap: str | None,
    target: Path,
    version: int | str | None,
    adapter: bool,
    trajectories: bool = False,
) -> None:
    if not trajectories:
        _export_model(run, bootstrap, target, version, adapter)
    elif version is not None or adapter:
        raise InputError("--version and --adapter choose a model: --trajectories takes neither")
    else:
        from rollstream.cli.results.export_trajectories import export_trajectories

        export_trajectories(run, bootstrap, target)


def _export_model(
    run: str, bootstrap: str | None, target: Path, version: int | str | None, adapter: bool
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

    from rollstream.model.adapters import whole_model, write_adapter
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
            write_adapter(recipe, base, tensors, Path(draft))
        else:
            model = whole_model(recipe, base, tensors)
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


def _may_end_in(token: int | None, recipe: Recipe) -> bool:
    """Whether that is the last token of the texts that a reward model was trained on."""
    chat = Chat(fetch_model(recipe.model.path), recipe.model, needs_template=False)
    example: Example = PlainText("a", "b")
    if recipe.data.chat and chat.has_template:
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        example = Dialogue(turns, [])
    return bool(whole_text(chat, example).ids[-1] == token)
