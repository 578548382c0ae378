"""Asks the writer, and takes nothing that it says on trust."""

import json
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from rollstream.producers.chat_clients.interface import (
    ChatClient,
    ChatFailed,
    CompletionRequest,
    ContextFull,
    Unavailable,
    json_in,
)
from rollstream.producers.synth.prompts import DOMAIN, Plan, schema_of
from rollstream.producers.synth.steps import Data, Rejected
from rollstream.schemas.conversations import Tool
from rollstream.schemas.errors import RollstreamError

F = TypeVar("F", bound=BaseModel)


@dataclass(frozen=True)
class TaskWriter:
    speaker: ChatClient
    instructions: str
    tools: list[Tool]
    brief: str

    async def ask(self, stage: str, request: str, material: Data, form: type[F]) -> F:
        """Raises Rejected. A writer that is away stops the command, so that no item is wasted."""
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
            answer = await self.speaker.answer(
                CompletionRequest(messages, (), schema_of(form, self.tools), subject)
            )
            return form.model_validate(json_in(answer.message["content"]))
        except Unavailable as error:
            raise RollstreamError(f"synth.writer {error}") from None
        except ChatFailed as error:
            if form is Plan and not isinstance(error, ContextFull):  # all else would fail too
                raise RollstreamError(f"synth.writer {error}") from None
            raise Rejected("writer_error", f"the writer {error}") from None
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise Rejected(
                "unreadable", f"in the writer's {stage}, {field}: {first['msg']}"
            ) from None
        except ValueError as error:
            problem = "was cut off: raise synth.writer.max_tokens" if answer.cut else error
            raise Rejected("unreadable", f"the writer's {stage} {problem}") from None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
