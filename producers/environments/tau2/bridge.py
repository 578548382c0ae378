"""The host that runs in τ²-bench's own Python, where nothing of ours can be imported.

Agent, user, tools and evaluator are the benchmark's. Only its call to LiteLLM is replaced, by a
question to the worker.
"""

import copy
import inspect
import typing
from collections.abc import Callable
from functools import cache
from typing import Any

try:
    import litellm
    from loguru import logger

    logger.remove()  # it logs every message of every episode
    from tau2.agent.llm_agent import LLMAgent
    from tau2.data_model.message import ToolCall
    from tau2.data_model.tasks import Task
    from tau2.environment.db import DB
    from tau2.evaluator import evaluator, evaluator_nl_assertions
    from tau2.orchestrator.orchestrator import Orchestrator
    from tau2.registry import registry
    from tau2.runner.build import build_user
    from tau2.utils import llm_utils
except ImportError as error:
    raise ImportError(
        f"{error}: environment.tau2.python must be a Python that has sierra-research/tau2-bench "
        "installed from its repository"
    ) from None

_CONSTRUCTOR = registry.get_env_constructor


class Benchmark:
    def __init__(self, settings: dict[str, Any], ask: Callable[[object], Any]) -> None:
        if (domain := settings["domain"]) and domain not in (known := registry.get_domains()):
            raise ValueError(f"it has no domain {domain}, only {', '.join(known)}")
        litellm.suppress_debug_info = True
        llm_utils.get_response_cost = lambda response: 0.0
        evaluator_nl_assertions.DEFAULT_LLM_NL_ASSERTIONS = "judge"
        self._settings, self._ask = settings, ask
        self._asked = ""
        self._silent = False

    def begin(self, row: dict[str, Any]) -> dict[str, Any]:
        self._task = Task.model_validate(_completed(row, self._settings["domain"]))
        own = getattr(self._task.user_scenario.instructions, "domain", None)
        self._domain = self._settings["domain"] or own
        self._database = row.get("db_path")
        # The evaluator builds two more environments, and each needs its own copy of the database.
        registry.get_env_constructor = lambda name: self._new_environment
        self._environment = self._new_environment()
        self._started = False
        tools = [tool.openai_schema for tool in self._environment.get_tools()]
        return {"instructions": self._environment.get_policy(), "tools": tools}

    def call(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        result = self._in_its_first_state().get_response(
            ToolCall(id="", name=name, arguments=arguments)
        )
        return result.content or "", result.error

    def state(self) -> Any:
        return self._in_its_first_state().tools.db.model_dump(mode="json")

    def check(self, transcript: object) -> None:
        """Gives no verdict: outside an episode, the reference actions decide."""

    def play(self, judged: bool) -> dict[str, Any]:
        llm_utils.completion = self._complete
        task, environment, self._started = self._task, self._environment, True
        orchestrator = Orchestrator(
            domain=self._domain,
            agent=LLMAgent(environment.get_tools(), environment.get_policy(), "agent", {}),
            user=build_user("user_simulator", environment, task, llm="user", llm_args={}),
            environment=environment,
            task=task,
            max_steps=self._settings["max_steps"],
            max_errors=self._settings["max_errors"],
        )
        try:
            simulation = orchestrator.run()
        except ValueError:
            if not self._silent:
                raise
            return {"reason": "empty_reply", "reward": 0.0, "parts": {}}
        reason = simulation.termination_reason.value
        if reason == "too_many_errors" and self._asked == "user":
            reason = "user_error"
        if task.evaluation_criteria and not judged:
            task.evaluation_criteria.nl_assertions = None
        verdict = evaluator.evaluate_simulation(
            simulation, task, evaluator.EvaluationType.ALL, False, self._domain
        )
        parts = {
            kind.value.lower(): part for kind, part in (verdict.reward_breakdown or {}).items()
        }
        if not judged:
            parts.pop("nl_assertion", None)
        return {"reason": reason, "reward": verdict.reward, "parts": parts}

    def close(self) -> None:
        """Does nothing, since nothing here outlasts the process."""

    def _complete(self, model: str, messages: list[Any], tools: Any = None, **_: object) -> Any:
        self._asked = model
        reply = self._ask({"who": model, "messages": messages, "tools": tools})
        self._silent = model == "agent" and not (reply["content"].strip() or "tool_calls" in reply)
        message = reply | {"content": reply["content"] or None}
        return litellm.ModelResponse(choices=[{"message": message, "finish_reason": "stop"}])

    def _new_environment(self, **options: Any) -> Any:
        construct = _CONSTRUCTOR(self._domain)
        if self._database:
            options["db"] = _database_class(construct).load(self._database)
        return construct(**options)

    def _in_its_first_state(self) -> Any:
        """The environment with the task's initial state, which an orchestrator sets by itself."""
        if not self._started and (start := self._task.initial_state):
            self._environment.set_state(
                start.initialization_data, start.initialization_actions, start.message_history or []
            )
        self._started = True
        return self._environment


load = Benchmark


@cache
def _database_class(construct: Any) -> Any:
    hint = inspect.signature(getattr(construct, "func", construct)).parameters["db"].annotation
    return next(kind for kind in typing.get_args(hint) if issubclass(kind, DB))


def _completed(row: dict[str, Any], domain: str | None) -> dict[str, Any]:
    """Fills in what the benchmark's schema demands, and no score depends on."""
    row = copy.deepcopy(row) | {"id": str(row.get("id", "task"))}
    wishes = row["user_scenario"]["instructions"]
    if isinstance(wishes, dict):
        wishes["domain"] = wishes.get("domain") or domain
        wishes["task_instructions"] = wishes.get("task_instructions") or ""
    criteria = row.get("evaluation_criteria") or {}
    if criteria.get("reward_basis") is None:
        criteria.pop("reward_basis", None)
    for number, action in enumerate(criteria.get("actions") or ()):
        action.setdefault("action_id", str(number))
        action.setdefault("arguments", {})
    return row
