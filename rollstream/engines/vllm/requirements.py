"""What every vLLM server of a run must be started with, and the checks that it was."""

from dataclasses import replace
from pathlib import Path

from rollstream.engines.servers.capabilities import Capabilities
from rollstream.engines.servers.client import Json, ServerClient
from rollstream.engines.servers.identity import require_same_model, route_shape
from rollstream.engines.servers.reply import without_routes
from rollstream.schemas.errors import InputError

MOST_LOGPROBS = 21
"""The 20 alternatives that a client may ask for, and the sampled token."""
VARIABLES = {
    "PYTHONPATH": str(Path(__file__).with_name("extension")),
    "VLLM_SERVER_DEV_MODE": "1",
}
FLAGS = [
    *("--middleware", "rollstream_guard.KeyGuard"),
    *("--worker-extension-cls", "rollstream_worker.WorkerExtension"),
    *("--max-logprobs", str(MOST_LOGPROBS), "--enable-scale-out"),
]
GRAMMAR_FLAGS = ["--structured-outputs-config.backend", "guidance"]
HOW_TO_START = " ".join([*map("=".join, VARIABLES.items()), "vllm serve MODEL", *FLAGS])


async def capabilities_of(api: ServerClient, info: Json, model: Path, routes: bool) -> Capabilities:
    """Checks what a worker has said of its server."""
    paths = info["model"], info["tokenizer"]
    settings = await require_same_model(api, model, *paths, info["overrides"])
    if info["logprobs_mode"] != "raw_logprobs":
        raise InputError(f"{api} gives {info['logprobs_mode']}: start it without --logprobs-mode")
    if info["speculative"]:
        raise InputError(
            f"{api} decodes speculatively, and takes those tokens' log-probs before the "
            "temperature: start it without --speculative-config"
        )
    if info["data_parallel"] > 1:
        raise InputError(
            f"{api} tells only of its first copy whether it has taken a version: in place of "
            "--data-parallel-size, start that many servers with vllm.servers"
        )
    capabilities = Capabilities(
        max_prompt=info["max_model_len"] - 1,
        max_total=info["max_model_len"],
        # With a reasoning parser, a grammar holds only after the thought.
        grammars=info["grammar_backend"] == "guidance" and not info["reasoning_parser"],
        seeded=True,
    )
    if not routes:
        return capabilities
    layers, experts = route_shape(settings, model)
    if not info["routes"]:
        raise without_routes(api)
    return replace(capabilities, route_layers=layers, route_experts=experts)
