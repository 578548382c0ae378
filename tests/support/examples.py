"""The recipes in examples/."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
RECIPES = sorted(set(EXAMPLES.rglob("*.yaml")) - {EXAMPLES / "online/hermes.yaml"})
