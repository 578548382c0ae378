"""Whatever the manual points to exists, and every page can be found."""

import re

import pytest

from tests.support.pages import DOCS, PAGES, ROOT, anchors_in, links_in, name_of

FOLDERS = "rollstream|producers|consumers|trainer|schemas|examples|benchmarks|tests"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_every_link_leads_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links_in(page)
        if not file.exists() or (anchor and anchor not in anchors_in(file))
    ]
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_source_path_that_is_named_exists(page):
    text = page.read_text()
    paths = re.findall(rf"(?<![\w/.\"-])((?:{FOLDERS})/[\w./*-]*[\w/])", text)
    modules = re.findall(rf"(?:-m|from|function:) ((?:{FOLDERS})\.[\w.]+)", text)
    paths += [module.replace(".", "/") for module in modules]
    assert [path for path in paths if not [*ROOT.glob(path), *ROOT.glob(f"{path}.py")]] == []


def test_every_page_that_the_source_names_exists():
    files = [ROOT / "Makefile", ROOT / "compose.yaml"]
    for folder in (*FOLDERS.split("|"), "compose"):
        files += [*(ROOT / folder).rglob("*.py"), *(ROOT / folder).rglob("*.yaml")]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_index_leads_to_every_page():
    index = DOCS / "README.md"
    listed = {file for file, _ in links_in(index)}
    assert set(DOCS.rglob("*.md")) - listed == {index}


@pytest.mark.parametrize("page", [*DOCS.glob("start/*.md"), *DOCS.glob("guides/*.md")], ids=name_of)
def test_a_guide_opens_with_an_example(page):
    first_section = page.read_text().partition("\n## ")[0]
    assert "\n```" in first_section
