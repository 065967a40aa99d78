"""The ranges in pyproject.toml, which are all that a plain `pip install` goes by."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent


def accepts(name, version):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    ranges = [Requirement(text) for group in groups for text in group]
    return all(
        version in x.specifier
        for x in ranges
        if canonicalize_name(x.name) == canonicalize_name(name)
    )


def test_each_tested_version_is_accepted():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [x.split()[0].split("==") for x in lines if x and not x.startswith("#")]
    assert pins
    assert [pin for pin in pins if not accepts(*pin)] == []


@pytest.mark.parametrize(("name", "version"), [("jax", "0.12.2"), ("tokenizers", "1.0.1")])
def test_a_release_that_is_known_to_fail_is_not_accepted(name, version):
    assert not accepts(name, version)
