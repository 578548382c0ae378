"""Runs inside each role: journals what Kafka acknowledged, and freezes at points on request.

The journal is a plain file, so it is evidence that does not depend on Kafka or on the product.
"""

import asyncio
import hashlib
import json
import os
import pickle
import signal
import time
from contextlib import suppress
from functools import wraps
from pathlib import Path

VARIABLE = "FAULT_FOLDER"
POINTS = {
    "trainer": [
        "while_getting_share",
        "before_storing",
        "while_storing",
        "while_checkpointing",
        "before_publishing",
        "before_committing",
        "after_committing",
        "while_deleting",
    ],
    "grouper": ["before_output", "before_snapshot"],
    "masker": ["before_output", "before_snapshot"],
    "rollout": ["after_acknowledgement"],
    "dispatcher": ["after_acknowledgement"],
    "gateway": ["after_turn", "after_rating", "after_closing", "after_acknowledgement"],
}

SHARE_POINTS = [
    "while_exchanging",
    "while_storing",
    "while_uploading",
    "while_checkpointing",
    "while_restoring",
]
"""Of every rank, in a run with a store and sharded weights. Rank 1's role is `trainer-1`."""


def digest(trajectory):
    content = [(each.tokens.tolist(), each.version) for each in trajectory.segments]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def journal(folder, kind, **fields):
    line = json.dumps({"kind": kind, "pid": os.getpid()} | fields) + "\n"
    descriptor = os.open(folder / "journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, line.encode())
    os.close(descriptor)


def journal_trajectory(folder, record):
    fields = {"group": record.group, "rollout": record.rollout, "slot": record.slot}
    journal(folder, "trajectory", **fields, digest=digest(record))


def journal_waits(folder):
    """What each task is waiting for, which no traceback of a thread shows."""

    def places(coroutine):
        while frame := getattr(coroutine, "cr_frame", None):
            yield f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            coroutine = coroutine.cr_await

    with suppress(RuntimeError):  # no loop yet
        waits = {" > ".join(places(task.get_coro())) for task in asyncio.all_tasks()}
        journal(folder, "waits", waits=sorted(waits))


def install_in_forget():
    """It cuts everyone's history off the flow, so the checker gets a copy of what was there."""
    from rollstream.log import retention

    delete_below = retention.delete_below

    async def keep_a_copy(log, offsets):
        for topic, ends in offsets.items():
            starts = {p: at for p, at in (await log.starts(topic)).items() if p in ends}
            entries = [entry async for entry in log.scan(topic, starts, ends)]
            draft = Path(os.environ[VARIABLE], f"erased-{time.time_ns()}")
            draft.write_bytes(pickle.dumps((topic, entries)))
            draft.rename(draft.with_suffix(".pickle"))
        await delete_below(log, offsets)

    retention.delete_below = keep_a_copy


def install(role):
    from aiokafka import AIOKafkaProducer

    from rollstream.engines.follower import Follower
    from rollstream.log import commits
    from rollstream.log.run_log import RunLog

    folder = Path(os.environ[VARIABLE])

    signal.signal(signal.SIGUSR1, lambda *_: journal_waits(folder))

    def reach(point):
        rank = os.getenv("RANK", "0") if role == "trainer" else "0"
        with suppress(FileNotFoundError):
            (folder / f"armed.{role if rank == '0' else f'{role}-{rank}'}.{point}").unlink()
            journal(folder, "frozen", point=point)
            os.kill(os.getpid(), signal.SIGSTOP)

    def wrote(_, topic, record, *partition):
        if record.type == "trajectory" and role in ("rollout", "gateway"):
            journal_trajectory(folder, record)
        if record.type in ("trajectory", "ticket"):
            reach("after_acknowledgement")
        if record.type in ("turn", "rating"):
            reach(f"after_{record.type}")
        if record.type == "milestone" and record.stage == "closed":
            reach("after_closing")
        if record.type == "metric" and record.name == "ready":
            journal(folder, "ready")

    around(RunLog, "write", after=wrote)

    load_newest = Follower.load_newest

    async def journal_loads(follower, load, *others):
        async def journalled(event):
            await load(event)
            journal(folder, "loaded", **event.model_dump(include={"version", "checksum", "uri"}))

        await load_newest(follower, journalled, *others)

    Follower.load_newest = journal_loads

    if role in ("grouper", "masker"):
        from rollstream.consumers.cursor import Cursor

        around(Cursor, "_write", before=lambda _, outputs: outputs and reach("before_output"))
        around(Cursor, "_save", before=lambda _: reach("before_snapshot"))
    if role == "trainer":
        sent = {}

        def published(*arguments):
            sent.update(arguments[-1].model_dump(include={"version", "checksum", "uri"}))
            journal(folder, "published", **sent)
            reach("before_committing")

        def committed(_):
            journal(folder, "committed", **sent)
            reach("after_committing")

        around(commits, "send", before=lambda *_: reach("before_publishing"), after=published)
        around(AIOKafkaProducer, "commit_transaction", after=committed)
        hook_batch(reach)
        hook_storage(reach)


def hook_storage(reach):
    from rollstream.store import client, folders, tensors
    from rollstream.trainer import ranks, restoring

    save_file, delete_below = tensors.save_file, folders.Folders.delete_below

    def save_in_two_halves(content, path, metadata):
        reach("before_storing")
        save_file(content, path, metadata)
        whole = path.read_bytes()
        os.truncate(path, len(whole) // 2)
        reach("while_checkpointing" if "checkpoints" in path.parts else "while_storing")
        path.write_bytes(whole)

    def delete(self, *arguments):
        delete_below(self, *arguments)
        reach("while_deleting")

    def put_and_stop(*arguments, put=client.StoreClient.put):
        put(*arguments)
        reach("while_uploading")  # not among POINTS, since only a run with a store comes here

    def exchange_in_two_halves(self, sends, receives, exchange=ranks.Ranks.exchange):
        halves = [
            [{rank: own[half::2] for rank, own in each.items()} for each in (sends, receives)]
            for half in (0, 1)
        ]
        exchange(self, *halves[0])
        reach("while_exchanging")
        exchange(self, *halves[1])

    def read_and_stop(*arguments, read_part=restoring.read_part):
        part = read_part(*arguments)
        reach("while_restoring")
        return part

    ranks.Ranks.exchange = exchange_in_two_halves
    restoring.read_part = read_and_stop
    client.StoreClient.put = put_and_stop
    tensors.save_file = save_in_two_halves
    folders.Folders.delete_below = delete


def hook_batch(reach):
    from rollstream.log.reader import Reader
    from rollstream.trainer.batch_shares import BatchShares

    def stop_and_deliver(*arguments, deliver=BatchShares.deliver):
        reach("while_getting_share")
        return deliver(*arguments)

    BatchShares.deliver = stop_and_deliver
    # Not among POINTS, since only a run with several ranks comes here.
    around(Reader, "fetch_at", after=lambda *_: reach("while_reading_samples"))


def around(owner, name, before=lambda *_: None, after=lambda *_: None):
    original = getattr(owner, name)

    @wraps(original)
    async def hooked(*arguments):
        before(*arguments)
        result = await original(*arguments)
        after(*arguments)
        return result

    setattr(owner, name, hooked)
