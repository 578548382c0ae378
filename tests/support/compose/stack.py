"""What `docker compose` would do with the expanded files, on hosts of the test's own."""

import re
import shutil
import signal
import sys
import time
from graphlib import TopologicalSorter
from pathlib import Path

from tests.support.compose.containers import Container
from tests.support.compose.images import kafka_image, rollstream_image
from tests.support.compose.model import copy_checkout, expand


def grace_seconds(service):
    """Compose writes it as `2m10s`."""
    parts = re.findall(r"(\d+)([ms])", service.get("stop_grace_period", "10s"))
    return sum(int(number) * (60 if unit == "m" else 1) for number, unit in parts)


class Stack:
    def __init__(self, network, folder):
        self.checkout = copy_checkout(folder / "checkout")
        self.volumes = folder / "volumes"
        self.containers = {}
        self.images = {
            None: rollstream_image(folder / "context"),
            "apache/kafka:4.3.1": kafka_image(),
        }
        self._network = network
        self._hosts = {}
        # The user's machine knows no service by its name.
        (names := folder / "hosts").write_text("127.0.0.1 localhost\n")
        self.host = network.host("host", {Path("/etc/hosts"): names})

    def __getitem__(self, name):
        return self.containers[name]

    def up(self, files=(), scale=None, **variables):
        """Like `up --detach`. Returns false if a container that others wait for has failed."""
        services = expand(self.checkout, files, **variables)["services"]
        needs = {name: service.get("depends_on", {}) for name, service in services.items()}
        order = list(TopologicalSorter(needs).static_order())
        copies = {
            name: [name, *(f"{name}-{n + 1}" for n in range(1, (scale or {}).get(name, 1)))]
            for name in order
        }
        for name in order:
            for copy in copies[name]:
                self._create(copy, services[name])
        for name in order:
            if not all(self._meets(other, on["condition"]) for other, on in needs[name].items()):
                return False
            for container in map(self.containers.get, copies[name]):
                if container.process is None or container.code is not None:
                    container.start()
        return True

    def _create(self, name, service):
        if name in self.containers:
            if self[name].service == service:
                return
            self.stop(name)
            shutil.rmtree(self[name].root)
        else:
            host = self._hosts[name] = self._network.host(name)
            for port in service.get("ports", []):
                ends = [port["host_ip"], port["published"], host.address, port["target"]]
                self.host.start(
                    "ports", sys.executable, Path(__file__).with_name("forward.py"), *ends
                )
        stand_in = self.images[service.get("image")]
        self.containers[name] = Container(self._hosts[name], service, stand_in, self.volumes)

    def _meets(self, name, condition):
        if condition == "service_healthy":
            return self.wait_until(self[name].passes_health_check)
        assert condition == "service_completed_successfully"
        self.wait_until(lambda: self[name].at_rest)
        return self[name].code == 0

    def stop(self, *names):
        for name in names:
            if (container := self[name]).process:
                container.stopped = True
                container.signal(signal.SIGTERM)
                container.process.wait(grace_seconds(container.service))

    def exec(self, name, *command):
        result = self[name].exec(*command)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def wait_until(self, condition, seconds=240):
        """Meanwhile it applies the restart policies."""
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, self.logs()
            for container in self.containers.values():
                if container.will_restart:
                    container.start()
            time.sleep(0.3)
        return result

    def logs(self):
        started = {name: each for name, each in self.containers.items() if each.process}
        return "\n".join(f"--- {name}\n{each.logs[-1500:]}" for name, each in started.items())
