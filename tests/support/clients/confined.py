"""Runs a command in a network namespace that reaches the gateway and nothing else.

unshare --net --map-root-user python confined.py IP FOLDER COMMAND...

IP is iproute2's program. The port in FOLDER/port leads to FOLDER/socket. Every other address is
made local, so a try at one fails at once, and is noted in FOLDER/attempts.
"""

import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

from rollstream.producers.environments.swe.relay import _accept

_IPV4, _SYN, _ACK, _DNS, _LAST = 0x0800, 0x02, 0x10, 53, b"the command has ended"


def main(ip, folder, command):
    assert "lo" in (links := subprocess.check_output([ip, "-brief", "link"], text=True))
    assert "UP" not in links, "this is no new network namespace"
    subprocess.run([ip, "link", "set", "lo", "up"], check=True)
    subprocess.run([ip, "route", "add", "local", "0.0.0.0/0", "dev", "lo"], check=True)
    gateway = ("127.0.0.1", int((folder / "port").read_text()))
    relay = [socket.create_server(gateway), str(folder / "socket")]
    threading.Thread(target=_accept, args=relay, daemon=True).start()

    packets = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_IPV4))
    packets.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**24)
    watcher = threading.Thread(target=_watch, args=[packets, gateway, folder / "attempts"])
    watcher.start()
    try:
        return subprocess.call(command, close_fds=False)
    finally:
        socket.socket(type=socket.SOCK_DGRAM).sendto(_LAST, gateway)
        watcher.join()


def _watch(packets, gateway, attempts):
    while not (packet := packets.recv(512)).endswith(_LAST):
        protocol, payload = packet[9], packet[4 * (packet[0] & 15) :]
        host, (port,) = socket.inet_ntoa(packet[16:20]), struct.unpack("!H", payload[2:4])
        is_udp = protocol == socket.IPPROTO_UDP
        connects = protocol == socket.IPPROTO_TCP and payload[13] & (_SYN | _ACK) == _SYN
        if (is_udp or connects) and (host, port) != gateway:
            with attempts.open("a") as file:
                print(_name(payload) if is_udp and port == _DNS else f"{host}:{port}", file=file)


def _name(query):
    labels, rest = [], query[20:]  # after the headers of UDP and DNS
    while size := rest[0]:
        labels.append(rest[1 : 1 + size].decode())
        rest = rest[1 + size :]
    return ".".join(labels)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:]))
