"""The settings of the servers' containers, whose images cannot read a recipe."""

import json
import secrets
import shlex
from pathlib import Path

from rollstream.engines.remote import api_of
from rollstream.engines.servers.keys import admin_key_variable, api_key_file, api_key_variable
from rollstream.engines.servers.reply import ROUTES_FLAG
from rollstream.engines.vllm import requirements
from rollstream.planning.memory.machine import Machine
from rollstream.runtime.compose.current import link
from rollstream.runtime.compose.gpus import assigned_gpus, with_own_servers
from rollstream.schemas.recipe import Recipe
from rollstream.store.disk import write_key, write_private

_FOR_VLLM = {
    "PYTHONPATH": "/project/rollstream/engines/vllm/extension",  # the roles' image has a copy
    "VLLM_USE_RUST_FRONTEND": "0",  # which would run no middleware
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
_TENSOR_PARALLEL = {"sglang": "--tp-size", "vllm": "--tensor-parallel-size"}


def describe_servers(recipe: Recipe, model: Path) -> None:
    """Writes a file for each server's shell to read: the run's, and the evaluator's."""
    engine, own = recipe.servers.engine, with_own_servers(recipe)
    keys = (
        _vllm_keys(recipe) if engine == "vllm" else _kept_keys(engine, admin_key_variable(engine))
    )
    write_private(_file(engine), _script(own, model, keys, len(assigned_gpus().get(engine, []))))
    script = "echo 'this recipe needs no server for an evaluator'; exit 0"
    if recipe.data.has_eval and recipe.servers.eval_url and not recipe.offline:
        script = _evaluators_script(own, model, keys)
    write_private(_file(f"{engine}-evaluator"), script)


def server_admin_key(engine: str) -> dict[str, str]:
    """The servers' admin key, as a variable for the follower and the evaluator."""
    return {admin_key_variable(engine): _variables(engine)[admin_key_variable(engine)]}


def _evaluators_script(recipe: Recipe, model: Path, keys: dict[str, str]) -> str:
    from rollstream.planning.memory.roles import beside_scorers  # torch takes seconds to import

    gpus = len(assigned_gpus().get("evaluator", []))
    own = recipe.with_servers(recipe.gpus.evaluator, args=recipe.servers.args_for_any_gpus)
    if memory := Machine.here(recipe).gpu_memory:
        own = beside_scorers(own, memory)
    layout = f"{_TENSOR_PARALLEL[recipe.servers.engine]} {gpus} " * (gpus > 1)
    words = shlex.join(shlex.split(layout + own.servers.args))
    return f'{_script(own, model, keys, gpus)}\nset -- "$@" {words}'


def _script(recipe: Recipe, model: Path, keys: dict[str, str], gpus: int) -> str:
    values = {"MODEL": str(model), "FLAGS": " ".join(_flags(recipe, model, gpus))} | keys
    if recipe.rollout.engine == "vllm":
        values |= requirements.VARIABLES | _FOR_VLLM
        values |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if recipe.lora else {}
    lines = [f"{name}={shlex.quote(value)}" for name, value in values.items()]
    if recipe.model.images:  # these flags hold JSON
        lines.append(f'set -- {shlex.join(api_of(recipe).image_flags(recipe, model))} "$@"')
    return "\n".join(lines)


def _flags(recipe: Recipe, model: Path, gpus: int) -> list[str]:
    """None has a space, since the container's shell splits them."""
    from rollstream.engines.sglang import lora as sglang_lora
    from rollstream.engines.vllm import lora as vllm_lora
    from rollstream.model.precision import choose_dtype
    from rollstream.planning.memory.roles import ways_of
    from rollstream.planning.memory.servers import memory_flags, vllm_memory_flags

    dtype, batch = choose_dtype(recipe, on_cpu=False), recipe.rollout.max_batch
    flags: dict[str, object] = {"--dtype": str(dtype).removeprefix("torch.")}
    if is_vllm := recipe.rollout.engine == "vllm":
        flags |= {"--max-num-seqs": batch, "--max-model-len": "auto", "--generation-config": "vllm"}
        words = [*requirements.FLAGS, *requirements.GRAMMAR_FLAGS, "--disable-uvicorn-access-log"]
    else:
        flags["--max-running-requests"] = batch
        words = ["--config", str(_config_with_api_key(recipe))]
    if memory := Machine.here(recipe).gpu_memory:
        sized = vllm_memory_flags if is_vllm else memory_flags
        flags |= sized(recipe, model, dtype.itemsize, memory, ways_of(recipe, gpus))
    words += [str(word) for pair in flags.items() for word in pair]
    words += ["--trust-remote-code"] * recipe.model.trust_remote_code
    words += [ROUTES_FLAG] * recipe.moe.routing_replay
    lora_flags = vllm_lora.server_flags if is_vllm else sglang_lora.server_flags
    return words + lora_flags(recipe, model, dtype, on_cpu=False)


def _kept_keys(engine: str, *names: str) -> dict[str, str]:
    """New keys, or the old ones, which a server that is still running has."""
    old = _variables(engine) if _file(engine).exists() else {}
    return {name: old.get(name) or secrets.token_hex(32) for name in names}


def _vllm_keys(recipe: Recipe) -> dict[str, str]:
    keys = _kept_keys("vllm", admin_key_variable("vllm"), api_key_variable("vllm"))
    write_key(api_key_file(recipe), keys[api_key_variable("vllm")])
    return keys


def _config_with_api_key(recipe: Recipe) -> Path:
    """Writes SGLang's API key to a file, since the host's `ps` shows a container's arguments."""
    config = _file("sglang").with_suffix(".yaml")
    if not config.exists():
        write_private(config, json.dumps({"api-key": secrets.token_hex(32)}))
    write_key(api_key_file(recipe), json.loads(config.read_text())["api-key"])
    return config


def _variables(engine: str) -> dict[str, str]:
    assignments = _file(engine).read_text().partition("\nset -- ")[0]
    return dict(line.split("=", 1) for line in shlex.split(assignments))


def _file(service: str) -> Path:
    return link().with_name(f"{service}.env")
