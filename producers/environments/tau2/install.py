"""Starts the benchmark in its own Python."""

import os
from math import inf
from pathlib import Path

from rollstream.producers.user_code.forks import Forks
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.environments import EnvironmentSettings, Tau2Settings

_BRIDGE = Path(__file__).with_name("bridge.py")
# Or importing it would fetch a price list.
_OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False"}
_USUAL_LIMITS = (200, 10)
_DEFAULTS = EnvironmentSettings.model_fields


def tau2_forks(settings: Tau2Settings, env: dict[str, str]) -> Forks:
    python = os.path.expanduser(settings.python)
    if os.path.isdir(python):  # a virtual environment, or a checkout that holds one
        inside = (os.path.join(python, each, "bin/python") for each in ("", ".venv"))
        python = next(filter(os.path.exists, inside), python)
    return Forks(f"τ²-bench in {python}", _BRIDGE, settings.model_dump(), env | _OFFLINE, python)


def caveat(recipe: Recipe) -> str | None:
    """Why this recipe's scores cannot be set beside published ones, if that is so."""
    if (tau2 := recipe.tau2) is None:
        return None
    assert recipe.environment is not None
    lowered = [
        f"environment.{key}"
        for key in ("max_turns", "max_seconds", "max_tokens", "max_tool_output")
        if (getattr(recipe.environment, key) or inf) < (_DEFAULTS[key].default or inf)
    ]
    judged = recipe.judge and not recipe.judge.script
    causes = {
        "no judge model, so nl_assertions are not checked": not judged,
        "a script plays the user": recipe.user and recipe.user.script,
        "other limits than the benchmark's": (tau2.max_steps, tau2.max_errors) != _USUAL_LIMITS,
        f"episodes are cut by {', '.join(lowered)}": lowered,
        "the recipe's own reward counts": recipe.scores_replies or recipe.reviews,
    }
    found = [cause for cause, holds in causes.items() if holds]
    return f"unofficial: {'; '.join(found)}" if found else None
