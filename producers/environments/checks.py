"""Whether an episode ended well: by the task's own checker, or by its reference actions."""

import json
import secrets
from typing import Any

from rollstream.producers.environments.world import NotThePolicy, Result, World
from rollstream.producers.sandbox.sandbox import Sandbox
from rollstream.schemas.conversations import Message
from rollstream.schemas.user_input import one_line

# The mark tells the verdict from whatever the checker prints.
_HARNESS = """
import json, os, sys
job = json.load(sys.stdin)
out, sys.stdout = sys.stdout, sys.stderr
names = {"__name__": "checker"}
exec(compile(job["code"], "checker", "exec"), names)
verdict = names["check"](job["state"], job["transcript"])
if verdict not in (True, False):
    sys.exit(f"check() returned {verdict!r:.60}, not True or False")
print(job["mark"], int(verdict), file=out)
"""


async def run_checker(sandbox: Sandbox, code: str, state: Any, transcript: list[Message]) -> bool:
    mark = secrets.token_hex(8)
    job = {"code": code, "state": state, "transcript": transcript, "mark": mark}
    ran = await sandbox.python(_HARNESS, stdin=json.dumps(job))
    verdict = ran.output.partition(f"{mark} ")[2][:1]
    if ran.ok and verdict:
        return verdict == "1"
    cause = ran.stopped or ran.output.strip().rpartition("\n")[2] or "it gave no verdict"
    raise NotThePolicy("checker_error", f"the task's checker failed: {one_line(cause)}")


async def replay(world: World, actions: list[dict[str, Any]]) -> list[Result]:
    return [await world.call(each["name"], each.get("arguments") or {}) for each in actions]


def was_told(facts: list[str], transcript: list[Message]) -> bool:
    """Whatever the letter case, and with or without commas in numbers."""

    def plain(text: str) -> str:
        return text.casefold().replace(",", "")

    said = [plain(each["content"]) for each in transcript if each["role"] == "assistant"]
    return all(any(plain(fact) in text for text in said) for fact in facts)
