"""The index of conversations agrees with a gateway's store, and keeps no text in memory."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.dashboard.conversation_index import ConversationIndex, ConversationSearch
from rollstream.images.markers import marker
from rollstream.producers.gateway.conversation_store import ConversationStore
from rollstream.producers.recorder.turn_tree import Node
from rollstream.producers.recorder.turns import record_turn
from rollstream.schemas.conversations import Caller, Milestone, Rating, Session
from rollstream.schemas.rollouts import Segment
from tests.support.gateway import assistant, user

CALLER = Caller(owner="key")


def turn(id, *messages, after=None, conversation="c", reply=None, sampled=True, **fields):
    reply = reply or assistant("ok")
    fields |= {"id": id, "conversation": conversation, "reply": reply, "finish": "stop"}
    if sampled:
        fields["segments"] = [Segment(tokens=[1] * 500, logprobs=[-1.0] * 500, version=0)]
    caller = None if after else CALLER
    return record_turn(list(messages), [], None, [after] if after else [], caller=caller, **fields)


def milestone(stage, conversation="c", **fields):
    return Milestone(conversation=conversation, stage=stage, **fields)


def filled(index, *records):
    for offset, record in enumerate(records):
        index.apply(record.turn if isinstance(record, Node) else record, offset)
    return index


@pytest.fixture
def index():
    yield (opened := ConversationIndex())
    opened.close()


def found(index, **search):
    return [name for name, _ in asyncio.run(index.find(ConversationSearch(**search), 100))]


@given(st.lists(st.tuples(st.sampled_from("ttrcx"), st.integers(0, 5)), max_size=25))
def test_a_turn_takes_a_rating_exactly_when_a_gateway_would_take_it(events):
    nodes = [turn("0", user("hi"))]
    records = [nodes[0].turn]
    for kind, number in events:
        node = nodes[number % len(nodes)]
        if kind == "t":
            nodes.append(turn(str(len(nodes)), *node.messages(), user("on"), after=node))
            records.append(nodes[-1].turn)
        elif kind == "r":
            records.append(Rating(conversation="c", turn=node.turn.id, reward=number))
        else:
            records.append(milestone("closed" if kind == "c" else "released", turn=node.turn.id))
    store, index = ConversationStore(), filled(ConversationIndex(), *records)
    store.apply(records[0], 0)
    conversation = store.conversations["c"]
    for offset, record in enumerate(records[1:], 1):
        store.apply(record, offset)
    rewards = {id: rating.reward for id, rating in conversation.all_ratings.items()}
    assert [(each["open"], each["reward"]) for each in index.states("c")] == [
        ("c" in store.conversations and conversation.is_open(id), rewards.get(id))
        for id in conversation.places
    ]
    assert index.reread_from(0) == store.reread_from(0)
    index.close()


def test_memory_has_no_text_and_nothing_of_a_released_conversation(index):
    filled(index, turn("1", user("secret " * 10_000)))
    (node,) = index.conversations["c"].nodes
    assert node.sampled and node.length == 1 and "secret" not in repr(node.turn)
    index.apply(milestone("released"), 1)
    assert not (index.conversations or index.by_turn or index.changed or index.size)
    assert found(index, text="SECRET") == ["c"]


def test_branches_are_named_and_a_reply_sent_back_without_its_reasoning_is_none(index):
    first = turn("1", user("a"), reply=assistant("ok", reasoning_content="hm"))
    second = turn("2", user("a"), assistant("ok"), user("b"), after=first)
    again = turn("3", *second.messages()[:-1], after=second)
    edited = turn("4", user("a"), assistant("not what it said"), user("c"), after=again)
    other = turn("5", user(f"see {marker('a' * 64)}"), after=edited)
    turns = filled(index, first, second, again, edited, other).read("c", 0, 10**6)
    assert [(each["branch"], [m["content"] for m in each["messages"]]) for each in turns] == [
        (None, ["a"]),
        (None, ["b"]),
        ("Another reply to the prompt of turn 2", []),
        ("A branch: it keeps the first 1 of the 2 messages of turn 1", ["not what it said", "c"]),
        ("A new history, with none of the messages above", ["see [an image, not shown]"]),
    ]


def test_a_calls_arguments_are_searched_without_escapes(index):
    call = {"id": "1", "function": {"name": "run", "arguments": {"line": 'cd "C:\\É"'}}}
    filled(index, turn("1", user("a"), reply=assistant("", tool_calls=[call])))
    assert found(index, text='"c:\\é"') == ["c"]
    assert found(index, text=json.dumps('"C:\\É"', ensure_ascii=False)) == []


def test_each_turn_says_why_it_is_not_trained(index):
    first = turn("1", user("a"), prompt_digest="p")
    rival = turn("2", user("a"), after=first, prompt_digest="p")
    forwarded = turn("3", user("b"), conversation="f", sampled=False, forwarded=True)
    session = Session(conversation="s", caller=CALLER, timeout=1)
    rating = Rating(conversation="c", turn="2", reward=1, by_id=True)
    crash = milestone("ended", "s", reason="agent_error", detail="it raised")
    records = [first, rival, rating, milestone("closed", turn="2"), forwarded, session]
    filled(index, *records, turn("4", user("c"), conversation="s", user="ann"), crash)
    why = [each["why_not"] for name in "cfs" for each in index.states(name)]
    assert why[0].startswith("a rating names another reply") and why[1] is None
    assert why[2].startswith("a reply from the provider") and why[3] == "agent_error: it raised"
    assert found(index, user="ann") == ["s"]
    assert (found(index, rated="yes"), found(index, rated="waiting")) == (["c"], ["f"])


def test_what_is_forgotten_or_too_old_is_gone_and_does_not_come_back(index):
    aged = turn("1", user("a"), conversation="aged", time=10)
    forgotten = milestone("released", "erased", reason="forgotten")
    erased = [
        turn("2", user("b"), conversation="erased"),
        milestone("released", "erased"),
        forgotten,
    ]
    filled(
        index, aged, *erased, turn("3", user("late"), conversation="erased"), turn("4", user("d"))
    )
    assert found(index) == ["c", "aged"]
    index.drop_older(time=11)
    index.apply(turn("5", *aged.messages(), user("on"), after=aged, conversation="aged").turn, 9)
    assert found(index) == ["c"]
    assert [index.read(name, 0, 100) + index.states(name) for name in ("aged", "erased")] == [
        [],
        [],
    ]


def test_pages_of_a_long_log_hold_each_conversation_once(index):
    for number in range(25):
        index.apply(turn(str(number), user("a"), conversation=str(number)).turn, 700 * number)
    seen, before = [], None
    while page := asyncio.run(index.find(ConversationSearch(before=before), 10)):
        seen, before = seen + [name for name, _ in page], page[-1][1]
    assert seen == [str(number) for number in reversed(range(25))]
