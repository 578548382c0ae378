"""What a gateway asks the others, to find something in the partitions that it does not read."""

from collections.abc import Iterator

from pydantic import BaseModel

from rollstream.producers.gateway.conversation_store import ConversationStore
from rollstream.producers.gateway.keys import Identity
from rollstream.producers.gateway.ratings import Target, conversations_meant

LIVE, UNRECORDED = "live", "unrecorded"


class Question(BaseModel):
    """One of its fields says what is sought. With none, it only shows that a gateway is alive."""

    partitions: list[int] = []
    """Those that the answer must cover, up to the log's end. It may cover others too."""
    session: str | None = None
    """The latest session of the key with this digest. The label says if it is `LIVE`."""
    fingerprints: list[str] = []
    """The first of these that a reply has. An earlier one ranks higher."""
    target: Target | None = None
    """What it may mean to `owner`. The rank is the last turn's time, and the label its caller."""
    owner: str | None = None
    slot: tuple[str, int] | None = None
    """The session in this slot of a group."""
    runaways: bool = False
    """The sessions whose agents must be ended. The label is the key's digest."""


class Finding(BaseModel):
    partition: int
    rank: float = 0
    label: str = ""


class Answer(BaseModel):
    gateway: str
    share: list[int]
    """The partitions that this gateway takes for its own."""
    found: list[Finding]
    log_down: bool = False


def findings(store: ConversationStore, question: Question) -> Iterator[Finding]:
    if question.session and (session := store.sessions.get(question.session)):
        yield Finding(partition=session.partition, label="" if session.ended else LIVE)
    for number, digest in enumerate(question.fingerprints):
        if holder := store.holder_of_fingerprint(digest):
            yield Finding(partition=holder.partition, rank=-number)
            break
    if target := question.target:
        for each in conversations_meant(store, Identity(question.owner), target):
            caller = each.caller.model_dump_json()
            yield Finding(partition=each.partition, rank=each.last_used, label=caller)
        if time := store.last_unrecorded.get((question.owner, target.user)):
            yield Finding(partition=0, rank=time, label=UNRECORDED)
    if question.slot and (session := store.slots.get(question.slot)):
        yield Finding(partition=session.partition)
    for each in store.runaways if question.runaways else ():
        if not each.ended:
            yield Finding(partition=each.partition, label=each.caller.owner)
