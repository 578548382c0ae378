"""OpenAI's Completions: a text, or token ids, continued with no chat template."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from rollstream.producers.gateway.chat_request import ChatReply, ChatRequest, Json
from rollstream.producers.gateway.dialects.interface import Dialect, Event
from rollstream.producers.gateway.dialects.openai_common import (
    ChoicesBody,
    ChoicesWriter,
    TopLogprobs,
    assemble_choices,
    ends_a_choice,
    openai_error,
)
from rollstream.producers.gateway.dialects.reading import MAX_CHOICES, Whole
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.logprobs import logprobs_of
from rollstream.schemas.conversations import Message
from rollstream.text.reply_parser import Piece, Text

_Ids = Annotated[list[Annotated[Whole, Field(ge=0)]], Field(min_length=1)]


class _TextBody(ChoicesBody):
    prompt: str | _Ids | Annotated[list[str | _Ids], Field(min_length=1)]
    logprobs: TopLogprobs | None = None
    echo: bool | None = None


def _read(fields: Json) -> ChatRequest:
    body = _TextBody.model_validate(fields | {"logprobs": _count(fields.get("logprobs"))})
    request = body.begin_request()
    given: Any = body.prompt
    request.documents = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    if len(request.documents) * request.n > MAX_CHOICES:
        problem = f"prompt: a request has at most {MAX_CHOICES} choices, over all its prompts"
        raise ApiError(400, problem, param="prompt")
    request.top_logprobs, request.echo["prompt"] = body.logprobs, bool(body.echo)
    if body.echo and body.logprobs is not None:
        problem = "the prompt's tokens have no log-probs here: leave out echo or logprobs"
        request.refuse("echo", problem)
    return request


def _count(logprobs: object) -> object:
    """`logprobs` as a count. Clients that speak both APIs send Chat Completions' switch."""
    return (0 if logprobs else None) if isinstance(logprobs, bool) else logprobs


class _TextWriter(ChoicesWriter):
    """Writes a response, in which a prompt's choices follow those of the prompt before it."""

    _chunk_object = "text_completion"

    def __init__(self, request: ChatRequest, id: str, prompt_tokens: int) -> None:
        super().__init__(request, id, prompt_tokens)
        self._prompts = [str(each) for each in request.documents for _ in range(request.n)]
        self._offsets = list(map(len, self._prompts))

    def opening(self) -> Iterator[Event]:
        for index, prompt in enumerate(self._prompts if self._request.echo["prompt"] else ()):
            yield None, self._head | {"choices": [self._choice(index, []) | {"text": prompt}]}

    def piece(self, choice: int, piece: Piece) -> Iterator[Event]:
        yield None, self._head | {"choices": [self._choice(choice, [piece])]}

    def closing(self, replies: list[ChatReply]) -> Iterator[Event]:
        ends = [self._choice(index, [], reply) for index, reply in enumerate(replies)]
        return self._closing(ends, replies)

    def whole(self, replies: list[ChatReply]) -> Json:
        choices = [self._choice(index, reply.pieces, reply) for index, reply in enumerate(replies)]
        if self._request.echo["prompt"]:
            for choice, prompt in zip(choices, self._prompts, strict=True):
                choice["text"] = prompt + choice["text"]
        return self._head | {"choices": choices, "usage": self._usage(replies)}

    def _choice(self, index: int, pieces: list[Piece], ended: ChatReply | None = None) -> Json:
        text = "".join(piece.text for piece in pieces if isinstance(piece, Text))
        finish = ended and ("length" if ended.finish == "length" else "stop")
        logprobs = None if self._request.top_logprobs is None else self._logprobs(index, pieces)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, index: int, pieces: list[Piece]) -> Json:
        tokens, offsets = logprobs_of(*pieces), []
        for each in tokens:
            offsets.append(self._offsets[index])
            # In UTF-8, every byte but these begins a character.
            self._offsets[index] += sum(not 0x80 <= byte < 0xC0 for byte in each.spelling)
        return {
            "tokens": [each.token for each in tokens],
            "token_logprobs": [each.value for each in tokens],
            "top_logprobs": [{t.token: t.value for t in (*each.top, each)} for each in tokens],
            "text_offset": offsets,
        }


def _read_answer(response: Json) -> Iterator[tuple[Message, bool]]:
    for choice in response["choices"]:
        message = {"role": "assistant", "content": "" + choice["text"]}  # raises unless it is text
        yield message, choice.get("finish_reason") == "length"


def _extend_choice(choice: Json, part: Json) -> None:
    choice["text"] = choice.get("text", "") + (part.get("text") or "")


DIALECT = Dialect(
    path="/completions",
    id_prefix="cmpl-",
    read=_read,
    writer=_TextWriter,
    error=openai_error,
    read_answer=_read_answer,
    assemble=partial(assemble_choices, _extend_choice),
    is_closing=ends_a_choice,
)
