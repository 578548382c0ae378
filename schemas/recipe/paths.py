"""Which of a recipe's keys name files and functions."""

import os
import re

FILE_KEYS = (
    *("model.chat_template", "agent.dir", "kafka.ca_file", "kafka.cert_file", "kafka.key_file"),
    *("swe.repos", "swe.environments", "synth.steer"),
)
_CHAT_MODELS = ("user", "judge", "synth.writer", "synth.agent")
DATA_KEYS = ("data.train", "data.eval", "data.mix.*.path", "data.mix.*.eval")
_FILES_OR_HUB_NAMES = (
    *("model.path", "reference.path", "teacher.path", "critic.path", "reward.model"),
    *DATA_KEYS,
    *(f"{block}.path" for block in _CHAT_MODELS),
)
FUNCTION_KEYS = (
    "rollout.engine",
    "reward.function",
    "data.mix.*.reward",
    "advantage.function",
    "loss.function",
    "loss.mask_function",
    "agent.function",
    "reward.group",
    "environment.function",
    "environment.check",
    *(f"{block}.script" for block in _CHAT_MODELS),
    "gateway.redact",
    "kafka.token_function",
)
TAU2_KEY = "environment.tau2.python"
PATH_KEYS = ("run.dir", TAU2_KEY, *FILE_KEYS, *_FILES_OR_HUB_NAMES, *FUNCTION_KEYS)
_SET_NAME = re.compile(r"(?<=^data\.mix\.)[^.]+")


def split_path(name: str, value: str) -> tuple[str, str] | None:
    """A resolved key's path and what follows it, such as `:reward`. None if it names no input."""
    is_input = name == "store.uri" or (name != "run.dir" and for_any_set(name) in PATH_KEYS)
    if not (is_input and os.path.isabs(value)):
        return None
    file, colon, function = value.rpartition(":")
    return (file, colon + function) if colon and for_any_set(name) in FUNCTION_KEYS else (value, "")


def for_any_set(name: str) -> str:
    return _SET_NAME.sub("*", name)
