import json
import re

import pytest

from tests.docs.site import Html, broken_links, build

OLD_ADDRESSES = {
    "backends/vllm/multimodal": "vllm",
    "backends/vllm/multimodal_vllm_guide": "vllm",
    "backends/trtllm/multimodal_support": "trtllm",
    "backends/trtllm/multimodal_trtllm_guide": "trtllm",
    "backends/trtllm/multinode/multinode-multimodal-example": "trtllm",
    "backends/sglang/multimodal_epd": "sglang",
    "backends/sglang/multimodal_sglang_guide": "sglang",
    "multimodal/multimodal_intro": "index",
}


def test_site_builds_without_warnings(built):
    if warnings := built[1]:
        pytest.fail(warnings, pytrace=False)


def test_every_link_arrives_and_nothing_loads_from_elsewhere(site):
    assert list(broken_links(site)) == []


@pytest.mark.parametrize(("stem", "page"), [("ttft", "multimodal/choosing"), ("imag", "multimodal/index")])
def test_a_search_ranks_the_right_page_high(site, stem, page):
    """Search puts pages with the word in a heading before all those that only mention it."""
    index = json.loads((site / "searchindex.js").read_text().removeprefix("Search.setIndex(").removesuffix(")"))
    found = index["titleterms"][stem]
    assert index["docnames"].index(page) in (found if isinstance(found, list) else [found])


@pytest.mark.parametrize(("old", "new"), OLD_ADDRESSES.items())
def test_old_address_redirects(site, old, new):
    stub = site / f"{old}.html"
    target = (stub.parent / Html(stub).redirect).resolve()
    assert target == site / "multimodal" / f"{new}.html"
    assert Html(target).redirect is None
    assert re.search(r'target = "(.*?)"', stub.read_text())[1] == Html(stub).redirect


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("a.html", '<a href="gone.html">', "leads nowhere"),
        ("a.html", '<a href="b.html#gone">', "no such anchor"),
        ("a.html", '<img src="gone.png">', "leads nowhere"),
        ("a.html", '<meta http-equiv="refresh" content="0; url=gone.html">', "leads nowhere"),
        ("a.html", '<script src="https://cdn.example/a.js"></script>', "another host"),
        ("a.html", '<link rel="stylesheet" href="//cdn.example/a.css">', "another host"),
        ("a.css", '@import url("https://cdn.example/font.css");', "another host"),
    ],
)
def test_planted_link_is_found(tmp_path, name, text, complaint):
    (tmp_path / "b.html").write_text('<h1 id="here"><a href="#here"><a href="https://example.com/">')
    assert list(broken_links(tmp_path)) == []
    (tmp_path / name).write_text(text)
    (found,) = broken_links(tmp_path)
    assert complaint in found


def test_planted_rot_fails_the_build(tmp_path):
    sources = tmp_path / "docs"
    (sources / "multimodal").mkdir(parents=True)
    (sources / "index.md").write_text("# A\n\n[a](gone.md) [b](#lost)\n\n```{literalinclude} gone.sh\n```\n")
    (sources / "multimodal" / "multimodal_intro.md").write_text("# B\n")
    warnings = build(sources, tmp_path / "site", "-b", "dummy")
    for complaint in ["'gone.md'", "'lost'", "gone.sh", "in any toctree", "overwrite a page", "which is not a page"]:
        assert complaint in warnings
