import pytest

from rollstream.algorithms.staleness import capacity


@pytest.mark.parametrize(
    ("state", "room"),
    [
        ({"version": 0, "accepted": 0, "running": 0, "run_ahead": 0}, 4),
        ({"version": 0, "accepted": 3, "running": 1, "run_ahead": 0}, 0),
        ({"version": 50, "accepted": 200, "running": 0, "run_ahead": 1}, 8),
        ({"version": 1, "accepted": 12, "running": 2, "run_ahead": 1}, -2),
        ({"version": 0, "accepted": 0, "running": 2, "run_ahead": 2, "max_concurrent": 3}, 1),
        ({"version": 0, "accepted": 0, "running": 2, "run_ahead": 2, "max_concurrent": 99}, 10),
    ],
)
def test_capacity(state, room):
    assert capacity(groups_per_step=4, **state) == room
