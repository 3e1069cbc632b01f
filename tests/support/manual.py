"""The manual's pages, and the code in them."""

import shlex

from markdown_it import MarkdownIt

from tests.support.processes import PROJECT

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").rglob("*.md"))]


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((PROJECT / page).read_text())


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def commands(page):
    """The words of each line of the page's shell blocks that runs `milepost` or an experiment."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    ours = [line.partition(" | ")[0] for line in lines if line.startswith(("milepost ", "python experiments/"))]
    return [shlex.split(line, comments=True) for line in ours]
