"""Completes a row's messages, or its texts, into examples."""

import re

from rollstream.algorithms.prefixes import shared_length
from rollstream.data.columns import Row
from rollstream.data.examples import Dialogue, PlainText
from rollstream.data.messages import ROLES, as_text, as_tools, field, is_transcript, link_calls
from rollstream.data.prompts import add_suffix, system_for
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe_data import DataSettings
from rollstream.schemas.user_input import one_line

_REPLY_MARKER = "\n\nAssistant:"
_TO_THE_LAST_GAP = re.compile(r".*\S(?=\s)", re.DOTALL)


def dialogue(messages: list[Message], context: int, row: Row, settings: DataSettings) -> Dialogue:
    """Takes over `messages`, of which the first `context` are the prompt."""
    for message in messages:
        # Under a role of another spelling a reply would silently go without loss.
        if (role := ROLES.get(message["role"].strip().lower())) is None:
            raise InputError(
                f"a message has the role {one_line(repr(message['role']), 60)}, "
                "and not system, user, assistant or tool"
            )
        message["role"] = role
    replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    # What follows the last reply has no loss, and no effect on any.
    messages = messages[: max([context, *(n + 1 for n in replies)])]
    tools = field(row, "tools", as_tools)
    link_calls(messages, tools)
    if not _asks_nothing(messages):
        add_suffix(messages[:context] or messages, settings.suffix)
    unweighted = [n + 1 for n in replies if messages[n].pop("weight", 1) == 0]
    context = max([context, *unweighted])
    system = system_for(messages, field(row, "system", as_text) or settings.system)
    return Dialogue([*system, *messages], tools, context and context + len(system))


def dialogues_with_one_prompt(
    sides: list[list[Message]], row: Row, settings: DataSettings
) -> list[Dialogue]:
    """The prompt is what the sides share, short of either's last message."""
    whole = [side for side in sides if side] or [[]]
    context = min(shared_length(whole[0], whole[-1]), *(max(len(side) - 1, 0) for side in whole))
    return [dialogue(side, min(context, len(side)), row, settings) for side in sides]


def texts_with_one_prompt(sides: list[str]) -> list[PlainText]:
    """Cuts between words, or after a transcript's marker, and leaves each side an answer."""
    whole = [side.rstrip() for side in sides if side.strip()] or [""]
    shared = whole[0][: shared_length(whole[0], whole[-1])]
    if is_transcript(shared) and _REPLY_MARKER in shared:
        cut = shared.rindex(_REPLY_MARKER) + len(_REPLY_MARKER)
    else:
        words = _TO_THE_LAST_GAP.match(shared)
        cut = words.end() if words else 0
    return [PlainText(side[:cut], side[cut:]) for side in sides]


def what_is_empty(example: Dialogue) -> str | None:
    answer = example.messages[example.context :]
    last: Message = answer[-1] if answer else {"role": None}
    if last["role"] != "assistant" or not (last["content"].strip() or last.get("tool_calls")):
        return "answer"
    return "prompt" if _asks_nothing(example.messages) else None


def _asks_nothing(messages: list[Message]) -> bool:
    users = [each for each in messages if each["role"] == "user"]
    asking = users or [each for each in messages if each["role"] == "system"]
    return not any(each["content"].strip() for each in asking)
