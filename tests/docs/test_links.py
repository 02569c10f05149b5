import pytest

from tests.docs.pages import ROOT, anchors, relative_links

DOCS = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("examples/**/README.md")), *DOCS]


def broken_links(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target.read_text()))

    return [link for link in relative_links(page.read_text()) if not resolves(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in relative_links((ROOT / "README.md").read_text())}
    assert set(DOCS) - linked == set()


def test_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# The run's `a.b`\n```bash\n# comment\n```\n`f[0](x)` [web](https://example.com)\n"
        "[`good`](#the-runs-ab) [good](page.md) ![bad](gone.png) [bad](page.md#comment)\n"
    )
    assert broken_links(page) == ["gone.png", "page.md#comment"]
