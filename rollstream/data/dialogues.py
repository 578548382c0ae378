"""Completes a row's messages, or its texts, into examples."""

import re

from rollstream.algorithms.prefixes import shared_length
from rollstream.data.columns import Row, how_to_hide, unmapped
from rollstream.data.examples import Dialogue, Example, PlainText, Tokenized, UnfitRow
from rollstream.data.labels import take_mask
from rollstream.data.media import lists_images, refuse_placeholders
from rollstream.data.messages import REASONING, ROLES, is_transcript, link_calls, parsed
from rollstream.data.prompts import add_suffix, tools_in, with_system
from rollstream.data.questions import complete_question
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.recipe.data import DataSettings

_REPLY_MARKER = "\n\nAssistant:"
_WRITTEN_CALL = re.compile(r"^<tool_call>\s*(\{.*?)(?:</tool_call>|\Z)", re.DOTALL | re.MULTILINE)
_TO_THE_LAST_GAP = re.compile(r".*\S(?=\s)", re.DOTALL)
_REASONING_COLUMNS = (
    *REASONING,
    "thoughts",
    "cot",
    "complex_cot",
    "chain_of_thought",
    "reasoning_trace",
)
# Some sets note in such a column whether, or how hard, the model reasoned.
_REASONING_MODES = {"on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high"}


def dialogue(messages: list[Message], context: int, row: Row, settings: DataSettings) -> Dialogue:
    """Makes an example of `messages`, which it changes. The first `context` are the prompt."""
    for message in messages:
        # Under a role of another spelling a reply would silently go without loss.
        if (role := ROLES.get(message["role"].strip().lower())) is None:
            raise InputError(
                f"a message has the role {one_line(repr(message['role']), 60)}, "
                "and not system, user, assistant or tool"
            )
        message["role"] = role
    replies = _replies(messages, context)
    masked = {n for n, each in enumerate(messages) if _is_masked(each, n + 1)} & set(replies)
    trained = [n for n in replies if n not in masked]
    if masked and not trained:
        raise UnfitRow("empty", "its flags mask every reply")
    # What follows the last trained reply has no loss, and no effect on any.
    messages = messages[: max([context, *(n + 1 for n in trained)])]
    # A turn that went missing must not teach the model to say nothing.
    masked |= {n for n in trained[:-1] if _says_nothing(messages[n])}
    if not lists_images(row):
        refuse_placeholders(messages)
    tools = tools_in(row, settings)
    link_calls(messages, tools)
    if not _asks_nothing(messages):
        complete_question(messages[:context] or messages, row, settings)
        add_suffix(messages[:context] or messages, settings.suffix)
    whole = with_system(messages, row, settings)
    added = len(whole) - len(messages)
    positions = frozenset(n + added for n in masked if n < len(messages))
    return Dialogue(whole, tools, context and context + added, positions)


def _replies(messages: list[Message], context: int) -> list[int]:
    return [n for n in range(context, len(messages)) if messages[n]["role"] == "assistant"]


def _is_masked(message: Message, number: int) -> bool:
    """Whether its flags mask the message. Takes them off."""
    try:
        return take_mask(message)
    except InputError as error:
        raise InputError(f"a message (number {number}) {error}") from None


def refuse_broken_calls(example: Example) -> None:
    """Refuses a malformed call in a trained reply. A masked one may show a mistake."""
    if not isinstance(example, Dialogue):
        return
    replies = _replies(example.messages, example.context)
    for reply in (example.messages[n] for n in replies if n not in example.masked):
        written = [call["function"]["arguments"] for call in reply.get("tool_calls", ())]
        for each in *written, *_WRITTEN_CALL.findall(reply["content"]):
            if not isinstance(parsed(each), dict):
                raise InputError(
                    f"a reply has a tool call that is not a JSON object: {one_line(each, 100)}. "
                    'Mend it, or give that message "weight": 0'
                )


def dialogues_with_one_prompt(
    sides: list[list[Message]], row: Row, settings: DataSettings
) -> list[Dialogue]:
    """Makes a pair whose prompt is what the sides share, short of either's last message."""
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


def refuse_empty(example: Example, answer: str = "answer") -> None:
    if isinstance(example, Tokenized):
        answered = any(example.trained[1:])  # nothing predicts the first token
    elif isinstance(example, PlainText):
        answered = bool(example.completion.strip())
    else:
        own = example.messages[example.context :]
        answered = bool(own) and own[-1]["role"] == "assistant" and not _says_nothing(own[-1])
    if not answered:
        raise UnfitRow("empty", f"the {answer} is empty")
    if isinstance(example, Dialogue) and _asks_nothing(example.messages):
        raise UnfitRow("empty", "the prompt is empty")


def _says_nothing(reply: Message) -> bool:
    return not (reply["content"].strip() or reply.get("tool_calls"))


def _asks_nothing(messages: list[Message]) -> bool:
    users = [each for each in messages if each["role"] == "user"]
    asking = users or [each for each in messages if each["role"] == "system"]
    return not any(each["content"].strip() for each in asking)


def add_reasoning(example: Example, row: Row, settings: DataSettings, side: str = "") -> None:
    """Adds a column's reasoning to the last reply. A pair's `reasoning` may be a judge's."""
    names = [f"{side}_{name}" for name in _REASONING_COLUMNS] if side else _REASONING_COLUMNS
    for column in unmapped(row, settings, names).values():
        value = row[column]
        if isinstance(value, int | float) or str(value).strip().lower() in _REASONING_MODES:
            continue
        steps = value if isinstance(value, list) else [value]
        if not all(isinstance(each, str) for each in steps):
            raise InputError(f"the field {column!r} must be text, or else {how_to_hide(column)}")
        text = "\n".join(steps).strip()
        if isinstance(example, Dialogue):
            reply = example.messages[-1]
            if text not in reply["content"] and "</think>" not in reply["content"]:
                bare = text.removeprefix("<think>").removesuffix("</think>").strip()
                reply.setdefault("reasoning_content", bare)
        elif isinstance(example, PlainText) and example.prompt and text not in example.completion:
            raise InputError(
                f"plain text has no place for the reasoning in {column!r}: put it into the reply, "
                f"or {how_to_hide(column)}"
            )
