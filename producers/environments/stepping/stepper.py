"""Calls the `reset` and `step` of an object of the user's, in the forms that people write them."""

import json
import random
import re
import sys
import zlib
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from rollstream.producers.environments.image_parts import as_json
from rollstream.producers.user_code.functions import Parameters, awaited, show
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_functions import describe

_INTEGER = re.compile(r"-?[0-9]{1,18}")
_FORMS = "(observation, reward, done) or (observation, reward, terminated, truncated, info)"


def has_steps(made: object) -> bool:
    """Whether a class or an object is played by its steps. With `tools`, it is played by those."""
    methods = (getattr(made, name, None) for name in ("reset", "step"))
    return all(map(callable, methods)) and not hasattr(made, "tools")


def seed_of(row: dict[str, Any]) -> int:
    """The row's own seed, or one that follows from it. So a group's rollouts all get the same."""
    if isinstance(seed := row.get("seed"), int) and 0 <= seed < 2**32:
        return seed
    return zlib.crc32(json.dumps(row, sort_keys=True).encode()) >> 1


def seed_globals(seed: int) -> None:
    """Seeds the global generators, which an episode has to itself in its fork."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


class Stepper:
    """Answers as `stepping/episode.py` describes."""

    def __init__(self, own: Any, task: dict[str, Any], images: bool) -> None:
        self._own, self._task, self._images = own, task, images
        self._choices: range | None = None
        space = getattr(own, "action_space", None)
        if (kind := type(space).__name__) == "Discrete":
            first = int(getattr(space, "start", 0))
            self._choices = range(first, first + int(own.action_space.n))
        elif kind != "Text" and hasattr(space, "sample"):
            raise InputError(f"has the action space {kind}: wrap it so that step takes text")

    def reset(self, seed: int) -> dict[str, Any]:
        seed_globals(seed)
        offered = {"seed": seed, "task": self._task}
        parameters = Parameters(self._own.reset)
        passed = {name: each for name, each in offered.items() if name in parameters.named}
        first = awaited(self._own.reset(**passed | parameters.accepted({"seed": seed})))
        if isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], Mapping):
            first = first[0]
        instructions = getattr(self._own, "instructions", "")
        if not isinstance(instructions, str):
            raise InputError("has `instructions` that are not text")
        return {"instructions": instructions, "players": self._players()} | self._seen(first)

    def step(self, reply: str) -> dict[str, Any]:
        try:
            result = awaited(self._own.step(self._action(reply)))
        except ValueError as error:
            return {"refused": str(error)}
        except (LookupError, ArithmeticError) as error:  # a tool may refuse with these
            raise InputError(f"raised {describe(error)} (ValueError refuses an action)") from None
        if not (isinstance(result, tuple | list) and 3 <= len(result) <= 5):
            raise InputError(f"returned {show(result)}, not {_FORMS}")
        observation, reward = result[:2]
        # The fourth of four is `info`, or `truncated` with no `info` after it.
        truncates = len(result) == 5 or _is_flag(result[-1])
        flags = result[2:4] if truncates else result[2:3]
        if not all(map(_is_flag, flags)):
            raise InputError(f"returned {show(result)}, not {_FORMS}, with True or False as flags")
        if isinstance(reward, Mapping):
            reward = {_name(player): each for player, each in reward.items()}
        ending = {"reward": to_jsonable_python(reward, fallback=_plain), "done": any(flags)}
        return ending if ending["done"] else ending | self._seen(observation)

    def _action(self, reply: str) -> str | int:
        if (choices := self._choices) is None:
            return reply
        numbers = _INTEGER.findall(reply)
        if not numbers or int(numbers[-1]) not in choices:
            raise ValueError(f"end your reply with a number from {choices[0]} to {choices[-1]}")
        return int(numbers[-1])

    def _players(self) -> list[str]:
        """Their names, if it says who is to move. A `player` alone may be anything."""
        named = hasattr(self._own, "players") and hasattr(self._own, "player")
        return list(map(_name, self._own.players)) if named else []

    def _seen(self, observation: object) -> dict[str, Any]:
        if observation is None:
            raise InputError('returned None as the observation: return "" if there is none')
        player = _name(self._own.player) if self._players() else None
        if player and player not in self._players():
            raise InputError(f"left the move to {show(player)}, who is not in `players`")
        return {"observation": as_json(observation, self._images, _plain), "player": player}


def _name(player: object) -> str:
    return player if isinstance(player, str) else f"player_{player}"


def _is_flag(value: object) -> bool:
    return isinstance(value.tolist() if hasattr(value, "tolist") else value, bool)


def _plain(other: Any) -> Any:
    """What stands for a value that has no JSON form of its own."""
    if hasattr(other, "tolist"):
        return other.tolist()
    if (text := str(other)) == object.__repr__(other):
        raise InputError(f"returned a {type(other).__name__}, which has no text or JSON form")
    return text
