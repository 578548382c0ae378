"""A request's images. A dialect only notes where they are."""

from rollstream.images.files import MAX_IMAGES, from_data_url
from rollstream.images.markers import EDGE, marker
from rollstream.images.vision import Vision
from rollstream.producers.gateway.ask import Ask, NotedImage
from rollstream.producers.gateway.dialects.common import not_text
from rollstream.schemas.errors import InputError


def settle_images(ask: Ask, vision: Vision | None) -> None:
    """Decoding blocks. Afterwards, only this request's own images have markers in its text."""
    if vision is None and not ask.noted_images:
        return
    texts = {
        key: _text_for(ask, noted, vision, too_many=number >= MAX_IMAGES)
        for number, (key, noted) in enumerate(ask.noted_images.items())
    }
    for message in ask.messages:
        pieces = message["content"].split(EDGE)
        message["content"] = "".join(texts.get(piece, piece) for piece in pieces)


def _text_for(ask: Ask, noted: NotedImage, vision: Vision | None, too_many: bool) -> str:
    if vision is None:
        return not_text(ask, noted.param, noted.kind)
    try:
        if too_many:
            raise InputError(f"a request holds at most {MAX_IMAGES:,} images")
        digest = vision.admit(data := from_data_url(noted.url))
    except InputError as error:
        ask.refuse(noted.param, str(error))
        return f"[{noted.kind}]"
    ask.images[digest] = data
    return marker(digest)
