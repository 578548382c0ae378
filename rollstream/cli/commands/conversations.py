"""`rollstream conversations`: what the gateway recorded, as JSON lines for reading or for SFT."""

import json
import logging
from collections.abc import Iterator
from typing import Any

from rollstream.data.images import with_image_parts
from rollstream.images.store import ImageStore
from rollstream.log.topics import Topic
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.producers.gateway.conversation import Conversation
from rollstream.producers.gateway.conversation_store import ConversationStore
from rollstream.producers.recorder.returns import ratings_by_role
from rollstream.runs.attach import attach
from rollstream.schemas.conversations import Milestone
from rollstream.schemas.errors import InputError
from rollstream.terminal import note


def command(run: str, bootstrap: str | None, min_reward: float | None) -> None:
    def show(conversation: Conversation, shelf: ImageStore) -> None:
        for row in rows(conversation):
            if min_reward is None or (row["reward"] is not None and row["reward"] >= min_reward):
                try:
                    messages = [with_image_parts(each, shelf) for each in row["messages"]]
                except InputError as error:
                    note(f"left out {row['response']}: {error}")
                else:
                    print(json.dumps(row | {"messages": messages}))

    async def read() -> None:
        book = ConversationStore()
        async with attach(run, bootstrap) as attached:
            shelf = ImageStore(attached.recipe)
            async for entry in attached.log.scan(Topic.TURNS):
                record = entry.record
                if isinstance(record, Milestone) and record.stage == "released":
                    ending = book.conversations.get(record.conversation)
                    if ending and record.reason != "forgotten":
                        show(ending, shelf)
                book.apply(record, entry.span.first)
                book.changed.clear()
        for conversation in book.conversations.values():
            show(conversation, shelf)

    logging.disable()
    run_until_interrupted(read())


def rows(conversation: Conversation) -> Iterator[dict[str, Any]]:
    """One for each rated response, and one for the last."""
    by_role = ratings_by_role(conversation.nodes, conversation.all_ratings)
    for node in conversation.nodes:
        rating = by_role.get(node.turn.role, {}).get(node.turn.id)
        if rating or node is conversation.nodes[-1]:
            yield {
                "conversation": conversation.id,
                "name": conversation.caller.name,
                "user": conversation.caller.user,
                "response": node.turn.id,
                "role": node.turn.role,
                "time": node.turn.time,
                "forwarded": node.turn.forwarded,
                "reward": rating.reward if rating else None,
                "messages": node.messages(),
                "tools": node.tools(),
            }
