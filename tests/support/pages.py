"""The manual's pages, and the commands, links and headings in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def name_of(page):
    """`README.md`, or a path such as `docs/guides/lora.md`."""
    return str(page.relative_to(ROOT))


def blocks_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands_in(page):
    lines = re.sub(r" *\\\n *", " ", "".join(blocks_in(page, "sh"))).splitlines()
    return [_without_comment(line) for line in lines if line]


def transcribed_commands_in(page):
    """Those shown after a `$`, which need a run or a conversation that the page does not make."""
    lines = re.findall(r"^\$ (.*)", "".join(blocks_in(page, "text")), re.MULTILINE)
    return [_without_comment(line) for line in lines]


def links_in(page):
    """Each relative link's file, and its anchor or an empty string."""
    links = re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", _prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in links]


def anchors_in(page):
    """The anchors that GitHub gives its headings."""
    headings = re.findall(r"^#+ (.*)", _prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def _prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def _without_comment(line):
    return re.sub(r" +# .*", "", line)
