from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel

from rollstream.producers.environments.tools import FunctionTool
from rollstream.schemas.errors import InputError


class Size(Enum):
    SMALL = "small"


class Parcel(BaseModel):
    size: Size


def send(parcels: list[Parcel], json: str, speed: Literal["slow", "fast"] = "slow"):
    """Sends parcels.

    Args:
        json: A name that pydantic has
            a use for.
        speed (str): How fast.

    Returns:
        Nothing that the model is told of.
    """
    return parcels, json, speed


def test_a_schema_comes_from_the_types_and_the_docstring():
    function = FunctionTool(send).schema["function"]
    assert (function["name"], function["description"]) == ("send", "Sends parcels.")
    parameters = function["parameters"]
    assert parameters["required"] == ["parcels", "json"]
    assert parameters["properties"]["json"] == {
        "type": "string",
        "description": "A name that pydantic has a use for.",
    }
    assert parameters["properties"]["speed"]["enum"] == ["slow", "fast"]


def test_a_tool_gets_the_types_that_it_names():
    tool = FunctionTool(send)
    arguments = tool.checked({"parcels": [{"size": "small"}], "json": 12})
    assert tool(arguments) == ([Parcel(size=Size.SMALL)], "12", "slow")
    with pytest.raises(ValueError, match=r"parcels\.0\.size"):
        tool.checked({"parcels": [{"size": "huge"}], "json": ""})


def untyped(amount): ...
def open_ended(**more: int): ...
def unspeakable(error: InputError): ...


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (untyped, "needs a type for amount"),
        (open_ended, "needs a type for more"),
        (unspeakable, "JSON cannot hold"),
        (lambda: 1, "named function"),
        ("add", "named function"),
    ],
)
def test_what_cannot_be_a_tool_is_refused(function, cause):
    with pytest.raises(InputError, match=cause):
        FunctionTool(function)
