"""How SGLang is told to process images, and how it says that it does."""

from pathlib import Path

from rollstream.engines.servers.client import Json
from rollstream.engines.servers.images import NO_DOWNLOADS, as_flag, settings_of
from rollstream.images.vision import Vision
from rollstream.schemas.recipe import Recipe
from rollstream.text.model_folder import CONFIG, read_json

# What it puts in the place of the model's own settings.
_OWN_SETTINGS = {"qwen2_vl": {"size": {"shortest_edge": 3136, "longest_edge": 1003520}}}


def image_flags(recipe: Recipe, model: Path) -> list[str]:
    ours = settings_of(Vision(recipe, model))
    settings = {name: ours[name] for name in (*_own_settings(model), *recipe.model.image_options)}
    return [
        # Its other processors decode a prompt, and may encode it again.
        *("--enable-multimodal", "--enable-token-space-processor"),
        *("--mm-process-config", as_flag({"image": settings})),
        *(*NO_DOWNLOADS, "--no-allow-local-media-files"),
    ]


def image_settings(info: Json, model: Path) -> tuple[str, Json]:
    settings = _own_settings(model) | ((info.get("mm_process_config") or {}).get("image") or {})
    if info.get("image_processor_backend") == "pil" or info.get("disable_fast_image_processor"):
        settings["backend"] = "pil"  # which resizes a little differently
    return str(info.get("tokenizer_path") or info.get("model_path")), settings


def _own_settings(model: Path) -> Json:
    return _OWN_SETTINGS.get(read_json(model / CONFIG).get("model_type", ""), {})
