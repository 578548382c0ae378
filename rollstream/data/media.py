"""A row's images, audio and video. A row whose media are not loaded is not trained as text.

Only images can be loaded. A checked row has them in `images`, as absolute paths or data URLs.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollstream.data.columns import Row, folded, how_to_hide, unmapped
from rollstream.data.examples import Dialogue, Example, Tokenized, UnfitRow
from rollstream.images.files import (
    MAX_IMAGES,
    as_data_url,
    from_data_url,
    from_file,
    pixels_in,
    require_room_for,
)
from rollstream.images.markers import EDGE, PLACE, around_markers, marker
from rollstream.images.store import STORED, ImageStore
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.recipe.data import DataSettings
from rollstream.schemas.records import Task

FIELD = "images"
_PARTS = ("image", "image_url", "input_image")
_SOURCES = ("image", "image_url", "url", "path", "value")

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


def image_column(row: Row) -> str | None:
    filled = {folded(name): name for name, value in row.items() if value is not None}
    return filled.get(FIELD) or filled.get("image")


def with_checked_images(row: Row, folder: Path) -> Row:
    """The row with its images checked, from `images`, `image` or the parts of messages."""
    column = image_column(row) or FIELD
    given = row.get(column)
    listed = list(given) if isinstance(given, list) else [given] if given else []
    inline: list[object] = []
    row = {name: _without_parts(value, inline) for name, value in row.items() if name != column}
    if listed and any(inline):
        raise InputError(f"the row has images both in its messages and in {column!r}")
    if len(found := listed or list(filter(None, inline))) > MAX_IMAGES:
        raise InputError(f"the row has more than {MAX_IMAGES:,} images")
    checked = [_checked(each, folder) for each in found]
    require_room_for(sum(pixels for _, pixels in checked))
    return row | {FIELD: [source for source, _ in checked]}


def lists_images(row: Row) -> bool:
    """Whether it has images in the form of a checked row."""
    return isinstance(row.get(FIELD), list) and bool(row[FIELD])


def image_bytes(source: str) -> bytes:
    """Reads one of a checked row's `images`."""
    return from_data_url(source) if source.startswith("data:") else from_file(source)


def images_of(task: Task, store: ImageStore) -> list[bytes]:
    def read(source: str) -> bytes:
        if source.startswith(STORED):
            return store.get(source.removeprefix(STORED))
        return image_bytes(source)

    sources: Any = task.row.get(FIELD) or []
    return list(map(read, sources))


def with_stored_images(task: Task, store: ImageStore) -> Task:
    """Stores the task's images, so that its ticket has no pixels and names no local file."""
    stored = [STORED + store.put(data) for data in images_of(task, store)]
    return task.model_copy(update={"row": task.row | {FIELD: stored}})


def with_markers(messages: list[Message], digests: list[str]) -> list[Message]:
    return with_places_filled(messages, list(map(marker, digests)))


def with_places_filled(messages: list[Message], images: list[str]) -> list[Message]:
    """Puts each image's text where the next `<image>` is, or else before the first question."""
    shown = [each | {"content": each["content"].replace(EDGE, "")} for each in messages]
    if not require_places(shown, len(images)):
        question = next(each for each in shown if each["role"] == "user")
        question["content"] = PLACE * len(images) + question["content"]
    rest = iter(images)
    for message in shown:
        first, *others = message["content"].split(PLACE)
        message["content"] = first + "".join(next(rest) + each for each in others)
    return shown


def example_with_markers(example: Example, digests: list[str]) -> tuple[Example, list[str]]:
    """`with_markers` for an example, and the images that it shows. In a reply `<image>` is text."""
    if isinstance(example, Tokenized):
        return example, digests
    if not isinstance(example, Dialogue):
        if digests:
            raise InputError("a row with images needs messages, or a prompt under data.chat=true")
        return example, []
    given = {n: each for n, each in enumerate(example.messages) if each["role"] != "assistant"}
    places = sum(each["content"].count(PLACE) for each in given.values())
    if places and digests == digests[:places] * 2:  # both sides of a pair repeat the prompt's parts
        digests = digests[:places]
    if digests and not places:
        if any(PLACE in each["content"] for each in example.messages):
            raise InputError(f"only a reply has {PLACE}, and a model cannot write an image")
        if all(each["role"] != "user" for each in given.values()):
            raise InputError("the row has images, but no user's message to show them in")
    shown = (
        dict(zip(given, with_markers([*given.values()], digests), strict=True)) if digests else {}
    )
    messages = [
        shown.get(number) or each | {"content": each["content"].replace(EDGE, "")}
        for number, each in enumerate(example.messages)
    ]
    return replace(example, messages=messages), digests


def with_image_parts(message: Message, store: ImageStore) -> Message:
    """Turns a message's markers into OpenAI's parts, which a task's row may have too."""
    texts, digests = around_markers(message["content"])
    if not digests:
        return message
    parts: list[dict[str, Any]] = [{"type": "text", "text": texts[0]}]
    for digest, text in zip(digests, texts[1:], strict=True):
        image = {"type": "image_url", "image_url": {"url": as_data_url(store.get(digest))}}
        parts += [image, {"type": "text", "text": text}]
    return message | {"content": [each for each in parts if each.get("text") != ""]}


def require_places(messages: list[Message], images: int) -> int:
    if (places := sum(each["content"].count(PLACE) for each in messages)) not in (0, images):
        raise InputError(f"the prompt has {places} {PLACE}, and the row {images} image(s)")
    return int(places)


def _without_parts(value: object, found: list[object]) -> object:
    if not isinstance(value, list):
        return value
    messages = []
    for message in value:
        if isinstance(message, dict) and isinstance(parts := message.get("content"), list):
            texts = [_text_for(part, found) for part in parts]
            if PLACE in texts and all(isinstance(each, str) for each in texts):
                message = message | {"content": "".join(map(str, texts))}
        messages.append(message)
    return messages


def _text_for(part: object, found: list[object]) -> object:
    if not isinstance(part, dict):
        return part
    if part.get("type") not in _PARTS:
        return part.get("text", part.get("value") if part.get("type") == "text" else None)
    found.append(next(filter(None, map(part.get, _SOURCES)), None))
    return PLACE


def _checked(given: object, folder: Path) -> tuple[str, int]:
    """Checks an image, and returns its source and its number of pixels."""
    if isinstance(given, dict):  # Hugging Face's, or OpenAI's
        given = next(filter(None, map(given.get, ("bytes", "path", "url", "image"))), None)
    if isinstance(given, bytes):
        return as_data_url(given), pixels_in(given)
    if not isinstance(given, str):
        raise InputError(f"an image must be a path, a data URL or bytes: {one_line(given, 60)}")
    if given.startswith(("data:", "http://", "https://")):
        return given, pixels_in(from_data_url(given))
    data = from_file(path := str((folder / given.removeprefix("file://")).absolute()))
    try:
        return path, pixels_in(data)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def why_not_loaded(kind: str) -> str:
    if kind == "image":
        return "images are loaded only with model.images=true, from `images` or a message's parts"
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
