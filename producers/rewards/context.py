"""Gathers what a reward function from another library needs beyond the row and the transcript."""

import asyncio

from rollstream.data import prompt_tools
from rollstream.producers.rewards.foreign import Context
from rollstream.producers.rewards.function import RewardFailed, Sampled, Transcript
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.data import DataSettings
from rollstream.schemas.records import Task
from rollstream.text.chat import Chat
from rollstream.text.control_tokens import SEAM
from rollstream.text.model_files import fetch_model


class ContextSource:
    """Without a recipe there is no tokenizer, so token ids that the caller lacks are None."""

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
        """An agent's tokens stay with the gateway, so its text is encoded again."""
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
    """Up to the first reply that is not one of the row's own examples."""
    given = prompt if isinstance(prompt, list) else []
    examples = sum(isinstance(each, dict) and each.get("role") == "assistant" for each in given)
    replies = [index for index, each in enumerate(transcript) if each["role"] == "assistant"]
    return replies[min(examples, len(replies) - 1)] if replies else len(transcript)
