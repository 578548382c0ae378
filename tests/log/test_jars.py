import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rollstream.log import jars
from rollstream.log.ports import free_ports
from rollstream.schemas.errors import RollstreamError

CONTENT = b"a jar"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The one jar of a Maven mirror on loopback."""
    jar = tmp_path / "mirror/org/example/thing/1.0/thing-1.0.jar"
    jar.parent.mkdir(parents=True)
    jar.write_bytes(CONTENT)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        pinned = {"org.example:thing:1.0": hashlib.sha256(CONTENT).hexdigest()}
        monkeypatch.setattr(jars, "pinned_jars", lambda: pinned)
        monkeypatch.setenv("ROLLSTREAM_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv(jars.MIRROR_VARIABLE, f"http://127.0.0.1:{server.server_port}/")
        yield jar
        server.shutdown()


def test_a_cached_jar_needs_no_network(mirror):
    said = []
    first = jars.ensure_jars(said.append)
    mirror.unlink()
    assert jars.ensure_jars(said.append) == first
    assert (first[0].read_bytes(), len(said)) == (CONTENT, 1)


def test_a_damaged_cache_is_mended(mirror):
    (cached,) = jars.ensure_jars(print)
    cached.write_bytes(b"damaged")
    assert jars.ensure_jars(print)[0].read_bytes() == CONTENT


def test_a_jar_with_another_sum_is_refused(mirror, tmp_path):
    mirror.write_bytes(b"another jar")
    with pytest.raises(RollstreamError, match="pinned SHA-256"):
        jars.ensure_jars(print)
    assert not list((tmp_path / "cache").rglob("*.jar"))


def test_an_unreachable_mirror_is_named(mirror, monkeypatch):
    address = f"http://127.0.0.1:{free_ports(1)[0]}"
    monkeypatch.setenv(jars.MIRROR_VARIABLE, address)
    with pytest.raises(RollstreamError, match=f"cannot download org.example.* from {address}"):
        jars.ensure_jars(print)
