"""Which partition of `turns` takes a conversation, and which gateway takes a partition.

Stored runs depend on the first, so it must never change.
"""

import re
import secrets
from collections import Counter
from collections.abc import Collection
from hashlib import blake2b
from itertools import takewhile

from rollstream.images.markers import EDGE
from rollstream.producers.gateway.chat_request import ChatRequest
from rollstream.producers.recorder.fingerprints import squeezed

_RANDOM_PART = re.compile(r"[0-9a-f]{32}")


def partition_of_digest(digest: str, count: int) -> int:
    """Where all sessions of the key with this digest lie."""
    return int(digest, 16) % count


def partition_of_name(owner: str, name: str, count: int) -> int:
    """Where a conversation with the caller's own id lies. A request may leave its user unsaid."""
    return _hash(owner, name) % count


def partition_of_opening(owner: str, request: ChatRequest, count: int) -> int:
    """Where a conversation without an id begins: by what is said before the first reply.

    A text for Completions does not show where that ends, so only its caller counts.
    """
    messages = [] if request.documents else request.messages
    opening = takewhile(lambda each: each["role"] != "assistant", messages)
    texts = (each["content"] for each in opening if each["role"] != "system")
    words = (squeezed("".join(text.split(EDGE)[::2])) for text in texts)  # without images
    return _hash(owner, request.user or "", *words) % count


def new_id_in(partition: int, count: int) -> str:
    """The random part of a response's id, which tells the partition."""
    while partition_of_digest(id := secrets.token_hex(16), count) != partition:
        pass
    return id


def likely_partition_of_id(id: str, count: int) -> int | None:
    """Where a response lies, unless a provider made its id."""
    return partition_of_digest(found[0], count) if (found := _RANDOM_PART.search(id)) else None


def divide(count: int, gateways: Collection[str]) -> list[str]:
    """Each partition's gateway. Shares differ by one at most, and few move when gateways change.

    This is rendezvous hashing with a bound on the load.
    """
    least, spare = divmod(count, len(gateways))
    pairs = [(_hash(gateway, str(p)), p, gateway) for gateway in gateways for p in range(count)]
    owners, loads = dict[int, str](), Counter[str]()
    for _, partition, gateway in sorted(pairs):
        if partition not in owners and loads[gateway] < least + bool(spare):
            spare -= loads[gateway] == least
            owners[partition] = gateway
            loads[gateway] += 1
    return [owners[partition] for partition in range(count)]


def _hash(*parts: str) -> int:
    data = "\0".join(parts).encode(errors="replace")
    return int.from_bytes(blake2b(data, digest_size=8).digest())
