"""`rollstream install sglang`."""

from pathlib import Path

from rollstream.runtime.sglang_install import default_environment, install_sglang
from rollstream.terminal import say


def command(what: str, folder: Path | None) -> None:
    folder = install_sglang(folder, say)
    setting = "" if folder == default_environment() else f" sglang.environment={folder}"
    say(f"installed: use it with rollout.engine=sglang{setting}")
