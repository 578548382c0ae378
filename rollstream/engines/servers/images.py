"""Images as a server takes them: inside the request, and with one token in the place of each.

A server puts each image's tokens back itself, so it is asked which tokens it has ended up with.
"""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.servers.client import Json, ServerClient, ServerRefused
from rollstream.images.files import picture
from rollstream.images.vision import Vision
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.text.model_files import fetch_model
from rollstream.text.model_folder import CONFIG, read_json

MAX_ENCODED_BYTES = 256_000_000
"""Of all images in one request."""
NO_DOWNLOADS = ["--allowed-media-domains", "nothing.invalid"]
"""For either server, which would fetch any address that a request names."""
ECHO = "prompt_token_ids"


@dataclass(frozen=True)
class PromptImages:
    urls: list[str]
    spans: list[tuple[int, int]]
    """Where each image's tokens begin and end."""
    placeholder: int

    def collapse(self, tokens: NDArray[np.int32]) -> list[int]:
        """The prompt, or anything that goes on from it, with one placeholder for each image."""
        collapsed: list[int] = tokens.tolist()
        for start, stop in reversed(self.spans):
            collapsed[start:stop] = [self.placeholder]
        return collapsed


class ServerImages:
    """Prepares a run's images for its servers. The methods block."""

    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self.recipe, self.vision = recipe, Vision(recipe, folder)
        self._placeholder = self.vision.processor.tokenizer.convert_tokens_to_ids(self.vision.token)
        # SGLang fails on a prompt that ends in the token which opens an image.
        opening = read_json(folder / CONFIG).get("vision_start_token_id")
        self.banned = frozenset(
            [*self.vision.reserved, *([] if opening is None else [int(opening)])]
        )
        """Tokens that no reply may hold."""
        self._url_of = lru_cache(maxsize=16)(_lossless_url)

    def in_prompt(self, tokens: NDArray[np.int32], files: Sequence[bytes]) -> PromptImages | None:
        """None without images. Raises InputError unless the tokens hold just these."""
        vision, urls, spans = self.vision, [], []
        for data, image in zip(
            files, vision.locate([*map(vision.admit, files)], tokens), strict=True
        ):
            own = vision.tokens_of(image.digest, data)
            start = image.at - int(np.isin(own, vision.reserved).argmax())
            if not np.array_equal(tokens[start : start + len(own)], own):
                raise InputError("an image's tokens are not those that its processor gives")
            spans.append((start, start + len(own)))
            urls.append(self._url_of(data))
            if sum(map(len, urls)) > MAX_ENCODED_BYTES:
                raise InputError(
                    f"a prompt's images take over {MAX_ENCODED_BYTES // 10**6} MB as PNG in "
                    "base64, which is the most that a server is sent"
                )
        return PromptImages(urls, spans, self._placeholder) if urls else None


def server_images(recipe: Recipe) -> ServerImages | None:
    if not recipe.model.images:
        return None
    return ServerImages(recipe, fetch_model(recipe.model.path, weights=False))


def settings_of(vision: Vision) -> Json:
    """All of its image processor's."""
    return dict(json.loads(vision.processor.image_processor.to_json_string()))


def as_flag(settings: Json) -> str:
    """Without spaces, at which Compose's shell would split it."""
    return json.dumps(settings, separators=(",", ":"))


def require_same_tokens(api: ServerClient, tokens: NDArray[np.int32], echo: object) -> None:
    if not isinstance(echo, list):
        raise ServerRefused(f"{api} does not say which tokens it has made of a prompt with images")
    if echo != (ours := tokens.tolist()):
        same = (its == own for its, own in zip(echo, ours, strict=False))
        at = next((n for n, each in enumerate(same) if not each), min(len(echo), len(ours)))
        raise ServerRefused(
            f"{api} makes other tokens of a prompt with images than the trainer reads: "
            f"{len(echo):,} for our {len(ours):,}, which differ from position {at:,} on"
        )


def _lossless_url(data: bytes) -> str:
    """The trainer's own picture: servers decode, turn and flatten a file in ways of their own."""
    picture(data).save(file := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
