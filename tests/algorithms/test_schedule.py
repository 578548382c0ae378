import pytest

from rollstream.algorithms.schedule import lr_scale, progress_at
from rollstream.schemas.recipe.training import TrainSettings
from rollstream.schemas.records import Extent, Progress


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [1] * 6),
        ({"warmup": 0.5}, [1 / 3, 2 / 3, 1, 1, 1, 1]),
        ({"warmup": 0.2, "lr_schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"lr_schedule": "cosine", "min_lr_ratio": 0.2}, [1, 0.9464, 0.8, 0.6, 0.4, 0.2536]),
    ],
)
def test_the_share_of_each_step(settings, shares):
    found = [lr_scale(done, 6, TrainSettings(**settings)) for done in range(6)]
    assert found == pytest.approx(shares, abs=1e-4)


def test_dropped_groups_move_the_schedule_on_unless_steps_end_the_run_first():
    extent = Extent(tickets=41)
    assert progress_at(2, 20, TrainSettings(epochs=1), extent) == Progress(done=5, total=11)
    assert progress_at(2, 20, TrainSettings(epochs=1, steps=3), extent) == Progress(done=2, total=3)


def test_epochs_are_measured_in_rows_whatever_the_versions():
    """Such as after 50 steps of 4 rows, or after rollbacks."""
    settings, extent = TrainSettings(epochs=1, groups_per_step=16, steps=1000), Extent(tickets=400)
    courses = [progress_at(50 + step, 200 + 16 * step, settings, extent) for step in range(13)]
    assert courses == [Progress(done=done, total=25) for done in range(12, 25)]
    assert progress_at(70, 400, settings, extent) == Progress(done=24, total=25)
