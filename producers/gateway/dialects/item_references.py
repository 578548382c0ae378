"""The ids of a response's items, and the recorded replies that an `item_reference` names."""

import re
from collections.abc import Callable

from rollstream.producers.gateway.dialects.interface import Json
from rollstream.producers.gateway.errors import ApiError
from rollstream.schemas.conversations import Message

RESPONSE_PREFIX = "resp-"

_ITEM_ID = re.compile(r"(msg|rs|fc)_([0-9a-f]{32})_([0-9]{1,6})")


def item_id(kind: str, response: str, number: int) -> str:
    """`number` counts the response's items of this kind, so the id says where to find it."""
    return f"{kind}_{response.removeprefix(RESPONSE_PREFIX)}_{number}"


def has_references(body: Json) -> bool:
    return isinstance(items := body.get("input"), list) and any(map(_is_reference, items))


def resolve_references(body: Json, reply_of: Callable[[str], Message | None]) -> Json:
    """A record holds a reply's text in one piece, so the first item that names it brings all."""
    items, seen = [], set()
    for given in body["input"]:
        if not _is_reference(given):
            items.append(given)
            continue
        named = _ITEM_ID.fullmatch(id := str(given.get("id")))
        reply = named and reply_of(RESPONSE_PREFIX + named[2])
        if not (named and reply and (item := _item(reply, named[1], int(named[3])))):
            problem = (
                f"item_reference: no item has the id {id!r:.100} under this key and user. It may "
                "have expired, or be a provider's, and references are not forwarded: send the item "
                "itself, as clients do with store: false"
            )
            raise ApiError(400, problem, code="item_not_found", param="input")
        if (part := (named[1], named[2], item.get("call_id"))) not in seen:
            seen.add(part)
            items.append(item)
    return body | {"input": items}


def _is_reference(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def _item(reply: Message, kind: str, number: int) -> Json | None:
    if kind == "msg":
        return {"role": "assistant", "content": reply["content"]}
    if kind == "rs":
        thought = reply.get("reasoning_content")
        return {"type": "reasoning", "content": thought} if thought else None
    if number >= len(calls := reply.get("tool_calls", ())):
        return None
    return {"type": "function_call", "call_id": calls[number]["id"], **calls[number]["function"]}
