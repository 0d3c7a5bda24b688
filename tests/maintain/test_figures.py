from xml.etree import ElementTree

import pytest

from handbook import performance
from mmref.maintain.benchmarks.figures import Row, Section, merge_sections, read_sections
from mmref.tools.bench.report import Run, Sample
from mmref.tools.bench.workload import Targets


def test_a_summary_follows_from_the_moments():
    samples = [
        Sample(0, chunks=[1, 1.1, 1.4], ended=1.5, output_tokens=5),  # its last chunk holds three tokens
        Sample(1, chunks=[4, 4.05], ended=4.1, output_tokens=2),
        Sample(2, chunks=[3], ended=10, output_tokens=1, error="cut"),
    ]
    summary = Run("a", "m", "t", "l", 0, 2, samples).summary(Targets(first_token=2, per_token=0.11))
    assert (summary.first_token.p50, summary.first_token.max) == (2, 3)
    assert (summary.per_token.max, summary.longest_pause.max) == pytest.approx((0.1, 0.3))
    assert (summary.failed, summary.requests_per_second, summary.tokens_per_second) == (1, 0.2, 0.7)
    assert (summary.goodput, summary.goodput_per_gpu) == (0.1, 0.05)


@pytest.mark.parametrize(
    ("kind", "required", "ours", "ratio", "verdict"),
    [
        ("time", 1.5, 50, "2.00×", "met"),
        ("time", 1.5, 80, "1.25×", "missed"),
        ("time", None, 200, "0.50×", "slower"),
        ("rate", 1.5, 50, "0.50×", "missed"),
        ("share", 0.5, 40, "40%", "met"),
        ("share", 0.02, 2.5, "2.50%", "missed"),
        ("error", 0.25, 70, "-30%", "missed"),
        ("error", 0.25, 120, "+20%", "met"),
    ],
)
def test_a_row_is_judged_in_its_own_direction(kind, required, ours, ratio, verdict):
    cells = Row("a", "ms", kind, required, None, [1, 100, 900], [ours]).cells()
    assert (cells[3], cells[-1]) == (ratio, verdict)


def test_the_page_shows_what_was_saved_and_says_what_was_not(tmp_path, monkeypatch):
    monkeypatch.setattr(performance, "PUBLISHED", path := tmp_path / "figures.json")
    rows = [Row("Won <b>", "ms", "time", 1.5, 2, [90], [30]), Row("Lost", "MiB", "share", 0.5, None, [10], [20])]
    for name in ("tuned", "other", "tuned"):
        merge_sections(path, {name: Section(("vLLM", "mmref"), rows, "2030-01-01", "a CPU", {"torch": "9"})})
    assert list(read_sections(path)) == ["tuned", "other"]
    for words in ("3.00×", "200% | ≤ 50% |  | **missed**", "a CPU; torch 9"):
        assert words in performance.measured("tuned")
    won, lost = ElementTree.fromstring(performance.measured_plot("tuned").splitlines()[1]).iter("rect")
    assert float(lost.get("x")) + float(lost.get("width")) == pytest.approx(float(won.get("x")))
    assert "Not measured" in performance.measured("limits")
    assert performance.measured_plot("limits") == ""
