"""An example's tokens, and which of them carry a loss.

A demonstrated reply is spelled as the model would have to write it, its reasoning included.
"""

import re
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.algorithms.prefixes import shared_token_count
from rollstream.data.examples import Dialogue, Example, PlainText, Tokenized
from rollstream.producers.recorder.fingerprints import squeezed
from rollstream.schemas.conversations import Message, Tool
from rollstream.schemas.errors import InputError
from rollstream.text.chat import Chat
from rollstream.text.control_tokens import SEAM
from rollstream.text.reasoning import REASONING_FORMATS, ReasoningFormat
from rollstream.text.rewrites import TemplateInput
from rollstream.text.tool_rewrites import one_call_at_a_time

_THINK = REASONING_FORMATS["think"]
_TRAINED = "is_trained"
_MARK = "end_of_the_earlier_messages"


class TokenSequence(NamedTuple):
    """One sequence from its first token on."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    @classmethod
    def of(cls, context: NDArray[np.int32], reply: NDArray[np.int32]) -> "TokenSequence":
        ids = np.concatenate([context, reply])
        return cls(ids, np.arange(len(ids)) >= len(context))

    def then(self, more: "TokenSequence") -> "TokenSequence":
        return TokenSequence(np.append(self.ids, more.ids), np.append(self.trained, more.trained))

    def from_token(self, first: int) -> "TokenSequence":
        return TokenSequence(self.ids, self.trained & (np.arange(len(self.ids)) >= first))


def token_sequences(chat: Chat, example: Example) -> list[TokenSequence]:
    """An example's sequences: one, or one for each reply if the template rewrites earlier turns."""
    match example:
        case Tokenized():
            ids, trained = np.array(example.ids, np.int32), np.array(example.trained, np.bool_)
            found = [TokenSequence(ids, trained)]
        case PlainText():
            found = [_plain(chat, example)]
        case Dialogue():
            found = _replies(chat, example)
    return [sequence.from_token(1) for sequence in found]  # nothing predicts the first


def whole_text(chat: Chat, example: Example) -> TokenSequence:
    """What a reward model reads: all that the template writes, as other tools would show it."""
    if isinstance(example, Dialogue):
        messages = without_end_tokens(chat, example.messages)
        ids = chat.encode(chat.render(messages, example.tools, opening=False))
    else:
        ids = token_sequences(chat, example)[0].ids
    return TokenSequence.of(ids[:1], ids[1:])


def _plain(chat: Chat, example: PlainText) -> TokenSequence:
    context = chat.encode_document(example.prompt)
    if example.prompt:
        reply = chat.encode(example.completion, continues=True)
    else:
        reply = chat.encode_document(example.completion)[len(context) :]
    if not len(reply) or reply[-1] not in chat.end_tokens:
        reply = np.append(reply, chat.encode(chat.text_end))
    return TokenSequence.of(context, reply)


def _replies(chat: Chat, example: Dialogue) -> list[TokenSequence]:
    messages, places = trained_replies(chat, example)
    found: list[TokenSequence] = []
    written = ""
    for end in places:
        prompt, closed = before_and_after(chat, messages[: end + 1], example.tools)
        common = shared_token_count(_letters(prompt), _letters(closed))
        closed = _up_to_the_end(chat, closed, after=common)
        if not closed.startswith(prompt):  # it opens a reply with text that it later leaves out
            ids = chat.encode(closed)
            shared = shared_token_count(ids, chat.encode(prompt))
            found.append(TokenSequence.of(ids[:shared], ids[shared:]))
        else:
            # Apart from its prompt, as the model will have to write it.
            reply = chat.encode(closed[len(prompt) :], continues=True)
            if found and prompt.startswith(written):
                more = TokenSequence.of(chat.encode(prompt[len(written) :], continues=True), reply)
                found.append(found.pop().then(more))
            else:
                found.append(TokenSequence.of(chat.encode(prompt), reply))
        written = closed
    return found


def _letters(text: str) -> NDArray[np.int32]:
    return np.frombuffer(text.encode("utf-32-le"), np.int32)


def _up_to_the_end(chat: Chat, text: str, after: int) -> str:
    """The text up to its end token, which a model must learn even if the template has none."""
    ends = [at + len(end) for end in chat.end_texts if (at := text.rfind(end, after)) >= 0]
    if not ends:
        return text + chat.text_end
    # Phi-3's ends the turn, and then the text.
    closing = [end for end in ends if text[end : max(ends)].strip() in ("", *chat.end_texts)]
    return text[: min(closing)]


def before_and_after(chat: Chat, messages: list[Message], tools: Sequence[Tool]) -> tuple[str, str]:
    """The prompt of the last message, which is a reply, and the text that ends with that reply."""
    *earlier, given = messages
    prompt, closed = _with_reasoning(chat, earlier, given, tools)
    thought, answer = _reasoning_and_answer(given, chat.reasoning or _THINK)
    if not (given.get("tool_calls") and answer.strip() and chat.tool_support.parser):
        return prompt, closed

    # Some templates take text beside a call only as a turn of its own, where the model would stop.
    silent = given | {"content": "", "reasoning_content": thought}
    start, calls = _with_reasoning(chat, earlier, silent, tools)
    if sum(closed.count(end) - calls.count(end) for end in chat.end_texts) <= 0:
        return prompt, closed
    form = chat.require_tools()
    if form.pattern or (at := calls.find(form.tag, len(start))) < 0:  # no text may precede a call
        return start, calls
    return start, calls[:at] + chat.control_tokens.in_reply(answer) + calls[at:]


def _with_reasoning(
    chat: Chat, earlier: list[Message], given: Message, tools: Sequence[Tool]
) -> tuple[str, str]:
    form = chat.reasoning or _THINK
    thought, answer = _reasoning_and_answer(given, form)
    if not thought.strip():
        prompt, closed = _rendered(chat, earlier, given, tools, {})
        stem = prompt.removesuffix(form.opened_by(prompt))
        if closed.startswith(prompt) or not closed.startswith(stem):
            return prompt, closed
        # The model will have to close what the prompt has opened.
        return prompt, prompt + form.closing + _answer_in(closed[len(stem) :], form)

    apart = given | {"content": answer, "reasoning_content": thought}
    # Some templates show reasoning, or let a reply begin with it, only in their thinking mode.
    modes = [{}] if chat.thinking_is_set else [{}, {"enable_thinking": True}]
    shown = []
    for reply, variables in product([apart, given], modes):
        prompt, closed = _rendered(chat, earlier, reply, tools, variables)
        if _count(thought, closed) > _count(thought, prompt) + _count(thought, answer):
            if closed.startswith(prompt) and (reply is apart or _reads_as(form, given, prompt)):
                return prompt, closed
            shown.append((prompt, closed))

    stem = prompt.removesuffix(opened := form.opened_by(prompt))
    bare = given | {"content": answer, "reasoning_content": ""}
    _, closed = _rendered(chat, earlier, bare, tools, modes[-1])
    if closed.startswith(stem) and not (form.markup or prompt.rstrip().endswith(form.closing)):
        reasoning = form.closed(chat.control_tokens.in_reply(thought))
        rest = _answer_in(closed[len(stem) :], form)
        return prompt, stem + (opened or form.opening_line) + reasoning + rest
    if shown:
        return shown[0]
    raise InputError(
        "a reply has reasoning, which the model's chat template leaves no room for: take it out of "
        "the data, or turn thinking on in model.chat_template_kwargs"
    )


def _rendered(
    chat: Chat,
    earlier: list[Message],
    reply: Message,
    tools: Sequence[Tool],
    variables: dict[str, Any],
) -> tuple[str, str]:
    """The prompt, and the same with the reply, also if that makes the template rewrite the rest.

    gpt-oss's drops the reasoning of all calls once an answer follows them.
    """

    def both(messages: list[Message]) -> tuple[str, str]:
        closed = chat.render([*messages, reply], tools, variables, opening=False)
        return chat.render(messages, tools, variables), closed

    prompt, closed = both(earlier)
    if closed.startswith(prompt):
        return prompt, closed
    marked = both([*earlier[:-1], earlier[-1] | {"content": earlier[-1]["content"] + _MARK}])
    opening, own = (each.rpartition(_MARK)[2] for each in marked)
    if all(_MARK in each for each in marked) and prompt.endswith(opening):
        return prompt, prompt.removesuffix(opening) + own
    return prompt, closed


def reasons(chat: Chat, example: Dialogue) -> bool:
    """Whether its last reply has reasoning."""
    return bool(_reasoning_and_answer(example.messages[-1], chat.reasoning or _THINK)[0].strip())


def trained_replies(chat: Chat, example: Dialogue) -> tuple[list[Message], list[int]]:
    """The messages, and which are trained. A model that makes one call a turn is shown one."""
    messages: list[Message] = [
        each | {_TRAINED: number >= max(example.context, 1) and number not in example.masked}
        for number, each in enumerate(without_end_tokens(chat, example.messages))
    ]
    parallel = any(len(each.get("tool_calls") or ()) > 1 for each in messages)
    if parallel and one_call_at_a_time in chat.tool_support.render.steps:
        messages = one_call_at_a_time(TemplateInput(messages)).messages
    places, trained = [], False
    for number, message in enumerate(messages):
        own = message.pop(_TRAINED, trained)
        if message["role"] == "assistant" and (trained := own):
            places.append(number)
    return messages, places


def without_end_tokens(chat: Chat, messages: list[Message]) -> list[Message]:
    """Trims the end token, which some data sets put after each reply, and the template adds too."""

    def trimmed(text: str) -> str:
        ends = (end for end in chat.end_texts if end.strip() and text.rstrip().endswith(end))
        return text.rstrip().removesuffix(end) if (end := next(ends, None)) else text

    return [
        each | {"content": trimmed(each["content"])} if each["role"] == "assistant" else each
        for each in messages
    ]


def _reasoning_and_answer(reply: Message, own: ReasoningFormat) -> tuple[str, str]:
    """Splits a reply by its field or by tags in its text. R1's data often lacks the opening one."""
    text: str = reply["content"]
    if thought := reply.get("reasoning_content"):
        return str(thought), text
    for form in (_THINK, own):
        before, closed, after = text.partition(form.closing)
        start, opened, thought = before.rpartition(form.opening.rstrip())
        if closed and not (start.strip() or (form.markup and not opened)):
            return thought, re.sub(form.markup or "(?!)", "", after).lstrip()
    return "", text


def _answer_in(reply: str, form: ReasoningFormat) -> str:
    """The reply without the empty tags that some templates put before it."""
    empty = rf"\A\s*(?:(?:{re.escape(form.opening)}\s*)?{re.escape(form.closing)}\s*)?"
    return re.sub(empty, "", reply)


def _reads_as(form: ReasoningFormat, reply: Message, prompt: str) -> bool:
    """Whether the reply's own tags are the model's, and follow no tag that the template wrote."""
    tags = form.opening.rstrip(), form.closing
    return form.closing in reply["content"] and not prompt.rstrip().endswith(tags)


def _count(part: str, text: str) -> int:
    return squeezed(text.replace(SEAM, "")).count(squeezed(part))
