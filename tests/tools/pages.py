"""Look into the page that `report` wrote."""

import re
from html.parser import HTMLParser
from xml.etree import ElementTree

from jaxresume.tools.report import report


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.source, self.tags, self.text = text, [], ""
        self.feed(text)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name, kind):
        return [x for tag, x in self.tags if (tag, x.get("class")) == (name, kind)]

    def chart(self, name):
        """The first with that name, as a tree."""
        pieces = re.findall('<svg class="chart".*?(?=</?(?:div|ul|p)[ >]|$)', self.source)
        charts = map(ElementTree.fromstring, pieces)
        return next(chart for chart in charts if chart.get("aria-label") == name)


def page_of(run, tmp_path):
    report(run, tmp_path / "new/page.html")
    return Page((tmp_path / "new/page.html").read_text())
