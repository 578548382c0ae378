"""`rollstream key`: makes, revokes and lists the keys of agents."""

import logging
import time

from rollstream.processes.interrupts import run_until_interrupted
from rollstream.producers.gateway.keys import create_key, live_keys, revoke_key
from rollstream.runs.attach import attach_journal
from rollstream.schemas.errors import InputError
from rollstream.terminal import note, say


def command(run: str, bootstrap: str | None, name: str | None, revoke: bool) -> None:
    if revoke and name is None:
        raise InputError("--revoke needs the key's name")

    async def manage() -> None:
        async with attach_journal(run, bootstrap) as journal:
            if name is None:
                for key in live_keys(journal.store):
                    say(f"{time.strftime('%Y-%m-%d %H:%M', time.localtime(key.time))}  {key.name}")
            elif revoke:
                await revoke_key(journal, name)
                say(f"revoked the key {name}")
            else:
                print(await create_key(journal, name))
                note("this key is shown once: the run keeps only its hash")

    logging.disable()
    run_until_interrupted(manage())
