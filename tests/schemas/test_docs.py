"""What the manual shows must be what the product takes."""

import re
from pathlib import Path

import pytest

from rollstream.schemas import wire

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_example_records_are_read():
    lines = re.findall(r'^\{"type".*', (ROOT / "docs/topics.md").read_text(), re.MULTILINE)
    types = [wire.decode(line.encode()).type for line in lines]
    assert types == ["trajectory", "trajectory", "reward"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / file if file else page).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"\W+", "-", h.lower()).strip("-") for h in headings]
