"""The tokens of the tasks' prompts, before a run."""

import heapq
from contextlib import suppress
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from rollstream.data import evaluation_tasks, prompt_messages, prompt_tools
from rollstream.data.images import images_of, with_markers
from rollstream.data.prompts import refuse_templated
from rollstream.images.vision import vision_for
from rollstream.planning.checks.preflight import RunInputs
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Task

_LONGEST_TEXTS = 256


class Prompts:
    def __init__(self, recipe: Recipe, inputs: RunInputs) -> None:
        from rollstream.text.chat import Chat

        self._data, self._vision = recipe.data, vision_for(recipe, inputs.model)
        self.chat = Chat(inputs.model, recipe.model, vision=self._vision)

    def tokens_of(self, task: Task) -> NDArray[np.int32]:
        messages, vision = prompt_messages(task, self._data), self._vision
        refuse_templated(messages, self.chat.render)
        if vision:
            messages = with_markers(messages, [*map(vision.admit, images_of(task, vision.shelf))])
        return self.chat.prompt_tokens(messages, prompt_tools(task, self._data))


def likely_longest_prompt(recipe: Recipe, inputs: RunInputs) -> int:
    """Of the tasks with the most text, since encoding all may take minutes. 0 if none tells it."""
    if recipe.offline or recipe.agent:
        return 0
    tasks = chain(inputs.tasks, evaluation_tasks(recipe))
    data = recipe.data
    wordiest = heapq.nlargest(
        _LONGEST_TEXTS,
        tasks,
        key=lambda task: len(str((prompt_messages(task, data), prompt_tools(task, data)))),
    )
    if not wordiest:
        return 0
    prompts, longest = Prompts(recipe, inputs), 0
    for task in wordiest:
        with suppress(InputError):  # the run drops such a task, and `check` names it
            longest = max(longest, len(prompts.tokens_of(task)))
    return longest
