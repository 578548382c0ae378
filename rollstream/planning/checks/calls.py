"""What `rollstream check` says of the model's tool calls."""

from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.text.chat import Chat


def describe_calls(recipe: Recipe, chat: Chat) -> str:
    """Raises InputError if an environment needs calls that would not be read."""
    try:
        chat.require_tools()
    except InputError as error:
        if recipe.environment:
            raise
        return f"a request with tools will be refused: {error}"
    support = chat.tool_support
    place = "as the template writes it" if support.native else "which the template has no place for"
    return f"the parser {support.parser} reads back a probe call, {place}"
