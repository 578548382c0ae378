import socket
import sys

import pytest

from rollstream.log import ports
from rollstream.log.broker import embedded_broker
from rollstream.schemas.errors import RollstreamError


def test_no_port_is_one_that_linux_hands_to_other_programs():
    found = ports.free_ports(50)
    assert len(set(found)) == 50
    assert max(found) < 32_768  # where ip_local_port_range begins, unless it is changed


def test_a_port_that_is_taken_is_passed_over(monkeypatch):
    with socket.create_server((ports.LOOPBACK, 0)) as server:
        taken = server.getsockname()[1]
        others = list(ports._PORTS[:100])
        monkeypatch.setattr(ports, "_PORTS", [taken] * 100 + others)
        assert set(ports.free_ports(5)) <= set(others)
        monkeypatch.setattr(ports, "_PORTS", [taken])
        with pytest.raises(RollstreamError, match="is free on"):
            ports.free_ports(1)


@pytest.mark.skipif(sys.platform != "linux", reason="ports are reserved on Linux only")
def test_a_picked_port_is_its_servers_alone_before_and_between_its_starts(monkeypatch):
    (port,) = ports.free_ports(1)
    monkeypatch.setattr(ports, "_PORTS", [port])
    for _ in range(2):
        with pytest.raises(RollstreamError, match="is free on"):
            ports.free_ports(1)
        with socket.socket() as client, pytest.raises(OSError, match="already in use"):
            client.bind((ports.LOOPBACK, port))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((ports.LOOPBACK, port))
        socket.create_server((ports.LOOPBACK, port)).close()


@pytest.mark.integration
@pytest.mark.parametrize("which", [0, 1], ids=["client", "controller"])
async def test_a_broker_whose_port_is_taken_meanwhile_says_so(which, monkeypatch, tmp_path):
    picked = ports.free_ports(2)
    monkeypatch.setattr("rollstream.log.broker.free_ports", lambda _: picked)
    with (
        socket.create_server((ports.LOOPBACK, picked[which])),
        pytest.raises(RollstreamError, match="Address already in use"),
    ):
        async with embedded_broker(tmp_path, print):
            pass
