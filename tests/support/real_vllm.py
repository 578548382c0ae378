"""A real vLLM server, started as the `vllm` role starts one, where nothing else can be reached."""

import ctypes
import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from urllib.request import Request, urlopen

import pytest

from rollstream.log.ports import free_ports
from rollstream.runtime.vllm_role import server_command
from tests.support.cli import wait_until
from tests.support.records import recipe

API_KEY, ADMIN_KEY = "the-api-key", "the-admin-key"
_CLONE_NEWNET = 0x40000000


@contextmanager
def without_network():
    """Moves this thread, and all that it starts, into a network namespace with only loopback."""
    if not os.environ.get("ROLLSTREAM_VLLM"):
        pytest.skip("needs vLLM: ROLLSTREAM_VLLM names its environment")
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as before:
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip("needs the right to make a network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(before.fileno(), _CLONE_NEWNET) == 0


@contextmanager
def real_server(model, folder, images=(), **sections):
    """`images` are settings under `model`."""
    (port,) = free_ports(1)
    on_cpu = {"path": str(model), "device": "cpu", **dict(images)}
    settings = recipe(model=on_cpu, rollout={"engine": "vllm"}, **sections)
    command, env = server_command(settings, model, "127.0.0.1", port, folder)
    env |= {"VLLM_API_KEY": API_KEY, "VLLM_ADMIN_API_KEY": ADMIN_KEY}
    with (folder / "server.log").open("w") as output:
        server = subprocess.Popen(
            command, env=env, stdout=output, stderr=output, start_new_session=True
        )
    url = f"http://127.0.0.1:{port}"

    def ready():
        assert server.poll() is None, (folder / "server.log").read_text()[-4000:]
        with suppress(OSError):
            return urlopen(Request(f"{url}/health", headers=bearer(API_KEY))).status == 200
        return False

    try:
        wait_until(ready, seconds=280)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}
