"""A model's own mask for plain rows of tokens, made a block of queries at a time."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rollstream.model.tree_masks import MaskBlock


class RowMask:
    """One pass's. It keeps what transformers would have made the whole mask from."""

    def __init__(self, make: Callable[..., Tensor], settings: dict[str, Any]) -> None:
        self._make, self._settings = make, settings
        self._keys: dict[tuple[int, int], slice] = {}
        self.window: int | None = settings.get("local_size")
        length, padding = settings["kv_length"], settings.get("attention_mask")
        self.is_causal = bool(
            settings.get("allow_is_causal_skip", True)
            and settings["q_length"] == length
            and (self.window is None or length < self.window)
            and (padding is None or padding.all())
        )
        """Whether each token sees just the earlier ones, which a fused kernel needs no mask for."""

    def block(self, queries: slice) -> MaskBlock:
        if (name := (queries.start, queries.stop)) not in self._keys:
            mask = self._part(queries, slice(0, self._settings["kv_length"]))
            best = mask.amax((0, 1, 2))
            seen = (best == 0 if best.is_floating_point() else best).nonzero()
            self._keys[name] = slice(int(seen[0]), int(seen[-1]) + 1)
        return MaskBlock(queries, self._keys[name], self._part(queries, self._keys[name]))

    def whole(self) -> Tensor:
        return self._part(*(slice(0, self._settings[name]) for name in ("q_length", "kv_length")))

    def _part(self, queries: slice, keys: slice) -> Tensor:
        own = {
            "q_length": queries.stop - queries.start,
            "q_offset": self._settings.get("q_offset", 0) + queries.start,
            "kv_length": keys.stop - keys.start,
            "kv_offset": self._settings.get("kv_offset", 0) + keys.start,
            "allow_is_causal_skip": False,
        }
        return self._make(**self._settings | own)
