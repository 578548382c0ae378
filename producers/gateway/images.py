"""A request's images. A dialect only notes where they are."""

from rollstream.images.files import MAX_IMAGES, from_data_url, pixels_in, require_room_for
from rollstream.images.markers import EDGE, marker
from rollstream.images.vision import Vision
from rollstream.producers.gateway.chat_request import ChatRequest
from rollstream.producers.gateway.dialects.reading import not_text
from rollstream.schemas.errors import InputError


def settle_images(ask: ChatRequest, vision: Vision | None) -> None:
    """Decoding blocks. Afterwards, only this request's own images have markers in its text."""
    if vision is None and not ask.noted_images:
        return
    texts, pixels = {}, 0
    for number, (key, noted) in enumerate(ask.noted_images.items()):
        if vision is None:
            texts[key] = not_text(ask, noted.param, noted.kind)
            continue
        try:
            if number >= MAX_IMAGES:
                raise InputError(f"a request holds at most {MAX_IMAGES:,} images")
            require_room_for(pixels := pixels + pixels_in(data := from_data_url(noted.url)))
            ask.images[digest := vision.admit(data)] = data
            texts[key] = marker(digest)
        except InputError as error:
            ask.refuse(noted.param, str(error))
            texts[key] = f"[{noted.kind}]"
    for message in ask.messages:
        pieces = message["content"].split(EDGE)
        message["content"] = "".join(texts.get(piece, piece) for piece in pieces)
