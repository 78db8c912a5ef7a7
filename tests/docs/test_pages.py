import re

import pytest

from tests.docs.test_examples import PAGES
from tests.support.processes import ROOT, finish, start_python


def prose(page):
    return re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\(docs/([^)#]*)", (ROOT / "README.md").read_text())
    assert {page.name for page in ROOT.glob("docs/*.md")} <= set(linked)


def test_the_page_of_ops_is_up_to_date():
    # In a process of its own, since other tests add to the registries.
    code = "from scripts.make_ops_page import PAGE, render; print(render() == PAGE.read_text())"
    is_fresh = finish(start_python(code)) == "True\n"
    assert is_fresh, "docs/ops.md is stale: run `python -m scripts.make_ops_page`"
