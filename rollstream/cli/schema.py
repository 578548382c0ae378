"""`rollstream schema`: the JSON Schema of the records that outside producers write."""

import json

from rollstream.schemas.wire import producer_schema


def command() -> None:
    print(json.dumps(producer_schema(), indent=2))
