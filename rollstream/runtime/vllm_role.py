"""The `vllm` role, and the command that starts its server."""

import shlex
from pathlib import Path
from typing import NoReturn

from rollstream.engines.servers.reply import ROUTES_FLAG
from rollstream.engines.vllm.images import image_flags
from rollstream.engines.vllm.lora import server_flags
from rollstream.engines.vllm.requirements import FLAGS, GRAMMAR_FLAGS, VARIABLES
from rollstream.log.ports import LOOPBACK
from rollstream.log.run_log import RunLog
from rollstream.model.accelerator import kind_for
from rollstream.model.device import memory_of, pick_device
from rollstream.model.precision import pick_dtype
from rollstream.planning.memory.servers import vllm_memory_flags
from rollstream.runtime.server_install import server_python
from rollstream.runtime.server_role import run_servers, server_environment
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe

# `vllm serve`, but its processes trust what comes over their sockets in /tmp.
_LAUNCH = (
    "import os; os.umask(0o077); "
    "from vllm.entrypoints.launchers.api_server.entry import main; main()"
)
_NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


async def run_vllm(recipe: Recipe, log: RunLog) -> NoReturn:
    await run_servers(recipe, log, server_command)


def server_command(
    recipe: Recipe, model: Path, host: str, port: int, scratch: Path
) -> tuple[list[str], dict[str, str]]:
    python, device = server_python(recipe), pick_device(recipe.model.device)
    dtype, on_cpu = pick_dtype(recipe, device), device.type == "cpu"
    if on_cpu and not any(python.parents[1].glob("lib*/python*/*/vllm*cpu*-info")):
        raise InputError(
            f"the vLLM in {python.parents[1]} has no kernels for a CPU: use a GPU, "
            "rollout.engine=local, or name a build for CPUs in vllm.environment"
        )
    flags: dict[str, object] = {
        "--model": model,
        "--host": host,
        "--port": port,
        "--dtype": str(dtype).removeprefix("torch."),
        "--max-num-seqs": recipe.rollout.max_batch,
        "--max-model-len": "auto",  # the model's own, or as much as the cache holds
        "--generation-config": "vllm",
    }
    flags |= vllm_memory_flags(recipe, model, dtype.itemsize, None if on_cpu else memory_of(device))
    if (share := recipe.gpus.vllm or 1) > 1 and not (on_cpu or recipe.vllm.sets_layout):
        flags["--tensor-parallel-size"] = int(share)
    defaults = _NO_TELEMETRY | {"VLLM_HOST_IP": host}
    # --host covers HTTP alone: its ranks would meet on every interface.
    defaults |= {"GLOO_SOCKET_IFNAME": "lo"} if host == LOOPBACK else {}
    defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind"} if on_cpu else {}  # it shares the cores
    env = defaults | server_environment(python) | VARIABLES
    env["VLLM_USE_RUST_FRONTEND"] = "0"  # which would run no middleware
    env |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if recipe.lora else {}
    if device.index:
        kind = kind_for(recipe.model.device)
        visible = env.get(kind.visible)
        env |= kind.showing([visible.split(",")[device.index] if visible else str(device.index)])
    words = [str(word) for pair in flags.items() for word in pair]
    words += [*FLAGS, *GRAMMAR_FLAGS, "--disable-uvicorn-access-log"]
    words += ["--enforce-eager"] if on_cpu else []  # compiling takes minutes
    words += ["--trust-remote-code"] if recipe.model.trust_remote_code else []
    words += [ROUTES_FLAG] if recipe.moe.routing_replay else []
    words += image_flags(recipe, model) if recipe.model.images else []
    words += server_flags(recipe, model, dtype, on_cpu=on_cpu)
    # Of two equal flags the later one counts, so the user's come last.
    words += shlex.split(recipe.vllm.args)
    return [str(python), "-P", "-c", _LAUNCH, *words], env
