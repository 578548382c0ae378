"""`rollstream import-areal`: writes the recipe that matches an AReaL config."""

import shlex
from pathlib import Path

from rollstream.config.areal.translate import import_config
from rollstream.terminal import say


def command(config: Path, output: Path | None) -> None:
    written = import_config(config, output)
    say(f"wrote {written.path}, with algorithm {written.algorithm}")
    for line in written.report:
        say(line)
    say(f"next: rollstream check {shlex.quote(str(written.path))}")
