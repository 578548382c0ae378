"""Writing rollouts straight to a run's Kafka topics. It imports no torch.

async with connect("runs/my-run") as run:
    segments = [{"tokens": prompt}, {"tokens": reply, "logprobs": logprobs, "version": 0}]
    await run.send_trajectory("q7", "q7-a", segments, group_size=4, reward=1.0)
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rollstream.log.cluster import Cluster
from rollstream.log.control import logged_recipe, read_control
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas import wire
from rollstream.schemas.base import FORMAT
from rollstream.schemas.errors import BadRecord, InputError, WeightsGone
from rollstream.schemas.recipe.services import KafkaSettings
from rollstream.schemas.records import Weights
from rollstream.store.cache import VersionCache
from rollstream.store.client import StoreClient

__all__ = ["Connection", "connect"]


class Connection:
    """Sends records to a run. A call returns once the broker has one; a bad one is a ValueError."""

    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._cache: VersionCache | None = None
        self._copies = ExitStack()

    async def send_trajectory(
        self,
        group: str,
        rollout: str,
        segments: Sequence[Mapping[str, Any]],
        *,
        group_size: int,
        reward: float | None = None,
    ) -> None:
        fields = {"segments": segments, "group_size": group_size, "reward": reward}
        await self._send("trajectory", group, rollout, fields)

    async def send_reward(self, group: str, rollout: str, reward: float) -> None:
        await self._send("reward", group, rollout, {"reward": reward})

    async def send_failure(self, group: str, rollout: str, reason: str, *, group_size: int) -> None:
        """Lets the group go on without this rollout."""
        await self._send("failure", group, rollout, {"reason": reason, "group_size": group_size})

    async def newest_version(self) -> tuple[int, str | None]:
        """The newest version's number and its folder of safetensors. Version 0 is `model.path`.

        With `store.uri` the folder is a copy on this host, which lasts until the next call.
        """
        event = await self._log.newest(Topic.WEIGHTS, Weights)
        while event and (cache := await self._store_cache()):
            try:
                folder = await asyncio.to_thread(cache.fetch, event)
            except WeightsGone:
                tried, event = event, await self._log.newest(Topic.WEIGHTS, Weights)
                if event and event.version == tried.version:
                    raise
            else:
                await asyncio.to_thread(cache.keep_only, folder)
                return event.version, str(folder)
        return (event.version, event.uri) if event else (0, None)

    async def _store_cache(self) -> VersionCache | None:
        start = None if self._cache else (await read_control(self._log))[0]
        if start and (store := logged_recipe(start).store).uri:
            folder = self._copies.enter_context(TemporaryDirectory(prefix="rollstream-"))
            self._cache = VersionCache(StoreClient(store), Path(folder))
        return self._cache

    async def _send(self, kind: str, group: str, rollout: str, fields: dict[str, Any]) -> None:
        head = {"type": kind, "format": FORMAT, "group": group, "rollout": rollout}
        try:
            # Through JSON, so that arrays, tensors and their numbers are all taken.
            text = json.dumps(head | fields, default=lambda array: array.tolist())
            record = wire.decode(text.encode(), time=time.time())
        except (BadRecord, AttributeError) as error:
            raise ValueError(str(error)) from None
        await self._log.write(Topic.TRAJECTORIES, record)


@asynccontextmanager
async def connect(
    run: str | PathLike[str], bootstrap: str | None = None, **connection: str | PathLike[str] | bool
) -> AsyncIterator[Connection]:
    """Connects to a run: by the folder of one that is up, or with `bootstrap` by its name.

    The password of a run's own broker is found in its `client.properties`. For another cluster,
    `connection` takes the recipe's keys for TLS and SASL, such as `ca_file` and `sasl`. The
    variables `ROLLSTREAM_KAFKA_*` give the others, and the secrets.
    """
    name, folder = fspath(run), Path("runs", run)
    if bootstrap is None:
        folder = folder if folder.is_dir() and not Path(run, "run.json").exists() else Path(run)
        name, bootstrap = _name_and_address(folder)
    given = {key: fspath(v) if isinstance(v, PathLike) else v for key, v in connection.items()}
    settings = KafkaSettings.model_validate(given).model_copy(update={"bootstrap": bootstrap})
    async with RunLog.open(name, Cluster.of(settings, bootstrap, folder)) as log:
        joined = Connection(log)
        with joined._copies:
            yield joined


def _name_and_address(folder: Path) -> tuple[str, str]:
    path = folder / "run.json"
    try:
        status = json.loads(path.read_bytes())
        return status["name"], status["bootstrap"]
    except FileNotFoundError:
        raise InputError(
            f"no run is up in {folder}: start it, or give a run's name and its cluster's address"
        ) from None
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged") from None
