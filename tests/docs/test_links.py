import re

import pytest

from tests.support.manual import PAGES, tokens
from tests.support.processes import PROJECT

GENERATED = (PROJECT / "docs/reference/api.md", PROJECT / "docs/reference/commands.md")
SOURCE_FOLDERS = ("analysis", "benchmarks", "core", "experiments", "observers", "src", "tests")


def inline(page, *kinds):
    return [child for token in tokens(page) for child in token.children or () if child.type in kinds]


def links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in inline(page, "link_open", "image"))
    return [target for target in targets if not target.startswith("https://")]


def anchors(page):
    """As GitHub makes them from the headings."""
    parsed = tokens(page)
    titles = (parsed[index + 1].content for index, token in enumerate(parsed) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = (page.parent / file).resolve() if file else page
    if target in GENERATED:  # `make docs` checks their anchors.
        return True
    return target.is_file() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*PAGES, PROJECT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_source_paths_lead_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []
    words = [word for code in inline(page, "code_inline") for word in code.content.split()]
    paths = [word for word in words if re.fullmatch(rf"({'|'.join(SOURCE_FOLDERS)})/[\w/.]*", word)]
    assert [path for path in paths if not (PROJECT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert set(pages) - {PROJECT / link for link in links(readme)} == set()


def test_every_picture_is_shown():
    shown = {(page.parent / link).resolve() for page in PAGES for link in links(page)}
    assert set((PROJECT / "docs/images").iterdir()) - shown == set()


def test_the_code_cites_pages_that_exist():
    files = [file for folder in SOURCE_FOLDERS for file in (PROJECT / folder).rglob("*.py")]
    cited = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert cited and [page for page in cited if not (PROJECT / page).exists()] == []
