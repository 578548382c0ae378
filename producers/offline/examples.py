"""A row as a group: one demonstration, or a chosen and a rejected reply.

The data counts as a policy that was certain of every token, so its log-probs are 0. From there on
the records are those of any rollout.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from rollstream.algorithms.admission import misfit
from rollstream.algorithms.prefixes import shared_token_count
from rollstream.data import demonstration, preference
from rollstream.data.examples import Dialogue, Example, Tokenized, UnfitRow
from rollstream.data.media import example_with_markers, images_of
from rollstream.data.prompts import refuse_templated
from rollstream.images.vision import vision_for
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
from rollstream.schemas.rollouts import Failure, ImageRef, Segment, Trajectory
from rollstream.text.chat import Chat
from rollstream.text.model_files import fetch_model, read_facts, vocabulary_digest


class Examples:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        folder = fetch_model(recipe.model.path, weights=False)
        self.vision = vision_for(recipe, folder)
        self._chat = Chat(folder, recipe.model, vision=self.vision)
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
            examples, images = zip(*self._examples(task), strict=True)
            sides = self._sides(examples)
            return [
                self._trajectory(side, images[slot], name, slot, len(sides), version)
                for slot, side in enumerate(sides)
            ]
        except InputError as error:
            if not str(error).startswith(task.source):
                error.args = (f"{task.source}: {error}",)
            raise

    def _examples(self, task: Task) -> list[tuple[Example, list[str]]]:
        """The demonstration or the pair, each with the digests of its images."""
        recipe, vision = self._recipe, self.vision
        given = task, recipe.data, recipe.model.images
        found = map(self._own, preference(*given) if recipe.on_pairs else [demonstration(*given)])
        if not vision:
            return [(each, []) for each in found]
        digests = list(map(vision.admit, images_of(task, vision.store)))
        shown = [example_with_markers(each, digests) for each in found]
        if isinstance(example := shown[0][0], Tokenized):  # it must have the tokens of them all
            vision.locate(digests, np.array(example.ids, np.int32))
        return shown

    def _sides(self, pair: Sequence[Example]) -> list[list[TokenSequence]]:
        recipe, chat = self._recipe, self._chat
        if not recipe.on_pairs:
            return [token_sequences(chat, pair[0])]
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
        return Chat(fetch_model(model.path, weights=False), settings, vision=self.vision)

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
        self,
        side: list[TokenSequence],
        images: list[str],
        name: str,
        slot: int,
        size: int,
        version: int,
    ) -> Trajectory:
        if not any(sequence.trained.any() for sequence in side):
            raise UnfitRow("empty", "it has no reply to train on")
        if (length := max(len(sequence.ids) for sequence in side)) > self._limit:
            raise UnfitRow("too_long", f"it has {length:,} tokens, over {self._limit:,}")
        found = [self.vision.locate_first(images, each.ids) if self.vision else [] for each in side]
        if any(each.trained[ref.at] for each, own in zip(side, found, strict=True) for ref in own):
            raise InputError("an image is part of a reply, and a model cannot write one")
        try:
            trajectory = Trajectory(
                group=name,
                group_size=size,
                slot=slot,
                rollout=f"{name}-{slot}",
                reward=1.0 - slot,
                segments=[
                    segment
                    for each in zip(side, found, strict=True)
                    for segment in _segments(*each, version)
                ],
            )
        except ValueError:
            raise UnfitRow("too_long", "its turns together are too many for one record") from None
        if fault := misfit([trajectory], self._facts.vocab_size, self._facts.context_length):
            raise UnfitRow(fault.reason, str(fault))
        return trajectory


def _segments(sequence: TokenSequence, images: list[ImageRef], version: int) -> list[Segment]:
    edges = (np.flatnonzero(np.diff(sequence.trained)) + 1).tolist()
    segments = []
    for start, stop in pairwise([0, *edges, len(sequence.ids)]):
        ids = sequence.ids[start:stop]
        if sequence.trained[start]:
            zeros = np.zeros(len(ids), np.float32)
            segments.append(Segment(tokens=ids, logprobs=zeros, version=version))
        else:
            inside = (each for each in images if start <= each.at < stop)
            own = [ImageRef(digest=each.digest, at=each.at - start) for each in inside]
            segments.append(Segment(tokens=ids, parent=None if start else -1, images=own or None))
    return segments
