import pytest

from rollstream.config.loading import override_recipe
from rollstream.producers.fingerprints import holds_out_other_rows
from tests.support.records import recipe


@pytest.mark.parametrize(
    ("change", "others"),
    [
        ("data.holdout=20", False),
        ("data.holdout=null", False),
        ("data.mix.a.weight=2", False),
        ("data.holdout=200", True),
        ("data.mix.b=null", True),
    ],
)
def test_which_changes_may_hold_out_rows_that_were_trained_on(change, others):
    mix = {name: {"path": f"own/{name}"} for name in "ab"}
    was = recipe(algorithm="sft", data={"mix": mix, "holdout": 100})
    assert holds_out_other_rows(was, override_recipe(was, [change])) == others
