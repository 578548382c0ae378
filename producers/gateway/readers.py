"""The reader for a request's reply, which may begin in the middle of a text."""

from collections.abc import Sequence

from rollstream.producers.gateway.chat_request import ChatRequest
from rollstream.producers.recorder.prompts import Prompt
from rollstream.schemas.conversations import Tool
from rollstream.text.chat import Chat
from rollstream.text.reply_parser import Piece, ReplyParser, Text
from rollstream.text.reply_reader import ReplyReader


def reader_for(
    chat: Chat, prompt: Prompt, ask: ChatRequest, tools: Sequence[Tool], *, one_call: bool
) -> ReplyReader:
    if prompt.within is None:
        return ReplyReader(chat, prompt.text, tools, ask.stop, one_call=one_call)
    return _Continuation(chat, prompt, tools, ask.stop, one_call)


class _Continuation(ReplyReader):
    """Starts as if it had read a full stop, so that a space or a tag is not taken for the first."""

    def __init__(
        self, chat: Chat, prompt: Prompt, tools: Sequence[Tool], stop: list[str], one_call: bool
    ) -> None:
        opened = chat.reasoning.opening if chat.reasoning and prompt.within == "reasoning" else ""
        super().__init__(chat, opened, tools, stop, one_call=one_call)
        if prompt.within == "document":
            self._parser = _Verbatim("", None, None, ())
        self._parser.feed(".")
        self._ids = chat.encode(".", continues=True).tolist()
        self._decoded = len(self._ids)


class _Verbatim(ReplyParser):
    def feed(self, text: str, *, last: bool = False) -> list[Piece]:
        return [Text(text)] if text else []
