"""Trainer ranks that serve shares, without a trainer, and servers that receive them."""

import asyncio
import json
import socket
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import torch
from aiohttp import web

from rollstream.engines.servers.collective import Collective
from rollstream.engines.vllm.extension.rollstream_worker import WorkerExtension
from rollstream.model.loading import named_weights
from rollstream.schemas.records import Offer, ShareSource, StoredVersion
from rollstream.store.offers import ShareServer, fetch_shares
from rollstream.store.tensors import checksum
from tests.support.sglang import Stub

KEY = "the-key"


class ServingRanks:
    def __init__(self, servers):
        self.servers = servers

    def keep(self, version, tensors, folder="/no/such/folder"):
        """Returns the fields of the version's event."""
        uri, sources = f"{folder}/v{version}", []
        for rank, server in enumerate(self.servers):
            server.keep(uri, share := dict(list(tensors.items())[rank :: len(self.servers)]))
            host, port = server.server_address
            size = sum(each.nbytes for each in share.values())
            sources.append(ShareSource(host=host, port=port, size=size))
        offer = Offer(key=KEY, ranks=sources)
        return {"version": version, "uri": uri, "checksum": checksum(tensors), "offer": offer}


@contextmanager
def serving_ranks(count=2, most_followers=None):
    servers = [ShareServer("127.0.0.1", KEY, most_followers) for _ in range(count)]
    try:
        yield ServingRanks(servers)
    finally:
        for each in servers:
            stop(each)


def stop(server):
    """At once: `shutdown` alone waits for the server's next look at its socket."""
    with suppress(OSError):
        server.socket.shutdown(socket.SHUT_RDWR)
    server.shutdown()
    server.server_close()


def fetched(fields, follower="a"):
    stored = StoredVersion(type="weights", **{k: v for k, v in fields.items() if k != "offer"})
    return fetch_shares(stored, fields["offer"], follower)


async def send_directly(api, model, label, without=None, extra=None):
    """From two ranks' memory to a real server. The version has no files."""
    tensors = {n: t.detach() for n, t in named_weights(model).items() if n != without}
    with serving_ranks() as ranks:
        tensors = dict(sorted(fetched(ranks.keep(1, tensors | (extra or {}))).items()))
    async with Collective.open(await api.receiving_ranks()) as group:
        return await api.receive(group, tensors, label, 60)


class ReceivingStub(Stub):
    """Takes SGLang's updates by a real broadcast."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.received, self.buckets_until_fault = {}, None
        self._rank = SimpleNamespace(rank=0)

    async def _answer(self, request):
        answer = await super()._answer(request)
        if answer.status != 200 or not request.path.endswith(("_group", "_distributed")):
            return answer
        return await asyncio.to_thread(self._take_part, request.path, await request.json())

    def _take_part(self, path, body):
        if path == "/init_weights_update_group":
            place = body["group_name"], body["master_port"], body["world_size"]
            assert WorkerExtension.rollstream_join(self._rank, *place) == {"fault": None}
        elif path == "/destroy_weights_update_group":
            self._rank.rollstream_group = None
        elif self.buckets_until_fault == 0:
            return web.Response(status=400, text=json.dumps({"message": "out of memory"}))
        else:
            self.buckets_until_fault = self.buckets_until_fault and self.buckets_until_fault - 1
            for name, kind, shape in zip(
                body["names"], body["dtypes"], body["shapes"], strict=True
            ):
                self.received[name] = tensor = torch.empty(shape, dtype=getattr(torch, kind))
                self._rank.rollstream_group.broadcast(tensor, 0).wait()
        return web.json_response({})


def ways_taken(metrics):
    """In order, whether each update of a run's servers came from the trainer's memory."""
    return [bool(each.values["direct"]) for each in metrics if each.name == "update"]
