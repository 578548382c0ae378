"""Writes the shop's orders, tasks and demonstrations:  python examples/support/make_data.py

Every task has an order of its own, so no held-out order is ever trained on. One wording in three
is kept for the held-out sets, too.
"""

import json
import random
from pathlib import Path

from rollstream.agents import tool_schema

HERE = Path(__file__).parent
SIZES = {"test": 240, "dev": 96, "train": 480, "demonstrations": 144}
ITEMS = "lamp kettle chair jacket clock blanket radio backpack mirror toaster rug helmet".split()  # noqa: SIM905
CITIES = "Oslo Lima Cairo Dublin Madrid Tokyo Boston Vienna Denver Lisbon Prague Sydney".split()  # noqa: SIM905
STATUSES = ["pending", "shipped", "delivered"]
NEEDS = {"cancel": "pending", "redirect": "pending", "refund": "delivered"}
WISHES = {
    "cancel": [
        "Please cancel {order}.",
        "I no longer need the {item}, so cancel {order}.",
        "I bought the {item} by mistake. Can you call off {order}?",
        "Stop {order}, I have changed my mind.",
        "I would like {order} cancelled.",
        "I found a cheaper {item}. Please call off {order}.",
    ],
    "redirect": [
        "Please send {order} to {city}.",
        "I have moved to {city}. Can {order} go there?",
        "The {item} should go to {city} instead. It is {order}.",
        "Change the address of {order} to {city}.",
        "Could you ship {order} to {city} instead?",
        "I will be in {city}, so send {order} there.",
    ],
    "refund": [
        "Please refund {order}.",
        "I want my money back for {order}.",
        "I do not like the {item}. Can I get a refund on {order}?",
        "Pay me back for {order}, please.",
        "The {item} is not what I wanted, so refund {order}.",
        "Can I have my money back? It is about {order}.",
    ],
}
KNOWN = ["It is {number}.", "The number is {number}.", "Order {number}."]
CLOSINGS = {
    "cancel": "Your order is cancelled.",
    "redirect": "Your order will go to {city}.",
    "refund": "Your order is refunded.",
    "escalate": "I cannot do that, so a manager will contact you.",
}


def make_task(draw: random.Random, number: str, kind: str) -> tuple[dict, dict]:
    # Half of the tasks are allowed, so neither always obeying nor never obeying does well. The
    # demonstrations show each action equally often, or the model would never try some in RL.
    share, held_out = 0.75 if kind == "demonstrations" else 0.5, kind in ("test", "dev")
    wish, allowed = draw.choice(list(NEEDS)), draw.random() < share
    status = NEEDS[wish] if allowed else draw.choice([s for s in STATUSES if s != NEEDS[wish]])
    item, (home, city) = draw.choice(ITEMS), draw.sample(CITIES, 2)
    named = f"order {number}" if draw.random() < 0.7 else "my order"
    wording = draw.choice(WISHES[wish] if held_out else WISHES[wish][:4])
    arguments = {"order": number} | ({"city": city} if allowed and wish == "redirect" else {})
    wishes = {
        "reason_for_call": wording.format(order=named, item=item, city=city),
        "known_info": draw.choice(KNOWN).format(number=number),
    }
    task = {
        "id": number,
        "user_scenario": {"instructions": wishes},
        "evaluation_criteria": {
            "actions": [{"name": wish if allowed else "escalate", "arguments": arguments}]
        },
    }
    return task, {"item": item, "city": home, "status": status}


def demonstration(task: dict, order: dict) -> dict:
    from shop import Shop

    def said(role: str, text: str) -> dict:
        return {"role": role, "content": text}

    def called(action: dict, result: str) -> list[dict]:
        return [
            said("assistant", "") | {"tool_calls": [{"function": action}]},
            said("tool", result),
        ]

    wishes, number = task["user_scenario"]["instructions"], task["id"]
    (action,) = task["evaluation_criteria"]["actions"]
    messages = [said("system", Shop.instructions), said("user", wishes["reason_for_call"])]
    if number not in wishes["reason_for_call"]:
        messages += [said("assistant", "Which order is it?"), said("user", wishes["known_info"])]
    messages += called({"name": "get_order", "arguments": {"order": number}}, json.dumps(order))
    messages += called(action, "done")
    messages.append(said("assistant", CLOSINGS[action["name"]].format(**action["arguments"])))
    return {"messages": messages, "tools": list(map(tool_schema, Shop(task).tools))}


def main(folder: Path = HERE) -> None:
    draw = random.Random(0)
    numbers = iter(draw.sample([f"{a}{n}" for a in "ABCDE" for n in range(100, 1000)], 4500))
    sets = {
        name: [make_task(draw, next(numbers), name) for _ in range(size)]
        for name, size in SIZES.items()
    }
    orders = sorted((task["id"], order) for pairs in sets.values() for task, order in pairs)
    lines = ",\n".join(f"{json.dumps(number)}: {json.dumps(order)}" for number, order in orders)
    (folder / "orders.json").write_text(f"{{\n{lines}\n}}\n")
    for name, pairs in sets.items():
        rows = [demonstration(*pair) if name == "demonstrations" else pair[0] for pair in pairs]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
