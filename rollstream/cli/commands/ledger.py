"""`rollstream ledger`: what became of every group."""

import json
import logging
from dataclasses import asdict

from rollstream.log.ledger import Ledger, read_ledger
from rollstream.processes.interrupts import run_until_interrupted
from rollstream.runs.attach import attach
from rollstream.terminal import say


def command(run: str, bootstrap: str | None, as_json: bool) -> None:
    async def read() -> Ledger:
        async with attach(run, bootstrap) as attached:
            return await read_ledger(attached.log)

    logging.disable()
    ledger = asdict(run_until_interrupted(read()))
    if as_json:
        print(json.dumps(ledger))
        return
    for name, count in ledger.items():
        by_reason = count if isinstance(count, dict) else {}
        total = sum(count.values()) if isinstance(count, dict) else count
        say(f"{name.replace('_', ' '):<22}{total:>8,}")
        for reason, each in sorted(by_reason.items()):
            say(f"  {reason:<20}{each:>8,}")
