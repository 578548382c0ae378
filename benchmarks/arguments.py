"""The benchmarks' arguments, checked so that a bad one is refused before minutes of work."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from rollstream.schemas.errors import RollstreamError
from rollstream.text.model_files import fetch_model


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise ArgumentTypeError(f"{text} is not a file")
    return Path(text)


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", type=_model_name, default="HuggingFaceTB/SmolLM2-135M-Instruct"
    )


def _model_name(text: str) -> str:
    try:
        fetch_model(text)
    except RollstreamError as error:
        raise ArgumentTypeError(str(error)) from error
    return text
