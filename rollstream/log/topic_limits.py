"""Finding the nearest topic settings that a managed cluster takes.

Kafka has no request that tells a cluster's limits. Its refusals mostly name the setting and the
limit, in words that differ by vendor, so only the names and numbers in them are read.
"""

import re
from collections.abc import Collection, Mapping

from aiokafka.errors import InvalidConfigurationError, PolicyViolationError

REFUSED_SETTINGS = (PolicyViolationError.errno, InvalidConfigurationError.errno)
_NUMBER = r"(?<![\w.-])\d+(?:\.\d+)?(?![\w-]|\.\w)"


class Tuning:
    """Settings that a run can do without. Each refusal moves one to its limit, or leaves it out."""

    def __init__(self, wanted: Mapping[str, str]) -> None:
        self.values = dict(wanted)
        self._wanted = wanted
        self._tried = {key: {float(value)} for key, value in wanted.items()}

    def adjust(self, refusal: str, required: Collection[str]) -> bool:
        """False if no other tuning can help."""
        names = "|".join(map(re.escape, [*self.values, *required, "replication factor"]))
        _, *parts = re.split(rf"(?<![\w.])({names})(?!\.?\w)", refusal)
        for key, words in zip(parts[::2], parts[1::2], strict=True):
            if key in self.values:
                self._move(key, re.findall(_NUMBER, words))
                return True
        if parts or not self.values:
            return False
        self.values.popitem()  # the last matters least
        return True

    def changes(self) -> list[str]:
        return [
            f"{key}={self.values.get(key, 'its default')} in place of {value}"
            for key, value in self._wanted.items()
            if self.values.get(key) != value
        ]

    def _move(self, key: str, numbers: list[str]) -> None:
        if new := [number for number in numbers if float(number) not in self._tried[key]]:
            self.values[key] = min(new, key=lambda n: abs(float(n) - float(self._wanted[key])))
            self._tried[key].add(float(self.values[key]))
        else:
            del self.values[key]
