"""Reading the user's tasks."""

from rollstream.data.order import task_index
from rollstream.data.prompts import prompt_messages
from rollstream.data.tasks import evaluation_tasks, load_tasks, training_tasks

__all__ = ["evaluation_tasks", "load_tasks", "prompt_messages", "task_index", "training_tasks"]
