"""The table of roles: each kind of process in a run, and what the rest must know about it.

The commands, the supervisor, the schedulers, `status` and the dashboard all read it. To add a role:

1. Write `async def run_x(recipe, log)`. It calls `await log.report("x", "ready")` once it can work,
   and goes on until it is cancelled. Heartbeats are written for it. If it returns a `Stop` or
   raises `RunFailed`, the whole run ends. After any other error it is restarted.
   producers/dispatcher/dispatcher.py is a short one. Retention spares the records that it has not
   read only if it commits its offsets, as the group `RUN.x`.
2. Give it a row in `ROLES`, a service in compose.yaml, and a line in docs/concepts/architecture.md.
3. If it holds a model, add a share to `GpuSettings` and its `shares` (schemas/recipe/hosts.py), and
   its memory to `need` (rollstream/planning/memory/roles.py). In compose/gpu.yaml, give it a GPU
   and a name in `ROLLSTREAM_COMPOSE_GPUS`. A key that names a model goes in schemas/recipe/paths.py
   and in `Recipe.model_paths`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `--help` lists the roles, and should not wait for pydantic
    from rollstream.schemas.recipe import Recipe

SAVE_SECONDS = 120
"""How long a role that `saves` may go on after it is asked to stop."""
PRIVATE_SERVER = "rollstream.runtime.private_server:open_private_server"
"""Starts a server for the evaluator or a command, as a server's role does for a run."""


@dataclass(frozen=True)
class Role:
    entry: str
    """`module:function`, imported only in the role's own process."""
    count: Callable[[Recipe], int]
    """How many processes a recipe needs."""
    idle_when: str = ""
    """Completes "has no work in a recipe ...", if the count can be 0."""
    engine: Callable[[Recipe], str | None] = lambda _: None
    """What samples from the policy in its process or a child, as `rollout.engine` names it."""
    other_models: Callable[[Recipe], bool] = lambda _: False
    """Whether it holds a model apart from that engine."""
    stays_here: Callable[[Recipe], bool] = lambda _: False
    """Whether it runs beside the supervisor even under Ray or Slurm."""
    sole: bool = False
    """Whether a run may have only one, so that a second supervisor must not start its own."""
    serves: bool = False
    """Whether people's agents depend on it, so that online it outlasts a failure of training."""
    saves: bool = False
    """Whether it saves its state at a stop. Its entry then takes a `GracefulStop` too."""
    writes: tuple[str, str] | None = None
    """The topic by which its rate is measured, and the unit."""
    backlog: str | None = None
    """The unit of the work that waits for it, which log/health.py counts."""


def _workers(recipe: Recipe) -> int:
    has_work = recipe.data.has_tasks and not (recipe.agent and recipe.agent.remote)
    return recipe.rollout.workers if has_work else 0


def _server_role(engine: str) -> Role:
    def count(recipe: Recipe) -> int:
        if recipe.rollout.engine != engine or not (_workers(recipe) or recipe.gateway):
            return 0
        return 1 if recipe.servers.urls else recipe.servers.servers  # one watches all given URLs

    return Role(
        f"rollstream.runtime.{engine}_role:run_{engine}",
        count=count,
        idle_when=f"without rollout.engine={engine}",
        engine=lambda recipe: None if recipe.servers.urls else engine,
        stays_here=lambda recipe: bool(recipe.servers.urls),  # running servers read files from here
        serves=True,
    )


def _engine_in_process(recipe: Recipe) -> str | None:
    return None if recipe.rollout.on_servers or recipe.offline else recipe.rollout.engine


def _evaluators_engine(recipe: Recipe) -> str | None:
    """A server of its own, if the run starts servers or gives it several GPUs."""
    servers, gpus = recipe.servers, recipe.gpus.evaluator
    if recipe.offline or not recipe.rollout.on_servers:
        return _engine_in_process(recipe)
    if servers.eval_url:
        return None
    # Where others start the servers, none need be installed. Their usual builds need a GPU.
    starts = servers.servers and not servers.urls and gpus != 0
    return servers.engine if starts or (gpus or 0) > 1 else "local"


def _scores_with_a_model(recipe: Recipe) -> bool:
    return recipe.reward.model is not None or any(each.path for each in recipe.chat_models.values())


ROLES = {
    "dispatcher": Role(
        "rollstream.producers.dispatcher.dispatcher:run_dispatcher",
        count=lambda recipe: int(recipe.data.has_tasks),
        idle_when="without data.train",
        stays_here=lambda _: True,  # with the data
        sole=True,
        writes=("tasks", "tickets"),
    ),
    "rollout": Role(
        "rollstream.producers.rollout.worker:run_worker",
        count=_workers,
        idle_when="without data.train, or with a remote agent",
        engine=lambda recipe: None if recipe.agent else _engine_in_process(recipe),
        other_models=_scores_with_a_model,
        writes=("trajectories", "records"),
        backlog="tickets",
    ),
    "gateway": Role(
        "rollstream.producers.gateway.gateway:run_gateway",
        count=lambda recipe: int(recipe.gateway is not None),
        idle_when="without a gateway block",
        engine=_engine_in_process,
        stays_here=lambda _: True,  # at the address that agents know
        serves=True,
        writes=("turns", "records"),
    ),
    "sglang": _server_role("sglang"),
    "vllm": _server_role("vllm"),
    "grouper": Role(
        "rollstream.consumers.grouper.grouper:run_grouper",
        count=lambda _: 1,
        writes=("groups", "groups"),
        backlog="records",
    ),
    "masker": Role(
        "rollstream.consumers.masker.masker:run_masker",
        count=lambda _: 1,
        other_models=lambda recipe: bool(recipe.masker_models),
        writes=("samples", "groups"),
        backlog="groups",
    ),
    "trainer": Role(
        "rollstream.trainer.loop:run_trainer",
        count=lambda recipe: recipe.train.ranks,
        other_models=lambda _: True,
        sole=True,
        saves=True,
        backlog="groups",
    ),
    "evaluator": Role(
        "rollstream.producers.evaluation.evaluator:run_evaluator",
        count=lambda recipe: int(recipe.data.has_eval),
        idle_when="without data.eval or data.holdout",
        engine=_evaluators_engine,
        other_models=lambda recipe: recipe.offline or _scores_with_a_model(recipe),
        # That server reads files from here.
        stays_here=lambda recipe: recipe.rollout.on_servers and bool(recipe.servers.eval_url),
    ),
}


def process_counts(recipe: Recipe) -> dict[str, int]:
    """The roles that a recipe needs, and how many processes of each."""
    return {name: count for name, role in ROLES.items() if (count := role.count(recipe))}


def local_roles(recipe: Recipe) -> list[str]:
    """Those that run on this machine, and not under a scheduler."""
    all_here = recipe.scheduler.type == "local"
    return [name for name in process_counts(recipe) if all_here or ROLES[name].stays_here(recipe)]


def engine_of(role: str, recipe: Recipe) -> str | None:
    return ROLES[role].engine(recipe)


def holds_a_model(role: str, recipe: Recipe) -> bool:
    return engine_of(role, recipe) is not None or ROLES[role].other_models(recipe)


def outlasts_failure(role: str, recipe: Recipe) -> bool:
    return ROLES[role].serves and recipe.online


def may_idle(role: str, recipe: Recipe) -> bool:
    """Whether it can be well for long without the run taking a step."""
    return ROLES[role].serves or recipe.online
