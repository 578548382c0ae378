import random
from collections import Counter

from rollstream.producers.gateway import peers, placement
from rollstream.producers.gateway.conversation_store import ConversationStore
from rollstream.producers.gateway.keys import digest_of, new_key_in
from rollstream.schemas.conversations import Caller, Key, Milestone, Session


def test_shares_are_even_whatever_the_order_and_few_partitions_move_when_a_gateway_dies():
    chance, needless, all_kept = random.Random(0), 0, 0
    for _ in range(100):
        count = chance.randint(1, 48)
        gateways = [f"{chance.getrandbits(32):x}" for _ in range(chance.randint(2, 9))]
        owners = placement.divide(count, gateways)
        loads = [Counter(owners)[each] for each in gateways]
        assert sum(loads) == count and max(loads) - min(loads) <= 1
        assert owners == placement.divide(count, gateways[::-1])
        after = placement.divide(count, gateways[1:])
        kept = [old == new for old, new in zip(owners, after, strict=True) if old != gateways[0]]
        needless, all_kept = needless + kept.count(False), all_kept + len(kept)
    assert needless < 0.15 * all_kept


def test_keys_and_ids_tell_their_partition():
    for partition in range(12):
        assert placement.partition_of_digest(digest_of(new_key_in(partition, 12)), 12) == partition
        id = f"chatcmpl-{placement.new_id_in(partition, 12)}-2.1"
        assert placement.likely_partition_of_id(id, 12) == partition
    assert placement.likely_partition_of_id("a provider's", 12) is None


def test_stored_runs_find_their_names_where_they_were():
    assert [placement.partition_of_name("key", name, 256) for name in "abc"] == [240, 10, 205]


def test_each_partition_is_read_again_from_its_own_oldest_conversation():
    store, other = ConversationStore(), ConversationStore()
    for into, name, offset, partition in [
        (store, "a", 7, 0),
        (other, "b", 2, 1),
        (other, "c", 3, 1),
    ]:
        into.apply(
            Session(conversation=name, caller=Caller(owner=name), timeout=1), offset, partition
        )
    store.absorb(other)
    store.apply(Milestone(conversation="b", stage="released"), 4, 1)
    assert [store.reread_from(each) for each in range(3)] == [7, 3, 0]
    store.drop(1)
    assert store.conversations.keys() == store.sessions.keys() == {"a"}
    assert store.size == store.conversations["a"].size


def test_a_session_that_starts_as_its_key_is_revoked_does_not_bring_the_key_back():
    store = ConversationStore()
    for fields in ({}, {"revoked": True}, {"has_sessions": True}):
        store.apply(Key(digest="d", name="n", **fields), 0)
    assert store.keys["d"].revoked


def test_a_gateway_on_every_interface_offers_the_hosts_named_address(monkeypatch):
    monkeypatch.setenv("ROLLSTREAM_HOST_ADDRESS", "127.0.0.2")
    assert peers._own_url("0.0.0.0", 80, "127.0.0.1:1") == "http://127.0.0.2:80"
    assert peers._own_url("127.0.0.3", 80, "127.0.0.1:1") == "http://127.0.0.3:80"
