"""A recipe in the making, with what its user has yet to know and to do."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from rollstream.config.areal.config import ArealConfig
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.keys import KEYS, blocks_around
from rollstream.schemas.recipe.presets import preset_of
from rollstream.schemas.recipe.run import AGENT_REPLY_TOKENS


class RecipeDraft:
    def __init__(self, config: ArealConfig) -> None:
        self.config = config
        self.settings: dict[str, Any] = {}
        """By our dotted keys. A block that is switched on is an empty dict."""
        self.lost: dict[str, str] = {}
        """Why a key or block of AReaL's was not carried over as it is."""
        self.idle: set[str] = set()
        """Keys and blocks that have no effect in AReaL either, given the others."""
        self.to_do: list[str] = []
        self.notes: list[str] = []
        self.stand_ins: dict[str, Any] = {}
        """For what the user must add, so that the rest can be validated."""
        self._origins: dict[str, str] = {}

    def carry(self, ours: str, theirs: str) -> Any:
        self._origins[ours] = theirs
        self.settings[ours] = self.config[theirs]
        return self.settings[ours]

    def carry_all(self, ours: str, theirs: str, names: str) -> None:
        """Carries over keys that have the same name in both blocks."""
        for name in names.split():
            self.carry(f"{ours}.{name}", f"{theirs}.{name}")

    def derive(self, ours: str, theirs: str, value: object) -> None:
        self._origins[ours], self.settings[ours] = theirs, value

    def validate(self) -> None:
        try:
            Recipe.model_validate(_nested(self.settings | self.stand_ins))
        except ValidationError as invalid:
            error = invalid.errors()[0]
            ours = ".".join(part for part in error["loc"] if isinstance(part, str))
            rule = error["msg"].removeprefix("Value error, ")
            where = f"{self._origins[ours]} (our {ours})" if ours in self._origins else ours
            # A rule about several keys names them by their last word.
            words = re.findall(r"\w+", rule)
            named = {key for key in self._origins if key.rpartition(".")[2] in words}
            theirs = ", ".join(sorted(self._origins[key] for key in named - {ours}))
            hint = f" (see {theirs})" if theirs else ""
            problem = f"no recipe matches: {where}{where and ': '}{rule}{hint}"
            raise self.config.error(problem) from None

    def tree(self) -> dict[str, Any]:
        """The recipe's blocks in the manual's order, without what its defaults say already."""
        preset = preset_of(self.settings["algorithm"])
        if any(key.startswith(("agent", "gateway")) for key in self.settings | self.stand_ins):
            preset = preset | {"rollout.max_new_tokens": AGENT_REPLY_TOKENS}

        def is_default(key: str) -> bool:
            value, default = self.settings[key], preset.get(key, KEYS[key].default)
            if value == {}:
                return default is not None
            # The default of `steps` depends on `epochs`.
            same = value == (list(default) if isinstance(default, tuple) else default)
            return same and key not in ("algorithm", "train.steps")

        kept = (key for key in KEYS if key in self.settings and not is_default(key))
        return _nested({key: self.settings[key] for key in kept})


def _nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        block = tree
        for name in blocks_around(key):
            block = block.setdefault(name.rpartition(".")[2], {})
        block.setdefault(key.rpartition(".")[2], {} if value == {} else value)
    return tree
