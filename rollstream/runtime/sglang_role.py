"""The `sglang` role, and the command that starts its server."""

import shlex
from pathlib import Path
from typing import NoReturn

from rollstream.engines.grammar import Grammars
from rollstream.engines.servers.reply import ROUTES_FLAG
from rollstream.engines.sglang.images import image_flags
from rollstream.engines.sglang.lora import server_flags
from rollstream.log.ports import LOOPBACK
from rollstream.log.run_log import RunLog
from rollstream.model.device import memory_of, pick_device
from rollstream.model.precision import pick_dtype
from rollstream.planning.memory.servers import TOKENS_ON_A_CPU, memory_flags
from rollstream.runtime.server_install import has_package, server_python
from rollstream.runtime.server_role import run_servers, server_environment
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.text.model_files import read_facts

# `python -m MODULE`, but for two things. SGLang takes its API key only as an argument, which `ps`
# would show. And its processes unpickle what comes over their sockets in /tmp.
_LAUNCH = (
    "import os, runpy, sys; os.umask(0o077); "
    "sys.argv.append('--api-key=' + os.environ['SGLANG_API_KEY']); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


async def run_sglang(recipe: Recipe, log: RunLog) -> NoReturn:
    await run_servers(recipe, log, server_command)


def server_command(
    recipe: Recipe, model: Path, host: str, port: int, scratch: Path
) -> tuple[list[str], dict[str, str]]:
    python, device = server_python(recipe), pick_device(recipe.model.device)
    dtype = pick_dtype(recipe, device)
    flags: dict[str, object] = {
        "--model-path": model,
        "--host": host,
        "--port": port,
        "--device": device.type,
        "--dtype": str(dtype).removeprefix("torch."),
        "--max-running-requests": recipe.rollout.max_batch,
        "--log-level": "warning",
    }
    env = server_environment(python)
    env.pop("SGLANG_RETURN_ORIGINAL_LOGPROB", None)  # log-probs must follow the temperature
    share = recipe.gpus.sglang or 1
    if device.type == "cpu":
        # Left alone, its cache takes most of the machine's memory.
        flags |= {"--attention-backend": "torch_native", "--max-total-tokens": TOKENS_ON_A_CPU}
        env["SGLANG_USE_CPU_ENGINE"] = "1"
    elif share < 1:
        flags |= memory_flags(recipe, model, dtype.itemsize, memory_of(device))
    elif share > 1 and not recipe.sglang.sets_layout:
        flags["--tp-size"] = int(share)
    if recipe.gateway and has_package(python.parents[1], "llguidance") and _takes_grammars(model):
        flags["--grammar-backend"] = "llguidance"
    if device.index:
        flags["--base-gpu-id"] = device.index
    if host == LOOPBACK and "--nnodes" not in recipe.sglang.flags:
        # --host covers HTTP alone: its ranks would meet on every interface.
        rendezvous = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch / 'ranks'}"}
        env = rendezvous | {"GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": host} | env
    words = [str(word) for pair in flags.items() for word in pair]
    # Of two equal flags the later one counts, so the user's come last.
    words += ["--sleep-on-idle"] if device.type == "cpu" else []  # it shares the cores
    words += ["--trust-remote-code"] if recipe.model.trust_remote_code else []
    words += [ROUTES_FLAG] if recipe.moe.routing_replay else []
    words += image_flags(recipe, model) if recipe.model.images else []
    words += server_flags(recipe, model, dtype, on_cpu=device.type == "cpu")
    words += ["--incremental-streaming-output", *shlex.split(recipe.sglang.args)]
    return [str(python), "-P", "-c", _LAUNCH, "sglang.launch_server", *words], env


def _takes_grammars(model: Path) -> bool:
    """Whether llguidance can read the tokenizer. If not, the server would not start with it."""
    facts = read_facts(model)
    try:
        Grammars(model, facts.vocab_size, facts.end_tokens).guide('start: ""')
    except InputError:
        return False
    return True
