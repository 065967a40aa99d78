"""What holds for every page: its links lead somewhere, and a test runs each of its blocks.

A page's tests are in the module whose `PAGE` names it. A block that cannot run on one machine is
listed in that module's `NOT_RUN`, with the reason.
"""

import ast
import importlib
import re
import tomllib
from pathlib import Path

import pytest
import typer

from jaxresume.cli.main import app
from tests.docs import links, markdown
from tests.docs.markdown import PAGES, ROOT

RUNNABLE = {"sh", "console", "python", "yaml"}
every_page = pytest.mark.parametrize("page", PAGES)


def words_that_tests_use(page):
    for file in Path(__file__).parent.glob("test_*.py"):
        module = importlib.import_module(f"tests.docs.{file.stem}")
        if getattr(module, "PAGE", None) != page:
            continue
        yield from getattr(module, "NOT_RUN", {})
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Call(
                    ast.Attribute(ast.Name("reader"), method), [ast.Constant(words), *_]
                ) if method != "start":
                    yield words


def commands_of(page):
    """Those in blocks, in usage lines and in sentences."""
    blocks = [x for x in markdown.blocks(page) if x.language in ("sh", "console")]
    usages = [x.text for x in markdown.blocks(page) if x.language == "text"]
    usages = [line for text in usages for line in re.sub(r"\n +", " ", text).splitlines()]
    return [
        *(command for block in blocks for command in markdown.commands(block)),
        *(line for line in usages if re.match(r"jaxresume \w+ [A-Z\[]", line)),
        *markdown.code_spans(page),
    ]


def test_no_link_is_broken():
    assert list(links.broken()) == []


def test_the_readme_leads_to_every_page():
    linked = {links.resolve("README.md", link)[0] for link in links.local_links("README.md")}
    assert set(PAGES) - linked == {"README.md"}


@every_page
def test_a_test_runs_each_block(page):
    blocks = markdown.blocks(page)
    assert {block.language for block in blocks} <= RUNNABLE | {"text", "json"}
    used = {markdown.block_with(page, words) for words in words_that_tests_use(page)}
    assert [x.line for x in blocks if x.language in RUNNABLE and x not in used] == []


@every_page
def test_each_command_has_the_flags_that_it_is_shown_with(page):
    known = typer.main.get_command(app).commands
    for line in commands_of(page):
        if found := re.match(r"(?:\w+=\S+ +)*jaxresume (\w+)([^#|&;>]*)", line):
            assert found[1] in known, line
            flags = {x for p in known[found[1]].params for x in p.opts + p.secondary_opts}
            assert set(re.findall(r"--\w[\w-]*", found[2])) <= flags | {"--help"}, line


def test_each_extra_that_is_shown_exists():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    text = "".join((ROOT / page).read_text() for page in PAGES)
    shown = ",".join(re.findall(r"pip install ['\"]?(?:\.|jaxresume)\[([\w,]+)\]", text))
    assert set(shown.split(",")) <= set(project["optional-dependencies"])
