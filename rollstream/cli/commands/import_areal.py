"""`rollstream import-areal`: writes the recipe that matches an AReaL config."""

import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rollstream.config.areal.config import Config
from rollstream.config.areal.draft import RecipeDraft
from rollstream.config.areal.leftovers import Account, account_for
from rollstream.config.areal.translate import translate
from rollstream.schemas.errors import InputError
from rollstream.terminal import printable, say

_WIDTH = 98
_MAX_COMMENTS = 500  # so that no report outgrows what a recipe may hold


def command(config: Path, output: Path | None) -> None:
    output = output or Path(f"{config.stem}.rollstream.yaml")
    draft = translate(Config(config), output.parent)
    account = account_for(draft)
    report = list(_report(draft, account))
    _write(output, _recipe_text(draft, report))
    say(f"wrote {output}, with algorithm {draft.settings['algorithm']}")
    for line in report:
        say(line)
    say(f"next: rollstream check {shlex.quote(str(output))}")


def _report(draft: RecipeDraft, account: Account) -> Iterator[str]:
    yield (
        f"Of {len(draft.config.keys)} keys: {len(account.carried)} carried over, "
        f"{len(account.lost)} not, {len(account.idle)} without effect, "
        f"{account.deployment.total()} for deployment."
    )
    by_reason: dict[str, list[str]] = {}
    for key, reason in account.lost.items():
        by_reason.setdefault(reason, []).append(key)
    blocks = ", ".join(f"{block} ({count})" for block, count in account.deployment.items())
    sections = {
        "Not carried over": [f"{', '.join(keys)}: {reason}" for reason, keys in by_reason.items()],
        "Without effect, or what Rollstream does anyway": [", ".join(account.idle)],
        "Deployment (see train.ranks, rollout.engine, gpus and scheduler)": [blocks],
        "Different here": draft.notes,
        "You must add or check": draft.to_do,
    }
    for title, items in sections.items():
        if any(items):
            yield f"{title}:"
        for item in items:
            indents: dict[str, Any] = {"initial_indent": "  - ", "subsequent_indent": "    "}
            yield from textwrap.wrap(printable(item), _WIDTH, break_on_hyphens=False, **indents)


def _recipe_text(draft: RecipeDraft, report: list[str]) -> str:
    lines = [f"Imported from {draft.config.path.name}.", *report[:_MAX_COMMENTS]]
    header = "".join(f"# {line if line.isprintable() else ascii(line)}\n" for line in lines)
    blocks = (
        yaml.safe_dump({name: block}, sort_keys=False, allow_unicode=True, width=10_000)
        for name, block in draft.tree().items()
    )
    return header + "\n" + "\n".join(blocks).replace("${", "$${")


def _write(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} exists already: name a new file with --output") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
