import logging

import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """A plan that another test left would hide a change to the packing."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def logged(monkeypatch):
    from jaxresume.messages import log

    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(log, "handlers", [handler])
    level = log.level
    log.setLevel(logging.INFO)
    yield lines
    log.setLevel(level)
