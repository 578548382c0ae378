"""The user's environment as a fork runs it: one task, its tools or steps, and its state."""

import inspect
import json
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from rollstream.producers.environments.image_parts import as_json, load_decoders
from rollstream.producers.environments.stepping.stepper import (
    Stepper,
    has_steps,
    seed_globals,
    seed_of,
)
from rollstream.producers.environments.stepping.textarena_game import game_maker
from rollstream.producers.environments.tools import REFUSALS, FunctionTool, refusal
from rollstream.producers.user_code.function_host import describe_error as describe_error
from rollstream.producers.user_code.functions import Outcome, Parameters, awaited, returned
from rollstream.schemas.errors import InputError, to_install
from rollstream.schemas.user_functions import (
    Contract,
    Function,
    check_signature,
    import_named,
    load_function,
)

ENVIRONMENT = Contract("environment", "environment.function", ("task",))
CHECK = Contract("check", "environment.check", ("task", "state", "transcript"))
_ANY: TypeAdapter[Any] = TypeAdapter(Any)


def _load_maker(settings: dict[str, Any]) -> tuple[Function, bool]:
    """What makes the environment from a task, and whether it is to be seeded for that."""
    name, options = settings["function"], settings["options"]
    if settings["textarena"]:
        make_game = game_maker(settings["textarena"], options)
        return lambda task: make_game(), True
    if name is None:
        return lambda task: [], False
    found = import_named(name, ENVIRONMENT, lambda each: callable(each) or isinstance(each, list))
    if isinstance(found, list):
        return lambda task: found, False
    parameters, steps = Parameters(found), inspect.isclass(found) and has_steps(found)
    # In a Gymnasium class, a first parameter with a default is something like `render_mode`.
    wants_task = "task" in parameters.named or not steps or not parameters.take(0, options)
    if wants_task and parameters.take(1, options):
        return lambda task: found(task, **options), steps
    if not parameters.take(0, options):
        if options:
            raise InputError(f"environment.options do not fit {name}{inspect.signature(found)}")
        check_signature(found, name, ENVIRONMENT)
    return lambda task: found(**options), True


def _warm_up(text: str) -> None:
    """Stands in for a tool, since pydantic imports much at its first use. Forks are spared that."""


class EnvironmentHost:
    def __init__(self, settings: dict[str, Any], ask: object) -> None:
        self._make, self._seeded = _load_maker(settings)
        self._check = load_function(settings["check"], CHECK) if settings["check"] else None
        if settings["mcp"]:
            try:
                import rollstream.producers.environments.mcp_tools  # noqa: F401
            except ImportError:
                raise InputError(f"environment.mcp needs an extra: {to_install('mcp')}") from None
        FunctionTool(_warm_up)
        self._images = bool(settings.get("images"))
        if self._images:
            load_decoders()
        self._settings = settings
        self._stack = ExitStack()
        self._server: Any = None

    def begin(self, task: dict[str, Any]) -> dict[str, Any]:
        self._task = task
        if self._seeded:
            seed_globals(seed_of(task))
        made = awaited(self._make(task))
        self._own = SimpleNamespace(tools=made) if isinstance(made, list | tuple) else made
        if close := getattr(self._own, "close", None):
            self._stack.callback(lambda: awaited(close()))
        if has_steps(self._own):
            if self._settings["mcp"] or self._check:
                raise InputError("has reset and step, so unset environment.mcp and check")
            stepper = Stepper(self._own, task, self._images)
            self.reset, self.step = stepper.reset, stepper.step
            return {"steps": True}
        if not isinstance(functions := getattr(self._own, "tools", None), list | tuple):
            raise InputError(
                "must give a list of functions, or an object with one in `tools`, "
                "or one with `reset` and `step`"
            )
        try:
            tools = list(map(FunctionTool, functions))
        except InputError as error:
            raise InputError(f"cannot start: {error}") from None
        self._tools = {tool.name: tool for tool in tools}
        schemas: list[Any] = [tool.schema for tool in tools]
        instructions = getattr(self._own, "instructions", "")
        if not isinstance(instructions, str):
            raise InputError("has `instructions` that are not text")
        if self._settings["mcp"]:
            from rollstream.producers.environments.mcp_tools import McpTools

            self._server = McpTools(self._settings["mcp"], self._settings["dir"], task, self._stack)
            schemas += self._server.schemas
            instructions = instructions or self._server.instructions
        names = [schema["function"]["name"] for schema in schemas]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"has two tools named {twice[0]}")
        has_check = bool(self._check or getattr(self._own, "check", None))
        return {"instructions": instructions, "tools": schemas, "has_check": has_check}

    def fault_in_call(self, name: str, arguments: dict[str, Any]) -> str | None:
        try:
            if tool := self._tools.get(name):
                tool.checked(arguments)
        except ValueError as error:
            return str(error)
        return None

    def call(self, name: str, arguments: dict[str, Any]) -> tuple[Any, bool]:
        """The result as text or as JSON data, and whether it is an error."""
        if (tool := self._tools.get(name)) is None:
            return self._server.call(name, arguments, self._images)  # type: ignore[no-any-return]
        try:
            result = awaited(tool(tool.checked(arguments)))
        except REFUSALS as error:
            return refusal(error), True
        if isinstance(result, str):
            return result, False
        data = as_json(result, self._images, str)
        return json.dumps(data, ensure_ascii=False) if isinstance(data, str) else data, False

    def state(self) -> Any:
        return to_jsonable_python(_ordered(_ANY.dump_python(self._state())), inf_nan_mode="strings")

    def check(self, transcript: list[Any]) -> Outcome | None:
        if self._check:
            return returned(awaited(self._check(self._task, self._state(), transcript)))
        own = getattr(self._own, "check", None)
        return returned(awaited(own(transcript))) if own else None

    def close(self) -> None:
        self._stack.close()

    def _state(self) -> Any:
        if hasattr(self._own, "state"):
            state = self._own.state
            return awaited(state()) if callable(state) else state
        return self._server.state() if self._server else None


load = EnvironmentHost


def _ordered(value: Any) -> Any:
    """The value with its sets sorted, since equal sets may list their members differently."""
    if isinstance(value, dict):
        return {key: _ordered(each) for key, each in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_ordered, value), key=repr)
    return list(map(_ordered, value)) if isinstance(value, list | tuple) else value
