"""The blocks of code, the headings and the links of a page."""

import collections
import functools
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(x.relative_to(ROOT)) for x in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int


@functools.cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or []]


def blocks(page):
    return [Block(x.info, x.content, x.map[0] + 1) for x in _tokens(page) if x.type == "fence"]


def block_with(page, words):
    found = [block for block in blocks(page) if words in block.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} contain {words!r}, and one must"
    return found[0]


def code_spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in _inline(page))
    return [target for target in targets if target]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens, counts = _tokens(page), collections.Counter()
    for token, following in itertools.pairwise(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in following.children)
            counts[re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")] += 1
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def commands(block):
    """The commands of a `sh` block, or of a `console` block, where they follow a `$`."""
    lines = re.sub(r"\\\n\s*", "", block.text).splitlines()
    if block.language == "console":
        return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    return [line for line in lines if line.strip() and not line.lstrip().startswith("#")]
