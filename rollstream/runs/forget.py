"""Erasing conversations from every topic, and saying what was trained on them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from rollstream.events import Notify
from rollstream.images.markers import around_markers
from rollstream.images.store import ImageStore
from rollstream.log.erasure import erase_groups, erase_turns
from rollstream.log.health import read_processes
from rollstream.log.history import History
from rollstream.log.positions import open_conversations_from
from rollstream.log.run_log import RunLog
from rollstream.log.topics import FLOW, Topic
from rollstream.producers.gateway.conversation_store import ConversationStore
from rollstream.runs.attach import AttachedRun, RunRef, attach
from rollstream.runs.replay.lineage import descends_from, original_parent, possible_forks
from rollstream.schemas.conversations import ConversationRecord, Milestone, Session, Turn
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.records import Drop, Erasure
from rollstream.schemas.rollouts import Expiry
from rollstream.store.run_files import kept_versions
from rollstream.store.run_folder import RunFolder

REASON = "forgotten"
_STAGES = ("grouper", "masker", "trainer")
_SETTLE_SECONDS = 1


@dataclass
class _Found:
    """What is to be erased."""

    conversations: set[str] = field(default_factory=set)
    partitions: dict[str, int] = field(default_factory=dict)
    """Where on `turns` each conversation lies."""
    groups: set[str] = field(default_factory=set)
    images: set[str] = field(default_factory=set)
    """Those that no other conversation on the log has."""
    others_images: set[str] = field(default_factory=set)
    forks: set[Path] = field(default_factory=set)
    """Those that have been erased."""


@dataclass
class _Search:
    conversation: str | None
    user: str | None
    report: Notify
    in_folders: bool
    """False for a run that was named with its broker, whose folder is not known."""
    missed: list[str] = field(default_factory=list)
    """The other runs that could not be reached, each with the cause."""
    opened: set[Path] = field(default_factory=set)
    """The runs that are open now. Opening one again would wait for its own broker."""
    others_images: set[str] = field(default_factory=set)
    """Of the runs searched so far. In a store, runs of one name share their images."""


async def forget(ref: RunRef, conversation: str | None, user: str | None, report: Notify) -> int:
    """Erases them in the run, in those that `--fresh` set aside, and in the forks of each.

    `report` is told what is done, and what is out of reach. Returns the number of conversations.
    """
    if (conversation is None) == (user is None):
        raise InputError("name whom to forget with either --conversation or --user")
    search = _Search(conversation, user, report, in_folders=ref.folder is not None)
    async with ref.attach() as run:
        name, erased = run.log.name, await _forget_in(run, search)
    for earlier in ref.folder.earlier if ref.folder else ():
        with _noting_failure(earlier, search):
            if earlier.exists and earlier.recipe().gateway:
                report(f"in the earlier run {earlier.path}:")
                async with attach(str(earlier.path), None, ref.notify) as run:
                    if not (count := await _forget_in(run, search)):
                        report("nothing to erase")
                    erased += count
    if not search.in_folders:
        report("earlier runs and forks were not looked for: for those, name the run by its folder")
    if search.missed:
        raise RollstreamError(f"copies may remain in {'; and in '.join(search.missed)}")
    if not erased:
        what = f"of the user {user!r:.200}" if user else f"with the id {conversation!r:.200}"
        raise InputError(f"the log of {name!r} has no conversation {what}")
    report("not reached: backups, exports, and forks that were moved or made on another host")
    return erased


@contextmanager
def _noting_failure(folder: RunFolder, search: _Search) -> Iterator[None]:
    try:
        yield
    except (RollstreamError, OSError) as error:
        search.missed.append(f"{folder.path}: {error}")


async def _forget_in(run: AttachedRun, search: _Search) -> int:
    """Erases them in one run and its forks. `turns` goes last, so a second try finds them again."""
    log, max_age = run.log, run.recipe.gateway.max_age if run.recipe.gateway else None
    conversation, user = search.conversation, search.user
    found = await _find(log, conversation, user)
    search.others_images |= found.others_images
    if not found.conversations:
        if any((await log.starts(Topic.TURNS)).values()):
            await _forget_in_forks(run, found, search, aged=True)
        return 0
    images = ImageStore(run.recipe)
    if found.images:
        images.require_in_reach()
    released: set[str] = set()
    while new := found.conversations - released:
        reread_from = await open_conversations_from(log)
        for name in new:
            partition = found.partitions[name]
            release = Milestone(
                conversation=name,
                stage="released",
                reason=REASON,
                reread_from=reread_from[partition],
            )
            await log.write(Topic.TURNS, release, partition)
        released |= new
        await asyncio.sleep(_SETTLE_SECONDS)  # for a gateway that was just writing one of them
        found = await _find(log, conversation, user)
    groups = found.groups
    spared = replace(found, images=found.images - search.others_images)
    found = spared if run.recipe.store.uri else found
    await log.write(Topic.CONTROL, Erasure(groups=sorted(groups)))

    await _end_groups(run, groups)
    cut = False
    while await erase_groups(log, groups, max_age):
        cut = True
    await _forget_in_forks(run, spared, search, aged=any((await log.starts(Topic.TURNS)).values()))
    try:
        await _delete_images(images, found)
    except RollstreamError as error:
        raise RollstreamError(
            f"{error}. The conversations are not erased, since only their turns name their "
            "images: mend that, and run this command again"
        ) from error
    count = await erase_turns(log, found.conversations, max_age)
    if found.forks:
        search.report(f"in the run {run.recipe.run.folder}:")
    search.report(
        f"erased conversations: {len(found.conversations):,}, with {count:,} records on turns"
    )
    if found.images:
        search.report(f"deleted images: {len(found.images):,}")
    if cut:
        search.report(
            "their rollouts are erased too, so earlier steps can no longer be replayed or explained"
        )
    search.report(await _trained_versions(run, groups))
    return len(found.conversations)


async def _forget_in_forks(run: AttachedRun, found: _Found, search: _Search, aged: bool) -> None:
    """Erases the copies in each fork. It has no turns, so the run's say which those are."""
    own = RunFolder(run.recipe.run.folder)
    search = replace(search, opened=search.opened | {own.path.resolve()})
    for folder in possible_forks(own) if search.in_folders else ():
        if folder.path in search.opened | found.forks:
            continue
        if original := original_parent(folder, own):
            search.report(
                f"left as it is: {folder.path}, a fork of {original.path}, of which this is a copy"
            )
            continue
        with _noting_failure(folder, search):
            async with attach(str(folder.path), None, run.notify) as fork:
                if await descends_from(fork.log, run.log, found.conversations):
                    found.forks.add(folder.path)
                    await _forget_in_fork(fork, found, search, aged)
                    await _forget_in_forks(fork, found, search, aged)


async def _forget_in_fork(fork: AttachedRun, found: _Found, search: _Search, aged: bool) -> None:
    had_any = False
    while await erase_groups(fork.log, found.groups, None):
        had_any = True
    await _delete_images(ImageStore(fork.recipe), found)
    done = "no rollout of theirs"
    if had_any:
        done = f"erased their rollouts; {await _trained_versions(fork, found.groups)}"
    search.report(f"in the fork {fork.recipe.run.folder}: {done}")
    if aged:
        search.report(
            "that fork may also hold conversations that the run has since deleted for their age. "
            "Nothing says whose they are: delete the fork to be sure"
        )


async def _delete_images(images: ImageStore, found: _Found) -> None:
    for digest in found.images:
        await asyncio.to_thread(images.delete, digest)


async def _find(log: RunLog, conversation: str | None, user: str | None) -> _Found:
    """Finds the conversations, those linked to them by a handover, and their groups and images."""
    store, found = ConversationStore(), _Found()
    groups: dict[str, set[str]] = {}
    links: dict[str, set[str]] = defaultdict(set)
    shown_in: dict[str, set[str]] = defaultdict(set)
    async for entry in log.scan(Topic.TURNS):
        record = entry.record
        store.apply(record, entry.span.first)
        store.changed.clear()
        if not isinstance(record, ConversationRecord):
            continue
        own = groups.setdefault(record.conversation, set())
        found.partitions[record.conversation] = entry.span.partition
        if isinstance(record, Milestone) and record.group:
            own.add(record.group)
        if held := store.conversations.get(record.conversation):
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
                shown_in[digest].add(record.conversation)
        if isinstance(record, Turn) and record.continues:
            links[record.conversation].add(record.continues)
            links[record.continues].add(record.conversation)
            found.partitions.setdefault(record.continues, entry.span.partition)  # if it is deleted
    new = found.conversations
    while new := {linked for name in new for linked in links[name]} - found.conversations:
        found.conversations |= new
    found.groups = {group for name in found.conversations for group in groups.get(name, ())}
    found.images = {digest for digest, own in shown_in.items() if own <= found.conversations}
    found.others_images = shown_in.keys() - found.images
    return found


async def _end_groups(run: AttachedRun, groups: set[str]) -> None:
    """Drops the open groups, once a stage that holds a copy has had time to pass it on."""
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
    drops = await log.records(Topic.DROPS, Drop)
    return trained | {drop.group for drop in drops if drop.scope == "group"}


async def _trained_versions(run: AttachedRun, groups: set[str]) -> str:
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
