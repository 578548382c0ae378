"""Every kind of client gets in with every kind of login, and a wrong one is named at once."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from rollstream.client import connect
from rollstream.consumers.grouper.grouper import run_grouper
from rollstream.log import security
from rollstream.log.cluster import Cluster
from rollstream.log.commits import fence
from rollstream.log.positions import stage_snapshots
from rollstream.log.rights import needed_rights
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic, create_topics
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe.services import KafkaSettings
from tests.support.certificates import Authority
from tests.support.kafka import records, running, wait_for_records
from tests.support.records import trajectory, weights
from tests.support.secure_broker import PASSWORD, SESSION_SECONDS, USER

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("secrets")]


def login(broker, kind):
    scram = {"sasl": "SCRAM-SHA-256", "username": USER}
    if kind == "tls":
        return broker.settings("TLS")
    if kind == "mutual":
        return broker.settings("MUTUAL", cert_file=broker.certificate, key_file=broker.key)
    if kind == "clear":
        return broker.settings("CLEAR", tls=False, **scram)
    if kind.isupper():
        return broker.settings("SASL", **scram | {"sasl": kind})
    return broker.settings("SASL", sasl="OAUTHBEARER", token_function=f"{broker.tokens}:{kind}")


def cluster_of(keys):
    settings = KafkaSettings(**keys)
    return Cluster.of(settings, settings.bootstrap)


@asynccontextmanager
async def own_log(broker, recipe):
    await broker.allow([*needed_rights(recipe), (["Create"], "topic", f"{recipe.run.name}.*")])
    cluster = Cluster.of(recipe.kafka, recipe.kafka.bootstrap)
    await create_topics(cluster, recipe)
    async with RunLog.open(recipe.run.name, cluster) as log:
        yield log


async def pass_through_faust(log, name):
    for number in range(2):
        await log.write(Topic.TRAJECTORIES, trajectory(name, number, float(number)))
    await wait_for_records(log, Topic.GROUPS, lambda found: name in [g.group for g in found])
    # Faust's own producer writes these.
    home, ends = log.partition_of(Topic.TRAJECTORIES, name), await log.ends(Topic.TRAJECTORIES)
    while (await stage_snapshots(log, "grouper"))[home].position < ends[home]:
        await asyncio.sleep(0.1)


SLOW = ["tls", "mutual", "clear", "PLAIN", "SCRAM-SHA-256", "token_later"]


@pytest.mark.parametrize(
    "kind", ["SCRAM-SHA-512", *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW)]
)
async def test_admin_producer_consumer_and_faust_get_in(broker, make_recipe, kind):
    recipe = make_recipe(kafka=login(broker, kind))
    async with own_log(broker, recipe) as log, running(run_grouper(recipe, log)):
        await pass_through_faust(log, "g")


@pytest.mark.slow
async def test_clients_outlast_their_tokens_and_sessions(broker, make_recipe):
    recipe = make_recipe(kafka=login(broker, "token"))
    async with (
        own_log(broker, recipe) as log,
        running(run_grouper(recipe, log)),
        fence(log) as commit,
        log.cluster.admin() as admin,
    ):
        for version in (1, 2, 3):
            await asyncio.sleep(SESSION_SECONDS + 0.5)
            await pass_through_faust(log, f"g{version}")
            await commit(weights(version))
            assert log.full_name(Topic.WEIGHTS) in await admin.list_topics()
        assert [event.version for event in await records(log, Topic.WEIGHTS)] == [1, 2, 3]
        assert len(await records(log, Topic.TRAJECTORIES)) == 6


async def test_the_client_takes_keys_and_variables(broker, make_recipe, monkeypatch):
    async with own_log(broker, make_recipe(kafka=login(broker, "mutual"))) as log:
        monkeypatch.setenv("ROLLSTREAM_KAFKA_CA_FILE", broker.authority.file)
        monkeypatch.setenv("ROLLSTREAM_KAFKA_SASL", "PLAIN")
        monkeypatch.setenv("ROLLSTREAM_KAFKA_USERNAME", USER)
        for keys in ({}, {"sasl": "OAUTHBEARER", "token_function": f"{broker.tokens}:token"}):
            async with connect(log.name, broker.address["SASL"], **keys) as run:
                await run.send_reward("g", "a", 1.0)
            monkeypatch.delenv(security.PASSWORD, raising=False)
        assert len(await records(log, Topic.TRAJECTORIES)) == 2


async def refusal(keys):
    began = time.monotonic()
    with pytest.raises(InputError) as caught:
        async with cluster_of(keys).producer():
            pass
    assert time.monotonic() - began < 10
    return str(caught.value)


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
async def test_a_wrong_password_is_named_and_not_shown(broker, monkeypatch, caplog, mechanism):
    monkeypatch.setenv(security.PASSWORD, "wrong-horse")
    message = await refusal(login(broker, mechanism))
    assert f"rejected the user 'alice' or the password in {security.PASSWORD}" in message
    assert "wrong-horse" not in message + caplog.text


@pytest.mark.parametrize(
    ("kind", "port", "changes", "cause"),
    [
        ("tls", "TLS", {"ca_file": None}, "speaks TLS on this port"),
        ("tls", "PLAINTEXT", {}, "does not speak TLS"),
        ("PLAIN", "CLEAR", {}, "does not speak TLS"),
        ("tls", "TLS", {"ca_file": None, "tls": True}, "certificate that is not trusted"),
        ("tls", "MUTUAL", {}, "kafka.cert_file"),
        ("tls", "SASL", {}, "wants SASL with OAUTHBEARER or PLAIN or SCRAM"),
        ("clear", "CLEAR", {"sasl": None}, "wants SASL with SCRAM-SHA-256:"),
        ("clear", "CLEAR", {"sasl": "PLAIN"}, "wants SASL with SCRAM-SHA-256:"),
        ("PLAIN", "TLS", {}, "takes no SASL"),
        ("expired", "SASL", {}, "rejected the token from"),
        ("broken", "SASL", {}, "kafka_tokens.py:broken raised OSError at"),
    ],
)
async def test_a_refusal_is_named(broker, caplog, kind, port, changes, cause):
    message = await refusal(login(broker, kind) | {"bootstrap": broker.address[port]} | changes)
    assert cause in message
    assert not any(secret in message + caplog.text for secret in (PASSWORD, "s3cret", "eyJ"))


async def test_a_certificate_for_another_name_is_refused(broker):
    address = broker.address["TLS"].replace("127.0.0.1", "localhost")
    assert "not valid for 'localhost'" in await refusal(broker.settings("TLS", bootstrap=address))


async def test_a_client_certificate_of_another_authority_is_refused(broker, tmp_path):
    certificate, key = Authority(tmp_path, "other").issue(USER)
    keys = broker.settings("MUTUAL", cert_file=certificate, key_file=key)
    assert "kafka.cert_file" in await refusal(keys)


async def test_in_a_run_a_refusal_is_waited_out_and_then_named(broker, monkeypatch):
    monkeypatch.setattr("rollstream.log.cluster.OUTAGE_SECONDS", 1)
    cluster = cluster_of(login(broker, "broken") | {"timeout": 1}).patient()
    with pytest.raises(RollstreamError, match="broken raised OSError") as caught:
        async with cluster.admin():
            pass
    assert not isinstance(caught.value, InputError), "a restart may help"
