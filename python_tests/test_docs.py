"""The manual's links resolve, and its Python compiles."""

import re
from pathlib import Path

import pytest

import dlmengine

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("models/*/*.md")])
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def python_blocks(page):
    return [code for kind, code in FENCED.findall(page.read_text("utf-8")) if kind == "python"]


@each_page
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_or_anchor_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# The `op`\n[a](#the-op) [b](a.md#gone) [c](b.md)\n```sh\n# gone\n```\n")
    assert broken_links(page) == ["a.md#gone", "b.md"]


def test_python_blocks_compile():
    blocks = [(page, code) for page in PAGES for code in python_blocks(page)]
    assert len(blocks) >= 10
    for page, code in blocks:
        compile(code, str(page), "exec")


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"/{page.name})" not in readme] == []


def test_the_changelog_opens_with_this_version():
    versions = re.findall(r"^## (.+)$", prose(ROOT / "CHANGELOG.md"), re.MULTILINE)
    assert versions[0] == dlmengine.__version__
