"""Both pages as Chromium lays them out."""

import html
import json
import re
import shutil
import subprocess

import pytest

from jaxresume.tools.report import report
from tests.support.loops import loop, make_stream

pytestmark = pytest.mark.full

# The pages allow no script, so this one measures them from outside, each in a frame of its own.
MEASURE = """
function measure(page) {
  const all = (selector, root = page) => [...root.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  const shown = (selector, root) => all(selector, root).filter(x => box(x).width > 0);
  const outside = (a, b) => a.left < b.left - 1 || a.right > b.right + 1;
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom - 2
    && b.top < a.bottom - 2;
  const faults = [], root = page.documentElement;
  if (root.scrollWidth > root.clientWidth) faults.push("the page scrolls sideways");
  for (const card of shown("section, dl > div")) {
    for (const inner of shown(":not(svg)", card)) {
      if (outside(box(inner), box(card))) faults.push(`outside: ${inner.outerHTML.slice(0, 80)}`);
    }
  }
  for (const chart of shown(".chart")) {
    const texts = shown("text", chart);
    texts.forEach((text, at) => {
      if (box(text).height < 11) faults.push(`too small: ${text.textContent}`);
      if (texts.slice(0, at).some(other => meet(box(other), box(text))))
        faults.push(`covered: ${text.textContent}`);
    });
  }
  shown("[data-picks]")[1]?.focus();
  const faded = x => page.defaultView.getComputedStyle(x).opacity < 1;
  const lit = shown(".series", shown(".chart")[0]).filter(x => !faded(x));
  return {faults, lit: lit.map(x => x.firstChild.textContent),
    charts: shown(".chart").map(chart => chart.getAttribute("aria-label"))};
}
onload = () => {
  const found = [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => {
    const first = measure(page);
    page.querySelector("#example")?.click();
    return [first, measure(page)];
  });
  document.body.textContent = JSON.stringify(found);
};
"""


@pytest.fixture
def measure(loopback_only, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no browser: install chromium")

    def in_the_browser(pages, width):
        style = f"width:{width}px;height:800px;border:0"
        frames = (f'<iframe style="{style}" srcdoc="{html.escape(x)}"></iframe>' for x in pages)
        outer = tmp_path / "outer.html"
        outer.write_text(f"<meta charset=utf-8><script>{MEASURE}</script>{''.join(frames)}")
        flags = ["--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/browser", "--dump-dom"]
        command = [*loopback_only, browser, *flags, outer.as_uri()]
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
        return json.loads(html.unescape(re.search("<body>(.*)</body>", done.stdout, re.S)[1]))

    return in_the_browser


@pytest.mark.parametrize("width", [375, 1400])
def test_nothing_overflows_and_the_controls_work(study, eventful, measure, tmp_path, width):
    long = study / ("a_long_name_" * 12)
    groups = [{"match": "layers/*/attention/" * 5, "learning_rate": 0.001}] * 3
    metrics = {f"{name}/bits_per_byte": 1.25e-5 for name in ("code", "a_long_set_" * 6)}
    loop(long, make_stream(batch_size=8), settings={"groups": groups}, evaluate=lambda _: metrics)
    (study / "killed/run.json").write_text("{")
    pages = []
    for runs in (study, long, eventful):
        report(runs, tmp_path / "page.html")
        pages.append((tmp_path / "page.html").read_text())
    too_wide = pages[-1].replace("<h2>", '<h2 style="width:2000px">')
    *found, (control, _) = measure([*pages, too_wide], width)
    assert "the page scrolls sideways" in control["faults"]
    assert [one["faults"] for pair in found for one in pair] == [[]] * 6
    assert found[0][0]["lit"] == ["base"]
    by_step, by_example = (one["charts"] for one in found[0])
    assert by_step[0] == "loss by step"
    assert by_example == [name.replace("by step", "by example") for name in by_step]
