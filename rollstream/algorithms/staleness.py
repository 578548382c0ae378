"""How far sampling may run ahead of training."""


def capacity(
    *,
    version: int,
    accepted: int,
    running: int,
    groups_per_step: int,
    run_ahead: int,
    max_concurrent: int | None = None,
) -> int:
    """How many more groups may start now; zero or less means none.

    `accepted` counts every finished group since version 0 that was not dropped, trained or not.
    """
    room = (version + run_ahead + 1) * groups_per_step - accepted - running
    return room if max_concurrent is None else min(room, max_concurrent - running)
