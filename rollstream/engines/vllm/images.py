"""How vLLM is told to process images, and how it says that it does."""

from pathlib import Path

from rollstream.engines.servers.client import Json
from rollstream.engines.servers.images import NO_DOWNLOADS, as_flag
from rollstream.images.files import MAX_IMAGES
from rollstream.schemas.recipe import Recipe

# Where it normalises on its device, it reads these from the model's files, whatever it is told.
_NORMALIZATION = {"do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"}


def image_flags(recipe: Recipe, model: Path) -> list[str]:
    options = recipe.model.image_options
    return [
        *NO_DOWNLOADS,
        # It would set memory aside for the longest video.
        *("--limit-mm-per-prompt", as_flag({"image": MAX_IMAGES, "video": 0, "audio": 0})),
        *("--mm-processor-kwargs", as_flag(options)),
        *(["--no-mm-device-do-normalize"] if _NORMALIZATION & options.keys() else []),
    ]


def image_settings(info: Json) -> tuple[str, Json]:
    ignored = _NORMALIZATION if info["normalizes_itself"] else set()
    return info["model"], {k: v for k, v in info["image_settings"].items() if k not in ignored}
