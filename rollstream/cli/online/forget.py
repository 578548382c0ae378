"""`rollstream forget`: erases conversations from every topic, and says what was trained on them."""

import asyncio
import logging
import time
from collections import defaultdict
from dataclasses import dataclass, field

from rollstream.cli.attach import AttachedRun, attach
from rollstream.cli.interrupts import run_until_interrupted
from rollstream.cli.terminal import say
from rollstream.images.markers import around_markers
from rollstream.images.shelf import Shelf
from rollstream.log.erasure import erase_groups, erase_turns
from rollstream.log.health import read_processes
from rollstream.log.history import History
from rollstream.log.positions import open_conversations_from
from rollstream.log.run_log import RunLog
from rollstream.log.topics import FLOW, Topic
from rollstream.producers.gateway.book import Book
from rollstream.schemas.conversations import ConversationRecord, Milestone, Session, Turn
from rollstream.schemas.errors import InputError
from rollstream.schemas.events import Drop, Erasure
from rollstream.schemas.rollouts import Expiry
from rollstream.store.promoted import kept_versions

REASON = "forgotten"
_STAGES = ("grouper", "masker", "trainer")
_SETTLE_SECONDS = 1


@dataclass
class _Found:
    conversations: set[str] = field(default_factory=set)
    groups: set[str] = field(default_factory=set)
    images: set[str] = field(default_factory=set)
    """Those that no other conversation on the log has."""


def command(run: str, bootstrap: str | None, conversation: str | None, user: str | None) -> None:
    async def forget() -> None:
        async with attach(run, bootstrap) as attached:
            await _forget(attached, conversation, user)

    logging.disable()
    run_until_interrupted(forget())


async def _forget(run: AttachedRun, conversation: str | None, user: str | None) -> None:
    """`turns` goes last, so that the same command finds everything again if this is cut short."""
    log, max_age = run.log, run.recipe.gateway.max_age if run.recipe.gateway else None
    if not (found := await _find(log, conversation, user)).conversations:
        what = f"of the user {user!r:.200}" if user else f"with the id {conversation!r:.200}"
        raise InputError(f"the log of {log.name!r} has no conversation {what}")
    shelf = Shelf(run.recipe)
    if found.images:
        shelf.require_in_reach()
    released: set[str] = set()
    while new := found.conversations - released:
        reread_from = await open_conversations_from(log)
        for name in new:
            release = Milestone(
                conversation=name, stage="released", reason=REASON, reread_from=reread_from
            )
            await log.write(Topic.TURNS, release)
        released |= new
        await asyncio.sleep(_SETTLE_SECONDS)  # for a gateway that was just writing one of them
        found = await _find(log, conversation, user)
    groups = found.groups
    await log.write(Topic.CONTROL, Erasure(groups=sorted(groups)))

    await _end_groups(run, groups)
    cut = False
    while await erase_groups(log, groups, max_age):
        cut = True
    for digest in found.images:
        await asyncio.to_thread(shelf.delete, digest)
    count = await erase_turns(log, found.conversations, max_age)
    say(f"erased conversations: {len(found.conversations):,}, with {count:,} records on turns")
    if found.images:
        say(f"deleted images: {len(found.images):,}")
    if cut:
        say(
            "their rollouts are erased too, so earlier steps can no longer be replayed or explained"
        )
    say(await _versions(run, groups))


async def _find(log: RunLog, conversation: str | None, user: str | None) -> _Found:
    """A conversation that handed over to another, or took over from one, is one with it."""
    book, found = Book(), _Found()
    groups: dict[str, set[str]] = {}
    links: list[set[str]] = []
    showers: dict[str, set[str]] = defaultdict(set)
    async for entry in log.scan(Topic.TURNS):
        record = entry.record
        book.apply(record, entry.span.first)
        book.changed.clear()
        if not isinstance(record, ConversationRecord):
            continue
        own = groups.setdefault(record.conversation, set())
        if isinstance(record, Milestone) and record.group:
            own.add(record.group)
        if held := book.conversations.get(record.conversation):
            own.update(episode.group for episode in held.unsent.values())
            if held.nodes[held.closed_turns :] or held.slot:
                own.add(held.next_group)
        if isinstance(record, Milestone) and record.stage == "released":
            continue
        session = record.caller.name if isinstance(record, Session) else None
        ids = {record.conversation, record.name, session, getattr(record, "id", None)}
        if (conversation and conversation in ids) or (user and user == record.user):
            found.conversations.add(record.conversation)
        for message in record.messages if isinstance(record, Turn) else ():
            for digest in around_markers(message["content"])[1]:
                showers[digest].add(record.conversation)
        if isinstance(record, Turn) and record.continues:
            links.append({record.conversation, record.continues})
    for link in (*links, *reversed(links), *links):
        if link & found.conversations:
            found.conversations |= link
    found.groups = {group for name in found.conversations for group in groups.get(name, ())}
    found.images = {digest for digest, own in showers.items() if own <= found.conversations}
    return found


async def _end_groups(run: AttachedRun, groups: set[str]) -> None:
    """A stage that is at work may hold a copy, so it is given time to pass it on or drop it."""
    log = run.log
    flowing = {
        name
        for topic in FLOW
        async for entry in log.scan(topic)
        if (name := getattr(entry.record, "group", None)) in groups
    }
    for group in flowing - await _ended(log):
        await log.write(Topic.TRAJECTORIES, Expiry(group=str(group)))
    deadline = time.monotonic() + run.recipe.run.work_timeout
    while flowing - await _ended(log) and time.monotonic() < deadline and await _all_at_work(run):
        await asyncio.sleep(_SETTLE_SECONDS)
    for group in groups - await _ended(log):
        await log.write(Topic.DROPS, Drop(group=group, stage="forget", reason=REASON))


async def _all_at_work(run: AttachedRun) -> bool:
    processes = await read_processes(run.log)
    alive = (any(each.alive for each in processes.get(role, [])) for role in _STAGES)
    return not run.is_over() and all(alive)


async def _ended(log: RunLog) -> set[str]:
    trained = {g async for e in log.scan(Topic.WEIGHTS) for g in getattr(e.record, "groups", ())}
    drops = [entry.record async for entry in log.scan(Topic.DROPS)]
    return trained | {
        each.group for each in drops if isinstance(each, Drop) and each.scope == "group"
    }


async def _versions(run: AttachedRun, groups: set[str]) -> str:
    history = await History.for_command(run.log, run.recipe)
    trained = [version for version, event in history.events.items() if groups & set(event.groups)]
    known = min(history.events, default=1)
    unknown = f"; the log no longer says what went into versions below {known}" if known > 1 else ""
    if not trained:
        return f"no version was trained on them{unknown}"
    before = max(each for each in kept_versions(history.files) if each < trained[0])
    return (
        f"versions trained on them: {', '.join(map(str, trained))}. Later ones build on those; the "
        f"newest before them that `rollback` can still go to is {before}{unknown}"
    )
