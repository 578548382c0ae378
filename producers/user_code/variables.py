"""The variables that rewards, agents, tools and MCP servers inherit.

What they print reaches logs and topics, so they get none of the credentials that the run uses.
Each is a program that is started anew with these: a fork of a role would still show the role's
variables in /proc/self/environ.
"""

import os

from rollstream.log.login import CLIENT_FILE_VARIABLE
from rollstream.log.security import KEY_PASSWORD, PASSWORD
from rollstream.schemas.recipe import Recipe

CREDENTIALS = (
    "ROLLSTREAM_ADMIN_KEY",
    "ROLLSTREAM_PROMETHEUS_KEY",
    PASSWORD,
    KEY_PASSWORD,
    CLIENT_FILE_VARIABLE,
    "SGLANG_API_KEY",
    "SGLANG_ADMIN_API_KEY",
    "VLLM_API_KEY",
    "VLLM_ADMIN_API_KEY",
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "WANDB_API_KEY",
    "WANDB_IDENTITY_TOKEN_FILE",
    "RAY_AUTH_TOKEN",
    "SLURM_JWT",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_SECURITY_TOKEN",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "AZURE_CLIENT_SECRET",
    "AZURE_FEDERATED_TOKEN_FILE",
)
CREDENTIAL_PREFIXES = ("AWS_CONTAINER_", "AZURE_STORAGE_", "FSSPEC_")


def user_environment(recipe: Recipe | None = None) -> dict[str, str]:
    """This process's variables, less the run's credentials, but with those in `run.pass_env`."""
    withheld, passed = set(CREDENTIALS), recipe.run.pass_env if recipe else []
    if recipe:
        forward = recipe.gateway.forward if recipe.gateway else None
        providers = (forward, *recipe.chat_models.values())
        withheld |= {each.key_env for each in providers if each and each.key_env}
    return {
        name: value
        for name, value in os.environ.items()
        if name in passed or not (name in withheld or name.startswith(CREDENTIAL_PREFIXES))
    }
