"""A reward model in this process. Replies that wait for it go through it together."""

import asyncio
import logging

import numpy as np
import torch

from rollstream.data import prompt_tools
from rollstream.data.examples import Dialogue
from rollstream.model.device import pick_device
from rollstream.model.loading import load_model
from rollstream.model.precision import pick_dtype
from rollstream.model.scorer import ValueScorer, with_end
from rollstream.model.thread import ModelThread
from rollstream.model.tree import cut
from rollstream.producers.offline.encoding import whole_text
from rollstream.producers.rewards.interface import RewardFailed, Transcript
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.run import ModelSettings
from rollstream.schemas.records import Task
from rollstream.schemas.rollouts import Segment, Trajectory
from rollstream.text.chat import Chat
from rollstream.text.model_files import fetch_model, read_facts


class ModelReward:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._thread = ModelThread("reward", recipe.run.work_timeout)
        self._turn = asyncio.Lock()
        self._waiting: list[tuple[Trajectory, list[float]]] = []

    async def start(self) -> None:
        await self._thread.run(self._load)

    async def rate(self, task: Task, transcript: Transcript) -> float:
        """Reads the text with its own tokenizer and template, which need not be the policy's."""
        messages = [each | {"content": each.get("content") or ""} for each in transcript]
        try:
            tools = [] if self._recipe.agent else prompt_tools(task, self._recipe.data)
            ids = whole_text(self._chat, Dialogue(messages, tools)).ids
        except InputError as error:
            raise RewardFailed("reward_error", f"reward.model, on {task.source}: {error}") from None
        if len(ids) > self._context:
            problem = f"{len(ids):,} tokens do not fit its context of {self._context:,}"
            raise RewardFailed("reward_error", f"reward.model, on {task.source}: {problem}")
        score: list[float] = []
        text = Trajectory(group="g", group_size=1, rollout="r", segments=[Segment(tokens=ids)])
        self._waiting.append((text, score))
        await asyncio.shield(self._score_waiting())  # others' scores may depend on this call
        if not score or not np.isfinite(score[0]):
            raise RewardFailed("reward_error", f"reward.model gave no number, on {task.source}")
        return score[0]

    async def _score_waiting(self) -> None:
        async with self._turn:
            batch, self._waiting = self._waiting, []
            await self._thread.run(lambda: self._score(batch))

    @torch.no_grad()
    def _score(self, batch: list[tuple[Trajectory, list[float]]]) -> None:
        batch.sort(key=lambda each: each[0].segments[0].tokens.tobytes())  # to share prompts
        texts = [text for text, _ in batch]
        for piece in cut(list(map(with_end, texts)), self._recipe.train.micro_batch_tokens):
            scores = self._scorer([texts[index] for index in piece]).final.tolist()
            for index, score in zip(piece, scores, strict=True):
                batch[index][1].append(score)

    def _load(self) -> None:
        folder = fetch_model(str(self._recipe.reward.model))
        device = pick_device(self._recipe.model.device)
        dtype = pick_dtype(self._recipe, device, str(folder))
        trusted = self._recipe.model.trust_remote_code
        self._scorer = ValueScorer(load_model(folder, device, dtype, "scalar", trusted=trusted))
        if notice := self._scorer.self_check():
            logging.getLogger("reward").warning("%s", notice)
        settings = ModelSettings(path=str(folder), trust_remote_code=trusted)
        self._chat, self._context = Chat(folder, settings), read_facts(folder).context_length
