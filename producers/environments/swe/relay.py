"""Runs in the sandbox: gives the agent a port on its own loopback that leads to the proxy.

python relay.py SOCKET PORT COMMAND
"""

import socket
import subprocess
import sys
import threading
from contextlib import suppress


def main(proxy: str, port: int, command: str) -> int:
    listener = socket.create_server(("127.0.0.1", port))
    threading.Thread(target=_accept, args=[listener, proxy], daemon=True).start()
    return subprocess.call(["/bin/sh", "-c", command])


def _accept(listener: socket.socket, proxy: str) -> None:
    while True:
        inner, outer = listener.accept()[0], socket.socket(socket.AF_UNIX)
        outer.connect(proxy)
        for ends in ((inner, outer), (outer, inner)):
            threading.Thread(target=_pump, args=ends, daemon=True).start()


def _pump(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
