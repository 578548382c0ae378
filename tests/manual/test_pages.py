"""What the manual shows must be what the product takes."""

import re

import pytest

from rollstream.schemas import wire
from tests.support.pages import PAGES, ROOT


def test_the_example_records_are_read():
    lines = re.findall(
        r'^\{"type".*', (ROOT / "docs/reference/topics.md").read_text(), re.MULTILINE
    )
    types = [wire.decode(line.encode()).type for line in lines]
    assert types == ["trajectory", "trajectory", "reward"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / file if file else page).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"\W+", "-", h.lower()).strip("-") for h in headings]


def test_the_index_leads_to_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / name for name in re.findall(r"\]\(([\w/-]+\.md)\)", index.read_text())}
    assert listed == set(PAGES[1:]) - {index}


@pytest.mark.parametrize("page", ["README.md", "docs/start/your-task.md"])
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
def test_the_reward_that_readers_will_copy(page, answer, reply, right):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1], names)
    score = names["reward"]({"answer": answer}, [{"role": "assistant", "content": reply}])
    assert (score["right"] if isinstance(score, dict) else score) == right


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_file_that_is_named_exists(page):
    folders = "rollstream|producers|consumers|trainer|schemas|examples|benchmarks|tests"
    for name in re.findall(rf"`((?:{folders})/[\w./-]*)`", page.read_text()):
        assert (ROOT / name).exists()
