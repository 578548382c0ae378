from contextlib import AsyncExitStack

import pytest

from tests.support.gateway import ADMIN, gateway_on
from tests.support.kafka import open_log


@pytest.fixture
def partitions():
    return 1


@pytest.fixture
async def log(gateway_recipe):
    async with open_log(gateway_recipe()) as opened:
        yield opened


@pytest.fixture
def gateway_recipe(make_recipe, chat_model, partitions):
    def make(sections=None, **settings):
        gateway = {"port": 0, "admin_key": ADMIN, "settle": 0, "partitions": partitions} | settings
        return make_recipe(model={"path": str(chat_model)}, gateway=gateway, **sections or {})

    return make


@pytest.fixture
async def start(gateway_recipe, log):
    """Starts gateways on one run. They share an agent's key."""
    keys = []
    async with AsyncExitStack() as stack:

        async def start(template="keeping", engine=None, context=4096, sections=None, **settings):
            opening = gateway_on(
                gateway_recipe(sections, **settings), log, template, engine, context
            )
            gateway = await stack.enter_async_context(opening)
            if not keys:
                keys.append(await gateway.new_key("agent"))
            gateway.key = keys[0]
            return gateway

        yield start


@pytest.fixture
async def gateway(start):
    return await start()
