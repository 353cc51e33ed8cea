"""The links between the README and the docs lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """Each link within the repository, as a file and an anchor."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for target in re.findall(r'(?:\]\(|src=")([^)"\s]+)', text):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_resolve(page):
    broken = [
        (file, anchor) for file, anchor in links(page) if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES) - {file for file, _ in links(README)} == set()


def test_every_picture_is_shown():
    shown = {file for page in (README, *PAGES) for file, _ in links(page)}
    assert set((ROOT / "docs" / "images").iterdir()) - shown == set()
