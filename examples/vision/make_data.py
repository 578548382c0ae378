"""Draws the tasks of count.jsonl: one to five discs, in different cells of a grid."""

import base64
import io
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

CELLS, CELL = 4, 32
COLOURS = ("red", "green", "blue", "black")


def draw(count: int, chance: random.Random) -> str:
    image = Image.new("P", (CELLS * CELL, CELLS * CELL), "white")
    for cell in chance.sample(range(CELLS**2), count):
        top, left = (CELL * each for each in divmod(cell, CELLS))
        box = (left + 4, top + 4, left + CELL - 4, top + CELL - 4)
        ImageDraw.Draw(image).ellipse(box, chance.choice(COLOURS))
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


if __name__ == "__main__":
    chance, question = random.Random(0), "<image>How many circles are there? Answer with a number."
    rows = (
        {"prompt": question, "images": [draw(n, chance)], "answer": n} for n in [1, 2, 3, 4, 5] * 40
    )
    Path(__file__).with_name("count.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows))
