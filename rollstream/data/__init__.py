"""Reading the user's data: files become rows, and rows become prompts or examples."""

from rollstream.data.layouts import demonstration, preference
from rollstream.data.loading import evaluation_tasks, training_tasks
from rollstream.data.prompts import prompt_messages, prompt_tools
from rollstream.data.tasks import Tasks

__all__ = [
    "Tasks",
    "demonstration",
    "evaluation_tasks",
    "preference",
    "prompt_messages",
    "prompt_tools",
    "training_tasks",
]
