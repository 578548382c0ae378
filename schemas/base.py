"""What every record shares: the format stamp, ids, size limits and array fields."""

import re
import time
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

FORMAT = 1

MAX_GROUP_SIZE = 1024
MAX_SEGMENTS = 65_536
MAX_TRAJECTORY_TOKENS = 4_000_000
MAX_GROUP_TOKENS = 16_000_000
MAX_ROUTE_LENGTH = 4096
MAX_DETAIL_CHARS = 2_000

_TICKET_ID = re.compile(r"ticket-(0|[1-9][0-9]{0,17})")


def ticket_group(number: int) -> str:
    return f"ticket-{number}"


def ticket_number(group: str) -> int | None:
    """The ticket that a group answers, or None for a group from an outside producer."""
    match = _TICKET_ID.fullmatch(group)
    return int(match[1]) if match else None


def below_floor(group: str, floor: int) -> bool:
    """Whether the group's ticket is known to be closed, so that it can be forgotten."""
    number = ticket_number(group)
    return number is not None and number < floor


# Arrays of these pass at once: every stage validates each segment that it reads.
_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)


def _array(value: object, list_types: set[type], kinds: str, what: str) -> NDArray[Any]:
    if isinstance(value, list) and set(map(type, value)) <= list_types:
        return np.array(value, dtype=object)
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in kinds:
        return value
    raise ValueError(f"must be a list of {what}")


def _token_ids(value: object) -> NDArray[np.int32]:
    if type(value) is np.ndarray and value.dtype is _INT32 and value.ndim == 1:
        return value
    ids = _array(value, {int}, "iu", "whole numbers")
    if ids.dtype != np.int32 and len(ids) and not -(2**31) <= ids.min() <= ids.max() < 2**31:
        raise ValueError("holds a token id outside any vocabulary")
    return ids.astype(np.int32, copy=False)


def _floats(value: object) -> NDArray[np.float32]:
    if type(value) is np.ndarray and value.dtype is _FLOAT32 and value.ndim == 1:
        return value
    # A null becomes NaN: the masks set that one token aside and count it.
    numbers = _array(value, {int, float, type(None)}, "f", "numbers")
    try:
        with np.errstate(over="ignore"):
            return numbers.astype(np.float32, copy=False)
    except OverflowError:
        raise ValueError("holds a number that is too large") from None


def _expert_ids(value: object) -> NDArray[np.int16]:
    ids = _array(value, {int}, "iu", "whole numbers")
    if ids.dtype != np.int16 and len(ids) and not -1 <= ids.min() <= ids.max() < 2**15:
        raise ValueError("holds the number of no expert")
    return ids.astype(np.int16, copy=False)


def _flags(value: object) -> NDArray[np.bool_]:
    return _array(value, {bool}, "b", "true or false").astype(np.bool_, copy=False)


_AS_LIST = PlainSerializer(lambda array: array.tolist(), return_type=list, when_used="json")

_IDS = WithJsonSchema({"type": "array", "minItems": 1, "items": {"type": "integer", "minimum": 0}})
_NUMBERS = WithJsonSchema({"type": "array", "items": {"type": ["number", "null"]}})

TokenIds = Annotated[NDArray[np.int32], PlainValidator(_token_ids), _AS_LIST, _IDS]
Floats = Annotated[NDArray[np.float32], PlainValidator(_floats), _AS_LIST, _NUMBERS]
_EXPERTS = WithJsonSchema({"type": "array", "items": {"type": "integer", "minimum": -1}})
ExpertIds = Annotated[NDArray[np.int16], PlainValidator(_expert_ids), _AS_LIST, _EXPERTS]
Flags = Annotated[NDArray[np.bool_], PlainValidator(_flags), _AS_LIST]
Id = Annotated[str, Field(min_length=1, max_length=256)]
Detail = Annotated[str, Field(max_length=MAX_DETAIL_CHARS)]
Shortened = Annotated[str, AfterValidator(lambda text: text[:MAX_DETAIL_CHARS])]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Finite = Annotated[float, Field(allow_inf_nan=False)]


class Part(BaseModel):
    """A strict, immutable piece of a record."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class Record(Part):
    type: str
    format: Literal[1] = 1
    time: Finite = Field(default_factory=time.time)

    def key(self) -> str:
        """The Kafka key, which picks the partition."""
        return self.type

    def headers(self) -> dict[str, str]:
        """Plain-text facts for tools that cannot open the record."""
        return {"type": self.type, "format": str(self.format)}


class GroupRecord(Record):
    """A record about one group, and keyed by it."""

    group: Id
    floor: Count = 0
    """Every ticket below this one was closed when the group's own ticket was issued."""

    @model_validator(mode="after")
    def _floor_is_inherited(self) -> Self:
        # A wrong floor would make every stage forget the open tickets.
        if self.floor > (ticket_number(self.group) or 0):
            raise ValueError("a floor cannot be above the number of the group's own ticket")
        return self

    def key(self) -> str:
        return self.group


def deeper_than(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(deeper_than(child, levels - 1) for child in children)
