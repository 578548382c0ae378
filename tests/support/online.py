"""A whole online run under `up`, and what its user does with it."""

import asyncio
import json
from contextlib import contextmanager

import openai

from rollstream.log.cluster import Cluster
from rollstream.log.run_log import RunLog
from rollstream.schemas.recipe.services import KafkaSettings
from tests.support.cli import in_background, rollstream, wait_until
from tests.support.kafka import records

ONLINE = ["data=null", "reward=null", "gateway.port=0", "gateway.settle=0", "masker.score=false"]


class OnlineRun:
    def __init__(self, folder, process):
        self.folder, self.process = folder, process
        self.url = wait_until(lambda: self.status().get("gateway_url"))
        self.key = self.cli("key", "agent").strip()
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)

    def status(self):
        assert self.process.poll() is None, self.output()
        path = self.folder / "run/run.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def output(self):
        return (self.folder / "up.out").read_text()

    def cli(self, command, *arguments, code=0):
        result = rollstream(command, "run", *arguments, cwd=self.folder, code=code)
        return result.stderr if code else result.stdout

    def say(self, *messages, **fields):
        return self.client.chat.completions.create(model="any", messages=messages, **fields)

    def rate(self, reply, reward):
        body = {"reward": reward, "interaction_id": reply.id}
        return self.client.post("/rl/set_reward", body=body, cast_to=object)["conversation_id"]

    def served_version(self):
        """None while no gateway answers."""
        try:
            return self.client.get("/health", cast_to=object)["version"]
        except openai.APIConnectionError:
            return None

    def on_log(self, read):
        async def opened():
            status = self.status()
            cluster = Cluster.of(KafkaSettings(), status["bootstrap"])
            async with RunLog.open(status["name"], cluster) as log:
                return await read(log)

        return asyncio.run(opened())

    def records(self, topic):
        return self.on_log(lambda log: records(log, topic))


@contextmanager
def online_run(folder, *overrides, env=None):
    with in_background(
        "up", "tiny.yaml", "run.dir=run", *ONLINE, *overrides, cwd=folder, env=env
    ) as up:
        yield OnlineRun(folder, up)
