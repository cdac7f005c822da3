import re

import pytest

from results.tables import PAGES, RESULTS_DIRECTORY, update_tables

ROOT = RESULTS_DIRECTORY.parent


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_match_stored_results(page):
    text = page.read_text("utf-8")
    assert ".json -->\n|" in text
    assert update_tables(text) == text


def test_relative_links_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
