"""Writes train.jsonl and test.jsonl, which share no item. Only the tool knows a count."""

import json
import random
from pathlib import Path

TRAIN = """apples bolts candles drills envelopes forks gloves hammers jars kettles lamps mugs nails
    onions pencils ropes scarves towels umbrellas vases wallets batteries brushes chairs"""
TEST = "bananas buckets cables erasers helmets ladders lemons mirrors pillows screws socks spoons"
QUESTIONS = [
    "How many {} are in stock?",
    "How many {} do we have?",
    "Count the {} in stock.",
    "Tell me the number of {} that we have left.",
]

rng = random.Random(0)
for name, items, rounds in (("train", TRAIN, 1), ("test", TEST, 2)):
    rows = [
        {"prompt": question.format(item), "item": item, "count": rng.randint(11, 99)}
        for item in items.split() * rounds
        for question in QUESTIONS
    ]
    Path(__file__).with_name(f"{name}.jsonl").write_text(
        "".join(json.dumps(r) + "\n" for r in rows)
    )
