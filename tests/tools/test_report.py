import json

import pytest

import jaxresume as jr
from jaxresume.run.directory.rows import Row
from jaxresume.tools.report import report
from jaxresume.tools.report.charts import loss_chart
from jaxresume.tools.report.curve import Point, thin
from tests.support.loops import loop
from tests.tools.pages import Page, page_of


def row(step, loss):
    return Row(step, 0, 0, 0, "", "", loss, False, 0.0)


def test_the_page_marks_what_happened(eventful, tmp_path):
    page = page_of(eventful, tmp_path)
    assert len(set(page.all("polyline", "loss")[0]["points"].split())) == 9
    marks = [("line", "restart"), ("line", "save"), ("circle", "kept"), ("circle", "score")]
    assert [len(page.all(*mark)) for mark in marks] == [2, 4, 2, 3]
    assert len(page.all("rect", "downtime")) == 2
    assert "steps 4-5: identical" in page.text


def test_users_text_stays_text_and_nothing_is_fetched(eventful, tmp_path):
    text = "</title><script>alert('&amp;')</script><img src=\"x\">"
    end = {"format": 1, "outcome": text, "step": 9, "reason": f"{text}\ud800", "time": 0}
    (eventful / "attempts/3/end.json").write_text(json.dumps(end))
    page = page_of(eventful.rename(tmp_path / "<img src=y>"), tmp_path)
    assert (page.text.count(text), page.text.count("<img src=y>")) == (2, 2)
    assert not {"script", "img", "link"} & {name for name, _ in page.tags}
    assert not {"src", "href"} & {key for _, attributes in page.tags for key in attributes}
    assert "url(" not in page.text


def test_thinning_keeps_spikes_dips_and_gaps():
    odd = {54_321: 90.0, 54_322: 0.01, 70_001: None}
    rows = (row(step, odd.get(step, 2.0)) for step in range(1, 100_001))
    curve = thin(rows, 100_000, columns=100)
    assert len(curve.extremes) <= 200
    assert {Point(54_321, 90.0), Point(54_322, 0.01)} <= set(curve.extremes)
    assert curve.not_finite == [70_001]
    points = Page(loss_chart(curve, 100_000, [], [], [])).all("polyline", "range")[0]["points"]
    assert len({point.split(",")[1] for point in points.split()}) == 3


@pytest.mark.parametrize("losses", [[0.0], [3, 3], [-2.0, 5.0], [1e-30, 3e38], [1.0, 1 + 2e-16]])
def test_any_losses_fit_the_chart(losses):
    curve = thin([row(n, x) for n, x in enumerate(losses, 1)], len(losses))
    page = Page(loss_chart(curve, len(losses), [], [], []))
    for point in page.all("polyline", "loss")[0]["points"].split():
        x, y = map(float, point.split(","))
        assert (0 < x < 1000, 0 < y <= 250) == (True, True)


def test_a_run_without_a_step_has_a_page_too(run_dir, tmp_path):
    loop(run_dir, crash_at=1)
    assert "No finite loss" in page_of(run_dir, tmp_path).text


def test_a_name_that_is_not_html_gets_a_warning(eventful, tmp_path, caplog):
    report(eventful, tmp_path / "page.HTM")
    assert "always HTML" not in caplog.text
    report(eventful, tmp_path / "page.pdf")
    assert "always HTML, but the name page.pdf does not end in .html" in caplog.text
    assert (tmp_path / "page.pdf").read_text().startswith("<!doctype html>")


def test_only_a_page_is_overwritten(eventful, tmp_path):
    assert page_of(eventful, tmp_path).tags == page_of(eventful, tmp_path).tags
    (tmp_path / "folder.html").mkdir()
    for target in (eventful / "run.json", tmp_path / "folder.html"):
        with pytest.raises(jr.Refused, match="is there already"):
            report(eventful, target)
    with pytest.raises(jr.Refused, match="names a folder"):
        report(eventful, f"{tmp_path}/new/")
    with pytest.raises(jr.Refused, match="Choose another place"):
        report(eventful, eventful / "run.json/page.html")
