"""`rollstream schema`: the JSON Schema of what outside producers write, or of a recipe."""

import json

from rollstream.config.json_schema import recipe_schema
from rollstream.schemas.wire import producer_schema


def command(what: str = "records") -> None:
    print(json.dumps(recipe_schema() if what == "recipe" else producer_schema(), indent=2))
