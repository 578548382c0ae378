"""Reads the flags with which other tools keep a message out of the loss."""

from dataclasses import dataclass
from typing import Any

from rollstream.data.labels import is_bad_word, truth_of
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line

KEY = "loss_flags"
"""Where a message holds its flags between being read and becoming part of an example."""

# Only these can ask for a loss on another's message. The rest are read on replies alone.
_FOR_ANY_ROLE = ("train", "training")
_TRAINING: tuple[str, ...] = (*_FOR_ANY_ROLE, "weight", "loss", "loss_weight", "loss_scale")
_TRAINING += ("trainable", "loss_mask", "step_loss_mask")
_MASKING = ("masked",)
_LABELS = ("label", "kto_tag")
_RANGES = ("train_detail", "training_detail", "reasoning_training_detail")
_OF_PARTS = (*_TRAINING, *_MASKING)


@dataclass(frozen=True)
class Flags:
    own: dict[str, Any]
    of_parts: list[dict[str, Any]]


def flags_of_part(part: object) -> dict[str, Any]:
    items = part.items() if isinstance(part, dict) else ()
    return {name: value for name, value in items if name in _OF_PARTS and value is not None}


def gather_flags(message: Message) -> None:
    """Moves a message's flags under KEY, unjudged, since they mean nothing in a prompt."""
    own = {name: message.pop(name) for name in (*_OF_PARTS, *_LABELS, *_RANGES) if name in message}
    of_parts: list[dict[str, Any]] = []
    for value in message.get("reasoning_content"), message.get("content"):
        of_parts += map(flags_of_part, value if isinstance(value, list) else [value] * bool(value))
    if own or any(of_parts):
        message[KEY] = Flags(own, of_parts)


def take_mask(message: Message) -> bool:
    """Removes the flags, and tells whether they mask the message. Errors follow "a message"."""
    if (flags := message.pop(KEY, None)) is None:
        return False
    if (role := message["role"]) != "assistant":
        for name in _asking_for_a_loss(flags):
            raise InputError(f"has {name!r} set for the role {role}, but only replies are trained")
        return False
    if not _trains(flags.own) or any(_is_bad(flags.own.get(name)) for name in _LABELS):
        return True
    parts = set(map(_trains, flags.of_parts))
    if len(parts) > 1:
        name = next(name for each in flags.of_parts for name in each)
        raise _partly(f"{name!r} on its parts")
    for name in _RANGES:
        if ranges := flags.own.get(name):
            text = message.get("reasoning_content" if "reasoning" in name else "content") or ""
            parts.add(trained := _ranges_train(name, ranges, len(text)))
            if not trained and "reasoning" in name:
                raise _partly(repr(name))
    return False in parts


def _is_bad(label: object) -> bool:
    return truth_of(label) is False or is_bad_word(label)


def _asking_for_a_loss(flags: Flags) -> list[str]:
    names = [
        n for own in (flags.own, *flags.of_parts) for n in _FOR_ANY_ROLE if truth_of(own.get(n))
    ]
    for name in _RANGES:
        if isinstance(ranges := flags.own.get(name), list):
            names += [name for each in ranges if truth_of(flags_of_part(each).get("train"))]
    return names


def _trains(flags: dict[str, Any]) -> bool:
    trains = True
    for name in _OF_PARTS:
        if flags.get(name, "") == "":
            continue
        if (truth := truth_of(flags[name])) is None:
            raise InputError(
                f"has {name!r}: {one_line(repr(flags[name]), 60)}, but a reply is trained in full "
                "or not at all: make it 0 or 1"
            )
        trains &= truth != (name in _MASKING)
    return trains


def _ranges_train(name: str, ranges: object, length: int) -> bool:
    """Whether Axolotl's ranges train the text. They include their ends; the rest has no loss."""
    ends = ("begin_offset", "end_offset")
    if not isinstance(ranges, list) or not all(
        isinstance(each, dict) and all(type(each.get(end)) is int for end in ends)
        for each in ranges
    ):
        raise InputError(f"has a {name!r} that is no list of begin_offset, end_offset and train")
    trained = [(each[ends[0]], each[ends[1]]) for each in ranges if _trains(flags_of_part(each))]
    covered = 0
    for begin, end in sorted(trained):
        covered = max(covered, end + 1) if begin <= covered else covered
    if trained and (covered < length or len(trained) < len(ranges)):
        raise _partly(repr(name))
    return bool(trained)


def _partly(flag: str) -> InputError:
    return InputError(
        f"has {flag}, which trains only some of its text, but a reply is trained in full or not at "
        "all: flag the whole message, or give the row as input_ids and labels"
    )
