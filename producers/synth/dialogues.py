"""Plays a task through, and decides whom a dialogue that went wrong is due to."""

from dataclasses import dataclass

from rollstream.producers.chat_clients.interface import ChatClient, Unavailable
from rollstream.producers.environments.episode import Environment
from rollstream.producers.environments.world import NotThePolicy
from rollstream.producers.synth.prompts import REVIEW_DIALOGUE, DialogueReview
from rollstream.producers.synth.steps import Data, Rejected
from rollstream.producers.synth.writer import TaskWriter
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.records import Task

_SHOWN_CHARS = 2000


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
            except NotThePolicy as error:
                if isinstance(error.__cause__, Unavailable):
                    raise RollstreamError(str(error)) from None
                failure = Rejected(error.reason, str(error))
        else:
            raise failure
        talk, score = episode.talk, episode.score
        return {
            "messages": talk.messages,
            "solved": score is not None and score.total >= self.solved_at,
            "overflow": episode.overflow,
            "tool_errors": talk.tool_errors,
            "cut_replies": talk.cut_replies,
        }

    async def check(self, row: Data, evaluation: str, dialogue: Data) -> Data:
        """No review makes a dialogue good that the checker failed. Raises Rejected."""
        shown = [
            {"role": each["role"], "content": each["content"][:_SHOWN_CHARS]}
            | (
                {"calls": [c["function"] for c in calls]}
                if (calls := each.get("tool_calls"))
                else {}
            )
            for each in dialogue["messages"]
            if each["role"] != "system"
        ]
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
