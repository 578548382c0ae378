"""The archive of Kafka's classes, with real brokers."""

import shutil

import psutil
import pytest

from rollstream.log.broker import embedded_broker
from rollstream.log.jars import ensure_jars


@pytest.mark.slow
async def test_the_first_broker_makes_it_later_ones_use_it_and_a_damaged_one_does_no_harm(
    tmp_path, monkeypatch
):
    jars = ensure_jars(print)[0].parent
    cache = shutil.copytree(jars, tmp_path / jars.name, ignore=shutil.ignore_patterns("*.jsa"))
    monkeypatch.setenv("ROLLSTREAM_CACHE", str(tmp_path))

    async def uses_one():
        async with embedded_broker(tmp_path / "broker", print) as broker:
            return any(m.path.endswith(".jsa") for m in psutil.Process(broker.pid).memory_maps())

    assert not await uses_one()
    assert await uses_one()
    (archive,) = cache.glob("*.jsa")
    archive.unlink()
    archive.touch()
    assert not await uses_one()
    assert not list((tmp_path / "broker").glob("*.txt"))
