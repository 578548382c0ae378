"""What the recipe's sections are made of."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


def _names_a_function(function: str) -> str:
    source, _, name = function.rpartition(":")
    if not source or not name.isidentifier():
        raise ValueError("must be file.py:function or module:function")
    return function


Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
AtLeastOne = Annotated[int, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]
FunctionName = Annotated[str, AfterValidator(_names_a_function)]

Url = Annotated[str, Field(pattern=r"^https?://[^\s/?#@]+(/[^\s?#]*)?$")]


class PerHost:
    """Marks a key or block that may differ between a run's processes, and stays off the log."""


class Section(BaseModel):
    """The docstring under a key is its entry in the manual's reference, and an editor's hint."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
