"""An image's bytes, from a path or a data URL, and the picture in them."""

import base64
import hashlib
import io
import math
import os
import warnings
from typing import Any

from rollstream.schemas.errors import InputError, one_line, to_install

MAX_IMAGE_BYTES = 32_000_000
MAX_PIXELS = 64_000_000
MAX_IMAGES, MAX_PROMPT_PIXELS = 1024, 500_000_000
"""In one prompt, whose pictures are all in memory at once."""

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_TOO_LARGE = f"is larger than {MAX_IMAGE_BYTES // 10**6} MB"
NEEDS_EXTRA = f"model.images needs the `vision` extra: {to_install('vision')}"


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def as_data_url(data: bytes) -> str:
    return f"data:{_opened(data).get_format_mimetype()};base64,{base64.b64encode(data).decode()}"


def from_data_url(url: str) -> bytes:
    head, _, text = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise InputError(
            f"the image {one_line(url, 60)} is no base64 data URL, and addresses are not fetched"
        )
    if len(text) > MAX_IMAGE_BYTES * 4 // 3 + 4:
        raise InputError(f"an image {_TOO_LARGE}")
    try:
        return base64.b64decode(text)
    except ValueError:
        raise InputError("an image's data URL is not valid base64") from None


def from_file(path: str) -> bytes:
    try:
        if not os.path.isfile(path):
            raise InputError(f"the image {one_line(path)} is no file")
        if os.path.getsize(path) > MAX_IMAGE_BYTES:
            raise InputError(f"the image {one_line(path)} {_TOO_LARGE}")
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise InputError(f"cannot read the image {one_line(path)}: {error.strerror}") from None


def pixels_in(data: bytes) -> int:
    """Counts pixels from the header alone, so a file that is cut short passes."""
    return math.prod(_opened(data).size)


def require_room_for(pixels: int) -> None:
    if pixels > MAX_PROMPT_PIXELS:
        raise InputError(
            f"a prompt's images have more than {MAX_PROMPT_PIXELS // 10**6} million pixels in all"
        )


def picture(data: bytes) -> Any:
    """Decodes it as a viewer shows it: in RGB, upright, and on white where it is transparent."""
    opened = _opened(data)
    from PIL import Image, ImageOps

    try:
        upright = ImageOps.exif_transpose(opened)
        if upright.mode.startswith("I"):  # 16 bits, which would be cut off at 255
            upright = upright.convert("I").point(lambda value: value / 256)
        page = Image.new("RGBA", upright.size, "white")
        return Image.alpha_composite(page, upright.convert("RGBA")).convert("RGB")
    except Exception as error:  # each decoder fails in its own way
        raise InputError(f"an image is damaged or cut short: {one_line(error)}") from None


def _opened(data: bytes) -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise InputError(NEEDS_EXTRA) from None
    too_many = InputError(f"an image has more than {MAX_PIXELS // 10**6} million pixels")
    try:
        with warnings.catch_warnings(action="ignore"):
            opened = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise too_many from None
    except Exception:
        raise InputError(f"an image is damaged, or none of {', '.join(_FORMATS)}") from None
    if opened.width * opened.height > MAX_PIXELS:
        raise too_many
    return opened
