"""A real SGLang server on loopback, started as the `sglang` role starts one."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import pytest
import torch

from rollstream.engines import InputError
from rollstream.log.ports import free_ports
from rollstream.runtime.server_install import server_python
from rollstream.runtime.sglang_role import server_command
from tests.support.cli import wait_until
from tests.support.records import recipe

KEY = "the-admin-key"

# SGLang pins its buffer of routes and its adapters' offsets through CUDA, which a CPU lacks.
UNPINNED = """
import sys
from importlib.machinery import PathFinder


def unpin_routes(module):
    module._cuda_host_register = lambda *_, **__: None


def unpin_adapters(module):
    import torch

    class Unpinned:
        def __getattr__(self, name):
            found = getattr(torch, name)
            if name not in ("tensor", "zeros"):
                return found
            return lambda *args, pin_memory=False, **kwargs: found(*args, **kwargs)

    module.torch, torch.Tensor.pin_memory = Unpinned(), lambda tensor: tensor


CHANGES = {
    "sglang.srt.mem_cache.pool_host.common": unpin_routes,
    "sglang.srt.lora.layers": unpin_adapters,
    "sglang.srt.lora.backend.torch_backend": unpin_adapters,
}


class Unpin:
    def find_spec(self, name, path, target=None):
        if name not in CHANGES:
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def exec_module(module):
            run(module)
            CHANGES[name](module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Unpin())
"""


def require_sglang():
    try:
        server_python(recipe())
    except InputError:
        pytest.skip("needs SGLang: ROLLSTREAM_SGLANG names its environment")


@contextmanager
def real_server(model, folder, images=(), **sections):
    """`images` are settings under `model`."""
    require_sglang()
    (port,) = free_ports(1)
    own = {"path": str(model), "dtype": "float32", **dict(images)}
    settings = recipe(model=own, gateway={}, **sections)
    command, env = server_command(settings, model, "127.0.0.1", port, folder)
    if settings.moe.routing_replay or "--enable-lora" in command:
        (site := folder / "site").mkdir()
        (site / "sitecustomize.py").write_text(UNPINNED)
        env["PYTHONPATH"] = str(site)
    with (folder / "server.log").open("w") as output:
        env |= {"SGLANG_ADMIN_API_KEY": KEY, "SGLANG_API_KEY": "", "OMP_WAIT_POLICY": "PASSIVE"}
        server = subprocess.Popen(
            command, env=env, stdout=output, stderr=output, start_new_session=True
        )

    def ready():
        assert server.poll() is None, (folder / "server.log").read_text()
        with suppress(OSError):
            return urlopen(f"http://127.0.0.1:{port}/ready").status == 200
        return False

    try:
        wait_until(ready, seconds=280)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@torch.no_grad()
def true_logprobs(model, paths):
    rows = [model(torch.tensor([path])).logits[0, -2].log_softmax(-1)[path[-1]] for path in paths]
    return torch.stack(rows).numpy()
