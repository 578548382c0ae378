"""`rollstream init`: writes a recipe that works, for the quickstart's task or the user's data."""

import shlex
from pathlib import Path
from typing import Any

from rollstream.planning.starter import write_starter
from rollstream.terminal import note, say


def command(folder: Path, data: Path | None, model: str | None, **options: Any) -> None:
    written = write_starter(folder, note, data, model, **options)
    say(f"wrote {', '.join(written.files)} in {folder}")
    for line in written.report:
        say(line)
    recipe = shlex.quote(str(written.path))
    trial = [f"try {recipe}"] if written.algorithm == "grpo" else []
    for step in (f"check {recipe}", *trial, f"up {recipe}", f"chat runs/{written.run_name}"):
        say(f"next: rollstream {step}")
