"""`rollstream init`, `import-areal` and `schema`: writing a recipe."""

import json
import shlex
from pathlib import Path
from typing import Any

from rollstream.config.areal.translate import import_config
from rollstream.config.json_schema import recipe_schema
from rollstream.planning.starter import write_starter
from rollstream.schemas.wire import producer_schema
from rollstream.terminal import note, say


def init(folder: Path, data: Path | None, model: str | None, **options: Any) -> None:
    written = write_starter(folder, note, data, model, **options)
    say(f"wrote {', '.join(written.files)} in {folder}")
    for line in written.report:
        say(line)
    recipe = shlex.quote(str(written.path))
    trial = [f"try {recipe}"] if written.algorithm == "grpo" else []
    for step in (f"check {recipe}", *trial, f"up {recipe}", f"chat runs/{written.run_name}"):
        say(f"next: rollstream {step}")


def import_areal(config: Path, output: Path | None) -> None:
    written = import_config(config, output)
    say(f"wrote {written.path}, with algorithm {written.algorithm}")
    for line in written.report:
        say(line)
    say(f"next: rollstream check {shlex.quote(str(written.path))}")


def schema(what: str) -> None:
    print(json.dumps(recipe_schema() if what == "recipe" else producer_schema(), indent=2))
