"""Images within the text of an episode's messages, so that those stay strings in the worker.

An image is its data URL between two separators. The separator is random and never leaves this
process, so no text from a tool, a user or the model can pass for an image.
"""

import json
import secrets
from typing import Any

from rollstream.data.media import FIELD, image_bytes, with_places_filled
from rollstream.images.files import as_data_url, from_data_url
from rollstream.images.markers import EDGE, PLACE
from rollstream.producers.chat_clients.endpoint import Endpoint
from rollstream.producers.chat_clients.interface import ChatClient
from rollstream.producers.environments.image_parts import NEEDS_IMAGES
from rollstream.producers.jobs import RolloutFailed
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError

_SEPARATOR = EDGE + secrets.token_hex(16)
_IMAGE_PARTS = ("image", "image_url", "input_image")
_TEXT_PARTS = ("text", "input_text")
_MEDIA_TYPES = {"mimeType", "mime_type", "media_type"}
_KEYS_OF_A_PART = {"type", "image", "image_url", "detail", "source", "data", *_MEDIA_TYPES}
_KEYS_OF_A_PART |= {"annotations", "meta", "_meta"}  # MCP's


def inlined(value: Any, images: bool) -> Any:
    """JSON data with text for each image part and each list of parts. Raises InputError."""
    if isinstance(value, dict):
        if (url := _url_of(value)) and (images or url.startswith("data:")):
            if not images:
                raise InputError(NEEDS_IMAGES)
            try:
                return _inline(from_data_url(url))
            except InputError as error:
                raise InputError(f"returned a bad image: {error}") from None
        return {name: inlined(each, images) for name, each in value.items()}
    if not isinstance(value, list):
        return value
    items = [inlined(each, images) for each in value]
    texts = [each["text"] if _is_text_part(each) else each for each in items]
    has_parts = any(isinstance(each, dict) for each in value)
    if images and has_parts and all(isinstance(each, str) for each in texts):
        return _joined(texts)
    return items


def has_image(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_image, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and _SEPARATOR in value


def row_images(row: dict[str, Any]) -> list[str]:
    """Reads a checked row's images, which blocks. Raises RolloutFailed."""
    try:
        return [_inline(image_bytes(source)) for source in row[FIELD]]
    except InputError as error:
        raise RolloutFailed("bad_task", str(error)) from None


def with_row_images(prompt: list[Message], images: list[str]) -> list[Message]:
    try:
        return with_places_filled(prompt, images) if images else prompt
    except InputError as error:
        raise RolloutFailed("bad_task", str(error)) from None


def as_text(value: object) -> str:
    """Text as it is, and other data as JSON."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()


def without_images(text: str) -> str:
    return PLACE.join(text.split(_SEPARATOR)[::2])


def as_text_only(messages: list[Message]) -> list[Message]:
    """The messages with `<image>` for each image."""
    return [
        each | {"content": without_images(each["content"])} if _shows_image(each) else each
        for each in messages
    ]


def as_taken_by(client: ChatClient, messages: list[Message]) -> list[Message]:
    """The messages with content parts for a server. A script or a local model reads text."""
    if not isinstance(client, Endpoint):
        return as_text_only(messages)
    return [
        each | {"content": _parts(each["content"])} if _shows_image(each) else each
        for each in messages
    ]


def shortened(text: str, limit: int) -> str:
    """Leaves out the middle of a text that is over the limit. Images stay, and do not count."""
    pieces = text.split(_SEPARATOR)
    if (length := sum(map(len, pieces[::2]))) <= limit:
        return text
    start, stop = limit // 2, length - limit // 2
    note = f"\n[{stop - start:,} characters left out]\n"
    for number in range(0, len(pieces), 2):
        own = pieces[number]
        middle = note if 0 <= start < len(own) else ""
        pieces[number] = own[: max(start, 0)] + middle + own[max(stop, 0) :]
        start, stop = start - len(own), stop - len(own)
    return _SEPARATOR.join(pieces)


def _inline(data: bytes) -> str:
    return f"{_SEPARATOR}{as_data_url(data)}{_SEPARATOR}"


def _url_of(part: dict[str, Any]) -> str | None:
    """What an image part names, in the forms of OpenAI, Hugging Face, MCP and Anthropic."""
    filled = {name for name, each in part.items() if each is not None}
    if part.get("type") not in _IMAGE_PARTS or not filled <= _KEYS_OF_A_PART:
        return None  # with other keys it is a record about an image, as a search gives
    source = part.get("source")
    held = source if isinstance(source, dict) else part
    if isinstance(held.get("data"), str) and held.keys() & _MEDIA_TYPES:
        return f"data:;base64,{held['data']}"
    named = part.get("image_url") or part.get("image")
    if isinstance(named, dict):
        named = _url_of(named) or named.get("url")
    return named if isinstance(named, str) else None


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, dict)
        and part.get("type") in _TEXT_PARTS
        and isinstance(part.get("text"), str)
        and all(part[name] is None for name in part.keys() - {"type", "text"})
    )


def _joined(texts: list[str]) -> str:
    """Joins parts as the gateway does: texts on lines of their own, and images with nothing."""
    pieces = texts[:1]
    for text in texts[1:]:
        touches = text.startswith(_SEPARATOR) or pieces[-1].endswith(_SEPARATOR)
        pieces.append(text if touches else f"\n{text}")
    return "".join(pieces)


def _shows_image(message: Message) -> bool:
    return isinstance(content := message.get("content"), str) and has_image(content)


def _parts(text: str) -> list[dict[str, Any]]:
    return [
        {"type": "image_url", "image_url": {"url": piece}}
        if number % 2
        else {"type": "text", "text": piece}
        for number, piece in enumerate(text.split(_SEPARATOR))
        if piece
    ]
