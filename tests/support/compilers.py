"""The TPU and GPU compilers, which work with no such device."""

import importlib.util

import pytest

import jaxresume as jr
from jaxresume.tools.plan import targets


def require(target, kernel="auto"):
    """Skip the test if this kernel cannot be compiled for the target here."""
    try:
        targets.find(target).require_compiler()
    except jr.Refused as missing:
        pytest.skip(str(missing))
    if kernel == "tokamax" and not importlib.util.find_spec("tokamax"):
        pytest.skip("needs the tokamax extra")
