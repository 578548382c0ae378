"""A row as a group: one demonstration, or a chosen and a rejected reply.

The data counts as a policy that was certain of every token, so its log-probs are 0. From there on
the records are those of any rollout.
"""

from functools import cached_property

import numpy as np

from rollstream.algorithms.admission import misfit
from rollstream.algorithms.prefixes import shared_token_count
from rollstream.data import demonstration, preference
from rollstream.data.examples import Dialogue, Example, Tokenized, UnfitRow
from rollstream.data.prompts import refuse_templated
from rollstream.producers.jobs import Job
from rollstream.producers.offline.encoding import (
    TokenSequence,
    reasons,
    token_sequences,
    whole_text,
)
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task
from rollstream.schemas.rollouts import Failure, Segment, Trajectory
from rollstream.text.chat import Chat
from rollstream.text.model_files import fetch_model, read_facts, vocabulary_digest


class Examples:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        folder = fetch_model(recipe.model.path, weights=False)
        self._chat = Chat(folder, recipe.model)
        self._facts = read_facts(folder)
        self._vocabulary = vocabulary_digest(folder)
        context = self._facts.context_length
        self._limit = min(recipe.data.max_tokens or context, context)

    def record(self, job: Job) -> Trajectory | Failure:
        try:
            own = self.group(job.task, job.group, job.min_version)[job.slot]
            return own.model_copy(update={"floor": job.floor})
        except InputError as error:
            reason = error.reason if isinstance(error, UnfitRow) else "bad_task"
            return job.failure(f"{job.group}-{job.slot}", reason, str(error))

    def group(self, task: Task, name: str = "row", version: int = 0) -> list[Trajectory]:
        """A row's trajectories, the chosen first. Raises UnfitRow, or InputError at a bad row."""
        try:
            sides = self._sides(task)
            return [
                self._trajectory(side, name, slot, len(sides), version)
                for slot, side in enumerate(sides)
            ]
        except InputError as error:
            if not str(error).startswith(task.source):
                error.args = (f"{task.source}: {error}",)
            raise

    def _sides(self, task: Task) -> list[list[TokenSequence]]:
        recipe, chat = self._recipe, self._chat
        if not recipe.on_pairs:
            return [token_sequences(chat, self._own(demonstration(task, recipe.data)))]
        pair = list(map(self._own, preference(task, recipe.data)))
        if recipe.algorithm == "reward_model":
            sides = [[whole_text(chat, example)] for example in pair]
        else:
            if any(isinstance(each, Dialogue) and reasons(chat, each) for each in pair):
                chat = self._thinking
            sides = [token_sequences(chat, example)[-1:] for example in pair]
        if not all(sides):
            return sides
        (chosen,), (rejected,) = sides
        if np.array_equal(chosen.ids, rejected.ids):
            raise UnfitRow("identical", "both answers are the same tokens")
        # What both begin with cancels out, so it is context. Each keeps a token to be scored at.
        shared = shared_token_count(chosen.ids[:-1], rejected.ids[:-1])
        return [[chosen.from_token(shared)], [rejected.from_token(shared)]]

    @cached_property
    def _thinking(self) -> Chat:
        """The chat in thinking mode, which a pair with reasoning may need to share one prompt."""
        if self._chat.thinking_is_set:
            return self._chat
        model = self._recipe.model
        variables = model.chat_template_kwargs | {"enable_thinking": True, "thinking": True}
        settings = model.model_copy(update={"chat_template_kwargs": variables})
        return Chat(fetch_model(model.path, weights=False), settings)

    def _own(self, example: Example) -> Example:
        if isinstance(example, Dialogue):
            refuse_templated(example.messages, self._chat.render)
        if isinstance(example, Tokenized):
            if example.tokenizer not in (None, self._vocabulary):
                raise InputError("its token ids come from another tokenizer than model.path's")
            if not all(0 <= token < self._facts.vocab_size for token in example.ids):
                raise InputError(f"a token id is outside the {self._facts.vocab_size:,} there are")
        return example

    def _trajectory(
        self, side: list[TokenSequence], name: str, slot: int, size: int, version: int
    ) -> Trajectory:
        if not any(sequence.trained.any() for sequence in side):
            raise UnfitRow("empty", "it has no reply to train on")
        if (length := max(len(sequence.ids) for sequence in side)) > self._limit:
            raise UnfitRow("too_long", f"it has {length:,} tokens, over {self._limit:,}")
        try:
            trajectory = Trajectory(
                group=name,
                group_size=size,
                slot=slot,
                rollout=f"{name}-{slot}",
                reward=1.0 - slot,
                segments=[segment for sequence in side for segment in _segments(sequence, version)],
            )
        except ValueError:
            raise UnfitRow("too_long", "its turns together are too many for one record") from None
        if fault := misfit([trajectory], self._facts.vocab_size, self._facts.context_length):
            raise UnfitRow(fault.reason, str(fault))
        return trajectory


def _segments(sequence: TokenSequence, version: int) -> list[Segment]:
    edges = np.flatnonzero(np.diff(sequence.trained)) + 1
    runs = zip(np.split(sequence.ids, edges), sequence.trained[np.append(0, edges)], strict=True)
    return [
        Segment(tokens=ids, logprobs=np.zeros(len(ids), np.float32), version=version)
        if trained
        else Segment(tokens=ids, parent=None if number else -1)
        for number, (ids, trained) in enumerate(runs)
    ]
