"""Keeps a row whose image, audio or video is not loaded from being trained as text."""

import re

from rollstream.data.columns import Row, how_to_hide, unmapped
from rollstream.data.examples import UnfitRow
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.data import DataSettings

_KINDS = ("image", "audio", "video")
_ENDINGS = ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_1")
_COLUMNS = {kind + ending: kind for kind in _KINDS for ending in _ENDINGS}
_SOURCE = re.compile(
    r"\A(data:|https?://|/9j/|iVBOR)|\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp[34]|flac|ogg|opus|m4a"
    r"|avi|mov|mkv|webm)\Z",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"<\|?(image|audio|video)(?:[ _]?\d+)?\|?>")
_ABOUT_MARKUP = re.compile(r"</\w+>|`|\b(tags?|elements?|html5?|svg|xml)\b", re.IGNORECASE)


def why_not_loaded(kind: str) -> str:
    if kind == "image":
        return "images are loaded only in RL, with model.images=true"
    return f"{kind} is never loaded"


def kind_of_part(name: str) -> str | None:
    return next((kind for kind in _KINDS if kind in name), None)


def refuse_media_columns(row: Row, settings: DataSettings, *, has_images: bool = False) -> None:
    """Refuses a row with media that the model would not get. `has_images` exempts images."""
    for name, column in unmapped(row, settings, _COLUMNS).items():
        kind, value = _COLUMNS[name], row[column]
        if kind == "image" and has_images:
            continue
        # An `image` may be a container's, and a `video` a title.
        if isinstance(value, list | dict | bytes) or _SOURCE.search(str(value)):
            raise InputError(
                f"the model would not get the {kind} in {column!r}: {why_not_loaded(kind)}. "
                f"If the text is enough, {how_to_hide(column)}"
            )


def refuse_placeholders(messages: list[Message]) -> None:
    """Raises UnfitRow for a prompt with `<image>` or the like. RL stops; SFT and pairs count."""
    for text in (each["content"] for each in messages if each["role"] == "user"):
        if (found := _PLACEHOLDER.search(text)) and (
            text.startswith(found[0] + "\n") or not _ABOUT_MARKUP.search(text)
        ):
            cause = f"the prompt has {found[0]}, and {why_not_loaded(found[1])}"
            raise UnfitRow("no_media", f"{cause}. If it is meant as text, put it in backticks")
