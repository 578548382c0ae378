"""API keys, and whom each stands for.

The log holds agents' keys as digests. The admin key is in a file of the run's folder only.
"""

import hashlib
import hmac
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from rollstream.log.topics import Topic
from rollstream.processes.environment import ADMIN_KEY_VARIABLE as ADMIN_KEY_VARIABLE
from rollstream.producers.gateway.conversation import Conversation
from rollstream.producers.gateway.conversation_store import ConversationStore
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.placement import partition_of_digest
from rollstream.producers.gateway.turn_log import TurnLog
from rollstream.schemas.conversations import Key
from rollstream.schemas.recipe import Recipe
from rollstream.store.disk import ensure_key, write_key

MAX_NAME = 100
ADMIN_KEY_FILE = "admin.key"


@dataclass(frozen=True)
class Identity:
    owner: str | None
    """The key's digest. The admin has none."""
    session: Conversation | None = None
    long_lived: bool = False

    def may_see(self, conversation: Conversation) -> bool:
        return self.owner in (None, conversation.caller.owner)


ADMIN = Identity(None)


def new_key() -> str:
    return f"rs-{secrets.token_urlsafe(32)}"


def new_key_in(partition: int, count: int) -> str:
    """A key whose sessions lie in this partition of `turns`."""
    while partition_of_digest(digest_of(key := new_key()), count) != partition:
        pass
    return key


def digest_of(key: str) -> str:
    """A key's digest. Keys are 256 random bits, so a fast hash is safe."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def identify(store: ConversationStore, admin_digest: str, key: str) -> Identity:
    digest = digest_of(key)
    if hmac.compare_digest(digest, admin_digest):
        return ADMIN
    session, stored = store.sessions.get(digest), store.keys.get(digest)
    if stored and not stored.revoked:
        return Identity(digest, session if session and not session.ended else None, True)
    if session and not stored:
        return Identity(digest, session)
    problem = "was revoked" if stored else "is not known" if key else "is missing"
    raise ApiError(401, f"the API key {problem}", code="invalid_api_key")


async def create_key(turn_log: TurnLog, name: str) -> str:
    if not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise ApiError(400, f"a key's name is 1 to {MAX_NAME} printable characters")
    if live_keys(turn_log.store, name):
        raise ApiError(409, f"a key is named {name!r} already: revoke it, or take another name")
    key = new_key()
    await turn_log.write(Topic.KEYS, Key(digest=digest_of(key), name=name))
    return key


async def revoke_key(turn_log: TurnLog, name: str) -> None:
    if not (keys := live_keys(turn_log.store, name)):
        raise ApiError(404, f"no key is named {name!r:.200}")
    for key in keys:
        await turn_log.write(Topic.KEYS, Key(digest=key.digest, name=name, revoked=True))


def live_keys(store: ConversationStore, name: str | None = None) -> list[Key]:
    return [key for key in store.keys.values() if not key.revoked and name in (None, key.name)]


def admin_key(recipe: Recipe) -> str:
    """The recipe's or the environment's key, or else the run folder's, made if need be."""
    return given_admin_key(recipe) or ensure_key(recipe.run.folder / ADMIN_KEY_FILE, new_key)


def store_admin_key(recipe: Recipe) -> Path:
    """Writes the key to the run's folder, for the roles, which read a recipe without it."""
    write_key(path := recipe.run.folder / ADMIN_KEY_FILE, admin_key(recipe))
    return path


def given_admin_key(recipe: Recipe) -> str | None:
    in_recipe = recipe.gateway.admin_key if recipe.gateway else None
    return in_recipe or os.environ.get(ADMIN_KEY_VARIABLE, "").strip()
