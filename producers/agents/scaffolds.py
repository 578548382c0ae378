"""Best-of-n, majority vote and retry-with-feedback. All of their calls are trained on."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from rollstream.concurrency import gather_or_cancel
from rollstream.data.prompts import prompt_in
from rollstream.producers.chat_clients.endpoint import Endpoint, http_session
from rollstream.producers.chat_clients.interface import CompletionRequest, ContextFull
from rollstream.producers.rewards.interface import read_score
from rollstream.producers.user_code.functions import Chosen, returned
from rollstream.schemas.conversations import ATTEMPTS_HEADER, Message
from rollstream.schemas.recipe.data import DataSettings

Row = dict[str, Any]
Transcript = list[Message]
Model = Callable[[Transcript], Awaitable[Message]]
Reading = Callable[[Row, Transcript], Any]
"""Looks at an attempt, as a reward does. It may be async."""


class Workflow(ABC):
    is_scaffold = True

    @property
    def attempts(self) -> int:
        """How many it makes at most. Each gets the default of `agent.max_calls`."""
        return 1

    @abstractmethod
    async def solve(self, model: Model, task: Row, messages: Transcript) -> Transcript:
        """Returns `messages` with what follows them, ending in the answer."""

    async def run(
        self, task: Row, base_url: str, api_key: str, prompt: Transcript | None = None
    ) -> Chosen:
        """Solves a task against the gateway, which makes a workflow an `agent.function`."""
        async with http_session() as http:
            headers = {ATTEMPTS_HEADER: str(self.attempts)}
            endpoint = Endpoint(
                http, base_url, api_key, {"model": "policy"}, is_gateway=True, headers=headers
            )

            async def model(messages: Transcript) -> Message:
                return (await endpoint.answer(CompletionRequest(messages))).message

            return Chosen(await self.solve(model, task, prompt or prompt_in(task, DataSettings())))


@dataclass(frozen=True)
class Ask(Workflow):
    """One reply."""

    async def solve(self, model: Model, task: Row, messages: Transcript) -> Transcript:
        return [*messages, await model(messages)]


class _Repeating(Workflow):
    """Runs an inner workflow up to `n` times. Its fields are `n`, a reading, and `inner`."""

    n: int
    inner: Workflow

    def __post_init__(self) -> None:
        n, reading, inner = list(vars(self).values())[:3]
        if not (isinstance(n, int) and n > 0 and callable(reading) and isinstance(inner, Workflow)):
            form = "(a count of 1 or more, a function of task and transcript, a workflow)"
            raise TypeError(f"{type(self).__name__} takes {form}")

    @property
    def attempts(self) -> int:
        return self.n * self.inner.attempts

    async def _solve_all(self, model: Model, task: Row, messages: Transcript) -> list[Transcript]:
        attempts = (self.inner.solve(model, task, messages) for _ in range(self.n))
        return await gather_or_cancel(attempts)


@dataclass(frozen=True)
class BestOf(_Repeating):
    """The attempt that `score` rates highest."""

    n: int
    score: Reading
    inner: Workflow = field(default_factory=Ask)

    async def solve(self, model: Model, task: Row, messages: Transcript) -> Transcript:
        attempts = await self._solve_all(model, task, messages)
        scores = await asyncio.gather(*(_read(self.score, task, each) for each in attempts))
        return attempts[max(range(self.n), key=lambda n: read_score(returned(scores[n])).total)]


def _last_words(task: Row, transcript: Transcript) -> Hashable:
    return " ".join(transcript[-1]["content"].casefold().split()) or None


@dataclass(frozen=True)
class Vote(_Repeating):
    """An attempt with the most common answer. One whose `answer` is None has no vote."""

    n: int
    answer: Reading = _last_words
    inner: Workflow = field(default_factory=Ask)

    async def solve(self, model: Model, task: Row, messages: Transcript) -> Transcript:
        attempts = await self._solve_all(model, task, messages)
        answers = await asyncio.gather(*(_read(self.answer, task, each) for each in attempts))
        votes = Counter(answer for answer in answers if answer is not None)
        return attempts[answers.index(votes.most_common(1)[0][0]) if votes else 0]


@dataclass(frozen=True)
class Retry(_Repeating):
    """Up to `n` tries. What `feedback` returns is said to the model, and nothing ends them."""

    n: int
    feedback: Reading
    inner: Workflow = field(default_factory=Ask)

    async def solve(self, model: Model, task: Row, messages: Transcript) -> Transcript:
        attempt = await self.inner.solve(model, task, messages)
        for _ in range(self.n - 1):
            if not (words := await _read(self.feedback, task, attempt)):
                break
            if not isinstance(words, str):
                raise TypeError(f"Retry's feedback must return text or None, not {words!r:.60}")
            try:
                asked = [*attempt, {"role": "user", "content": words}]
                attempt = await self.inner.solve(model, task, asked)
            except ContextFull:
                break
        return attempt


async def _read(reading: Reading, task: Row, attempt: Transcript) -> Any:
    """Calls a reading. A plain function gets a thread, since all rollouts share this event loop."""
    result = await asyncio.to_thread(reading, task, attempt)
    return await result if inspect.isawaitable(result) else result
