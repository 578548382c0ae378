"""The recipe's JSON Schema, for editors. It describes the file, which is looser than the models."""

import re
from typing import Any

from rollstream.schemas.recipe import Recipe

_REFERENCE = {"type": "string", "pattern": r"\$\{"}
# YAML 1.1 takes 1e-5 for text, and a recipe takes any plain value for the type of its key.
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^[-+]?[\d.]+([eE][-+]?\d+)?$"}


def recipe_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    for block in (schema, *schema["$defs"].values()):
        for name, key in block.get("properties", {}).items():
            hint = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", " ".join(key.pop("description").split()))
            kinds = key.get("anyOf", [key])
            if not any("$ref" in kind for kind in kinds):
                is_number = any(kind.get("type") == "number" for kind in kinds)
                others = [_REFERENCE, *[_NUMBER_AS_TEXT] * is_number]
                default = {"default": key.pop("default")} if "default" in key else {}
                key.pop("title", None)
                block["properties"][name] = {"anyOf": [key, *others]} | default
            else:
                key.pop("default", None)
            block["properties"][name]["description"] = hint
    # A run is named after its file.
    schema["required"].remove("run")
    del schema["$defs"]["RunSettings"]["required"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema
