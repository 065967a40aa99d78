"""What is fetched to read a large corpus, counted at a mock that computes its bytes."""

import contextlib
import datetime
import errno
import gc
import itertools
import os
import re
import shutil
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest
from google.auth.credentials import Credentials

import jaxresume as jr
from benchmarks import computed_bucket
from jaxresume.data import lookahead
from jaxresume.data.cursor import Cursor
from jaxresume.data.fingerprint import fingerprint
from jaxresume.data.stream import StreamParts
from jaxresume.storage import cache, fetching, partial_copy, remote
from jaxresume.storage.gcs import client
from tests.support.bucket import inside, until

LENGTH, RECORD_BYTES = 1023, 2048
SMALL, SMALL_BYTES = "gs://n3-s100000/", 300_000
both = pytest.mark.parametrize("scheme", ["s3", pytest.param("gs", marks=pytest.mark.full)])


class Mock(computed_bucket.Mock):
    """`spoil` may change the answer to each ranged request. With None, there is no answer."""

    def __init__(self):
        self.ranges, self.spoil = [], lambda head, answer: answer
        super().__init__()

    def answer(self, head):
        answer = super().answer(head)
        if answer[0] != 206:
            return answer
        self.ranges.append(len(answer[2]))
        return self.spoil(head, answer)


@contextlib.contextmanager
def mocked(monkeypatch):
    mock = Mock()
    for name, value in computed_bucket.environment(mock.port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(fetching, "PART_BYTES", 16384)
    monkeypatch.setattr(remote, "_SMALL_UP_TO", 0)
    client.connect.cache_clear()
    try:
        yield mock
    finally:
        client.connect.cache_clear()


def stream(url, **options):
    options = {"batch_size": 8, "cache_limit": 0, **options}
    return jr.Stream(url, sequence_length=LENGTH, format="uint16", **options)


def read(opened, count, rows=None, cursor=None):
    """Read so many batches, and hold each row against the bytes that the mock computes."""
    pipeline = StreamParts(opened)
    size = pipeline.batching.batch_size
    rows = np.arange(size) if rows is None else rows
    batches = pipeline.iterator({size: rows}, lambda x: x, pipeline.prefetch)
    with contextlib.closing(batches):
        batches.set_state((cursor or Cursor()).to_state())
        for each in itertools.islice(batches, count):
            for tokens, record in zip(each.batch["tokens"], each.records[rows], strict=True):
                start = int(record) * LENGTH * 2
                assert tokens.tobytes() == computed_bucket.content(start, RECORD_BYTES)
    return each.span.end


def fetched(mock, action):
    """The sizes of the ranges that are asked for because of `action`."""
    before = len(mock.ranges)
    action()
    return mock.ranges[before:]


def copy_all(opened):
    (content,) = lookahead.in_buckets(StreamParts(opened).source)
    batches = iter(opened)
    next(batches)
    until(lambda: content.plan_copy() == 0)
    batches.close()


@both
@inside
def test_a_terabyte_is_read_with_little_waste_by_each_host(monkeypatch, scheme):
    with mocked(monkeypatch) as mock:
        opened = stream(f"{scheme}://n40-s25000000000/*.bin", batch_size=64, cache_limit=None)
        mock.delay = 0.005
        own = fetched(mock, lambda: read(opened, 250, rows=np.arange(16, 32)))
        assert 1 <= sum(own) / (250 * 16 * RECORD_BYTES) <= 1.1
        # A resume fetches nothing that is behind it, and a few batches of what is ahead.
        late = Cursor(offset=400_000_000, examples=400_000_000)
        assert len(fetched(mock, lambda: read(opened, 1, cursor=late))) <= 64 * 4 + 256 + 32
        assert not list(cache.folder().glob("*/data"))


@inside
def test_a_ramp_fetches_ahead_across_a_change_of_size(monkeypatch):
    with mocked(monkeypatch) as mock:
        batches = iter(stream("gs://n40-s25000000000/*.bin", batch_ramp={1: 2, 2: 8}, prefetch=0))
        mock.delay, before = 0.01, len(mock.ranges)
        assert len(next(batches)["tokens"]) == 2
        until(lambda: len(mock.ranges) - before >= 2 + 3 * 8)
        mock.spoil = lambda head, answer: None
        assert [len(next(batches)["tokens"]) for _ in range(3)] == [8, 8, 8]


@inside
def test_requests_are_sent_before_their_batch_and_across_an_epochs_end(monkeypatch):
    with mocked(monkeypatch) as mock:
        opened = stream(SMALL, prefetch=0, tail="carry")
        batches, size = iter(opened), len(StreamParts(opened).source)
        for offset in (size - 9, 17):  # Nothing from before `set_state` is in the way.
            batches.set_state(Cursor(offset=offset).to_state())
            mock.delay, before = 0.01, mock.bytes
            next(batches)
            until(lambda: mock.bytes - before >= 4 * 8 * (RECORD_BYTES - 2))  # noqa: B023
        mock.spoil = lambda head, answer: None
        assert len([next(batches) for _ in range(3)]) == 3


@inside
def test_the_look_ahead_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(lookahead, "_MOST_BYTES", 3 * 8 * RECORD_BYTES)
    with mocked(monkeypatch) as mock:
        opened = stream("gs://n2-s1000000000/", prefetch=0)
        mock.delay = 0.005
        assert 20 <= sum(fetched(mock, lambda: read(opened, 20))) / (8 * RECORD_BYTES) <= 22


@inside
def test_records_in_order_share_requests_and_none_is_fetched_past_the_end(monkeypatch):
    with mocked(monkeypatch) as mock:
        opened = stream(SMALL, batch_size=4, shuffle=False, epochs=1)
        sizes = fetched(mock, lambda: read(opened, None))
        assert len(sizes) <= SMALL_BYTES / (4 * RECORD_BYTES) + 6
        assert sum(sizes) <= 1.02 * SMALL_BYTES


@inside
def test_the_blocks_of_a_fingerprint_are_asked_for_all_at_once(monkeypatch):
    calls, submit = [], fetching.submit

    def counting(extents, *rest):
        calls.extend([len(extents)] * bool(extents))
        return submit(extents, *rest)

    monkeypatch.setattr(fetching, "submit", counting)
    with mocked(monkeypatch) as mock:
        fingerprint(StreamParts(stream("gs://n100-s10000000000/")).source)
    assert len(calls) <= 6
    assert max(calls) >= 1024
    assert mock.bytes < 10e6


@pytest.mark.full
@inside
def test_a_hundred_times_the_corpus_takes_the_same_memory(monkeypatch):
    with mocked(monkeypatch):
        held = []
        for size in (10**9, 10**9, 10**11):  # The first is for the imports.
            tracemalloc.start()
            batches = iter(stream(f"gs://n10-s{size}/", prefetch=0))
            for _ in range(200):
                next(batches)
            held.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        assert held[2] < held[1] + 5e6, held


@both
@inside
def test_answers_that_are_not_what_was_asked_for_are_never_used(monkeypatch, scheme):
    with mocked(monkeypatch) as mock:
        opened, tries = stream(f"{scheme}://n3-s100000/", prefetch=0), itertools.count()

        def cut_short(head, answer):
            status, headers, body = answer
            broken = {**headers, "Content-Length": len(body), "Connection": "close"}
            ways = [(status, broken, body[:9]), (status, headers, body[:9]), answer, answer]
            return ways[next(tries) % 4]

        mock.spoil = cut_short
        read(opened, 2)
        newer = {"ETag": '"2"', "x-goog-generation": "2"}
        for spoil, message in (
            (lambda _, x: (200, {}, bytes(100000)), "honours the Range header"),
            (lambda _, x: (206, {"Content-Range": "bytes 1-2/100000"}, x[2]), "the Range header"),
            (lambda _, x: (206, x[1] | newer, x[2]), r"\.bin has changed"),
        ):
            mock.spoil = spoil
            with pytest.raises(jr.Refused, match=message):
                read(opened, 1)


@inside
def test_a_google_token_is_renewed_when_it_expires_or_is_rejected(monkeypatch):
    class Counting(Credentials):
        count = 0

        def refresh(self, request):
            self.count += 1
            self.token, self.expiry = f"token-{self.count}", None

    with mocked(monkeypatch) as mock:
        client.connect()._credentials = credentials = Counting()
        good = ["token-1"]
        mock.spoil = lambda head, answer: answer if good[0] in head else (401, {}, b"")
        opened = stream(SMALL, prefetch=0, epochs=1, batch_size=200)
        read(opened, 1)
        credentials.expiry = datetime.datetime(2001, 1, 1)
        for good[0] in ("token-2", "token-3"):
            read(opened, 1)
        assert credentials.count == 3


@inside
def test_closing_ends_a_wait_for_data(monkeypatch):
    with mocked(monkeypatch) as mock:
        batches = iter(stream(SMALL))
        mock.spoil, before = lambda head, answer: None, mock.requests
        monkeypatch.setattr(fetching, "RETRY_SECONDS", 1000)
        batches.start_prefetch()
        until(lambda: mock.requests > before)
        closing = threading.Thread(target=batches.close, daemon=True)
        closing.start()
        until(lambda: not closing.is_alive())


@pytest.mark.full
@inside
def test_waiting_for_the_bucket_is_reported_and_a_slow_transform_is_not(monkeypatch, said):
    monkeypatch.setattr(lookahead, "_WAITING_SECONDS", 0.2)
    with mocked(monkeypatch) as mock:
        copy_all(stream(SMALL, cache_limit="1MB"))
        read(stream(SMALL, cache_limit="1MB", transform=lambda x, _: time.sleep(0.01) or x), 5)
        assert not any("are waiting" in line for line in said)
        opened = stream("gs://n2-s1000000000/", batch_size=256, prefetch=0)
        mock.delay = 0.4
        read(opened, 4)
        assert sum("Steps are waiting for data from the bucket" in line for line in said) == 1


@both
@inside
def test_a_copy_is_used_as_it_arrives_and_goes_on_after_a_stop(monkeypatch, scheme, said):
    with mocked(monkeypatch) as mock:
        url, is_part = f"{scheme}://n1-s300000/", lambda size: size == fetching.PART_BYTES

        def stall_second_half(head, answer):
            start = int(re.search(r"bytes=(\d+)", head)[1])
            return (403, {}, b"") if is_part(len(answer[2])) and start >= 8 * 16384 else answer

        first = stream(url, cache_limit="1MB", prefetch=0)
        mock.spoil, before = stall_second_half, len(mock.ranges)
        batches = iter(first)
        next(batches)
        assert max(mock.ranges[before : before + 6]) < fetching.PART_BYTES
        until(lambda: any("Stopped copying" in line for line in said))
        # The copy has the first 64 records.
        in_order = stream(url, cache_limit="1MB", prefetch=0, shuffle=False, batch_size=1)
        source = StreamParts(in_order).source
        batches.close()
        assert source.expect(np.arange(64)) == []
        mock.spoil = lambda head, answer: (403, {}, b"")
        source.read(np.arange(64))

        mock.spoil = lambda head, answer: answer
        second = stream(url, cache_limit="1MB")
        assert sum(map(is_part, fetched(mock, lambda: copy_all(second)))) == 10
        assert any("copying the last 168.9 kB of" in line for line in said)
        mock.spoil = lambda head, answer: (403, {}, b"")
        read(second, 40)


@pytest.mark.parametrize("damage", ["flip", "truncate", "checksums", "swap"])
@inside
def test_a_damaged_copy_is_not_believed_and_is_repaired(monkeypatch, said, damage):
    with mocked(monkeypatch) as mock:
        copy_all(opened := stream(SMALL, cache_limit="1MB"))
        (data,) = cache.folder().glob("*/data")
        good, sums = data.read_bytes(), data.with_name("checksums")
        noted = sums.read_bytes()
        if damage == "flip":
            data.write_bytes(good[:70000] + bytes([good[70000] ^ 1]) + good[70001:])
        elif damage == "truncate":
            os.truncate(data, 5000)
        elif damage == "checksums":
            sums.write_bytes(b"\xff" * len(noted))
        else:
            data.write_bytes(good[4096:8192] + good[:4096] + good[8192:])
            sums.write_bytes(noted[4:8] + noted[:4] + noted[8:])
        assert fetched(mock, lambda: read(opened, 20))
        assert sum("is damaged" in line for line in said) == 1
        copy_all(opened)
        assert (data.read_bytes(), sums.read_bytes()) == (good, noted)


@pytest.mark.parametrize("how", ["nearly", "quite"])
@inside
def test_a_disk_that_fills_up_ends_the_copy_and_not_the_run(monkeypatch, said, how):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with mocked(monkeypatch):
        opened = stream(SMALL, cache_limit="1MB")
        batches = iter(opened)
        if how == "nearly":
            usage = shutil.disk_usage("/")._replace(free=1000)
            monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
        else:
            monkeypatch.setattr(partial_copy, "_write_all", no_space)
        next(batches)
        until(lambda: any(line.startswith("Stopped copying") for line in said))
        read(opened, 20)


@inside
def test_two_readers_share_one_copy_and_a_third_set_takes_its_room(monkeypatch):
    with mocked(monkeypatch) as mock:
        pair = [stream(SMALL, cache_limit="400kB") for _ in range(2)]
        threads = [threading.Thread(target=copy_all, args=[each]) for each in pair]
        sizes = fetched(mock, lambda: ([x.start() for x in threads], [x.join() for x in threads]))
        assert sizes.count(fetching.PART_BYTES) == 16  # Three parts cross an object's end.
        other = "gs://n2-s100000/"
        read(stream(other, cache_limit="400kB"), 1)
        assert [path.stat().st_size for path in cache.folder().glob("*/data")] == [SMALL_BYTES]
        pair.clear()
        until(lambda: [gc.collect(), not list(cache.folder().glob("claims/*.*"))][1])
        copy_all(stream(other, cache_limit="400kB"))
        assert [path.stat().st_size for path in cache.folder().glob("*/data")] == [200_000]


@pytest.mark.full
@pytest.mark.parametrize("ending", ["kill", "exit"])
@inside
def test_a_process_that_ends_in_the_middle_of_a_copy_loses_none_of_it(monkeypatch, said, ending):
    url, part = "s3://n1-s20000000/", fetching.PART_BYTES
    program = (
        "import jaxresume as jr\n"
        f"batches = iter(jr.Stream('{url}', batch_size=8, format='uint16'))\n"
        "next(batches); input()"
    )

    def stall_third_part(head, answer):
        return None if f"bytes={2 * part}-{3 * part - 1}" in head else answer

    def pages_copied():
        return sum(
            np.count_nonzero(np.fromfile(x, "u4")) for x in cache.folder().glob("*/checksums")
        )

    with mocked(monkeypatch) as mock:
        monkeypatch.setattr(fetching, "PART_BYTES", part)
        mock.spoil, pipe = stall_third_part, subprocess.PIPE
        command = [sys.executable, "-X", "dev", "-c", program]
        with subprocess.Popen(command, stdin=pipe, stderr=pipe, text=True) as child:
            until(lambda: pages_copied() == 2 * part // 4096)
            if ending == "kill":
                child.kill()
            complaints = child.communicate("\n", timeout=60)[1]
        assert ending == "kill" or (child.returncode, "Traceback" in complaints) == (0, False)
        mock.spoil = lambda head, answer: answer
        copy_all(opened := stream(url, cache_limit=None))
        assert said[0].startswith("copying the last 11.6 MB of")
        assert not fetched(mock, lambda: read(opened, 50))
