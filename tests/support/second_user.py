"""Reads what it can of one run: as its owner, as `nobody`, and as `nobody` with the owner's keys.

It takes the run's places as JSON on its input. The owner goes first, which also imports all that
is needed, since `nobody` may be unable to read this Python's own files.
"""

import asyncio
import json
import os
import pwd
import re
import sys
from pathlib import Path

import aiohttp
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError


def text_of(path):
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def keys_in(top):
    login = dict(re.findall(r"^([\w.]+)=(.*)$", text_of(top / "run/client.properties"), re.M))
    tokens = re.findall(r"token=(\w+)", text_of(top / "dashboard.out") or text_of(top / "up.out"))
    return {
        "login": login,
        "page": "".join(tokens),
        "gateway": text_of(top / "run/admin.key").strip(),
        "engine": text_of(top / "run/sglang.key").strip(),
        "prometheus": text_of(top / "run/sinks/prometheus.key").strip(),
    }


async def lists_topics(bootstrap, login):
    options = login and {
        "security_protocol": login["security.protocol"].upper(),
        "sasl_mechanism": login.get("sasl.mechanism") or login["sasl.mechanisms"],
        "sasl_plain_username": login["sasl.username"],
        "sasl_plain_password": login["sasl.password"],
    }
    admin = AIOKafkaAdminClient(bootstrap_servers=bootstrap, request_timeout_ms=10_000, **options)
    try:
        await admin.start()
        return any(name.endswith(".turns") for name in await admin.list_topics())
    except KafkaError:
        return False
    finally:
        await admin.close()


async def read(places, keys):
    files = (Path(top, name) for top, _, names in os.walk(places["top"]) for name in names)
    found = {
        "files": [str(f.relative_to(places["top"])) for f in files if os.access(f, os.R_OK)],
        "arguments": "".join(text_of(f"/proc/{pid}/cmdline") for pid in places["pids"]),
        "variables": any(text_of(f"/proc/{pid}/environ") for pid in places["pids"]),
        "broker": await lists_topics(places["bootstrap"], keys["login"]),
        "answers": {},
    }
    async with aiohttp.ClientSession() as http:
        for name, (kind, url, body) in places["requests"].items():
            key = {"headers": {"Authorization": f"Bearer {keys[kind]}"}}
            key = {"params": {"token": keys[kind]}} if kind == "page" else key
            async with http.request("POST" if body else "GET", url, json=body, **key) as answer:
                found["answers"][name] = [answer.status, await answer.text()]
    return found


async def main(places):
    top = Path(places["top"])
    found = {"keys": (keys := keys_in(top)), "owner": await read(places, keys)}
    await lists_topics(places["bootstrap"], {})
    nobody = pwd.getpwnam("nobody")
    os.setgroups([])
    os.setgid(nobody.pw_gid)
    os.setuid(nobody.pw_uid)
    found |= {"nobody": await read(places, keys_in(top)), "trusted": await read(places, keys)}
    print(json.dumps(found))


if __name__ == "__main__":
    asyncio.run(main(json.load(sys.stdin)))
