"""`rollstream check`: validates a recipe and its data, and prints the plan."""

from pathlib import Path

from rollstream.config.loading import load_recipe
from rollstream.runtime.check import check_recipe
from rollstream.terminal import note, say


def command(path: Path, overrides: list[str]) -> None:
    for label, text in check_recipe(load_recipe(path, overrides), note):
        say(f"{label:<10} {text}")
    say("the recipe is valid")
