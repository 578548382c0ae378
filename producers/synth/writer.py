"""The model that writes tasks: what it is asked and shown, and the form of its answers."""

import json
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from rollstream.producers.chat_clients.interface import (
    ChatClient,
    ChatFailed,
    CompletionRequest,
    ContextFull,
    Unavailable,
    json_in,
)
from rollstream.producers.synth.steps import Data, Rejected
from rollstream.schemas.conversations import Tool
from rollstream.schemas.errors import RollstreamError

F = TypeVar("F", bound=BaseModel)
MAX_ACTIONS = 50
MAX_CHARS = 6000
_FEW = 8
"""A collection with more entries is taken for a table of records."""

DOMAIN = """You help to make training tasks for an agent that serves users with tools.

The agent's instructions:
{instructions}

Its tools:
{tools}

{brief}"""

PLAN = """Write a plan for one family of tasks. `synthesis` says what the users want, how hard \
that is, and how they talk. `evaluation` says what a reviewer should look for in such tasks and \
their dialogues. Make it unlike the other plans."""

REFLECT = """This plan was used for a round of tasks. Read what became of them, and rewrite both \
of its parts so that fewer are rejected for the same causes. Where there is `steering`, aim at \
tasks like those that the model in training solves only sometimes."""

TASK = """Write one task by the plan, about the records shown.
- `actions`: every tool call that a perfect agent would make, in order, lookups included. They \
must keep to the agent's instructions.
- `reason_for_call`: the user's first message, in the user's own words.
- `known_info`: what the user adds if asked, such as an id.
- `communicate_info`: short values from the tools' results that the user must be told, if any.
Each argument must come from the user's words or from an earlier call's result. An agent that \
does nothing must fail, so the actions must change a record, or find a value for the user."""

CHECKER = """
- `checker`: Python source that defines `check(state, transcript)`. It gets all records as they \
are in the end, and returns True only if the task was done and nothing was harmed."""

REVIEW_TASK = """Review this task by the evaluation plan. It is `sound` only if the user's wish is \
clear, and the actions are just what the agent's instructions demand for it."""

REVIEW_DIALOGUE = """Review this dialogue by the evaluation plan. `solved` says if it passed \
the check. Put the `blame` on the `task` if that is unclear or its actions are wrong, on the \
`user` if they strayed from it, on the `agent` if it made a mistake, and else on `nobody`."""


class _Form(BaseModel):
    model_config = ConfigDict(strict=True, str_strip_whitespace=True)


class Plan(_Form):
    synthesis: str = Field(min_length=10, max_length=4000)
    evaluation: str = Field(min_length=10, max_length=4000)


class Action(_Form):
    name: str = Field(max_length=256)
    arguments: dict[str, Any] = {}


class Draft(_Form):
    actions: list[Action] = Field(max_length=MAX_ACTIONS)
    reason_for_call: str = Field(min_length=1, max_length=4000)
    known_info: str = Field("", max_length=4000)
    communicate_info: list[str] = Field([], max_length=MAX_ACTIONS)

    @field_validator("communicate_info")
    @classmethod
    def _without_blanks(cls, facts: list[str]) -> list[str]:
        """Drops empty facts, since models write `[""]` for none."""
        return list(filter(None, facts))


class DraftWithChecker(Draft):
    checker: str = Field(min_length=1, max_length=20_000)


class TaskReview(_Form):
    reason: str = Field("", max_length=4000)
    sound: bool


class DialogueReview(_Form):
    reason: str = Field("", max_length=4000)
    blame: Literal["nobody", "agent", "user", "task"]


def schema_of(form: type[BaseModel], tools: list[Tool]) -> dict[str, Any]:
    """A form's schema, with every field required and a task's calls held to the tools' own."""
    properties = {
        name: {key: value for key, value in each.items() if key in ("type", "enum", "items")}
        for name, each in form.model_json_schema()["properties"].items()
    }
    if "actions" in properties:
        properties["actions"]["items"] = {"anyOf": [_call_of(tool["function"]) for tool in tools]}
        properties["actions"]["minItems"] = 1  # a task with none never passes its check
    return {"type": "object", "properties": properties, "required": list(properties)}


def _call_of(function: dict[str, Any]) -> dict[str, Any]:
    own = function["parameters"]
    arguments = {"type": "object"} if "$defs" in own else own  # references would not resolve here
    properties = {"name": {"enum": [function["name"]]}, "arguments": arguments}
    return {"type": "object", "properties": properties, "required": list(properties)}


@dataclass(frozen=True)
class TaskWriter:
    client: ChatClient
    instructions: str
    tools: list[Tool]
    brief: str

    async def ask(self, stage: str, request: str, material: Data, form: type[F]) -> F:
        """Gets a form filled, or raises Rejected. A writer that is away stops the command."""
        tools = "\n".join(_json(tool["function"]) for tool in self.tools)
        domain = DOMAIN.format(instructions=self.instructions, tools=tools, brief=self.brief)
        fields = ", ".join(form.model_fields)
        words = f"{_json(material)}\n\n{request}\n\nAnswer with one JSON object that has {fields}."
        messages = [
            {"role": "system", "content": domain.strip()},
            {"role": "user", "content": words},
        ]
        subject = {"stage": stage} | material
        try:
            answer = await self.client.answer(
                CompletionRequest(messages, (), schema_of(form, self.tools), subject)
            )
            return form.model_validate(json_in(answer.message["content"]))
        except ChatFailed as error:
            all_would_fail = form is Plan and not isinstance(error, ContextFull)
            if isinstance(error, Unavailable) or all_would_fail:
                raise RollstreamError(f"synth.writer {error}") from None
            raise Rejected("writer_error", f"the writer {error}") from None
        except ValidationError as error:
            first = error.errors()[0]
            fault = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise Rejected("unreadable", f"in the writer's {stage}, {fault}") from None
        except ValueError as error:
            problem = "was cut off: raise synth.writer.max_tokens" if answer.cut else error
            raise Rejected("unreadable", f"the writer's {stage} {problem}") from None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def excerpt(state: Any, seed: str) -> Any:
    """A record of each table, and those that they name, such as a user's orders."""
    if _size(state) <= MAX_CHARS // 4:
        return state
    draw = random.Random(seed)
    if not isinstance(state, dict) or len(state) > _FEW:
        return _cut(_sample(state, draw))
    shown = {name: _cut(_sample(table, draw)) for name, table in state.items()}
    tables = {name: table for name, table in state.items() if isinstance(table, dict)}
    named = deque(leaves(list(shown.values())[::-1]))
    while named:
        key = named.popleft()
        for name, table in tables.items():
            is_new = key in table and isinstance(shown[name], dict) and key not in shown[name]
            if is_new and _size(shown) + _size(table[key]) <= MAX_CHARS:
                shown[name][key] = table[key]
                named.extend(leaves(table[key]))
    return shown


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value


def _sample(table: Any, draw: random.Random) -> Any:
    if not isinstance(table, dict | list) or len(table) <= _FEW:
        return table
    if isinstance(table, list):
        return [draw.choice(table)]
    key = draw.choice(list(table))
    return {key: table[key]}


def _cut(value: Any) -> Any:
    return value if _size(value) <= MAX_CHARS else json.dumps(value)[:MAX_CHARS] + "..."


def _size(value: Any) -> int:
    return len(json.dumps(value))
