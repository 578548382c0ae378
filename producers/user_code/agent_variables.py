"""The environment that points an agent's client at the gateway, and keeps it from other hosts.

docs/reference/agent-variables.md lists these variables. Every child process imports this, so it
stays clear of pydantic and NumPy.
"""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

# For clients that choose a model themselves. None knows it, so none assumes a vendor's tools.
_MODEL = "policy"

# These take a call elsewhere, whatever base URL it has.
_DETOURS = (
    "ANTHROPIC_PROXY",
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
    "OPENAI_PROXY",
)
# These go with the user's own keys, and would be used in the place of the rollout's.
_OWN_ACCOUNT = (
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_CUSTOM_HEADERS",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CODEX_API_KEY",
    "OPENAI_API_TYPE",
    "OPENAI_CUSTOM_HEADERS",
    "OPENAI_WEBSOCKET_BASE_URL",
)
# Traces, telemetry, update checks and price lists. A value of the user's is an opt-in, and stays.
_QUIET = {
    "AGNO_TELEMETRY": "false",
    "AIDER_ANALYTICS": "false",
    "AIDER_CHECK_UPDATE": "false",
    "ANONYMIZED_TELEMETRY": "false",  # browser-use's
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "HAYSTACK_TELEMETRY_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_COST_TRACKING": "ignore_errors",  # it stops at a model that has no price
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
}

_CODEX_CONFIG = """\
model = "{model}"
model_provider = "rollstream"
check_for_update_on_startup = false

[model_providers.rollstream]
name = "Rollstream"
base_url = "{url}/v1"
env_key = "OPENAI_API_KEY"

[analytics]
enabled = false

[features]
apps = false
plugins = false
"""


def for_process(inherited: Mapping[str, str], url: str) -> dict[str, str]:
    """Variables for a process that rollouts share. Keys and base URLs stay, for a judge."""
    kept = {name: value for name, value in inherited.items() if name not in _DETOURS}
    return _QUIET | kept | _without_proxy(inherited, url)


def for_rollout(inherited: Mapping[str, str], url: str, key: str, folder: Path) -> dict[str, str]:
    """Variables for a process with one rollout. `folder` has the files of `write_settings`."""
    shared = for_process(inherited, url)
    return {name: value for name, value in shared.items() if name not in _OWN_ACCOUNT} | {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_BASE": f"{url}/v1",
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_BASE": url,
        "ANTHROPIC_API_URL": url,
        "ANTHROPIC_API_KEY": key,
        # aider lets any .env file overrule the variables above, but not these.
        "AIDER_OPENAI_API_BASE": f"{url}/v1",
        "AIDER_OPENAI_API_KEY": key,
        "AIDER_MODEL": f"openai/{_MODEL}",
        "AIDER_MODEL_METADATA_FILE": str(folder / "aider.json"),
        "CLAUDE_CONFIG_DIR": str(folder / "claude"),
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",  # or a project's settings could name another
        "CODEX_HOME": str(folder / "codex"),
        "DSPY_CACHEDIR": str(folder / "dspy"),
        "MSWEA_CONFIGURED": "true",
        "MSWEA_GLOBAL_CONFIG_DIR": str(folder / "mini-swe-agent"),
        "MSWEA_MODEL_NAME": f"openai/{_MODEL}",
        "OPENCODE_CONFIG_CONTENT": _opencode_config(url),
        "OPENCODE_DB": str(folder / "opencode.db"),
    }


def write_settings(folder: Path, url: str) -> None:
    """Writes what clients take only from a file. The folder can be moved, and holds no key."""
    (folder / "codex").mkdir(parents=True)
    (folder / "codex/config.toml").write_text(_CODEX_CONFIG.format(model=_MODEL, url=url))
    # aider downloads a price list to look up any model that it has no entry for.
    models = {f"openai/{_MODEL}": {"litellm_provider": "openai", "mode": "chat"}}
    (folder / "aider.json").write_text(json.dumps(models))


def _without_proxy(inherited: Mapping[str, str], url: str) -> dict[str, str]:
    """Exempts the gateway from proxies, in both spellings, since clients read either."""
    names = ("no_proxy", "NO_PROXY")
    own = [host.strip() for name in names for host in inherited.get(name, "").split(",")]
    hosts = dict.fromkeys(filter(None, [*own, "localhost", "127.0.0.1", urlsplit(url).hostname]))
    return dict.fromkeys(names, "*" if "*" in hosts else ",".join(hosts))


def _opencode_config(url: str) -> str:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "{env:OPENAI_API_KEY}"},
        "models": {_MODEL: {}},
    }
    config = {
        "provider": {"rollstream": provider},
        "model": f"rollstream/{_MODEL}",
        "small_model": f"rollstream/{_MODEL}",
        "share": "disabled",
        "agent": {"title": {"disable": True}},  # a title would be trained with the task's reward
    }
    return json.dumps(config)


def path_with_this_python() -> str:
    """A PATH on which `python` is this one, also where its environment was not activated."""
    return os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
