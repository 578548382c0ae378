"""Several hosts on one machine: network namespaces on a switch that leads nowhere else."""

import os
import shlex
import signal
import subprocess
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from rollstream.log.broker import new_cluster_id, prepare_node
from tests.support.cli import COMMAND, wait_until
from tests.support.programs import program


def ip(*arguments):
    return subprocess.run(
        [program("ip", "iproute2 has it"), *arguments], check=True, capture_output=True, text=True
    ).stdout


@dataclass
class Host:
    name: str
    address: str
    namespace: str
    switch: str
    folder: Path
    """The working folder, which also holds the output of what is started."""
    mounts: dict[Path, Path]
    """By the path at which this host sees it, a file or folder. Both must exist."""
    env: dict[str, str] = field(default_factory=dict)

    def command(self, *command):
        binds = [["mount", "--bind", source, target] for target, source in self.mounts.items()]
        steps = [shlex.join(map(str, step)) for step in (["hostname", self.name], *binds)]
        script = " && ".join([*steps, 'exec "$@"'])
        inside = ["unshare", "--uts", "--mount", "sh", "-c", script, "-", *map(str, command)]
        return [program("ip"), "netns", "exec", self.namespace, *inside]

    def run(self, *command, code=0, env=None):
        result = subprocess.run(
            self.command(*command),
            cwd=self.folder,
            env=os.environ | self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert code in (None, result.returncode), result.stdout + result.stderr
        return result

    def rollstream(self, *arguments, **options):
        return self.run(*COMMAND, *arguments, **options)

    def start(self, output, *command, env=None):
        """It ends with the network, at the latest."""
        with (self.folder / output).open("a") as file:
            return subprocess.Popen(
                self.command(*command),
                cwd=self.folder,
                env=os.environ | self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

    def pids(self):
        return [int(pid) for pid in ip("netns", "pids", self.namespace).split()]

    def listens_on(self, port):
        sockets = ip("netns", "exec", self.namespace, "ss", "-Hltn", f"sport = :{port}")
        return bool(sockets.strip())

    def start_kafka(self):
        bootstrap = f"{self.address}:9092"
        nodes = {1: (bootstrap, "127.0.0.1:9093")}
        command = prepare_node(self.folder, print, 1, nodes, new_cluster_id(), {})
        self.start("broker.log", *command)
        wait_until(lambda: self.listens_on(9092))
        return bootstrap

    def cut_off(self):
        """Its packets vanish, and no connection is told."""
        ip("-n", self.switch, "link", "set", self._port, "nomaster")

    def connect(self):
        ip("-n", self.switch, "link", "set", self._port, "master", "switch", "up")

    @property
    def _port(self):
        return f"port{self.address.rpartition('.')[2]}"


class Network:
    def __init__(self, folder):
        self._folder = folder
        self._switch = f"rollstream-test-{uuid.uuid4().hex[:8]}"
        self._names = folder / "hosts"
        self._names.write_text("127.0.0.1 localhost\n")
        self.hosts = []
        try:
            ip("netns", "add", self._switch)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the right to make network namespaces: {error.stderr.strip()}")
        ip("-n", self._switch, "link", "add", "switch", "up", "type", "bridge")

    def host(self, name, mounts=None):
        """Every host finds it by its name."""
        address, namespace = f"10.77.0.{len(self.hosts) + 2}", f"{self._switch}-{name}"
        (folder := self._folder / name).mkdir(exist_ok=True)
        mounts = {Path("/etc/hosts"): self._names} | (mounts or {})
        ip("netns", "add", namespace)
        self.hosts.append(host := Host(name, address, namespace, self._switch, folder, mounts))
        with self._names.open("a") as names:
            names.write(f"{address} {name}\n")
        peer = ["peer", "name", host._port, "netns", self._switch]
        ip("-n", namespace, "link", "add", "eth0", "type", "veth", *peer)
        ip("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            ip("-n", namespace, "link", "set", link, "up")
        host.connect()
        return host

    def close(self):
        for host in self.hosts:
            wait_until(lambda host=host: not _kill(host.pids()), seconds=30)
            ip("netns", "delete", host.namespace)
        ip("netns", "delete", self._switch)


def _kill(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return pids


@contextmanager
def open_network(folder):
    network = Network(folder)
    try:
        yield network
    finally:
        network.close()
