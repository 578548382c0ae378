"""Writes train.jsonl and test.jsonl, which share no question. Only the tool knows a count."""

import json
import random
from pathlib import Path

ITEMS = ["apples", "bolts", "candles", "forks", "lamps", "ropes"]
QUESTIONS = {
    "train": [
        "How many {} are in stock?",
        "How many {} do we have?",
        "Count the {} in stock.",
        "Tell me the number of {} that we have left.",
    ],
    "test": [
        "What is our stock of {}?",
        "A customer wants all our {}. How many is that?",
        "Please check how many {} remain.",
        "I need the count of {}.",
    ],
}

rng = random.Random(0)
for name, questions in QUESTIONS.items():
    rows = [
        {"prompt": question.format(item), "item": item, "count": rng.randint(11, 99)}
        for item in ITEMS * 4
        for question in questions
    ]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    Path(__file__).with_name(f"{name}.jsonl").write_text(lines)
