"""Finds the links that lead nowhere. Run this module to list them."""

import os
import re

from tests.docs import markdown
from tests.docs.markdown import PAGES, ROOT

_PAGE_NAMED_IN_TEXT = re.compile(r"docs/[\w/-]+\.md(?:#[\w-]+)?")
_FOLDERS = ("jaxresume", "benchmarks", "configs", "examples", "tpu_scripts")


def resolve(page, link):
    """The file that a link of the page leads to, and its anchor."""
    path, _, anchor = link.partition("#")
    return os.path.normpath(os.path.join(os.path.dirname(page), path)) if path else page, anchor


def exists(file, anchor):
    if not (ROOT / file).exists():
        return False
    return not anchor or (file in PAGES and anchor in markdown.anchors(file))


def local_links(page):
    return [link for link in markdown.links(page) if not link.startswith("https://")]


def broken():
    for page in PAGES:
        yield from (f"{page}: {x}" for x in local_links(page) if not exists(*resolve(page, x)))
    for file in (file for folder in _FOLDERS for file in (ROOT / folder).rglob("*.*")):
        if file.suffix in (".py", ".yaml", ".sh", ".sbatch"):
            for link in _PAGE_NAMED_IN_TEXT.findall(file.read_text()):
                if not exists(*resolve("README.md", link)):
                    yield f"{file.relative_to(ROOT)}: {link}"


if __name__ == "__main__":
    print(*broken(), sep="\n")
