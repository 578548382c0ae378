"""A request to continue a text that no template applies to.

It is recorded as a conversation: what the client wrote is the user's, and what was sampled is the
assistant's.
"""

from dataclasses import replace

import numpy as np

from rollstream.images.markers import EDGE
from rollstream.producers.gateway.chat_request import ChatRequest
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.exchange import Exchange
from rollstream.producers.recorder.marks import DocumentMarks, Marks
from rollstream.producers.recorder.prompts import Prompt, document_prompt
from rollstream.schemas.conversations import Message
from rollstream.text.chat import Chat


def one_ask_each(ask: ChatRequest, chat: Chat) -> list[ChatRequest]:
    """They share its notices. Its `documents` are all text afterwards."""
    asks = []
    for number, given in enumerate(ask.documents):
        tokens = None if isinstance(given, str) else given
        if tokens and max(tokens) >= chat.vocab_size:
            problem = f"prompt: {max(tokens)} is outside the vocabulary of {chat.vocab_size} tokens"
            raise ApiError(400, problem, param="prompt")
        ask.documents[number] = text = given if isinstance(given, str) else chat.decode(given)
        message = {"role": "user", "content": text.replace(EDGE, "")}
        asks.append(replace(ask, messages=[message], prompt_tokens=tokens))
    return asks


class DocumentExchange(Exchange):
    _text: str

    def _make_marks(self) -> Marks:
        self._text = self._messages[0]["content"]
        return DocumentMarks(self._place.scope, self._text, self._desk.book.has_mark)

    def _make_prompt(self) -> Prompt:
        chat, given = self._desk.chat, self.ask.prompt_tokens
        # Ids stand as they are, unless the redaction hook has changed what they spell.
        if given and self._text == self.ask.messages[0]["content"]:
            prompt = Prompt(self._text, np.array(given, np.int32), within="document")
        else:
            prompt = document_prompt(chat, self._text, self._earlier, self._desk.context_length)
        if not len(prompt.tokens):
            raise ApiError(400, "prompt: it is empty", param="prompt")
        if chat.vision and np.isin(prompt.tokens, list(chat.vision.reserved)).any():
            raise ApiError(400, "prompt: it holds a token that stands for an image", param="prompt")
        self._messages = self._in_turns()
        return prompt

    def _in_turns(self) -> list[Message]:
        """So that a turn's record holds only what its parent's does not."""
        before = next((node.messages() for node in self._earlier), [])
        known = "".join(message["content"] for message in before)
        if not (before and self._text.startswith(known)):
            return self._messages
        rest = self._text[len(known) :]
        return [*before, {"role": "user", "content": rest}] if rest else before
