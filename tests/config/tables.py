"""The tables of the docs that come from the schema. Run this module to write them again."""

import ast
import inspect
import itertools
import json
import re

from jaxresume.config import schema
from jaxresume.config.schema import KEYS, SECTIONS, AtResume, LoraConfig, Member, OnSpikeConfig
from tests.support.runs import ROOT

FIELDS = {}
for _key, _field in KEYS.items():
    FIELDS[_key] = _field
    if _key == "data.train":
        FIELDS |= {f"data.train.NAME.{key}": field for key, field in Member.model_fields.items()}
    if _key == "train.lora":
        FIELDS |= {f"train.lora.{key}": field for key, field in LoraConfig.model_fields.items()}
    if _key == "train.on_spike":
        FIELDS |= {f"{_key}.{key}": field for key, field in OnSpikeConfig.model_fields.items()}

_DOCSTRINGS = {
    id(getattr(schema, section.name).model_fields[key.target.id]): text.value.value
    for section in ast.parse(inspect.getsource(schema)).body
    if isinstance(section, ast.ClassDef) and hasattr(getattr(schema, section.name), "model_fields")
    for key, text in itertools.pairwise(section.body)
    if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
}

_RULES = {
    "free": (
        "Free",
        ["hosts and devices", "`optimizer` keys that have no effect"],
        "The run continues. If the change can affect rounding, the log says so",
    ),
    "consent": (
        "With `--allow-change KEY`",
        ["a new source in a mixture", "keys of `settings`"],
        "Without the flag, the launch is refused and names the key. With it, the run records the "
        "change and its step, and later launches need no flag",
    ),
    "never": (
        "Never",
        ["the state's structure, shapes or types"],
        "Refused. The message shows how to start a new run from these weights with `init_from`",
    ),
}


def rules_of(field):
    return [mark for mark in field.metadata if isinstance(mark, AtResume)]


def description_of(field):
    return " ".join(_DOCSTRINGS[id(field)].split()).removesuffix(".")


def _default(field):
    if field.is_required() or field.default is None:
        return ""
    value = field.default
    return f"`{value}`" if isinstance(value, str) else json.dumps(value).removesuffix(".0")


def _keys():
    yield "Key", "Default", "Meaning"
    for key, field in FIELDS.items():
        yield f"`{key}`", _default(field), description_of(field)


def _with_rule(rule):
    """A section whose keys all have the rule is named once."""
    marks = {key: rules_of(field)[0] for key, field in FIELDS.items()}
    for key, mark in marks.items():
        section = key.split(".")[0]
        alike = {other for name, other in marks.items() if name.startswith(f"{section}.")} == {mark}
        name = f"{section}.*" if section in SECTIONS and alike else key
        if mark.rule == rule:
            yield f"`{name}` ({mark.note})" if mark.note else f"`{name}`"


def _changes():
    yield "Kind", "What", "Result"
    for rule, (kind, more, result) in _RULES.items():
        yield kind, f"{', '.join(dict.fromkeys(_with_rule(rule)))}; {'; '.join(more)}", result


TABLES = {ROOT / "docs/reference/config.md": _keys, ROOT / "docs/reference/guarantees.md": _changes}


def up_to_date(page):
    """The page's text, with the table as the schema has it."""
    head, *rows = (f"| {' | '.join(row)} |\n".replace("|  |", "| |") for row in TABLES[page]())
    table = "".join([head, "|---|---|---|\n", *rows])
    text, found = re.subn(rf"{re.escape(head)}(\|.*\n)+", lambda _: table, page.read_text())
    assert found == 1, f"{page} must have one table that begins with {head}"
    return text


if __name__ == "__main__":
    for page in TABLES:
        page.write_text(up_to_date(page))
