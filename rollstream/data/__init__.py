"""Reading the user's tasks."""

from rollstream.data.order import task_index
from rollstream.data.prompts import prompt_messages
from rollstream.data.tasks import load_tasks

__all__ = ["load_tasks", "prompt_messages", "task_index"]
