"""Making sure that a server sees images as the trainer does, before it is used."""

import asyncio
import shlex
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rollstream.data.media import with_markers
from rollstream.engines.servers.api import Api
from rollstream.engines.servers.client import Json, ServerRefused
from rollstream.engines.servers.identity import first_difference, locate
from rollstream.engines.servers.images import PromptImages, ServerImages, settings_of
from rollstream.images.vision import Vision
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.text.chat import Chat

_NO_EFFECT = {"processor_class", "_processor_class", "device"}


async def examine_images(api: Api, recipe: Recipe, model: Path) -> None:
    """For one of the run's own servers. Does nothing in a run without images."""
    if recipe.model.images:
        await api.resume()  # a follower may have died
        await require_same_images(api, await asyncio.to_thread(ServerImages, recipe, model), model)


async def require_same_images(api: Api, images: ServerImages, model: Path) -> None:
    """Compares the server's image processor with the run's, and tries it on a prompt.

    `model` stands in for the server's own files where those are out of reach.
    """
    path, given = await api.image_settings(model)
    try:
        folder = locate(api, path)
    except InputError:
        folder = model
    flags = shlex.join(await asyncio.to_thread(api.image_flags, images.recipe, model))
    if difference := await asyncio.to_thread(_difference, images, folder, given):
        raise InputError(
            f"{api} would see other pixels than the trainer: {difference}. "
            f"Start it from model.path, with {flags}"
        )
    try:
        await api.check_prompt(*await asyncio.to_thread(_trial, images, model))
    except ServerRefused as error:
        raise InputError(
            f"{error}. It needs {flags}. If it has those, it cannot take this model's images "
            "with our tokens: use another rollout.engine"
        ) from None


def _difference(images: ServerImages, folder: Path, given: Json) -> str | None:
    plain = images.recipe.model.model_copy(update={"image_options": {}})
    its_own = Vision(images.recipe.model_copy(update={"model": plain}), folder)
    theirs, ours = settings_of(its_own) | given, settings_of(images.vision)
    keys = sorted((theirs.keys() | ours.keys()) - _NO_EFFECT)
    return first_difference(keys, theirs, ours, "the run's image processor")


def _trial(images: ServerImages, model: Path) -> tuple[NDArray[np.int32], PromptImages]:
    """A prompt with an image, and a word spelled letter by letter, which encoding would join."""
    file, _ = images.vision.blank
    chat = Chat(model, images.recipe.model, vision=images.vision)
    question = with_markers([{"role": "user", "content": "?"}], [images.vision.admit(file)])
    letters = (chat.encode(each, continues=True) for each in "the")
    tokens = np.concatenate([chat.prompt_tokens(question), *letters])
    shown = images.in_prompt(tokens, [file])
    assert shown is not None
    return tokens, shown
