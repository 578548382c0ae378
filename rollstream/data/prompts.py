"""What a row's prompt may be, and the messages that it becomes."""

from typing import Any

from rollstream.schemas.errors import InputError
from rollstream.schemas.events import Task
from rollstream.schemas.recipe_data import DataSettings
from rollstream.schemas.user_input import one_line


def prompt_messages(task: Task, settings: DataSettings) -> list[dict[str, Any]]:
    """Checks the row again, since an open ticket may be older than the recipe."""
    prompt: Any = task.row.get(settings.prompt_field)
    if problem := prompt_problem(prompt):
        raise InputError(f"the field {settings.prompt_field!r} {problem}")
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    # Table formats pad every message with the others' keys, and a template would render those.
    messages = [
        {key: value for key, value in message.items() if value is not None or key == "content"}
        for message in prompt
    ]
    if settings.system and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": settings.system})
    question = next(message for message in reversed(messages) if message["role"] == "user")
    question["content"] += settings.suffix
    return messages


def prompt_problem(prompt: object) -> str | None:
    """What keeps a value from being a prompt, worded to follow the field's name."""
    if isinstance(prompt, str):
        return None if prompt.strip() else "is empty"
    if not isinstance(prompt, list):
        return "must be text or a list of messages"
    for number, message in enumerate(prompt, start=1):
        if not _is_message(message):
            return f'has a message (number {number}) without text in "role" and "content"'
    if "user" not in (roles := [message["role"] for message in prompt]):
        return f"has no message with the role 'user'; its roles: {one_line(roles)}"
    if prompt[-1]["role"] == "assistant":
        return "ends with the assistant's message, which leaves the model nothing to answer"
    return None


def _is_message(message: object) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    only_calls_tools = message["role"] == "assistant" and bool(message.get("tool_calls"))
    return isinstance(message.get("content"), str) or only_calls_tools
