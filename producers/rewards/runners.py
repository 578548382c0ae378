"""Calls the recipe's reward: in child processes, or in this one so that a breakpoint works.

It is the function for a task's data set, plus the reward model.
"""

import asyncio
import copy
import inspect
import os
import signal
import sys
from bdb import BdbQuit
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager

from rollstream.data import prompt_tools
from rollstream.producers.rewards.interface import (
    RewardFailed,
    RewardRunner,
    Sampled,
    Score,
    Transcript,
    function_name,
    score_of_parts,
    to_score,
)
from rollstream.producers.rewards.styles import Context, load_reward
from rollstream.producers.user_code.functions import REWARD, Outcome, raised, returned
from rollstream.producers.user_code.pool import CallPool
from rollstream.producers.user_code.variables import user_environment
from rollstream.schemas.errors import InputError, RollstreamError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.data import DataSettings, RewardSettings
from rollstream.schemas.records import Task
from rollstream.text.chat import Chat
from rollstream.text.control_tokens import SEAM
from rollstream.text.model_files import fetch_model

_RING_AGAIN = 0.5  # for a function that swallows the first alarm
_LONGEST_TIMER = 1e8  # the most that every system's setitimer takes


class ContextSource:
    """Gathers what other libraries pass to a reward. Without a recipe, it encodes no text."""

    def __init__(self, recipe: Recipe | None = None) -> None:
        self._model = recipe.model if recipe else None
        self._data = recipe.data if recipe else DataSettings()
        self._has_agent = bool(recipe and recipe.agent)
        self._chat: Chat | None = None
        self._loading = asyncio.Lock()

    async def of(self, task: Task, transcript: Transcript, sampled: Sampled | None) -> Context:
        prompt = task.row.get(self._data.of_set(task.dataset).prompt_field)
        length = len(transcript) - 1 if sampled else _prompt_length(prompt, transcript)
        sampled = sampled or await self._encode(task, transcript[:length], transcript[length:])
        return {
            "prompt_length": length,
            "conversational": not isinstance(prompt, str) or length > 1 or len(transcript) > 2,
            "dataset": task.dataset,
            "prompt_text": sampled.prompt_text.replace(SEAM, "") if sampled else None,
            "prompt_ids": list(map(int, sampled.prompt_ids)) if sampled else None,
            "completion_ids": list(map(int, sampled.completion_ids)) if sampled else None,
        }

    async def _encode(self, task: Task, prompt: Transcript, rest: Transcript) -> Sampled | None:
        """Encodes the text again, since an agent's tokens stay with the gateway."""
        if (model := self._model) is None:
            return None
        async with self._loading:
            chat = self._chat = self._chat or await asyncio.to_thread(
                lambda: Chat(fetch_model(model.path, weights=False), model)
            )
        try:
            text = chat.render(prompt, [] if self._has_agent else prompt_tools(task, self._data))
        except InputError as error:
            raise RewardFailed("reward_error", f"{task.source}: {error}") from None
        replies = (each.get("content") or "" for each in rest if each["role"] == "assistant")
        return Sampled(text, chat.encode(text), chat.encode("".join(replies)))


def _prompt_length(prompt: object, transcript: Transcript) -> int:
    """How many messages precede the first reply that is not one of the row's own examples."""
    given = prompt if isinstance(prompt, list) else []
    examples = sum(isinstance(each, dict) and each.get("role") == "assistant" for each in given)
    replies = [index for index, each in enumerate(transcript) if each["role"] == "assistant"]
    return replies[min(examples, len(replies) - 1)] if replies else len(transcript)


class RewardPool(CallPool):
    def __init__(
        self,
        settings: RewardSettings,
        context: ContextSource | None = None,
        env: dict[str, str] | None = None,
    ) -> None:
        name, env = function_name(settings), user_environment() if env is None else env
        timeout, workers = settings.timeout, settings.workers
        super().__init__(name, REWARD, timeout, workers, env, load_reward)
        self._settings = settings
        self._context = context or ContextSource()

    async def score(
        self, task: Task, transcript: Transcript, sampled: Sampled | None = None
    ) -> Score:
        context = [await self._context.of(task, transcript, sampled)] if self.foreign else []
        return to_score(await self.call([task.row, transcript, *context]), self._settings, task)


class _Overdue(BaseException):
    """The time is up. It is no Exception, which reward functions like to catch."""


class _DebuggerQuit(RollstreamError):
    exit_code = 130

    def __init__(self) -> None:
        super().__init__("the debugger was quit")


class InlineReward:
    """Calls one at a time on the main thread. The caller's event loop stands still meanwhile."""

    def __init__(
        self,
        settings: RewardSettings,
        context: ContextSource | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """`env` holds the variables that the function may see, as in a run."""
        self._withheld = os.environ.keys() - (os.environ if env is None else env).keys()
        self._context = context or ContextSource()
        self._settings = settings
        self._loop = asyncio.new_event_loop()
        self._quit = False

    async def start(self) -> None:
        with _outside_the_event_loop(), _without_variables(self._withheld):
            self._function, self._foreign = load_reward(function_name(self._settings))

    async def score(
        self, task: Task, transcript: Transcript, sampled: Sampled | None = None
    ) -> Score:
        context = [await self._context.of(task, transcript, sampled)] if self._foreign else []
        with _outside_the_event_loop(), _without_variables(self._withheld):
            outcome = self._call([task.row, transcript, *context])
        return to_score(outcome, self._settings, task)

    async def close(self) -> None:
        self._loop.close()

    def _call(self, arguments: list[object]) -> Outcome:
        if self._quit:  # or each of the other rollouts would stop at the breakpoint too
            raise _DebuggerQuit
        # A child process would get copies too.
        arguments = copy.deepcopy(arguments)
        try:
            with _time_limit(self._settings.timeout):
                result = self._function(*arguments)
                return returned(self._finish(result) if inspect.isawaitable(result) else result)
        except _Overdue:
            return {"timed_out": True}
        except BdbQuit:
            self._quit = True
            raise _DebuggerQuit from None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return raised(error)

    def _finish(self, awaitable: Awaitable[object]) -> object:
        call = asyncio.ensure_future(awaitable, loop=self._loop)
        try:
            return self._loop.run_until_complete(call)
        finally:
            if call.cancel():
                self._loop.run_until_complete(asyncio.wait([call]))


def reward_runner(recipe: Recipe, *, inline: bool = False) -> RewardRunner:
    """The recipe's reward. `inline` runs it in this process, where a breakpoint works."""
    return _RecipeReward(recipe, InlineReward if inline else RewardPool)


class _RecipeReward:
    def __init__(self, recipe: Recipe, runner: type[InlineReward | RewardPool]) -> None:
        self._settings, self._own = recipe.reward, recipe.data.own_rewards
        context, env = ContextSource(recipe), user_environment(recipe)
        self._functions: dict[str | None, RewardRunner] = {
            name: runner(recipe.reward.model_copy(update={"function": name}), context, env)
            for name in dict.fromkeys([recipe.reward.function, *self._own.values()])
            if name
        }
        self._model = None
        if recipe.reward.model is not None:
            from rollstream.producers.rewards.model import ModelReward  # needs torch

            self._model = ModelReward(recipe)
        self._started = AsyncExitStack()

    async def start(self) -> None:
        async with AsyncExitStack() as stack:
            for part in (*self._functions.values(), self._model):
                if part:
                    stack.push_async_callback(part.close)
                    await part.start()
            self._started = stack.pop_all()

    async def close(self) -> None:
        await self._started.aclose()

    async def score(
        self, task: Task, transcript: Transcript, sampled: Sampled | None = None
    ) -> Score:
        function = self._functions.get(self._own.get(task.dataset or "") or self._settings.function)
        if function is None and self._functions and self._model is None:
            problem = "is in no set with a reward of its own: set reward.function"
            raise RewardFailed("reward_error", f"{task.source} {problem}")
        score = await function.score(task, transcript, sampled) if function else Score(0.0, {})
        if self._model is None:
            return score
        rating = await self._model.rate(task, transcript)
        parts = score.parts | ({"function": score.total} if function else {})
        parts |= {"model": rating, "reward": score.total + self._settings.model_weight * rating}
        return score_of_parts(parts, task)


@contextmanager
def _outside_the_event_loop() -> Iterator[None]:
    """Lets the function call asyncio.run(), as it can in a child process."""
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)


@contextmanager
def _without_variables(names: Iterable[str]) -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    rang = False

    def ring(*_: object) -> None:
        nonlocal rang
        if _debugger_attached():
            signal.setitimer(signal.ITIMER_REAL, 0)
        else:
            rang = True
            raise _Overdue

    old_handler = signal.signal(signal.SIGALRM, ring)
    old_timer = signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_TIMER), _RING_AGAIN)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *old_timer)
        signal.signal(signal.SIGALRM, old_handler)
    if rang:
        raise _Overdue  # the function caught it, and its result is no verdict on the reply


def _debugger_attached() -> bool:
    # Since Python 3.12 a debugger can use sys.monitoring in place of a trace function.
    monitoring = getattr(sys, "monitoring", None)
    return bool(sys.gettrace() or (monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID)))
