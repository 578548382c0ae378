"""Tools that a client runs and does not describe, since the provider's models know them."""

from typing import NamedTuple

from rollstream.producers.gateway.chat_request import Json


class Builtin(NamedTuple):
    description: str
    parameters: Json


def schema_of(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


_TEXT: Json = {"type": "string"}
_WHOLE: Json = {"type": "integer"}
_TEXTS: Json = {"type": "array", "items": _TEXT}

OPENAI_TOOLS = {
    "shell": Builtin(
        "Runs shell commands, one after another.",
        schema_of("commands", commands=_TEXTS, timeout_ms=_WHOLE),
    ),
    "local_shell": Builtin(
        "Runs a program. `command` is its name and its arguments.",
        schema_of("command", command=_TEXTS, working_directory=_TEXT, timeout_ms=_WHOLE),
    ),
    "apply_patch": Builtin(
        "Creates, changes or deletes a file. In `diff`, a line begins with + if it is added, - if "
        "it is removed and a space if it stays, and a line of @@ begins each change.",
        schema_of(
            "type",
            "path",
            type=_TEXT | {"enum": ["create_file", "update_file", "delete_file"]},
            path=_TEXT,
            diff=_TEXT,
        ),
    ),
    "tool_search": Builtin("Finds further tools.", schema_of("query", query=_TEXT)),
}
ANTHROPIC_TOOLS = {
    "bash": Builtin(
        "Runs a command in a shell that keeps its state, or restarts that shell.",
        schema_of(command=_TEXT, restart={"type": "boolean"}),
    ),
    "text_editor": Builtin(
        "Views a file or folder, creates a file from `file_text`, replaces the one `old_str` in a "
        "file with `new_str`, or inserts `insert_text` after `insert_line`.",
        schema_of(
            "command",
            "path",
            command=_TEXT | {"enum": ["view", "create", "str_replace", "insert"]},
            path=_TEXT,
            view_range={"type": "array", "items": _WHOLE},
            file_text=_TEXT,
            old_str=_TEXT,
            new_str=_TEXT,
            insert_line=_WHOLE,
            insert_text=_TEXT,
        ),
    ),
}
