"""The groups that a stage has finished with, in one partition."""

from itertools import islice

from rollstream.schemas.base import Count, Part, below_floor, ticket_number

OUTSIDE_WINDOW = 10_000


class Mark(Part):
    offset: Count
    """Of the record that closed the group."""
    rewards: dict[str, float | None] = {}
    """By rollout, to tell a harmless repeat from a record that came too late."""


class ClosedGroups:
    """Remembers tickets down to the floor, and the last OUTSIDE_WINDOW outside groups."""

    def __init__(self, floor: int = 0, marks: dict[str, Mark] | None = None) -> None:
        self.floor = floor
        self._tickets: dict[str, Mark] = {}
        self._outside: dict[str, Mark] = {}
        self._unsaved: dict[str, Mark] = {}
        for group, mark in sorted((marks or {}).items(), key=lambda item: item[1].offset):
            self._marks_of(group)[group] = mark

    def __contains__(self, group: str) -> bool:
        return group in self._marks_of(group) or below_floor(group, self.floor)

    def mark(self, group: str) -> Mark | None:
        return self._marks_of(group).get(group)

    def close(self, group: str, mark: Mark) -> None:
        self._marks_of(group)[group] = self._unsaved[group] = mark

    def raise_floor(self, floor: int) -> None:
        self.floor = max(self.floor, floor)

    def take_unsaved(self) -> dict[str, Mark]:
        unsaved, self._unsaved = self._unsaved, {}
        return unsaved

    def forget(self, reread_from: int) -> list[str]:
        """Forgets old groups, but none that a new owner would meet again as it rereads the log."""
        surplus = islice(self._outside.items(), max(0, len(self._outside) - OUTSIDE_WINDOW))
        forgotten = [group for group, mark in surplus if mark.offset < reread_from]
        forgotten += [group for group in self._tickets if below_floor(group, self.floor)]
        for group in forgotten:
            del self._marks_of(group)[group]
        return forgotten

    def _marks_of(self, group: str) -> dict[str, Mark]:
        return self._outside if ticket_number(group) is None else self._tickets
