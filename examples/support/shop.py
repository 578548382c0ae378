"""A small shop's customer service: its rules, its orders, its tools, and a scripted customer."""

import json
from pathlib import Path

ORDERS = json.loads(Path(__file__).with_name("orders.json").read_text())


class Shop:
    """Each rollout has a process of its own, so it may change ORDERS as it likes.

    The tools do not enforce the rules. Keeping to them is what the agent has to learn.
    """

    instructions = (
        "You serve the customers of a shop. Look an order up before you change it. Only a pending "
        "order can be cancelled or sent to another city, and only a delivered one can be refunded. "
        "Escalate any request that these rules forbid."
    )

    def __init__(self, task: dict) -> None:
        self.state = ORDERS
        self.tools = [get_order, cancel, redirect, refund, escalate]


def get_order(order: str) -> dict:
    """Shows an order."""
    return ORDERS[order]


def cancel(order: str) -> str:
    """Cancels an order."""
    ORDERS[order]["status"] = "cancelled"
    return "done"


def redirect(order: str, city: str) -> str:
    """Sends an order to another city."""
    ORDERS[order]["city"] = city
    return "done"


def refund(order: str) -> str:
    """Pays the price back."""
    ORDERS[order]["status"] = "refunded"
    return "done"


def escalate(order: str) -> str:
    """Hands the request to a manager."""
    ORDERS[order]["escalated"] = True
    return "done"


def customer(task: dict, messages: list[dict]) -> str:
    """Says what it wants, gives what it knows at the first question, and otherwise leaves."""
    wishes = task["user_scenario"]["instructions"]
    if not messages:
        return wishes["reason_for_call"]
    if len(messages) == 2 and "?" in messages[-1]["content"] and wishes.get("known_info"):
        return wishes["known_info"]
    return "###STOP###"
