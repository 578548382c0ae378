"""Versions in the trainer's memory: each rank serves its share, and a follower fetches them all.

`GET /FORMAT/NAME` answers with a line of JSON that lists the share's tensors, and then their bytes.
NAME is that of the version's folder.
"""

import json
import math
import secrets
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from http.server import BaseHTTPRequestHandler
from pathlib import PurePath
from socketserver import ThreadingTCPServer

import torch
from pydantic import TypeAdapter

from rollstream.schemas.base import Count
from rollstream.schemas.errors import RollstreamError, one_line
from rollstream.schemas.records import Offer, ShareSource, StoredVersion
from rollstream.store.checksums import Digests, combined
from rollstream.store.layout import TORCH_NAMES
from rollstream.store.tensors import bytes_of, digests
from rollstream.store.threads import in_parallel

_FORMAT = 1
_CONNECT_SECONDS, _SILENT_SECONDS = 5, 30
_MAX_INDEX_BYTES = 2**26
_SENT_BYTES = 2**23
"""At a time, since the time limit is for a whole write."""
_FOLLOWER = "Rollstream-Follower"
_DTYPES = {name: getattr(torch, name) for name in TORCH_NAMES.values()}
_INDEX = TypeAdapter(dict[str, tuple[str, list[Count]]])

Tensors = dict[str, torch.Tensor]


class NotOffered(RollstreamError):
    """The ranks do not give this version, or not to this follower."""


class ShareServer(ThreadingTCPServer):
    """Serves a rank's share of the committed version, and of the one that is on its way."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, host: str, key: str, most_followers: int | None = None) -> None:
        super().__init__((host, 0), _ShareRequest)
        self.key, self._most_followers = key, most_followers or math.inf
        self._shares: deque[tuple[str, Tensors]] = deque(maxlen=2)
        self._count = 0
        self._followers: dict[str, int] = {}
        """By those that are admitted, how many shares had been kept when they last asked."""
        self._admitting = threading.Lock()
        threading.Thread(target=self.serve_forever, name="shares", daemon=True).start()

    def keep(self, uri: str, tensors: Mapping[str, torch.Tensor]) -> None:
        """Keeps a copy: on a CPU the tensors are the parameters, which the next step changes."""
        if len(self._shares) == self._shares.maxlen:
            self._shares.popleft()  # before the copy is made
        self._shares.append((_path_of(uri), {name: each.clone() for name, each in tensors.items()}))
        self._count += 1

    def share_at(self, path: str) -> Tensors | None:
        return dict(self._shares.copy()).get(path)

    def admits(self, follower: str) -> bool:
        """The same ones each time, so that the others keep the copy that their deltas build on."""
        with self._admitting:
            self._followers = {f: at for f, at in self._followers.items() if at >= self._count - 3}
            if follower in self._followers or len(self._followers) < self._most_followers:
                self._followers[follower] = self._count
            return follower in self._followers


class _ShareRequest(BaseHTTPRequestHandler):
    server: ShareServer
    timeout = _SILENT_SECONDS

    def handle(self) -> None:
        with suppress(OSError):  # the follower has gone
            super().handle()

    def do_HEAD(self) -> None:
        self._begin_answer()

    def do_GET(self) -> None:
        if (share := self._begin_answer()) is None:
            return
        self.wfile.write(json.dumps(index_of(share)).encode() + b"\n")
        for data in map(bytes_of, share.values()):
            for start in range(0, len(data), _SENT_BYTES):
                self.wfile.write(data[start : start + _SENT_BYTES])

    def _begin_answer(self) -> Tensors | None:
        given, status = self.headers.get("Authorization", ""), HTTPStatus.OK
        share = self.server.share_at(self.path)
        if not secrets.compare_digest(given.encode(), f"Bearer {self.server.key}".encode()):
            status = HTTPStatus.UNAUTHORIZED
        elif share is None:
            status = HTTPStatus.GONE
        elif not self.server.admits(self.headers.get(_FOLLOWER, "")):
            status = HTTPStatus.TOO_MANY_REQUESTS
        self.send_response_only(status)
        self.end_headers()
        return share if status == HTTPStatus.OK else None

    def log_message(self, format: str, *args: object) -> None:
        pass


def index_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[str, list[int]]]:
    """By name, each tensor's type and shape."""
    return {n: (str(t.dtype).removeprefix("torch."), list(t.shape)) for n, t in tensors.items()}


def fetch_shares(stored: StoredVersion, offer: Offer, follower: str) -> Tensors:
    """The whole version, verified, in at most the bytes that the offer names."""

    @contextmanager
    def asking(method: str, rank: ShareSource) -> Iterator[HTTPResponse]:
        who = f"the trainer's rank at {rank.host}:{rank.port}"
        headers = {"Authorization": f"Bearer {offer.key}", _FOLLOWER: follower}
        try:
            with closing(HTTPConnection(rank.host, rank.port, _CONNECT_SECONDS)) as connection:
                connection.request(method, _path_of(stored.uri), headers=headers)
                connection.sock.settimeout(_SILENT_SECONDS)
                with connection.getresponse() as answer:
                    if answer.status != HTTPStatus.OK:
                        raise NotOffered(f"{who} answers: {one_line(answer.reason, 80)}")
                    yield answer
        except (OSError, HTTPException, ValueError, OverflowError) as error:
            raise NotOffered(f"{who} gives no share: {one_line(str(error), 200)}") from error

    def fetch(rank: ShareSource) -> tuple[Tensors, Digests]:
        with asking("GET", rank) as answer:
            share = _read_share(answer, rank.size)
        return share, digests(share)

    for first in offer.ranks[:1]:
        with asking("HEAD", first):  # it admits followers for all
            pass
    shares = in_parallel(fetch, offer.ranks)
    if combined(*(own for _, own in shares)) != stored.checksum:
        raise NotOffered("the ranks' shares do not match their published checksum")
    return {name: tensor for share, _ in shares for name, tensor in share.items()}


def _read_share(answer: HTTPResponse, size: int) -> Tensors:
    share = {}
    for name, (dtype, shape) in _INDEX.validate_json(answer.readline(_MAX_INDEX_BYTES)).items():
        if dtype not in _DTYPES or (size := size - math.prod(shape) * _DTYPES[dtype].itemsize) < 0:
            raise ValueError(f"{name} is not as offered")
        share[name] = tensor = torch.empty(shape, dtype=_DTYPES[dtype])
        if answer.readinto(bytes_of(tensor)) != tensor.nbytes:
            raise ValueError(f"it broke off in {name}")
    return share


def _path_of(uri: str) -> str:
    return f"/{_FORMAT}/{PurePath(uri).name}"
