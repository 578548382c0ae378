import socket
from pathlib import Path

import pytest

from rollstream.log import ports
from rollstream.schemas.errors import RollstreamError


def test_no_port_is_one_that_the_system_may_hand_to_another_program():
    if not (setting := Path("/proc/sys/net/ipv4/ip_local_port_range")).exists():
        pytest.skip("needs Linux")
    found = ports.free_ports(50)
    assert len(set(found)) == 50
    assert max(found) < int(setting.read_text().split()[0])


def test_a_port_that_is_taken_is_passed_over(monkeypatch):
    taken, free = ports.free_ports(2)
    monkeypatch.setattr(ports, "_PORTS", [taken, free])
    with socket.create_server((ports.LOOPBACK, taken)):
        assert all(ports.free_ports(1) == [free] for _ in range(20))
        with pytest.raises(RollstreamError, match="is free on"):
            ports.free_ports(2)
