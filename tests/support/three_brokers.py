"""A real cluster of three brokers on loopback, each of them a controller too."""

import asyncio
from contextlib import asynccontextmanager

from rollstream.log.broker import new_cluster_id, prepare_node
from rollstream.log.cluster import Cluster
from rollstream.log.ports import LOOPBACK, free_ports
from rollstream.processes.children import Children

REPLICATED = {
    "offsets.topic.replication.factor": 3,
    "transaction.state.log.replication.factor": 3,
    "transaction.state.log.min.isr": 2,
}


class ThreeBrokers:
    def __init__(self, folder, children):
        ports = [f"{LOOPBACK}:{port}" for port in free_ports(6)]
        nodes = {number: (ports[number - 1], ports[number + 2]) for number in (1, 2, 3)}
        cluster_id = new_cluster_id()
        self.bootstrap = ",".join(ports[:3])
        self._children, self._running, self._launches = children, {}, {}
        for number in nodes:
            (own := folder / str(number)).mkdir(parents=True)
            command = prepare_node(own, print, number, nodes, cluster_id, REPLICATED)
            self._launches[number] = (command, own)

    def start(self, number):
        command, folder = self._launches[number]
        self._running[number] = self._children.start(
            "broker", command, log=folder / "broker.log", cwd=folder
        )

    def kill(self, number):
        self._children.kill([self._running.pop(number)])

    async def leader_when_in_sync(self, topic):
        while True:
            async with Cluster(self.bootstrap, 120).admin() as admin:
                topics = await admin.describe_topics()
            if all(len(p["isr"]) == 3 for each in topics for p in each["partitions"]):
                return next(each for each in topics if each["topic"] == topic)["partitions"][0][
                    "leader"
                ]
            await asyncio.sleep(0.5)


@asynccontextmanager
async def three_brokers(folder):
    async with Children.open(grace=0) as children:
        cluster = ThreeBrokers(folder, children)
        for number in (1, 2, 3):
            cluster.start(number)
        async with Cluster(cluster.bootstrap, 120).admin() as admin:
            while len((await admin.describe_cluster())["brokers"]) < 3:
                await asyncio.sleep(0.2)
        yield cluster
