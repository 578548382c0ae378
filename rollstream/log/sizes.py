"""How much disk topics take, through Kafka's DescribeLogDirs request, which aiokafka lacks."""

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Array, Boolean, Int16, Int32, Int64, Schema, String

from rollstream.schemas.errors import RollstreamError

_TEXT = String("utf-8")
_REPLICAS = Array(("partition", Int32), ("size", Int64), ("lag", Int64), ("future", Boolean))
_TOPICS = Array(("name", _TEXT), ("replicas", _REPLICAS))


class _LogDirsResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 35, 1
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("folders", Array(("error_code", Int16), ("path", _TEXT), ("topics", _TOPICS))),
    )


class _LogDirsRequest(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION = 35, 1
    RESPONSE_TYPE = _LogDirsResponse
    SCHEMA = Schema(("topics", Array(("name", _TEXT), ("partitions", Array(Int32)))))


class _DescribeLogDirs(Request[_LogDirsRequest]):  # type: ignore[misc]
    API_KEY = 35

    def __init__(self, partitions: dict[str, int]) -> None:
        self._topics = [(name, list(range(count))) for name, count in partitions.items()]

    def build(self, kind: type[_LogDirsRequest]) -> _LogDirsRequest:
        return kind(self._topics)


async def bytes_on_disk(admin: AIOKafkaAdminClient, partitions: dict[str, int]) -> int:
    """Of one replica of each partition. `partitions` gives their number for each topic."""
    sizes: dict[tuple[str, int], int] = {}
    for broker in (await admin.describe_cluster())["brokers"]:
        answer = await admin._send_request(_DescribeLogDirs(partitions), broker["node_id"])
        if not answer.folders:  # how this version of the request is denied
            raise RollstreamError("measuring the topics needs the right Describe on the cluster")
        for _, _, topics in answer.folders:
            for name, replicas in topics:
                for partition, size, *_ in replicas:
                    sizes[name, partition] = max(size, sizes.get((name, partition), 0))
    return sum(sizes.values())
