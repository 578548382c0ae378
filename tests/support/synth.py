"""A writer and an agent for the shop, as scripts. They plant one bad item of each kind."""

import json
import os
import time
from pathlib import Path

PLANTED = {
    # The task's place in its plan: what is wrong with it, and what must be said of it.
    "good": None,
    "prose": "unreadable",
    "crash": "writer_error",
    "no such tool": "action_fails",
    "no such order": "action_fails",
    "changes nothing": "idle_passes",
    "secret city": "unknowable",
    "twin": "duplicate",
    "held-out words": "in_eval",
    "held-out change": "in_eval",
    "nonsense": "unsound",
    "wrong actions": "blame_task",
    "agent errs": "never_solved",
    "review is prose": None,
    "agent fumbles": None,
    "agent is rude": None,
    "user strays": None,
}
PLANTED_CHECKERS = {
    "good": None,
    "always true": "idle_passes",
    "always false": "reference_fails",
    "loops": "checker_error",
    "not python": "checker_error",
}
HELD_OUT = {
    "id": "held",
    "user_scenario": {
        "instructions": "Cancel Z1 for me, since I no longer have room for it at all."
    },
    "evaluation_criteria": {"actions": [{"name": "cancel", "arguments": {"order": "Z1"}}]},
}
ORDERS = {f"{a}{n}": {"status": "pending"} for a in "ABZ" for n in range(40)}
SHOP = ["environment.function=cast.py:Shop", "user.script=cast.py:user"]
CAST = [*SHOP, "data.eval=tasks.jsonl", "synth.writer.script=cast.py:writer"]
# One at a time, so that the writer's nth task is the plan's nth.
CAST += ["synth.agent.script=cast.py:agent", "synth.plans=1", "synth.concurrency=1"]


def cancel(order: str, city: str = "") -> str:
    ORDERS[order]["status"] = "cancelled"
    return "done"


def look(order: str) -> dict:
    return ORDERS[order]


class Shop:
    def __init__(self, task):
        self.tools, self.state = [cancel, look], ORDERS


def user(task, messages):
    return "###STOP###" if messages else task["user_scenario"]["instructions"]["reason_for_call"]


def agent(task, messages):
    wish = next(each["content"] for each in messages if each["role"] == "user")
    made = sum(each["role"] == "tool" for each in messages)
    calls = [("cancel", wish.split()[1])]
    if "agent errs" in wish or "wrong actions" in wish:
        calls = [("cancel", "Z9")]
    if "agent fumbles" in wish:
        calls.insert(0, ("cancel", "nothing"))
    if made == len(calls):
        return "Done."
    return {"tool_calls": [{"name": calls[made][0], "arguments": {"order": calls[made][1]}}]}


def writer(about, messages):
    with open("asked.jsonl", "a") as asked:
        asked.write(json.dumps(about) + "\n")
    while about["stage"] == "reflection" and Path("hold").exists():
        time.sleep(0.05)
    answer = globals()[f"_{about['stage']}"](about, "checker" in messages[-1]["content"])
    return answer if isinstance(answer, str) else f"Here it is:\n```json\n{json.dumps(answer)}\n```"


def _plan(about, _):
    return {"synthesis": "A: people who cancel", "evaluation": "Nothing else may change."}


def _reflection(about, _):
    return {"synthesis": "B: people who cancel", "evaluation": "Nothing else may change."}


def _task(about, with_checker):
    letter, number = about["plan"][0], 0
    while True:  # the next number that no other fork has taken
        try:
            os.mkdir(f"taken-{letter}{number}")
            break
        except FileExistsError:
            number += 1
    kinds = list(PLANTED_CHECKERS if with_checker else PLANTED)
    kind, order = kinds[number % len(kinds)] if letter == "A" else "good", f"{letter}{number}"
    action = {"name": "cancel", "arguments": {"order": order}}
    words = f"Cancel {order} {kind}"
    match kind:
        case "prose":
            return "I am sorry, {but I cannot."
        case "crash":
            raise RuntimeError("no luck")
        case "no such tool":
            action["name"] = "destroy"
        case "no such order":
            action["arguments"]["order"] = "Q1"
        case "changes nothing":
            action["name"] = "look"
        case "secret city":
            action["arguments"]["city"] = "Oslo"
        case "twin":
            words, action["arguments"]["order"] = "cancel a0, GOOD!", "A0"
        case "held-out words":
            words = HELD_OUT["user_scenario"]["instructions"] + f" {order}"
        case "held-out change":
            words, action["arguments"]["order"] = "Cancel Z1 please", "Z1"
    checker = {
        "always true": "check = lambda *_: True",
        "always false": "check = lambda *_: False",
        "loops": "while True: pass",
        "not python": "Sure! Here is a checker.",
    }.get(kind, f"check = lambda state, _: state['{order}']['status'] == 'cancelled'")
    told = ["done"] if kind == "always true" else []  # which alone would fail a silent agent
    told += [" "] if kind == "good" else []  # which asks for nothing, and is no fault
    return {
        "actions": [action],
        "reason_for_call": words,
        "checker": checker,
        "communicate_info": told,
    }


def _task_review(about, _):
    return {"sound": "nonsense" not in str(about["task"])}


def _dialogue_check(about, _):
    wish = about["dialogue"][0]["content"]
    if "review is prose" in wish:
        return "Looks fine to me!"
    # It approves of an agent that errs or fumbles, which must not get those dialogues through.
    blames = {"wrong actions": "task", "agent is rude": "agent", "user strays": "user"}
    return {"blame": next((who for sign, who in blames.items() if sign in wish), "nobody")}


def babbler(about, messages):
    return '{"actions": 3, "synthesis": "words and words", "evaluation": "words and words"}'
