"""Sample replies from the log: an early and a late one, and the one that shows a warning."""

from collections import defaultdict
from itertools import takewhile
from pathlib import Path
from statistics import fmean

from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.monitor.warnings import RunWarning
from rollstream.runs.finished_rollouts import prompt_and_reply
from rollstream.schemas.errors import RecordsGone
from rollstream.schemas.rollouts import Trajectory
from rollstream.terminal import clip
from rollstream.text.decoding import Decoder

_RECORDS_READ = 256  # from each end of each partition
_WIDTH = 200

Rollouts = list[Trajectory]


async def before_and_after(log: RunLog, model: Path) -> list[str]:
    """The lines that show them. Empty if the log has replies of only one version."""
    starts, ends = await log.starts(Topic.TRAJECTORIES), await log.ends(Topic.TRAJECTORIES)
    head = {p: min(ends[p], starts[p] + _RECORDS_READ) for p in ends}
    tail = {p: max(starts[p], ends[p] - _RECORDS_READ) for p in ends}
    early, late = await _groups(log, starts, head), await _groups(log, tail, ends)
    if not early or not late or _version(early[0]) == _version(late[-1]):
        return []
    before, after = _pair(early, late)
    decoder, lines = Decoder(model), []
    for label, group in (("before", before), ("after", after)):
        # The median rollout, so that the sample flatters nothing.
        typical = sorted(group, key=lambda each: each.reward or 0)[len(group) // 2]
        version, reward = _version(group), fmean(each.reward or 0 for each in group)
        lines.append(
            f"{label} (version {version}, mean reward {reward:.2f} of {len(group)} replies)"
        )
        lines += exchange_lines(*_exchange(typical, decoder))
    return lines


async def sample_of(log: RunLog, warning: RunWarning, decoder: Decoder) -> tuple[str, str] | None:
    """The prompt and the reply that show a warning, while the log has them."""
    span = warning.sample
    if span is None or span.partition >= log.partitions[Topic.TRAJECTORIES]:
        return None
    if span.last >= (await log.ends(Topic.TRAJECTORIES))[span.partition]:
        return None
    try:
        (rollout,) = await log.fetch(Topic.TRAJECTORIES, Trajectory, [span])
    except RecordsGone:
        return None
    return _exchange(rollout, decoder)


def exchange_lines(prompt: str, reply: str) -> list[str]:
    return [f"  prompt: {clip(prompt, _WIDTH // 2)}", f"  reply:  {clip(reply, _WIDTH)}"]


def _exchange(rollout: Trajectory, decoder: Decoder) -> tuple[str, str]:
    # Its last branch alone: a vote's attempts in a row would read as one reply.
    prompt, reply = prompt_and_reply(rollout, len(rollout.segments) - 1)
    return decoder.decode(prompt), decoder.decode(reply)


async def _groups(log: RunLog, starts: dict[int, int], ends: dict[int, int]) -> list[Rollouts]:
    """The whole groups between these offsets, the oldest first."""
    groups: dict[str, Rollouts] = defaultdict(list)
    async for entry in log.scan(Topic.TRAJECTORIES, starts, ends):
        record = entry.record
        if isinstance(record, Trajectory) and record.versions and record.reward is not None:
            groups[record.group].append(record)
    # A lone conversation is somebody's own, and says nothing about progress.
    whole = [group for group in groups.values() if len(group) == group[0].group_size > 1]
    return sorted(whole, key=lambda group: (_version(group), group[0].time))


def _pair(early: list[Rollouts], late: list[Rollouts]) -> tuple[Rollouts, Rollouts]:
    first, last = _version(early[0]), _version(late[-1])
    untrained = {_prompt(group): group for group in early if _version(group) == first}
    for group in reversed(late):
        if _version(group) > (first + last) / 2 and _prompt(group) in untrained:
            return untrained[_prompt(group)], group
    return early[0], late[-1]


def _prompt(group: Rollouts) -> bytes:
    """The first prompt, which later branches may have cut into several segments."""
    given = takewhile(lambda segment: not segment.sampled, group[0].segments)
    return b"".join(segment.tokens.tobytes() for segment in given)


def _version(group: Rollouts) -> int:
    return min(each.versions[0] for each in group)
