import json
import math

import pytest

from jaxresume.run.directory.rows import Evaluation, Row
from jaxresume.tools.report import report, series, traces
from jaxresume.tools.report.series import Series
from tests.support.loops import loop, make_stream
from tests.tools.pages import Page, page_of


def lines_in(chart):
    """Each line's name, with its points."""
    found = {}
    for group in chart.iter("g"):
        texts = (one.get("points").split()[:-1] for one in group.iter("polyline"))
        pieces = [[tuple(map(float, point.split(","))) for point in text] for text in texts]
        found[group.find("title").text] = pieces
    return found


def test_the_curves_share_their_axes(study, tmp_path):
    loop(study / "fork", settings={"lr": 0.1})
    page = page_of(study, tmp_path)
    lines = lines_in(page.chart("loss by step"))
    assert {name: [len(piece) for piece in pieces] for name, pieces in lines.items()} == {
        "base": [9],
        "diverged": [3],
        "early": [6],
        "fork": [4],
        "killed": [7],
    }
    (base,) = lines["base"]
    assert (lines["early"], lines["fork"]) == ([base[:6]], [base[5:]])
    assert lines_in(page.chart("code/loss by step")).keys() == {"base", "early", "fork"}
    assert "diverged: not finite at step 4" in page.text
    assert "base: not finite at step 9" in page.text
    for text in ("no-step", "finished early", "1 at 6", "fork: forked from base at step 6"):
        assert text in page.text
    assert "by example" not in page.text


def test_a_fork_without_its_old_run_is_drawn_whole(study, tmp_path):
    page = page_of([study / "fork", study / "killed"], tmp_path)
    assert len(lines_in(page.chart("loss by step"))["fork"][0]) == 6


def test_runs_with_other_batch_sizes_are_also_drawn_by_examples(study, tmp_path):
    loop(tmp_path / "base", make_stream(batch_size=8))
    page = page_of([study / "base", tmp_path / "base"], tmp_path)
    for unit, end_together in (("step", False), ("example", True)):
        lines = lines_in(page.chart(f"loss by {unit}"))
        assert (lines["study/base"][0][-1][0] == lines["base"][0][-1][0]) == end_together


def test_names_and_settings_stay_text(study, tmp_path):
    text = "<script>alert('&amp;')</script><img src=\"x\">"
    loop(study / "<img src=y>", settings={text: [text]}, evaluate=lambda _: {text: 1.0})
    for runs in (study, study / "<img src=y>"):
        page = page_of(runs, tmp_path)
        assert "<img src=y>" in page.text
        assert "<script>alert('&amp;')<" in page.text
        assert not {"script", "img", "link"} & {name for name, _ in page.tags}
        assert not {"src", "href"} & {key for _, attributes in page.tags for key in attributes}


def test_one_run_has_a_chart_for_each_metric_with_a_line_for_each_set(study, tmp_path):
    lines = lines_in(page_of(study / "early", tmp_path).chart("loss by step"))
    assert lines.keys() == {"evaluation data", "code"}
    (plain,), (code,) = lines.values()
    assert (plain[0][0], plain[0][1]) == (code[0][0], code[1][1])


def test_no_two_of_35_lines_look_alike():
    def look(number):
        tags = Page(series.key(number)).tags
        colour, dashes = dict(tags)["g"]["style"].split(";")
        return colour, dashes, dict(tags)["path"]["d"]

    looks = list(map(look, range(35)))
    assert len({(colour, shape) for colour, _, shape in looks}) == 35
    assert len({(colour, dashes) for colour, dashes, _ in looks[:28]}) == 28


@pytest.mark.parametrize(("worst", "is_cut"), [(7.0, False), (1e30, True)])
def test_a_run_that_blew_up_does_not_flatten_the_others(worst, is_cut):
    values = {"good": [4.0, 3.0, 2.0], "bad": [4.0, worst, None, 3.0]}
    drawn = [Series(name, 0, list(enumerate(x))) for name, x in values.items()]
    page = Page(series.chart("code/loss", drawn, "step", 3, 200))
    lines = lines_in(page.chart("code/loss by step"))
    heights = [y for _, y in lines["good"][0]]
    assert heights[-1] - heights[0] > 50
    assert [len(piece) for piece in lines["bad"]] == [2, 1]
    assert all(0 < y < 200 for piece in lines["bad"] for _, y in piece)
    assert ("drawn at its top" in page.text) == is_cut


@pytest.mark.parametrize("values", [[None], [0.0], [-1.0, 1e30], [1e-30, 3e38], [1.0, 1 + 2e-16]])
def test_any_values_fit_the_chart(values):
    drawn = [Series(name, 0, list(enumerate(values))) for name in "ab"]
    chart = Page(series.chart("loss", drawn, "step", 1, 200)).chart("loss by step")
    points = [point for piece in lines_in(chart)["a"] for point in piece]
    assert len(points) == len(values) - values.count(None)
    assert all(0 < x < 1000 and 0 < y < 200 for x, y in points)


def test_a_long_run_is_thinned_and_keeps_its_best_score_and_its_last():
    def row(step):
        score = {4_321: 0.5, 7_000: None}.get(step, 2 + math.sin(step))
        return Row(step, 0, 0, step, "", "", 2.0, False, 0.0, evaluation=Evaluation({"a": score}))

    trace = traces.trace(map(row, range(1, 10_001)), 10_000, 10_000)
    assert len(trace.losses) <= 160
    assert len(trace.metrics["a"]) < 330
    assert {4_321, 7_000, 10_000} <= {sample.step for sample in trace.metrics["a"]}


def test_damage_in_the_middle_of_a_history_is_told(study, tmp_path):
    file = study / "base/attempts/1/history/0.jsonl"
    file.write_text(file.read_text().replace('"step":4,"epoch":1', '"step":4,"epoch":7'))
    written = report(study, tmp_path / "page.html")
    assert [row.name for row in written.runs if row.problems] == ["base"]
    assert "base: 1 damaged lines" in (tmp_path / "page.html").read_text()


@pytest.mark.process
def test_the_command_draws_what_it_can_and_its_exit_code_tells(study, processes, tmp_path):
    command = ("-m", "jaxresume", "report", "--out", tmp_path / "page.html", "--json")
    one = json.loads(processes.python(*command, study / "killed").ends(0).out)
    assert one.keys() == {"out", "step", "bytes"}
    (study / "base/run.json").write_text('{"format": 40}')
    done = processes.python("-X", "importtime", *command, study / "base", study / "killed").ends(1)
    assert "jax" not in {line.split("|")[-1].strip() for line in done.err.splitlines()}
    assert [row["state"] for row in json.loads(done.out)["runs"]] == ["unreadable", "stopped"]
    page = Page((tmp_path / "page.html").read_text())
    assert lines_in(page.chart("loss by step")).keys() == {"killed"}
    assert "Upgrade jaxresume" in page.text
