"""`rollstream chat`: a conversation with a run's version, one line of standard input a turn."""

import asyncio
import io
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack, suppress

from rollstream.producers.recorder.prompts import PromptTooLong
from rollstream.runs.attach import RunRef
from rollstream.runs.chat import ChatSession, open_chat, require_temperature
from rollstream.runs.versions import find_version
from rollstream.terminal import note, printable
from rollstream.text.reply_parser import Piece, Reasoning
from rollstream.text.tool_calls import ToolCall


def command(ref: RunRef, version: int | str | None, temperature: float | None) -> None:
    require_temperature(temperature)
    found, stack = ref.wait(find_version(ref, version)), AsyncExitStack()
    # The loop rests between turns, so that Ctrl-C also reaches a read that is waiting.
    with asyncio.Runner() as runner:
        try:
            session = runner.run(stack.enter_async_context(open_chat(found.recipe, note)))
            loaded = runner.run(found.load_into(session.policy.engine, is_new=True))
            note(f"talking to version {loaded} of {found.recipe.run.name}; Ctrl-D ends")
            for line in _lines():
                runner.run(answer(session, line, temperature))
        finally:
            runner.run(stack.aclose())


async def answer(session: ChatSession, line: str, temperature: float | None) -> None:
    """Prints the reply as it is sampled."""
    try:
        reply = await session.answer(line, temperature, _show)
    except PromptTooLong as error:
        if not sys.stdin.isatty():
            raise
        note(f"not sent: {error}")
        return
    print(flush=True)
    if reply.cut_after:
        note(f"(cut after {reply.cut_after:,} tokens)")


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # no tokenizer takes bytes that are not text
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its editing keys)
    with suppress(EOFError):
        while True:
            if line := input("> " if at_terminal else "").strip():
                yield line
    if at_terminal:
        print()


def _show(pieces: Iterable[Piece]) -> None:
    for piece in pieces:
        if isinstance(piece, ToolCall):
            text = f"{piece.name}({json.dumps(piece.arguments, ensure_ascii=False)})"
        else:
            text = piece.text
        stream = sys.stderr if isinstance(piece, Reasoning) else sys.stdout
        parts = (printable(part, keep_lines=True) for part in text.split("\t"))
        print(*parts, sep="\t", end="", file=stream, flush=True)  # code may be indented with tabs
