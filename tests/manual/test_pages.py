"""What the manual shows must be what the product takes."""

import pytest

from rollstream.schemas import wire
from tests.support.pages import DOCS, ROOT, blocks_in


def test_the_example_records_are_read():
    lines = blocks_in(DOCS / "guides/producers.md", "json")[0].splitlines()
    types = [wire.decode(line.encode()).type for line in lines]
    assert types == ["trajectory", "trajectory", "reward"]


def test_the_readme_has_the_guides_quickstart_in_ten_lines():
    quickstart = blocks_in(ROOT / "README.md", "python")[0]
    assert quickstart == blocks_in(DOCS / "guides/python.md", "python")[0]
    assert len(quickstart.splitlines()) <= 10


@pytest.mark.parametrize(
    ("answer", "reply", "right"),
    [
        ("New Delhi", "It is new Delhi.\n", True),
        (-3, "It is\n-3", True),
        (2.5, "2.5", True),
        (3, "It is -3", False),
        (3, "13", False),
        (3, "1 2 3 4 5", False),
    ],
)
def test_the_reward_that_readers_will_copy(answer, reply, right):
    names = {}
    exec(blocks_in(DOCS / "start/your-task.md", "python")[0], names)
    score = names["reward"]({"answer": answer}, [{"role": "assistant", "content": reply}])
    assert score["right"] == right
