"""Logs of rollouts that are written directly, and judged by the real grouper and masks."""

import asyncio
from collections import Counter
from functools import partial

from rollstream.consumers.closed import ClosedGroups
from rollstream.consumers.grouper.grouper import Grouper
from rollstream.consumers.masker.masker import apply_masks
from rollstream.log.parts import Entry
from rollstream.log.topics import Topic
from rollstream.schemas.base import ticket_group
from rollstream.schemas.records import DispatcherState, Drop, Span, Task, Ticket
from rollstream.schemas.rollouts import Failure, Group, Segment
from rollstream.text.model_files import ModelFacts
from tests.support.records import trajectory, weights

ROOMY = ModelFacts(vocab_size=10**6, context_length=10**6, end_tokens=frozenset())


def ticket(number, row, source="train.jsonl:1", dataset=None, size=2, version=0):
    return Ticket(
        group=ticket_group(number),
        number=number,
        task=Task(row=row, source=source, dataset=dataset),
        group_size=size,
        min_version=version,
        deadline=0.0,
        trajectories_offset=0,
        dispatcher=DispatcherState(clock=0.0, open=[], weights_offset=0, drops_offsets=[]),
    )


def failure(group, number=0, size=2, reason="reward_error", detail="ZeroDivisionError"):
    own = f"{group}-{number}"
    return Failure(group=group, group_size=size, rollout=own, reason=reason, detail=detail)


class Script:
    """Gathers a run's records, in `entries`. `home` gives a group's partition."""

    def __init__(self, recipe, encode=None, home=lambda group: 0, facts=ROOMY):
        self.entries = []
        self._encode = encode or (lambda text: list(text.encode()))
        self._home, self._offsets, self._tickets, self._written = home, Counter(), 0, 0
        self._grouper = Grouper(recipe, facts, home, ClosedGroups())

    @classmethod
    def for_log(cls, log, recipe, encode=None):
        return cls(recipe, encode, partial(log.partition_of, Topic.TRAJECTORIES))

    def put(self, topic, record):
        partition = self._home(record.group) if topic == Topic.TRAJECTORIES else 0
        offset = self._offsets[topic, partition]
        self._offsets[topic, partition] += 1
        span = Span(partition=partition, first=offset, last=offset)
        self.entries.append((topic, entry := Entry(span, record.key(), record.time, record)))
        return entry

    async def send(self, *records):
        """Puts them on `trajectories`, with all that the grouper and the masker make of them."""
        for record in records:
            for topic, output in await self._grouper.handle(self.put(Topic.TRAJECTORIES, record)):
                self.put(topic, output)
                if isinstance(output, Group):
                    verdict = apply_masks(output, None, 0, None)
                    self.put(Topic.DROPS if isinstance(verdict, Drop) else Topic.SAMPLES, verdict)

    async def group(self, prompt, replies, version=0, trained=False, row=None, masked=None, **task):
        """A ticket and its rollouts. A reply is `(text, reward)`, or the text of an error."""
        row = row or {"prompt": prompt}
        issued = ticket(self._tickets, row, size=len(replies), version=version, **task)
        self._tickets += 1
        self.put(Topic.TASKS, issued)
        for number, reply in enumerate(replies):
            if isinstance(reply, str):
                await self.send(failure(issued.group, number, len(replies), detail=reply))
                continue
            tokens = self._encode(reply[0])
            said = Segment(tokens=tokens, logprobs=[-1.0] * len(tokens), version=version)
            own = {"segments": [Segment(tokens=self._encode(prompt)), said], "masked": masked}
            await self.send(trajectory(issued.group, number, float(reply[1]), len(replies), **own))
        if trained:
            self.put(Topic.WEIGHTS, weights(version + 1, [issued.group]))
        return issued.group

    def records(self, topic):
        return [entry.record for own, entry in self.entries if own == topic]

    async def write(self, log):
        """Appends what is new to a log that has had no other rollouts, so that the spans hold."""
        new, self._written = self.entries[self._written :], len(self.entries)

        async def write_topic(wanted):
            for topic, entry in new:
                if topic == wanted:
                    await log.write(topic, entry.record)

        await asyncio.gather(*map(write_topic, {topic for topic, _ in new} - {Topic.METRICS}))
