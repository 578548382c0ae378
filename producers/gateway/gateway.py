"""The gateway as a role: its engine's version, its HTTP server, and the shape of its errors."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import NoReturn

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from rollstream.concurrency import background_tasks
from rollstream.engines.follower import Follower, fetch_promoted
from rollstream.engines.interface import Engine
from rollstream.log.control import ControlState
from rollstream.log.erasure import delete_expired, limit_age
from rollstream.log.image_retention import delete_unused_images
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.chat_clients.endpoint import http_session
from rollstream.producers.gateway import completion_routes, rl_routes
from rollstream.producers.gateway.context import GatewayContext
from rollstream.producers.gateway.dialects import chat_completions, completions, messages, responses
from rollstream.producers.gateway.errors import ApiError, LogDown, as_api_error, cannot_listen
from rollstream.producers.gateway.forwarding import PROVIDER, provider_key
from rollstream.producers.gateway.keys import admin_key, digest_of
from rollstream.producers.gateway.peers import QUESTION_PATH
from rollstream.producers.gateway.routing import ROUTE, Route
from rollstream.producers.gateway.sessions import TaskQueue
from rollstream.producers.gateway.share import SHARE, Share
from rollstream.producers.gateway.shared_routing import SharedRoute, answer_peer
from rollstream.producers.gateway.transport import GATEWAY, json_response
from rollstream.producers.gateway.turn_log import KafkaTurnLog, TurnLog
from rollstream.producers.policy.loading import open_policy
from rollstream.schemas.errors import InputError, StoreUnreachable, WeightsUnreadable, one_line
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.agents import MAX_CALLS
from rollstream.schemas.records import StoredVersion
from rollstream.text.chat import Chat

# SDKs disagree on whether a base URL ends in /v1, and Anthropic's adds one of its own.
_PREFIXES = ("", "/v1", "/v1/v1")
_DRAIN_SECONDS = 3


async def run_gateway(recipe: Recipe, log: RunLog) -> None:
    async with open_policy(recipe, log, "gateway") as policy:
        opening = open_gateway(recipe, log, policy.chat, policy.context_length, policy.engine)
        async with opening as (_, url):
            await log.report("gateway", "ready", url)
            print(f"the gateway is ready at {url}", flush=True)
            await asyncio.Event().wait()


@asynccontextmanager
async def open_gateway(
    recipe: Recipe, log: RunLog, chat: Chat, context_length: int, engine: Engine
) -> AsyncIterator[tuple[GatewayContext, str]]:
    """Listens once it has the open conversations and the right version, and yields its URL."""
    settings = recipe.gateway
    assert settings is not None
    if settings.forward:
        provider_key(settings.forward)
    chat.render([{"role": "user", "content": "Hello"}])  # or every request would be refused
    if recipe.offers_tools:
        chat.require_tools()
    await limit_age(log, settings.max_age)
    divided = log.partitions[Topic.TURNS] > 1
    async with (KafkaTurnLog.open_keys if divided else KafkaTurnLog.open)(
        log, settings
    ) as turn_log:
        digest = digest_of(admin_key(recipe))
        gateway = GatewayContext(recipe, settings, chat, context_length, engine, turn_log, digest)
        task_queue = TaskQueue(gateway) if recipe.agent and recipe.agent.remote else None
        settled = asyncio.Event()
        work: list[Callable[[], Awaitable[object]]] = [
            gateway.finalizer.run,
            gateway.report_unrecorded,
            partial(follow_versions, gateway, log, settled),
        ]
        if task_queue:
            work.append(partial(task_queue.follow, log))
        if recipe.model.images:
            work.append(partial(delete_unused_images, recipe, log, "gateway"))
        if settings.max_age and not log.cluster.security.is_generated:
            work.append(partial(delete_expired, log, settings.max_age))
        sharing = Share.open(gateway, turn_log, log) if divided else nullcontext()
        async with background_tasks(*work), sharing as share:
            await settled.wait()
            async with serve(gateway, task_queue, share) as url:
                yield gateway, url


@asynccontextmanager
async def trial_gateway(
    recipe: Recipe,
    chat: Chat,
    context_length: int,
    engine: Engine,
    admin: str,
    default_max_calls: int = MAX_CALLS,
) -> AsyncIterator[tuple[TurnLog, str]]:
    """Serves on a free port, with its records in memory. Yields those and its URL."""
    assert recipe.gateway is not None
    local = {"host": "127.0.0.1", "port": 0, "url": None, "forward": None}
    settings = recipe.gateway.model_copy(update=local)
    digest = digest_of(admin)
    gateway = GatewayContext(recipe, settings, chat, context_length, engine, TurnLog(), digest)
    gateway.default_max_calls = default_max_calls
    async with serve(gateway) as url:
        yield gateway.turn_log, url


async def follow_versions(gateway: GatewayContext, log: RunLog, settled: asyncio.Event) -> NoReturn:
    """Keeps the engine on the version that it should serve, and sets `settled` once it has that."""
    recipe, reads_files = gateway.recipe, gateway.recipe.rollout.engine_reads_files

    async def load(stored: StoredVersion) -> None:
        await gateway.engine.load(stored)
        gateway.version = stored.version

    try:
        if gateway.settings.serve == "promoted":
            async with ControlState.open(log) as control:
                while True:
                    if (served := control.served) and served.version != gateway.version:
                        await load(await fetch_promoted(recipe, served) if reads_files else served)
                        await log.report("gateway", "notice", f"serving version {served.version}")
                    settled.set()
                    await control.poll(1.0)
        async with Follower.open(log, recipe, files=reads_files) as follower:
            follower.loaded = gateway.version
            while True:
                await follower.load_newest(load)
                settled.set()
                await follower.wait_for_newer()
    except (WeightsUnreadable, StoreUnreachable) as error:
        gateway.announce(f"{error}: it goes on serving version {gateway.version}")
        settled.set()
        raise


@asynccontextmanager
async def serve(
    gateway: GatewayContext, task_queue: TaskQueue | None = None, share: Share | None = None
) -> AsyncIterator[str]:
    """Serves the gateway's routes, and yields its URL."""
    settings = gateway.settings
    app = web.Application(middlewares=[_guard], client_max_size=int(settings.max_body_mb * 1e6))
    app[GATEWAY] = gateway
    if task_queue:
        app[rl_routes.TASK_QUEUE] = task_queue
    if share:
        app[SHARE] = share
        app.router.add_post(QUESTION_PATH, answer_peer)
    for prefix in _PREFIXES:
        _add_routes(app.router, prefix)
    # No access log: some clients put their key in the query.
    for name in ("aiohttp.server", "aiohttp.web"):
        logging.getLogger(name).addFilter(_quotes_no_request)
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, shutdown_timeout=_DRAIN_SECONDS
    )
    async with AsyncExitStack() as stack:
        app[PROVIDER] = await stack.enter_async_context(http_session(trust_env=True))
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, settings.host, settings.port, backlog=2048).start()
        except OSError as error:
            raise cannot_listen(settings.host, settings.port, error) from None
        port = runner.addresses[0][1]
        if share:
            await stack.enter_async_context(share.peers.announced(port))
        yield settings.model_copy(update={"port": port}).address


def _quotes_no_request(record: logging.LogRecord) -> bool:
    """Filters aiohttp's log, which quotes a malformed header as it came, with the key in it."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def _add_routes(router: web.UrlDispatcher, prefix: str) -> None:
    for dialect in (api.DIALECT for api in (chat_completions, responses, messages, completions)):
        router.add_post(prefix + dialect.path, partial(completion_routes.complete, dialect))
    router.add_post(f"{prefix}/messages/count_tokens", completion_routes.count_tokens)
    router.add_get(f"{prefix}/models", completion_routes.list_models)
    router.add_get(prefix + "/models/{name:.+}", completion_routes.list_models)
    router.add_get(f"{prefix}/health", _health)
    for route in rl_routes.ROUTES:
        router.add_post(f"{prefix}/rl/{route.__name__}", route)


async def _health(request: web.Request) -> web.Response:
    """Reports the gateway's state. Without a key, it tells a load balancer nothing of the run."""
    gateway = request.app[GATEWAY]
    state: dict[str, object] = {"gateway": gateway.turn_log.writer}
    if key := request.headers.get("authorization", "").partition(" ")[2].strip():
        with suppress(LogDown):
            if not gateway.turn_log.down:  # the key may be new
                await ROUTE.get().sync()
        with suppress(ApiError):
            await ROUTE.get().holder_of(key)
            state |= {"version": gateway.version, "unrecorded": gateway.unrecorded}
            if share := request.app.get(SHARE):
                state |= {
                    "partitions": sorted(share.turn_log.positions),
                    "turn_bytes": share.turn_log.bytes_read,
                }
    refusing = gateway.turn_log.down and gateway.settings.when_broker_down == "refuse"
    status = "log_unavailable" if gateway.turn_log.down else "ok"
    return json_response({"status": status, "workers": 1} | state, 503 if refusing else 200)


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Limits how many requests run at once, and gives each error its API's shape."""
    gateway = request.app[GATEWAY]
    gateway.running += 1
    try:
        limit = gateway.settings.max_concurrent
        if gateway.running > limit and handler not in (_health, answer_peer):
            problem = f"over gateway.max_concurrent ({limit}) requests are running"
            raise ApiError(429, problem, code="rate_limit_exceeded")
        ROUTE.set(route := (SharedRoute if SHARE in request.app else Route)(request))
        return await route.serve(handler)
    except InputError as error:
        return _refusal(request, as_api_error(error))
    except web.HTTPException as error:
        problem = f"{error.reason}: {request.method} {one_line(request.path, 200)}"
        return _refusal(request, ApiError(error.status, problem))
    except Exception:
        logging.getLogger("gateway").exception("a request failed")
        return _refusal(request, ApiError(500, "the gateway has a fault: its log has the cause"))
    finally:
        gateway.running -= 1


def _refusal(request: web.Request, error: ApiError) -> web.Response:
    if "/rl/" in request.path:
        response = rl_routes.error_response(error)
    else:
        is_anthropic = "/messages" in request.path or "anthropic-version" in request.headers
        dialect = messages.DIALECT if is_anthropic else chat_completions.DIALECT
        response = json_response(dialect.error(error), error.status)
    if error.status in (429, 503):
        response.headers["retry-after"] = "1"
    return response
