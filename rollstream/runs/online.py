"""What is asked of an online run: its gateway, agents' keys, ratings and conversations."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any

from pydantic import ValidationError

from rollstream.data.media import with_image_parts
from rollstream.images.store import ImageStore
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.gateway import keys, ratings
from rollstream.producers.gateway.conversation import Conversation
from rollstream.producers.gateway.conversation_store import ConversationStore
from rollstream.producers.gateway.errors import invalid_field
from rollstream.producers.gateway.turn_log import KafkaTurnLog, TurnLog
from rollstream.producers.recorder.returns import ratings_by_role
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.schemas.conversations import Key, Milestone
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.agents import GatewaySettings


async def gateway_url(ref: RunRef) -> str:
    """The address of a live run's gateway, once that has started."""
    folder = ref.folder
    if folder is None:
        raise InputError("only a run's folder tells where its gateway is: name the run by that")
    _gateway_settings(folder.recipe())
    while folder.is_up():
        if url := folder.gateway_url():
            return url
        await asyncio.sleep(0.1)
    raise InputError(f"no run is up in {folder.path}, so it has no gateway now: start it")


async def list_keys(run: AttachedRun) -> list[Key]:
    async with _turn_log(run) as turn_log:
        return keys.live_keys(turn_log.store)


async def create_key(run: AttachedRun, name: str) -> str:
    async with _turn_log(run) as turn_log:
        return await keys.create_key(turn_log, name)


async def revoke_key(run: AttachedRun, name: str) -> None:
    async with _turn_log(run) as turn_log:
        await keys.revoke_key(turn_log, name)


def rate(
    ref: RunRef,
    reward: float | dict[str, float],
    role: str | None,
    conversation: str | None,
    response: str | None,
    user: str | None,
    key: str | None,
) -> dict[str, str]:
    """Rates the latest conversation that fits. Returns its id, the response's, and any notice."""
    try:
        target = {"conversation_id": conversation, "interaction_id": response, "user": user}
        body = ratings.RatingBody(reward=reward, role=role, **target)
    except ValidationError as error:
        raise invalid_field(error) from None

    async def give(run: AttachedRun) -> dict[str, str]:
        async with _turn_log(run) as turn_log:
            named = keys.live_keys(turn_log.store, key) if key else []
            if key and not named:
                raise InputError(f"no key is named {key!r:.200}")
            identity = keys.Identity(named[-1].digest) if named else keys.ADMIN
            return await ratings.rate(turn_log, identity, body)

    return ref.ask(give)


def _turn_log(run: AttachedRun) -> AbstractAsyncContextManager[TurnLog]:
    """The gateway's conversations and keys, whether or not a gateway is up."""
    return KafkaTurnLog.open(run.log, _gateway_settings(run.recipe))


def _gateway_settings(recipe: Recipe) -> GatewaySettings:
    if recipe.gateway is None:
        raise InputError(f"the run {recipe.run.name!r} has no gateway")
    return recipe.gateway


async def read_conversations(
    run: AttachedRun, min_reward: float | None
) -> AsyncIterator[dict[str, Any]]:
    """What the gateway recorded, as rows for reading or for SFT."""
    images = ImageStore(run.recipe)
    async for conversation in _conversations(run.log):
        for row in rows(conversation):
            if min_reward is None or (row["reward"] is not None and row["reward"] >= min_reward):
                try:
                    messages = [with_image_parts(each, images) for each in row["messages"]]
                except InputError as error:
                    run.notify(f"left out {row['response']}: {error}")
                else:
                    yield row | {"messages": messages}


async def _conversations(log: RunLog) -> AsyncIterator[Conversation]:
    """Each as it ends, unless it was forgotten, and then those that are open."""
    store = ConversationStore()
    async for entry in log.scan(Topic.TURNS):
        record = entry.record
        if isinstance(record, Milestone) and record.stage == "released":
            ending = store.conversations.get(record.conversation)
            if ending and record.reason != "forgotten":
                yield ending
        store.apply(record, entry.span.first)
        store.changed.clear()
    for conversation in store.conversations.values():
        yield conversation


def rows(conversation: Conversation) -> Iterator[dict[str, Any]]:
    """A row for each rated response, and one for the last."""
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
