import pytest

from rollstream.log import security
from tests.support.secure_broker import KEY_PASSWORD, PASSWORD, secure_broker


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with secure_broker(tmp_path_factory.mktemp("secure-kafka")) as started:
        yield started


@pytest.fixture
def bootstrap(broker):
    """Its plaintext port, on which anyone may do anything."""
    return broker.address["PLAINTEXT"]


@pytest.fixture
def secrets(monkeypatch):
    monkeypatch.setenv(security.PASSWORD, PASSWORD)
    monkeypatch.setenv(security.KEY_PASSWORD, KEY_PASSWORD)
