"""A request whose last message is the beginning of the reply.

That beginning is part of the prompt, and so context. The turn's record has the whole reply.
"""

from dataclasses import replace
from typing import Any

from rollstream.producers.gateway.exchange import Exchange, Sampled
from rollstream.producers.recorder.marks import Marks, PrefilledMarks
from rollstream.producers.recorder.prompts import Prompt, exact_prompt
from rollstream.schemas.conversations import Message
from rollstream.text.chat import Chat


class PrefilledExchange(Exchange):
    _begun: Message

    def _make_marks(self) -> Marks:
        *self._messages, begun = self._messages
        self._begun = _with_open_reasoning(self._desk.chat, begun)
        return PrefilledMarks(self._place.scope, self._messages, self._begun)

    def _make_prompt(self) -> Prompt:
        chat, begun = self._desk.chat, self._begun
        text = chat.render_begun(self._messages, begun, self._tools, self._variables)
        prompt = exact_prompt(chat, text, self._earlier, self._desk.context_length)
        return replace(prompt, within="answer" if begun["content"] else "reasoning")

    async def _record(
        self, reply: Message, sampled: Sampled | None, fields: dict[str, Any]
    ) -> None:
        whole = dict(reply)
        for field in self._begun.keys() & {"content", "reasoning_content"}:
            whole[field] = self._begun[field] + reply.get(field, "")
        begun = len(self._begun["content"] or self._begun["reasoning_content"])
        await super()._record(whole, sampled, fields | {"prefilled": begun})


def _with_open_reasoning(chat: Chat, begun: Message) -> Message:
    """A text that opens the reasoning and does not close it is the beginning of that."""
    text, form = begun["content"].lstrip(), chat.reasoning
    if form and text.startswith(tag := form.opening.strip()) and form.closing not in text:
        thought = text.removeprefix(tag).lstrip()
        return begun | {"content": "", "reasoning_content": thought}
    return begun
