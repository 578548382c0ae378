"""The routes under /rl: AReaL's three, and ours for tasks, transcripts and keys."""

from typing import Annotated, Self, TypeVar

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from rollstream.producers.gateway import keys, ratings, sessions
from rollstream.producers.gateway.errors import ApiError, invalid_field
from rollstream.producers.gateway.questions import Question
from rollstream.producers.gateway.relay import GATEWAY_HEADER
from rollstream.producers.gateway.routing import ROUTE
from rollstream.producers.gateway.sessions import TaskQueue
from rollstream.producers.gateway.transport import GATEWAY, json_body, json_response
from rollstream.schemas.base import MAX_DETAIL_CHARS, Count, Id, ticket_number
from rollstream.schemas.conversations import Slot
from rollstream.schemas.rollouts import GroupSize

TASK_QUEUE = web.AppKey("task_queue", TaskQueue)

B = TypeVar("B", bound=BaseModel)


class _RlBody(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _StartSession(_RlBody):
    task_id: Annotated[str, Field(max_length=200, coerce_numbers_to_str=True)]
    api_key: str | None = None
    group: Id | None = None
    group_size: GroupSize | None = None
    slot: Count | None = None
    floor: Count = 0
    min_version: Count = 0

    @model_validator(mode="after")
    def _names_a_whole_place(self) -> Self:
        if (self.group is None) != (self.group_size is None):
            raise ValueError("group and group_size go together")
        if self.slot is not None and self.slot >= (self.group_size or 0):
            raise ValueError("slot must be below group_size")
        if self.floor > (ticket_number(self.group or "") or 0):
            raise ValueError("floor cannot be above the number of the group's ticket")
        return self


class _End(_RlBody):
    error: str | None = None
    reason: Annotated[str, Field(pattern=r"^[a-z_]{1,40}$")] = "agent_error"
    discard: bool = False


class _Next(_RlBody):
    wait: Annotated[float, Field(ge=0, le=600)] = 20


class _KeyName(_RlBody):
    name: str


async def start_session(request: web.Request) -> web.Response:
    await _require_admin(request)
    gateway, body = request.app[GATEWAY], await _read(request, _StartSession)
    slot = None
    if body.group is not None and body.group_size is not None:
        slot = Slot(group=body.group, group_size=body.group_size, slot=body.slot, floor=body.floor)
    partition = await ROUTE.get().to_new_session(body.api_key, body.group)
    await gateway.reach_version(body.min_version)
    session = await sessions.start_session(gateway, partition, body.task_id, body.api_key, slot)
    response = json_response(session)
    response.headers[GATEWAY_HEADER] = gateway.turn_log.writer
    return response


async def set_reward(request: web.Request) -> web.Response:
    gateway, identity = request.app[GATEWAY], await ROUTE.get().identity()
    body = await _read(request, ratings.RatingBody)
    await ROUTE.get().to_target(identity, body)
    answer = await ratings.rate(gateway.turn_log, identity, body, gateway.announce_hint)
    return json_response(answer)


async def end_session(request: web.Request) -> web.Response:
    """Ends the key's session. Ending it again is no error, so that a client can retry."""
    gateway, identity = request.app[GATEWAY], await ROUTE.get().identity()
    body = await _read(request, _End)
    if (conversation := identity.session) is None:
        raise ApiError(401, "this key has no session to end")
    if body.discard:
        await gateway.finalizer.mark(conversation, "released", reason="discarded")
    else:
        reason = None if body.error is None else body.reason
        # It goes on to `drops`, which is never erased, so only a task's error is quoted.
        detail = body.error if conversation.is_task else "the agent reported an error"
        detail = ((reason and detail) or "")[:MAX_DETAIL_CHARS]
        await sessions.end_session(gateway, conversation, reason, detail)
    return json_response({"message": "success", "interaction_count": len(conversation.nodes)})


async def next_task(request: web.Request) -> web.Response:
    identity = await ROUTE.get().verify()
    if identity.owner is not None and not identity.long_lived:
        raise ApiError(401, "a session's key cannot ask for tasks: use the agent's own")
    body = await _read(request, _Next)
    if (task_queue := request.app.get(TASK_QUEUE)) is None:
        raise ApiError(404, "this run hands out no tasks: its recipe needs agent.remote")
    return json_response(await task_queue.next_task(body.wait, ROUTE.get()))


async def transcript(request: web.Request) -> web.Response:
    store, identity = request.app[GATEWAY].store, await ROUTE.get().identity()
    target = await _read(request, ratings.Target)
    await ROUTE.get().to_target(identity, target)
    node = ratings.find_turn(store, identity, target)
    conversation = store.by_turn[node.turn.id]
    lost = conversation.lost_replies()
    received = [each for each in conversation.nodes if each.turn.id not in lost]
    if target.role and not target.interaction_id:
        if not (own := [each for each in received if each.turn.role == target.role]):
            raise ApiError(400, f"no turn has the role {target.role!r}", code="unknown_role")
        node = own[-1]
    return json_response(
        {
            "conversation_id": conversation.id,
            "interaction_ids": list(conversation.places),
            "roles": [each.turn.role for each in conversation.nodes],
            "rated": list(conversation.all_ratings),
            "limited": conversation.reached_a_limit,
            "lost": list(lost),
            "messages": node.messages(),
        }
    )


async def runaways(request: web.Request) -> web.Response:
    """The digests of the keys whose agents keep calling past `agent.max_calls`."""
    await _require_admin(request)
    found = await ROUTE.get().ask(Question(runaways=True))
    return json_response({"keys": list(dict.fromkeys(each.label for each in found))})


async def create_key(request: web.Request) -> web.Response:
    await _require_admin(request)
    name = (await _read(request, _KeyName)).name
    key = await keys.create_key(request.app[GATEWAY].turn_log, name)
    return json_response({"name": name, "api_key": key})


async def revoke_key(request: web.Request) -> web.Response:
    await _require_admin(request)
    await keys.revoke_key(request.app[GATEWAY].turn_log, (await _read(request, _KeyName)).name)
    return json_response({"message": "success"})


def error_response(error: ApiError) -> web.Response:
    """The error in AReaL's shapes."""
    if error.status == 401:
        return web.Response(text=str(error), status=401)
    place = ["body", *filter(None, [error.param])]
    problem = {"loc": place, "msg": str(error), "type": "value_error"}
    return json_response({"detail": [problem] if error.status == 422 else str(error)}, error.status)


async def _require_admin(request: web.Request) -> None:
    if await ROUTE.get().verify() is not keys.ADMIN:
        raise ApiError(401, "this needs the admin key")


async def _read(request: web.Request, shape: type[B]) -> B:
    try:
        return shape.model_validate(await json_body(request, 422))
    except ValidationError as error:
        raise invalid_field(error, 422) from None


ROUTES = [
    start_session,
    set_reward,
    end_session,
    next_task,
    transcript,
    runaways,
    create_key,
    revoke_key,
]
