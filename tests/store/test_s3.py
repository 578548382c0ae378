"""The store on a real S3 server."""

import json
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import s3fs

from rollstream.images.store import ImageStore
from rollstream.log.ports import free_ports
from rollstream.schemas.errors import DeleteRefused, InputError, StoreUnreachable, WeightsGone
from rollstream.store.client import require_usable
from rollstream.store.run_files import StoreFiles
from rollstream.store.tensors import read_tensors
from tests.support.cli import wait_until
from tests.support.s3 import s3_on_loopback, start_s3
from tests.support.stores import Writer, store_recipe

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_on_loopback(tmp_path_factory.mktemp("s3")) as started:
        yield started


@pytest.fixture
def s3(server, monkeypatch):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return server


def test_the_server_listens_on_loopback_alone(s3):
    sockets = psutil.Process(s3.process.pid).net_connections()
    assert {end.ip for each in sockets for end in (each.laddr, each.raddr) if end} == {"127.0.0.1"}


def test_versions_come_back_and_old_ones_go(s3, tmp_path):
    recipe = store_recipe(tmp_path, s3.uri)
    writer, namesake = Writer(recipe, "one"), Writer(recipe, "one-more")
    theirs, versions = namesake.send(1), writer.send_up_to(7)
    writer.files.delete_versions_below(6)
    assert sorted(writer.files.weights.versions().values()) == [5, 6, 7]
    reader = StoreFiles(recipe, "one")
    for stored in (versions[6], versions[7], theirs):
        read_tensors(str(reader.fetch(stored)), stored.checksum)
    with pytest.raises(WeightsGone, match=versions[4].uri):
        reader.fetch(versions[4])


def test_a_delete_that_is_refused_inside_a_200_is_not_taken_for_done(s3, tmp_path, monkeypatch):
    recipe = store_recipe(tmp_path, "s3://bucket/kept")
    (writer := Writer(recipe)).send_up_to(5)
    digest = (shelf := ImageStore(recipe)).put(b"an image")
    fs = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    denial = {"Effect": "Deny", "Principal": "*", "Action": "s3:DeleteObject"}
    denial["Resource"] = "arn:aws:s3:::bucket/kept/*"
    policy = json.dumps({"Version": "2012-10-17", "Statement": [denial]})
    fs.call_s3("put_bucket_policy", Bucket="bucket", Policy=policy)

    async def as_aws_does(self, method, *arguments, call=s3fs.S3FileSystem._call_s3, **fields):
        """SeaweedFS applies a policy only to single deletes."""
        if method != "delete_objects":
            return await call(self, method, *arguments, **fields)
        return {"Errors": [each | {"Code": "AccessDenied"} for each in fields["Delete"]["Objects"]]}

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", as_aws_does)
    fs.rm(image := f"bucket/kept/test/images/1/{digest}")  # which says nothing
    assert fs.exists(image)
    with pytest.raises(DeleteRefused, match=digest):
        shelf.delete(digest)
    writer.files.delete_versions_below(5)
    assert len(writer.files.weights.versions()) == 5
    assert "refuses to delete" in writer.files.weights.refusals[0]

    fs.call_s3("delete_bucket_policy", Bucket="bucket")
    shelf.delete(digest)
    writer.files.delete_versions_below(5)
    assert (shelf.digests(), [*writer.files.weights.versions().values()]) == (set(), [5])


def test_an_image_is_deleted_with_its_versions(s3, tmp_path):
    fs = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
    fs.mkdir("versioned")
    fs.make_bucket_versioned("versioned")
    require_usable(recipe := store_recipe(tmp_path, "s3://versioned/runs"))
    (shelf := ImageStore(recipe)).grace = 0
    (digest,), other = {shelf.put(b"an image") for _ in range(2)}, shelf.put(b"another")

    def versions():
        listed = fs.call_s3("list_object_versions", Bucket="versioned", Prefix="runs/test/")
        return sorted(each["Key"].rpartition("/")[2] for each in listed["Versions"])

    assert versions() == sorted([digest, digest, other])
    assert abs(shelf.stored_at(digest) - time.time()) < 600
    shelf.delete(digest)
    assert (versions(), shelf.stored_at(digest)) == ([other], None)


def test_what_cannot_work_is_refused_by_name(s3, tmp_path, monkeypatch):
    def refusal(uri=s3.uri, **store):
        with pytest.raises(InputError, match=r"store\.uri") as raised:
            require_usable(store_recipe(tmp_path, uri, **store))
        return str(raised.value)

    require_usable(store_recipe(tmp_path, s3.uri))
    assert "the bucket of s3://typo/runs is missing" in refusal("s3://typo/runs")
    closed = f"http://127.0.0.1:{free_ports(1)[0]}"
    assert closed in refusal(endpoint=closed)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    assert "access is refused" in (message := refusal()) and "hunter2" not in message
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "check the credentials" in refusal()


def test_a_silent_server_is_waited_for_and_never_taken_for_an_empty_one(s3, tmp_path, monkeypatch):
    recipe = store_recipe(tmp_path, s3.uri)
    stored = (writer := Writer(recipe, "silent")).send(1)
    monkeypatch.setattr("rollstream.store.client._REQUEST_SECONDS", 1)
    hasty = StoreFiles(recipe, "silent", timeout=0)
    s3.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        try:
            sending = pool.submit(writer.send, 2)
            for call in (lambda: hasty.fetch(stored), hasty.checkpoints.versions):
                with pytest.raises(StoreUnreachable, match="no answer"):
                    call()
            assert not sending.done()
        finally:
            s3.process.send_signal(signal.SIGCONT)
    monkeypatch.setattr("rollstream.store.client._REQUEST_SECONDS", 60)
    assert writer.metrics["delta_bytes"]
    read_tensors(str(hasty.fetch(sending.result())), sending.result().checksum)


def test_a_partition_between_two_hosts_is_ridden_out(network):
    server, client = network.host("server"), network.host("client")
    env, uri = start_s3(server)
    code = "import sys; from rollstream.schemas.recipe.services import StoreSettings\n"
    code += "from rollstream.store.client import StoreClient\n"
    code += f"print(StoreClient(StoreSettings(uri={uri.rpartition('/')[0]!r})).read('s3://bucket/ready'))"
    server.cut_off()
    reading = client.start("read.log", sys.executable, "-c", code, env=env)
    output = client.folder / "read.log"
    wait_until(lambda: "cannot read s3://bucket/ready" in output.read_text())
    server.connect()
    assert reading.wait(60) == 0
    assert "b'yes'" in output.read_text()
