"""Failures with a known cause, and words for their messages. The CLI prints the message alone."""

import difflib
from collections.abc import Iterable


class RollstreamError(Exception):
    """The run cannot go on, for the reason in the message."""

    exit_code = 1


class InputError(RollstreamError):
    """The recipe, or a file that it names, is wrong."""

    exit_code = 2


class CannotResume(InputError):
    """A run cannot go on under this recipe. `way` is how its user would start over."""

    def __init__(self, cause: str, way: str = "add --fresh") -> None:
        super().__init__(f"{cause} {way} to start over")
        self.cause = cause


class RunFailed(RollstreamError):
    """Restarting the role would not help, so the whole run stops."""


class BadBatch(RunFailed):
    """A step failed on all ranks alike, perhaps because of one group. The ranks can go on."""

    def __init__(self, message: str, reason: str = "function_error") -> None:
        super().__init__(message)
        self.reason = reason
        self.after_update = False
        """Whether an earlier update of the step has changed the weights."""


class Hung(RollstreamError):
    """One piece of work has taken longer than `run.work_timeout`."""


class BadRecord(RollstreamError):
    """A record on the log cannot be used. `reason` is the word that `drops` shows."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.reason, str(self))  # it passes between the trainer's ranks


class RecordsGone(RollstreamError):
    """Records that a reader needs have been deleted from their topic."""


class WeightsUnreadable(RollstreamError):
    """A version's files cannot be read, or are not the bytes that were published."""


class WeightsGone(WeightsUnreadable):
    """A version's files are not there, usually because newer versions replaced them."""


class StoreUnreachable(RollstreamError):
    """The store does not answer, or refuses us. That says nothing about what it holds."""


class DeleteRefused(RollstreamError):
    """The store answers, and keeps a file that it was told to delete."""


def to_install(extra: str) -> str:
    """Says how to get a missing library."""
    return f"install it with `pip install 'rollstream[{extra}]'`"


def out_of_memory(error: BaseException | None) -> str | None:
    """The allocator's own words, if this error or one of its causes is a lack of memory."""
    while error is not None:
        # By its name, so that this needs no torch. On a CPU, torch raises a plain RuntimeError.
        by_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
        if by_type or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)):
            words = ". ".join(str(error).split(". ")[:3])  # the rest is advice on torch's settings
            return one_line(f"{type(error).__name__}: {words}", 500)
        error = error.__cause__
    return None


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:200].casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def one_line(text: object, limit: int = 300) -> str:
    """Fits any text into a message."""
    words = " ".join(str(text)[: 10 * limit].split()).encode(errors="backslashreplace").decode()
    if len(words) <= limit:
        return words
    cut = words.rfind(" ", limit - 20, limit - 2)
    return words[: cut if cut > 0 else limit - 3] + "..."
