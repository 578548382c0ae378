"""What people do to a run while it is hurt: talk to it, rate it, roll it back, and be forgotten.

Each acknowledgement goes into the journal. Without one they try again, as the manual tells them to.
"""

import asyncio
import itertools
import re
from contextlib import suppress

import aiohttp

from tests.support.faults.hooks import journal

ONLINE = ["gateway.port=0", "gateway.settle=0.2", "train.keep_versions=20"]
_PAUSE = 0.3


async def converse(rig):
    """Conversations of two turns, each with a user and a reward of its own."""
    key = re.search(r"rs-\S+", await rig.command("key", "run", "agent"))[0]
    timeout = aiohttp.ClientTimeout(total=60)
    async with aiohttp.ClientSession(timeout=timeout) as session:

        async def post(path, **body):
            """None if it is refused, as a repeated rating is once the first has counted."""
            while True:
                with suppress(aiohttp.ClientError, TimeoutError):
                    if url := rig.status().get("gateway_url"):
                        headers = {"Authorization": f"Bearer {key}"}
                        async with session.post(url + path, json=body, headers=headers) as answer:
                            assert answer.status != 401, "lost: the agent's key"
                            if answer.status < 500:
                                return await answer.json() if answer.ok else None
                await asyncio.sleep(_PAUSE)

        for number in itertools.count():
            user, history = f"user-{number}", []
            for turn in range(2):
                history.append({"role": "user", "content": f"say {number} {turn}"})
                reply = await post("/v1/chat/completions", model="m", messages=history, user=user)
                assert reply, "the gateway refused a turn"
                journal(rig.folder, "turn", id=reply["id"], user=user)
                text = reply["choices"][0]["message"]["content"] or ""
                history.append({"role": "assistant", "content": text})
                await asyncio.sleep(_PAUSE * (rig.pace - 1))
            reward = number % 17 / 16
            if rated := await post("/rl/set_reward", interaction_id=reply["id"], reward=reward):
                fields = {"turn": reply["id"], "group": rated["conversation_id"], "user": user}
                journal(rig.folder, "rating", **fields, reward=reward)
            await asyncio.sleep(_PAUSE)


async def forget(rig):
    """The user who rated last, whose conversation may still be on its way to the trainer."""

    def candidates():
        asked = {line["user"] for line in rig.journal("forgetting")}
        return [line for line in rig.journal("rating") if line["user"] not in asked]

    rating = (await rig.until(candidates, "a rating"))[-1]
    fields = {"user": rating["user"], "group": rating["group"]}
    journal(rig.folder, "forgetting", **fields)
    # A try that was killed may have finished the work.
    await rig.command("forget", "run", "--user", rating["user"], also_done="has no conversation")
    journal(rig.folder, "forgotten", **fields)


async def rollback(rig):
    said = await rig.command("rollback", "run")
    version = int(re.search(r"version (\d+) is where", said)[1])
    journal(rig.folder, "rollback", version=version)


COMMANDS = {"forget": forget, "rollback": rollback}
