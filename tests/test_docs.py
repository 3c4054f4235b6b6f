"""The manual's examples run, and its links lead somewhere."""

import doctest
import re
import runpy
from pathlib import Path

import pytest

import pullback as pb

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
EXAMPLES = [
    pytest.param(*example, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, example in enumerate(EXAMPLE.findall(page.read_text(encoding="utf-8")))
]


@pytest.mark.parametrize(("code", "printed"), EXAMPLES)
def test_example(code, printed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert capsys.readouterr().out == printed


def test_docstring_examples():
    results = doctest.testmod(pb.ir)
    assert (results.failed, results.attempted > 0) == (0, True)


def test_the_page_of_ops_is_current():
    pytest.importorskip("wgpu")
    tool = runpy.run_path(str(ROOT / "tools" / "write_ops_page.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["page"](), "run that tool again"


def test_the_tables_are_those_of_the_results():
    tool = runpy.run_path(str(ROOT / "tools" / "publish_results.py"))
    results = tool["read_results"](tool["PUBLISHED"])
    texts = {page.name: page.read_text(encoding="utf-8") for page in PAGES}
    assert [name for name, text in texts.items() if tool["filled"](text, results) != text] == []


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """What GitHub calls each heading."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no such heading"


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in prose(PAGES[0])
    ] == []
