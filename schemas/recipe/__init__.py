"""The recipe's models and rules. `rollstream.config` loads them from files."""

from rollstream.schemas.recipe.recipe import NO_LAG_LIMIT, Choices, Recipe

__all__ = ["NO_LAG_LIMIT", "Choices", "Recipe"]
