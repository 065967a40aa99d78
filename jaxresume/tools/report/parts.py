"""What the page of one run and the page of many have in common."""

import importlib.resources
import time
from collections.abc import Iterable, Sequence

from jaxresume.tools.report.markup import Markup, tag

# The policy has the browser refuse scripts and the network, whatever the page should hold.
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def document(title: str, *content: Markup | None, more_style: str = "") -> str:
    style = (importlib.resources.files(__package__) / "style.css").read_text() + more_style
    head = tag("head", _HEAD, tag("title", title), tag("style", Markup(style)))
    return f"<!doctype html>\n{tag('html', head, tag('body', *content), lang='en')}\n"


def section(title: str, *content: Markup | None) -> Markup:
    return tag("section", tag("h2", title), *content)


def table(titles: Sequence[object], rows: Iterable[Sequence[Markup]]) -> Markup:
    """Each row is a list of `cell`s."""
    head = tag("tr", *(tag("th", title) for title in titles), class_="titles")
    return tag("div", tag("table", head, *(tag("tr", *row) for row in rows)), class_="scrolls")


def cell(title: str, *content: object, prose: bool = False) -> Markup:
    """A narrow screen shows a row as a list, and each cell with its `title`."""
    return tag("td", tag("div", *content), class_="prose" if prose else "figure", data_title=title)


def badge(word: str) -> Markup:
    return tag("span", word, class_="badge", data_is=word)


def as_of_now() -> str:
    return f"as of {date(time.time())} UTC"


def date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(moment))
