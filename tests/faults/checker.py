"""Compares a run's topics with what its processes journalled outside Kafka."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from rollstream.log.topics import Topic
from tests.faults.hooks import digest


@dataclass(frozen=True)
class Evidence:
    journal: list
    settled: int
    """The run was left to go on until the groups of this many journal lines had their turn."""
    topics: dict
    """Each topic's entries."""

    @classmethod
    async def gather(cls, log, journal, settled):
        wanted = (Topic.TRAJECTORIES, Topic.SAMPLES, Topic.WEIGHTS, Topic.DROPS)
        return cls(journal, settled, {t: [e async for e in log.scan(t)] for t in wanted})

    def records(self, topic, kind):
        return [e.record for e in self.topics[topic] if getattr(e.record, "type", None) == kind]

    def lines(self, *kinds):
        return [line for line in self.journal if line["kind"] in kinds]


def violations(evidence):
    return [*_lost(evidence), *_repeated(evidence), *_versions(evidence), *_dropped(evidence)]


def summary(evidence):
    committed = {event.uri for event in evidence.records(Topic.WEIGHTS, "weights")}
    acknowledged = evidence.lines("trajectory")
    slots = {(line["group"], _slot(line["slot"], line["rollout"])) for line in acknowledged}
    samples = [sample.group for sample in evidence.records(Topic.SAMPLES, "sample")]
    return {
        "versions": len(committed),
        "aborted versions": sum(e["uri"] not in committed for e in evidence.lines("published")),
        "acknowledged trajectories": len(acknowledged),
        "rollouts made twice": len(acknowledged) - len(slots),
        "samples delivered twice": len(samples) - len(set(samples)),
        "rejected records": dict(Counter(d.reason for d in evidence.records(Topic.DROPS, "drop"))),
    }


def _slot(slot, rollout):
    return rollout if slot is None else slot


def _lost(evidence):
    logged = {(t.rollout, digest(t)) for t in evidence.records(Topic.TRAJECTORIES, "trajectory")}
    samples = {entry.span: entry.record for entry in evidence.topics[Topic.SAMPLES]}
    trained = {
        (each.group, _slot(each.slot, each.rollout)): (each.rollout, digest(each))
        for event in evidence.records(Topic.WEIGHTS, "weights")
        for span in event.spans
        if span in samples
        for each in samples[span].trajectories
    }
    for number, line in enumerate(evidence.journal):
        if line["kind"] != "trajectory":
            continue
        if (line["rollout"], line["digest"]) not in logged:
            yield f"lost: {line['rollout']} was acknowledged and is not on the log"
        # Of two attempts at one slot, either may be the one that was trained.
        filler = trained.get((line["group"], _slot(line["slot"], line["rollout"])))
        if number < evidence.settled and filler not in logged:
            yield f"lost: {line['rollout']} was acknowledged and its slot was never trained"


def _repeated(evidence):
    events = evidence.records(Topic.WEIGHTS, "weights")
    for group, times in Counter(group for event in events for group in event.groups).items():
        if times > 1:
            yield f"repeat: {group} was trained {times} times"


def _versions(evidence):
    events = evidence.records(Topic.WEIGHTS, "weights")
    if [event.version for event in events] != list(range(1, len(events) + 1)):
        yield "versions: the committed numbers do not count up from 1"
    checksums = defaultdict(set)
    for event in events:
        checksums[event.version].add(event.checksum)
    committed = {Path(event.uri).name for event in events}
    for line in evidence.lines("committed", "loaded"):
        checksums[line["version"]].add(line["checksum"])
        if Path(line["uri"]).name not in committed:
            yield f"versions: {line['uri']} was {line['kind']} and has no committed event"
    for version, found in checksums.items():
        if len(found) > 1:
            yield f"versions: version {version} has {len(found)} checksums"


def _dropped(evidence):
    for drop in evidence.records(Topic.DROPS, "drop"):
        # A second attempt at a slot is turned away, which ends nothing.
        if drop.scope != "record" or drop.reason not in ("late", "second_attempt"):
            yield f"drop: {drop.group} ({drop.scope}, {drop.reason}): {drop.detail}"
