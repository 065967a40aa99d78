"""The limit on the copies of bucket data: who gets room, and whose copy goes."""

import gc
import os
import shutil
import signal
import subprocess
import sys

import pytest

import jaxresume as jr
from jaxresume.config.schema import DataConfig
from jaxresume.errors import Refused
from jaxresume.storage import cache

A, B, C = ("a" * 32, "b" * 32, "c" * 32)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def copy(name, size, limit=None, optional=True):
    claim = cache.Claim({name: size}, limit, optional)
    (cache.folder() / name / "data").write_bytes(b"x" * size)
    return claim


def entries():
    return {path.parent.name for path in cache.folder().glob("*/data")}


def set_disk(monkeypatch, total, free):
    usage = shutil.disk_usage("/")._replace(total=total, free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def test_sizes_are_read_as_people_write_them():
    given = ["20GB", "1.5 TiB", "500m", "0", 0, 2e9, "7B", None]
    sizes = [20 * 10**9, 3 * 2**39, 5 * 10**8, 0, 0, 2 * 10**9, 7, None]
    assert [cache.parse_limit(each, "it") for each in given] == sizes
    for wrong in ("lots", "-1GB", -1, True, "20 GX", float("nan"), "", [1]):
        with pytest.raises(Refused, match="cache_limit must be a size such as 20GB"):
            cache.parse_limit(wrong, "cache_limit")


@pytest.mark.parametrize("given", [20, 20.0, "20"])
def test_a_small_limit_with_no_unit_counts_bytes_and_gets_a_warning(given, caplog):
    assert DataConfig(batch_size=1, cache_limit=given).cache_limit == 20
    jr.Stream({"x": [1]}, batch_size=1, cache_limit=given)
    assert [text.partition(", so")[0] for text in caplog.messages] == [
        "data.cache_limit is 20 with no unit, which means 20 bytes",
        "cache_limit is 20 with no unit, which means 20 bytes",
    ]


def test_other_limits_get_no_warning(caplog):
    for given in (0, "0", "20B", "1kB", 10**6, None):
        cache.parse_limit(given, "cache_limit")
    assert caplog.messages == []


def test_the_least_recently_used_copy_makes_room():
    copy(A, 400, 1000)
    copy(B, 400, 1000)
    os.utime(cache.folder() / B, (1, 1))
    copy(C, 400, 1000)
    assert entries() == {A, C}


def test_a_copy_in_use_stays_and_counts_at_its_final_size():
    held = cache.Claim({A: 700}, 1000, optional=True)
    with pytest.raises(cache.NoRoom, match=r"data.cache_limit \(1.0 kB, of which other .* 700 B"):
        copy(B, 400, 1000)
    del held
    gc.collect()
    copy(B, 400, 1000)


def test_nothing_goes_for_data_that_cannot_fit_but_a_lowered_limit_holds():
    copy(A, 400)
    copy(B, 400)
    os.utime(cache.folder() / A, (1, 1))
    for limit, left in ((1000, {A, B}), (500, {B})):
        with pytest.raises(cache.NoRoom):
            copy(C, 2000, limit)
        assert entries() == left


def test_the_disk_bounds_copies_too(monkeypatch):
    set_disk(monkeypatch, total=2000, free=1000)
    with pytest.raises(cache.NoRoom, match=r"half of the free disk \(500 B\)"):
        copy(A, 600)
    with pytest.raises(cache.NoRoom, match=r"has only 1\.0 kB free"):
        copy(A, 900, limit=10**6)  # A tenth of the disk stays free.
    copy(A, 900, optional=False)
    with pytest.raises(cache.NoRoom, match=r"has only 1\.0 kB free"):
        copy(B, 2000, optional=False)


@pytest.mark.process
def test_the_claim_of_another_process_ends_when_it_is_killed():
    program = (
        "from jaxresume.storage import cache\n"
        f"claim = cache.Claim({{'{A}': 700}}, None, True)\n"
        "print(flush=True); input()"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe) as other:
        other.stdout.readline()
        with pytest.raises(cache.NoRoom):
            copy(B, 400, 1000)
        other.send_signal(signal.SIGKILL)
    copy(B, 400, 1000)
