"""A vision-language model's own processor: an image's tokens, and its pixels as tensors."""

import inspect
import io
import json
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.images.files import NEEDS_EXTRA, digest_of, picture, require_room_for
from rollstream.images.store import ImageStore
from rollstream.schemas.errors import BadRecord, InputError, one_line
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.rollouts import ImageRef, Trajectory

_REMEMBERED = 16_384


class _ProcessedImage(NamedTuple):
    tokens: NDArray[np.int32]
    pixels: int


def vision_for(recipe: Recipe, folder: Path) -> "Vision | None":
    return Vision(recipe, folder) if recipe.model.images else None


class Vision:
    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self.processor = _processor(
            folder, json.dumps(recipe.model.image_options), recipe.model.trust_remote_code
        )
        self.token = str(self.processor.image_token)
        self._token_id = int(self.processor.tokenizer.convert_tokens_to_ids(self.token))
        # In Gemma 3 the template's token only begins an image, and another holds its features.
        own = [each for each in self.processor.image_token_ids if each is not None]
        self._feature_id = self._token_id if self._token_id in own or not own else own[0]
        others = (*self.processor.video_token_ids, *self.processor.audio_token_ids)
        replaced = dict.fromkeys((self._token_id, self._feature_id, *others))
        self.reserved: list[int] = [each for each in replaced if each is not None]
        """Tokens that the model replaces, so that none may be sampled."""
        self.store = ImageStore(recipe)
        self._seen: OrderedDict[str, _ProcessedImage] = OrderedDict()
        self._lock = threading.Lock()

    def admit(self, data: bytes) -> str:
        """Processes an image without storing it, and returns the digest by which to encode it."""
        self.tokens_of(digest := digest_of(data), data)
        return digest

    def tokens_of(self, digest: str, data: bytes | None = None) -> NDArray[np.int32]:
        """What stands in a prompt in the place of the template's one image token."""
        return self._processed(digest, data).tokens

    def locate(self, digests: Sequence[str], tokens: NDArray[np.int32]) -> list[ImageRef]:
        """Where each of the images begins. Raises InputError unless the tokens are just theirs."""
        self._require_room(digests)
        places = np.flatnonzero(np.isin(tokens, self.reserved))
        expected = [own[np.isin(own, self.reserved)] for own in map(self.tokens_of, digests)]
        counts = [len(each) for each in expected]
        if not np.array_equal(tokens[places], np.concatenate([tokens[:0], *expected])):
            raise InputError(
                f"{len(digests)} image(s) need {sum(counts):,} of the token {self.token}, and "
                f"{len(places):,} such tokens are there"
            )
        firsts = places[np.cumsum([0, *counts])[:-1]].tolist()
        return [ImageRef(digest=each, at=at) for each, at in zip(digests, firsts, strict=True)]

    def locate_first(self, digests: Sequence[str], tokens: NDArray[np.int32]) -> list[ImageRef]:
        """`locate` for a conversation's beginning, which may end before the later images."""
        sizes = (np.isin(self.tokens_of(each), self.reserved).sum() for each in digests)
        there = np.isin(tokens, self.reserved).sum()
        return self.locate(digests[: sum(end <= there for end in accumulate(sizes))], tokens)

    def misfit(self, trajectories: Sequence[Trajectory]) -> BadRecord | None:
        """Why the model cannot take their images, if it cannot."""
        try:
            for trajectory in trajectories:
                own = (each for segment in trajectory.segments for each in segment.images or ())
                self._require_room(dict.fromkeys(each.digest for each in own))
            for segment in (each for t in trajectories for each in t.segments):
                images = segment.images or []
                if self.locate([each.digest for each in images], segment.tokens) != images:
                    raise InputError("an image does not begin where its segment says")
                for each in images:
                    self.store.get(each.digest)
        except InputError as error:
            return BadRecord("bad_image", str(error))
        return None

    def inputs(self, model: Any, tokens: Any, rows: Sequence[Sequence[bytes]]) -> dict[str, Any]:
        """What a model takes beside these rows of tokens, which have those images."""
        decoded = cache(picture)  # a group's rows have the same images
        if not (pictures := [list(map(decoded, row)) for row in rows if row]):
            return {}
        found = dict(self.processor.image_processor(images=pictures, return_tensors="pt"))
        found["mm_token_type_ids"] = (tokens == self._feature_id).long()
        if model.config.model_type == "gemma3":  # by which an image's tokens see each other
            found["token_type_ids"] = found["mm_token_type_ids"]
        names = inspect.signature(type(model.base_model).forward).parameters
        return {name: value.to(tokens.device) for name, value in found.items() if name in names}

    @cached_property
    def blank(self) -> tuple[bytes, NDArray[np.int32]]:
        """A small image and its tokens."""
        from PIL import Image

        Image.new("RGB", (64, 64), "white").save(file := io.BytesIO(), "PNG")
        return file.getvalue(), self.tokens_of(self.admit(file.getvalue()))

    def _require_room(self, digests: Iterable[str]) -> None:
        for pixels in accumulate(self._processed(each).pixels for each in digests):
            require_room_for(pixels)

    def _processed(self, digest: str, data: bytes | None = None) -> _ProcessedImage:
        if (seen := self._seen.get(digest)) is None:
            image = picture(self.store.get(digest) if data is None else data)
            try:
                found = self.processor(
                    text=[self.token], images=[[image]], add_special_tokens=False
                )
            except ValueError as error:
                raise InputError(f"the model cannot take an image: {one_line(error)}") from None
            tokens = np.array(found["input_ids"][0], np.int32)
            seen = _ProcessedImage(tokens, image.width * image.height)
        with self._lock:
            self._seen[digest] = seen
            self._seen.move_to_end(digest)
            if len(self._seen) > _REMEMBERED:
                self._seen.popitem(last=False)
        return seen


@lru_cache(maxsize=4)
def _processor(folder: Path, options: str, trusted: bool) -> Any:
    """Loads the processor, once, since each load reads the whole tokenizer."""
    try:
        import torchvision  # noqa: F401
    except ImportError:
        raise InputError(NEEDS_EXTRA) from None
    from transformers import AutoProcessor

    try:
        processor: Any = AutoProcessor.from_pretrained(folder, trust_remote_code=trusted)
        processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))
    except Exception as error:  # transformers has no common base for its errors
        raise InputError(
            f"model.images is set, but {folder} has no processor for images: {one_line(error)}"
        ) from None
    for name, value in json.loads(options).items():
        if (known := getattr(processor.image_processor, name, ...)) is ...:
            raise InputError(f"model.image_options: the model's processor has no {name!r}")
        if isinstance(value, dict) and known is not None:  # a size has a class of its own
            value = type(known)(**value)
        setattr(processor.image_processor, name, value)
    return processor
