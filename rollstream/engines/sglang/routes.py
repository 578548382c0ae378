"""The experts that a server routed a reply's tokens to, gathered over the reply's requests."""

import base64

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.sglang.api import Api, Json
from rollstream.engines.sglang.router import Server
from rollstream.schemas.errors import InputError, RunFailed

FLAG = "--enable-return-routed-experts"


def without_routes(api: Api) -> InputError:
    return InputError(f"{api} records no experts: moe.routing_replay needs it started with {FLAG}")


class ReplyRoutes:
    """A row for each token from the prompt's first on: the route at the position before it."""

    def __init__(self) -> None:
        self._rows = np.empty((0, 0, 0), np.int16)

    def covers(self, tokens: int) -> bool:
        return len(self._rows) >= tokens

    def keep(self, tokens: int) -> None:
        self._rows = self._rows[:tokens]

    def request(self, server: Server) -> Json:
        """Known rows are not asked for again: another server or version might choose otherwise."""
        shape = server.abilities.route_layers, server.abilities.route_experts
        if not all(shape):
            raise without_routes(server.api)
        if not len(self._rows):
            self._rows = np.full((1, *shape), -1, np.int16)
        return {"return_routed_experts": True, "routed_experts_start_len": len(self._rows) - 1}

    def take(self, api: Api, encoded: object, tokens: int) -> None:
        """The answer to the last `request`, whose prompt and reply had `tokens` together."""
        if not encoded:
            return
        try:
            ids = np.frombuffer(base64.b64decode(str(encoded), validate=True), "<i4")
            rows = np.sort(ids.reshape(tokens - len(self._rows), *self._rows.shape[1:]))
        except ValueError as error:
            raise RunFailed(f"{api} sent experts that do not fit the model: {error}") from None
        # A dense layer's row is all zeros.
        real = (np.diff(rows) > 0).all(-1) & (rows[..., 0] >= 0) & (rows[..., -1] < 2**15)
        rows[~real] = -1
        self._rows = np.concatenate([self._rows, rows.astype(np.int16)])

    def of(self, start: int, stop: int) -> NDArray[np.int16]:
        """As `Segment.experts`."""
        rows = np.full((stop - start, *self._rows.shape[1:]), -1, np.int16)
        known = self._rows[start:stop]
        rows[: len(known)] = known
        return rows.ravel()
