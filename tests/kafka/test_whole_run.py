"""A run over SASL and TLS, on the topics and with the rights that `check` prints, and no others."""

import asyncio
import re
import uuid

import pytest

from rollstream.log.reader import Reader
from tests.support.cli import ledger, rollstream, tail
from tests.support.secure_broker import PASSWORD, USER

NOSY_REWARD = """
import os
print("nosy", os.environ.get("ROLLSTREAM_KAFKA_PASSWORD"), flush=True)
"""


def printed(output, label):
    return re.findall(rf"^{label} +(.*)", output, re.MULTILINE)


async def set_up_as_printed(broker, output):
    topics = {}
    for name, *pairs in map(str.split, printed(output, "topic")):
        settings = dict(pair.split("=") for pair in pairs)
        topics[name] = (int(settings.pop("partitions")), settings)
    await broker.create(topics)
    rights = map(str.split, printed(output, "right"))
    await broker.allow([(ops.split(","), kind, name) for ops, _, kind, name, *_ in rights])
    return {name: partitions for name, (partitions, _) in topics.items()}


async def everything_on(cluster, topics):
    content = b""
    for name, partitions in topics.items():
        async with cluster.consumer(isolation_level="read_uncommitted") as consumer:
            reader = Reader(cluster, consumer, name, dict.fromkeys(range(partitions), 0))
            ends = await consumer.end_offsets(list(consumer.assignment()))
            while not reader.reached({place.partition: end for place, end in ends.items()}):
                for message in await reader.advance():
                    content += repr((message.key, message.headers)).encode()
                    content += message.value or b""
    return content


async def in_use(cluster):
    """The broker's topics, groups and transactional ids."""
    async with cluster.admin() as admin:
        topics = set(await admin.list_topics())
        groups = {group for group, *_ in await admin.list_consumer_groups()}
    ids = set()
    if "__transaction_state" in topics:
        async with cluster.consumer() as consumer:
            reader = Reader(cluster, consumer, "__transaction_state", {0: 0})
            (end,) = (await consumer.end_offsets(list(consumer.assignment()))).values()
            while not reader.reached({0: end}):
                ids |= {m.key[4:].decode() for m in await reader.advance()}  # version and length
    return {name for name in topics if not name.startswith("__")}, groups, ids


@pytest.mark.slow
def test_a_run_needs_what_check_prints_and_leaks_no_secret(broker, task, secrets, monkeypatch):
    name, address = f"secure-{uuid.uuid4().hex[:8]}", broker.address["SASL"]
    keys = broker.settings("SASL", sasl="SCRAM-SHA-512", username=USER)
    recipe = ["tiny.yaml", f"run.name={name}", "run.dir=run", "train.steps=4"]
    recipe += [f"kafka.{key}={value}" for key, value in keys.items()]

    # The administrator has no login of the run's, and gets the list all the same.
    wrong = {"ROLLSTREAM_KAFKA_PASSWORD": "wrong-horse"}
    refused = rollstream("check", *recipe, cwd=task, env=wrong, code=2)
    assert re.fullmatch(r"error: Kafka at \S+ rejected the user 'alice' [^\n]*\n", refused.stderr)
    assert rollstream("up", *recipe, cwd=task, env=wrong, code=2).stderr == refused.stderr
    before = asyncio.run(in_use(broker.administrator))
    topics = asyncio.run(set_up_as_printed(broker, refused.stdout))

    (task / "reward.py").write_text(NOSY_REWARD + (task / "reward.py").read_text())
    up = rollstream("up", *recipe, cwd=task)
    assert "restart" not in up.stdout + up.stderr, "though the broker ends each session after 3 s"
    after = asyncio.run(in_use(broker.administrator))
    listed = [set(topics), *(set(printed(refused.stdout, label)) for label in ("group", "txn id"))]
    assert [now - then for now, then in zip(after, before, strict=True)] == listed

    assert ledger("run", cwd=task)["trained"] == 16
    for key in ("ca_file", "sasl", "username"):
        monkeypatch.setenv(f"ROLLSTREAM_KAFKA_{key.upper()}", keys[key])
    events = tail("weights", name, "--bootstrap", address, cwd=task)
    assert [event["version"] for event in events if event["type"] == "weights"] == [1, 2, 3, 4]

    on_topics = asyncio.run(everything_on(broker.administrator, topics))
    on_disk = b"".join(file.read_bytes() for file in (task / "run").rglob("*") if file.is_file())
    assert b'"type":"start"' in on_topics
    assert b"nosy None" in on_disk
    assert PASSWORD.encode() not in on_topics + on_disk + (up.stdout + up.stderr).encode()
