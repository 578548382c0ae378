"""Agents' keys, which the log holds as digests, and whom a request's key stands for."""

import hashlib
import hmac
import secrets
from dataclasses import dataclass

from rollstream.log.topics import Topic
from rollstream.producers.gateway.conversation import Conversation
from rollstream.producers.gateway.conversation_store import ConversationStore
from rollstream.producers.gateway.errors import ApiError
from rollstream.producers.gateway.journal import Journal
from rollstream.schemas.conversations import Key

MAX_NAME = 100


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


def digest_of(key: str) -> str:
    """Keys are 256 random bits, so a fast hash is safe."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def identify(book: ConversationStore, admin_digest: str, key: str) -> Identity:
    digest = digest_of(key)
    if hmac.compare_digest(digest, admin_digest):
        return ADMIN
    session, stored = book.sessions.get(digest), book.keys.get(digest)
    if stored and not stored.revoked:
        return Identity(digest, session if session and not session.ended else None, True)
    if session and not stored:
        return Identity(digest, session)
    problem = "was revoked" if stored else "is not known" if key else "is missing"
    raise ApiError(401, f"the API key {problem}", code="invalid_api_key")


async def create_key(journal: Journal, name: str) -> str:
    if not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise ApiError(400, f"a key's name is 1 to {MAX_NAME} printable characters")
    if live_keys(journal.book, name):
        raise ApiError(409, f"a key is named {name!r} already: revoke it, or take another name")
    key = new_key()
    await journal.write(Topic.KEYS, Key(digest=digest_of(key), name=name))
    return key


async def revoke_key(journal: Journal, name: str) -> None:
    if not (keys := live_keys(journal.book, name)):
        raise ApiError(404, f"no key is named {name!r:.200}")
    for key in keys:
        await journal.write(Topic.KEYS, Key(digest=key.digest, name=name, revoked=True))


def live_keys(book: ConversationStore, name: str | None = None) -> list[Key]:
    return [key for key in book.keys.values() if not key.revoked and name in (None, key.name)]
