"""Run a chat template in Jinja's sandbox, with the environment that `transformers` gives it.

A template is untrusted code. It gets plain JSON values, and cannot change them.
This module needs the `text` extra, so only `ChatFormat.render` imports it.
"""

import datetime
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from jaxresume.data.chat.rendered import Rendered, Span, TemplateFailed

# The functions through which a running template tells us where it is.
_ON_GENERATION = "jaxresume_on_generation"
_ON_ITERATION = "jaxresume_on_iteration"


def render(source: str, variables: Mapping[str, object], date: datetime.date) -> Rendered:
    """`date` is the day that the template's `strftime_now` reports."""
    recorder = _Recorder()
    functions = {
        "strftime_now": date.strftime,
        _ON_GENERATION: recorder.on_generation,
        _ON_ITERATION: recorder.on_iteration,
    }
    try:
        template, has_tags = _compile(source)
        for piece in template.generate({**variables, **functions}):
            recorder.add(piece)
    except Exception as error:  # A template can raise anything, such as a TypeError.
        raise TemplateFailed(str(error) or type(error).__name__) from error
    return recorder.result(has_tags)


def syntax_error(source: str) -> str | None:
    try:
        _compile(source)
    except jinja2.TemplateSyntaxError as error:
        return f"line {error.lineno}: {error.message}"
    return None


class _Recorder:
    """Collects a template's output. Jinja hands over each piece as soon as it is written."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._length = 0
        self._generations: list[tuple[int, str]] = []
        self._turns: list[Span] = []
        self._turn_start: int | None = None

    def add(self, piece: str) -> None:
        self._pieces.append(piece)
        self._length += len(piece)

    def on_generation(self, caller: Callable[[], str]) -> str:
        text = caller()
        self._generations.append((self._length, text))
        return text

    def on_iteration(self, item: object = None) -> None:
        """A loop begins to work on `item`. With no item, a loop has ended."""
        if self._turn_start is not None and self._turn_start < self._length:
            self._turns.append(Span(self._turn_start, self._length))
        is_assistant = isinstance(item, dict) and item.get("role") == "assistant"
        self._turn_start = self._length if is_assistant else None

    def result(self, has_tags: bool) -> Rendered:
        text = "".join(self._pieces)
        # A macro holds its output back, so the place of a tag inside one is not known.
        if not all(text.startswith(inside, at) for at, inside in self._generations):
            raise TemplateFailed("its {% generation %} tag is inside a macro or another block")
        tagged = [Span(at, at + len(inside)) for at, inside in self._generations]
        return Rendered(text, tagged if has_tags else None, self._turns)


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(_call(_ON_GENERATION), [], [], body).set_lineno(line)


class _Dict:
    """In place of the class `dict`, whose `dict.update(message, ...)` would change a message."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *arguments: Mapping[str, object], **values: object) -> dict[str, object]:
        return dict(*arguments, **values)


class _Namespace(Namespace):
    """Refuses names with a leading underscore, which Python may call outside the sandbox."""

    def __init__(self, /, *arguments: Mapping[str, object], **values: object) -> None:
        super().__init__()
        for name, value in dict(*arguments, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} in a namespace is unsafe")
        super().__setitem__(name, value)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> tuple[jinja2.Template, bool]:
    """The template, and whether it has a `{% generation %}` tag."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, dict=_Dict(), namespace=_Namespace)
    tree = environment.parse(source)
    has_tags = any(name.name == _ON_GENERATION for name in tree.find_all(nodes.Name))
    tree.body = list(_with_reporting_loops(tree.body))
    tree.set_lineno(1).set_environment(environment)
    return environment.from_string(tree), has_tags


def _with_reporting_loops(body: list[nodes.Node]) -> Iterator[nodes.Node]:
    """The same statements. Each outermost loop also reports its items, and its end."""
    for node in body:
        yield node
        if isinstance(node, nodes.If):
            for branch in (node, *node.elif_):
                branch.body = list(_with_reporting_loops(branch.body))
            node.else_ = list(_with_reporting_loops(node.else_))
        elif isinstance(node, nodes.For) and isinstance(node.target, nodes.Name):
            item = nodes.Name(node.target.name, "load")
            node.body.insert(0, nodes.ExprStmt(_call(_ON_ITERATION, item)))
            yield nodes.ExprStmt(_call(_ON_ITERATION))


def _call(function: str, *arguments: nodes.Expr) -> nodes.Call:
    return nodes.Call(nodes.Name(function, "load"), list(arguments), [], None, None)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """`tojson` as in `transformers`. Jinja's own filter sorts the keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
