"""Turns the images in what the user's code returns into content parts, which cross as JSON.

This runs in the environment's fork. `inline_images.py` reads the parts in the worker.
"""

import dataclasses
import io
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from rollstream.images.files import MAX_PIXELS, as_data_url
from rollstream.schemas.errors import InputError

NEEDS_IMAGES = "returned an image, which the model gets only with model.images=true"
_FILE = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0", re.DOTALL)
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_LEAST_SIDE = 32  # a smaller array may well be a board


def load_decoders() -> None:
    """Imports Pillow's formats once, so that no fork has to."""
    with suppress(ImportError):  # the first image says which extra is missing
        from PIL import Image

        Image.init()


def as_json(value: object, images: bool, fallback: Callable[[Any], Any]) -> Any:
    """The value as JSON data, with a part for each image. Without `images`, one is an error."""

    def part(image: Any) -> dict[str, Any]:
        if not images:
            raise InputError(NEEDS_IMAGES)
        try:
            url = as_data_url(bytes(image) if _is_file(image) else _png(image))
        except InputError as error:
            raise InputError(f"returned a bad image: {error}") from None
        return {"type": "image_url", "image_url": {"url": url}}

    def with_files_as_parts(each: Any) -> Any:  # pydantic would read bytes as UTF-8
        if isinstance(each, BaseModel) or dataclasses.is_dataclass(each):
            fields = getattr(each, "__dict__", {})
            each = fields if any(map(_is_file, fields.values())) else each
        if isinstance(each, dict):
            return {name: with_files_as_parts(inner) for name, inner in each.items()}
        if isinstance(each, list | tuple):
            return list(map(with_files_as_parts, each))
        return part(each) if _is_file(each) else each

    def unknown(other: Any) -> Any:
        if _is_pil(other) or _is_frame(other, images):
            return part(other)
        if images and _looks_like_a_frame(other):
            raise InputError(
                f"returned an array of {other.dtype} with the shape {tuple(other.shape)}: an image "
                "is a NumPy array of uint8, from 0 to 255, with its colours last. If it is data, "
                "return its tolist()"
            )
        return fallback(other)

    return to_jsonable_python(with_files_as_parts(value), fallback=unknown)


def _is_file(value: object) -> bool:
    return isinstance(value, bytes | bytearray) and bool(_FILE.match(value))


def _is_pil(value: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def _is_frame(value: Any, images: bool) -> bool:
    """Whether it is an array of pixels. One that may be data is a frame only if `images`."""
    if str(getattr(value, "dtype", "")) != "uint8" or not value.size or value.ndim < 2:
        return False
    large, channels = min(value.shape[:2]) >= _LEAST_SIDE, value.shape[2:]
    if channels in ((3,), (4,)):
        return images or large
    return images and large and channels in ((), (1,))


def _looks_like_a_frame(value: Any) -> bool:
    """Floats, colours first, or a tensor. As data, the model would get thousands of numbers."""
    kind, shape = str(getattr(value, "dtype", "")), getattr(value, "shape", ())
    if not ("float" in kind or kind.endswith("uint8")) or len(shape) != 3:
        return False
    channels, side, _ = sorted(shape)
    return channels in (1, 3, 4) and side >= _LEAST_SIDE


def _png(image: Any) -> bytes:
    from PIL import Image

    if not _is_pil(image):
        image = Image.fromarray(image[:, :, 0] if image.shape[2:] == (1,) else image)
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"it has more than {MAX_PIXELS // 10**6} million pixels")
    exif = image.getexif()  # which may say that it is to be turned
    image = image if image.mode in _PNG_MODES else image.convert("RGB")
    image.save(file := io.BytesIO(), "PNG", exif=exif or None)
    return file.getvalue()
