"""What a written task must pass: its actions work, it is new, and a dialogue solves it."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import xxhash

from rollstream.data.scenarios import facts_to_tell, reference_actions, scenario_text
from rollstream.producers.chat_clients.interface import ChatClient, Unavailable
from rollstream.producers.environments.episode import Environment
from rollstream.producers.environments.instance import EnvironmentInstance, ToolResult
from rollstream.producers.jobs import RolloutFailed
from rollstream.producers.synth.steps import Data, Rejected
from rollstream.producers.synth.writer import REVIEW_DIALOGUE, DialogueReview, TaskWriter, leaves
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import RollstreamError, one_line
from rollstream.schemas.records import Task
from rollstream.text.tool_calls import tool_call

_FREE_TEXT = 40  # characters from which an argument is the agent's own prose
_SHOWN_CHARS = 2000


async def check_task(environment: Environment, row: Data, solved_at: float) -> str:
    """Returns a digest of the state that its actions lead to, or raises Rejected."""
    actions = reference_actions(row) or []
    opening = [{"role": "user", "content": scenario_text(row)}]
    try:
        async with environment.instance(row) as instance:
            results = await instance.replay(actions)
            for action, result in zip(actions, results, strict=True):
                if result.failed:
                    raise Rejected("action_fails", f"{action['name']}: {one_line(result.text)}")
            _require_sources(row, instance, results)
            done = await environment.score(row, instance, opening + _played(row, results))
            change = digest_of(await instance.state())
        async with environment.instance(row) as instance:
            # Where there is something to do, words alone must not pass.
            unchanged = digest_of(await instance.state()) == change
            told = "" if unchanged else " ".join(facts_to_tell(row))
            words = {"role": "assistant", "content": told}
            idle = await environment.score(row, instance, [*opening, words])
    except RolloutFailed as error:
        raise Rejected(error.reason, str(error)) from None
    if done is None or done.total < solved_at:
        raise Rejected("reference_fails", "its own actions do not pass its checker")
    if idle is None or idle.total >= solved_at:
        raise Rejected("idle_passes", "doing nothing passes its checker")
    return change


def digest_of(state: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(state, sort_keys=True).encode())


def _require_sources(row: Data, instance: EnvironmentInstance, results: list[ToolResult]) -> None:
    """Rejects a task that needs a value which neither the user nor a tool gives the agent."""
    known = f"{scenario_text(row)}\n{instance.instructions}"
    known += json.dumps(instance.tools, ensure_ascii=False)
    for action, result in zip(reference_actions(row) or [], results, strict=True):
        for value in leaves(action["arguments"]):
            if not (value is None or isinstance(value, bool) or _occurs(value, known)):
                problem = f"nothing tells the agent the value {value!r} for {action['name']}"
                raise Rejected("unknowable", problem)
        known += f"\n{result.text}"
    found = "\n".join(result.text for result in results)
    for fact in facts_to_tell(row):
        if not _stands_in(fact, found):
            raise Rejected("unknowable", f"no tool's result holds {one_line(repr(fact), 100)}")


def _occurs(value: str | float, text: str) -> bool:
    words = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return (len(words) >= _FREE_TEXT and " " in words) or _stands_in(words, text)


def _stands_in(words: str, text: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text, re.IGNORECASE))


def _played(row: Data, results: list[ToolResult]) -> list[Message]:
    messages: list[Message] = []
    actions = reference_actions(row) or []
    for number, (action, result) in enumerate(zip(actions, results, strict=True)):
        call = tool_call(f"call_{number}", action["name"], action["arguments"])
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result.text})
    return [*messages, {"role": "assistant", "content": " ".join(facts_to_tell(row))}]


@dataclass(frozen=True)
class Dialogues:
    environment: Environment
    agent: ChatClient
    writer: TaskWriter
    solved_at: float

    async def play(self, row: Data) -> Data:
        for _ in range(self.environment.settings.retries + 1):
            try:
                episode = await self.environment.play(Task(row=row, source=row["id"]), self.agent)
                break
            except RolloutFailed as error:
                if isinstance(error.__cause__, Unavailable):
                    raise RollstreamError(str(error)) from None
                failure = Rejected(error.reason, str(error))
        else:
            raise failure
        agent, score = episode.agent, episode.score
        return {
            "messages": agent.messages,
            "solved": score is not None and score.total >= self.solved_at,
            "overflow": episode.overflow,
            "tool_errors": agent.tool_errors,
            "cut_replies": agent.cut_replies,
        }

    async def check(self, row: Data, evaluation: str, dialogue: Data) -> Data:
        """Reviews a dialogue, or raises Rejected. No review saves one that the checker failed."""
        shown = []
        for each in (each for each in dialogue["messages"] if each["role"] != "system"):
            shown.append({"role": each["role"], "content": each["content"][:_SHOWN_CHARS]})
            if calls := each.get("tool_calls"):
                shown[-1]["calls"] = [call["function"] for call in calls]
        material = {"evaluation": evaluation, "task": row, "dialogue": shown}
        material["solved"] = dialogue["solved"]
        review = await self.writer.ask("dialogue_check", REVIEW_DIALOGUE, material, DialogueReview)
        if review.blame != "nobody":
            raise Rejected(f"blame_{review.blame}", review.reason)
        if not dialogue["solved"]:
            raise Rejected("unsolved", "it failed the task's check, and the review blames nobody")
        if flaw := _flaw_in(dialogue):
            raise Rejected("blame_agent", flaw)
        return {"reason": review.reason}


def _flaw_in(dialogue: Data) -> str | None:
    """What a model should not be taught, even if it ends well."""
    replies = [each for each in dialogue["messages"] if each["role"] == "assistant"]
    flaws = {
        f"it reached {dialogue['overflow']}": dialogue["overflow"],
        "a tool call failed": dialogue["tool_errors"],
        "a reply was cut off": dialogue["cut_replies"],
        "a reply is empty": not all(e["content"].strip() or e.get("tool_calls") for e in replies),
    }
    return next((flaw for flaw, found in flaws.items() if found), None)


class DuplicateIndex:
    """Finds duplicate tasks: they share enough pairs of words, or demand the same change."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._holders: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._sizes: dict[str, int] = {}
        self._changes: dict[str, str] = {}

    def add(self, name: str, row: Data, change: str | None = None) -> None:
        """Adds a task. `change` stands for the state in which its reference actions end."""
        pairs = _word_pairs(row)
        self._sizes[name] = len(pairs)
        for pair in pairs:
            self._holders[pair].append(name)
        if change:
            self._changes.setdefault(change, name)

    def duplicate_of(self, row: Data, change: str | None = None) -> str | None:
        if change in self._changes:
            return self._changes[change]
        pairs = _word_pairs(row)
        shared = Counter(name for pair in pairs for name in self._holders.get(pair, ()))
        for name, count in shared.most_common():
            if count / (len(pairs) + self._sizes[name] - count) >= self._threshold:
                return name
        return None


def _word_pairs(row: Data) -> set[tuple[str, str]]:
    text = scenario_text(row) or json.dumps(row.get("prompt", ""), ensure_ascii=False)
    # Chinese and Japanese have no spaces, so there each character is a word.
    words = re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", text.casefold())
    return set(zip(["", *words], [*words, ""], strict=True))
