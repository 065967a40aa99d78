"""Worker processes that do jobs side by side, and give the results in the order of the jobs."""

import collections
import contextlib
import itertools
import math
import multiprocessing
import os
import queue
import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Generic, TypeVar

from jaxresume.errors import Error

# Jobs that may wait for each worker. They keep it busy while the main process syncs a file.
_JOBS_AHEAD = 4
_CGROUP = Path("/sys/fs/cgroup")
# Where cgroups 2 and 1 keep a container's CPU time, and the period that it is for.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])

Job = TypeVar("Job")
Result = TypeVar("Result")


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its container has a CPU limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # No limit is written as "max", or as -1.
            quota, period = map(int, " ".join((_CGROUP / x).read_text() for x in names).split())
            if quota > 0:
                return min(cores or 1, math.ceil(quota / period))
    return cores or 1


@contextlib.contextmanager
def without_tokenizer_threads() -> Iterator[None]:
    """Turn off the thread pool of `tokenizers`, which would not survive a fork."""
    name = "TOKENIZERS_PARALLELISM"
    before = os.environ.get(name)
    os.environ[name] = "false"
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def in_workers(
    function: Callable[[Job], Result], jobs: Iterable[Job], count: int, where: Callable[[Job], str]
) -> Generator[Result, None, None]:
    """`map` in up to `count` processes. Close the iterator to end them.

    They are forked, so they share the loaded tokenizer and start at once. `function` must make no
    requests, log nothing, and return its errors. An `Error` from `jobs` is raised in its turn.
    `where` names a job's place in the input, in case its worker dies.
    """
    failures: list[Error] = []

    def until_failure() -> Iterator[Job]:
        try:
            yield from jobs
        except Error as error:
            failures.append(error)

    rest = until_failure()
    first = collections.deque(itertools.islice(rest, count))
    count = len(first)
    in_order = itertools.chain((first.popleft() for _ in range(count)), rest)
    if count < 2:
        yield from map(function, in_order)
    else:
        with contextlib.closing(_Pool(function, where)) as pool:
            yield from pool.map(in_order, count)
    if failures:
        raise failures[0]


class _Pool(Generic[Job, Result]):
    """Unlike `ProcessPoolExecutor`, it knows which job a dead worker had, and can end at once."""

    def __init__(self, function: Callable[[Job], Result], where: Callable[[Job], str]) -> None:
        self._function, self._where = function, where
        self._workers: list[tuple[multiprocessing.process.BaseProcess, Connection]] = []
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._threads: ThreadPoolExecutor | None = None

    def map(self, jobs: Iterable[Job], count: int) -> Iterator[Result]:
        for number in range(count):
            self._start_worker()
            self._idle.put(number)
        self._threads = ThreadPoolExecutor(count, "jaxresume-prepare")
        pending: collections.deque[Future[Result]] = collections.deque()
        for job in jobs:
            pending.append(self._threads.submit(self._call, job))
            while pending and (pending[0].done() or len(pending) > _JOBS_AHEAD * count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def close(self) -> None:
        for process, _ in self._workers:
            process.kill()
        if self._threads:
            self._threads.shutdown(cancel_futures=True)
        for process, connection in self._workers:
            process.join()
            connection.close()

    def _start_worker(self) -> None:
        context = multiprocessing.get_context("fork")
        # A terminal sends Ctrl-C to the workers too. They keep it blocked, and are ended from here.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(self._function, theirs), daemon=True)
            with theirs, warnings.catch_warnings():
                # The other threads here make requests or draw progress, and a worker does neither.
                warnings.filterwarnings("ignore", "This process .* is multi-threaded")
                process.start()
            self._workers.append((process, ours))
        except OSError as error:
            raise Error(
                f"Could not start worker {len(self._workers) + 1}: {error.strerror}. Run the same "
                "command with fewer --workers."
            ) from error
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _call(self, job: Job) -> Result:
        number = self._idle.get()
        process, connection = self._workers[number]
        try:
            connection.send(job)
            result: Result = connection.recv()
            return result
        except (EOFError, OSError):
            process.join()
            raise Error(_death(self._where(job), process.exitcode or 0)) from None
        finally:
            self._idle.put(number)


def _death(where: str, code: int) -> str:
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    advice = " If memory ran out, give fewer --workers." if code == -signal.SIGKILL else ""
    return (
        f"{where} or soon after: the worker that was reading there {how}. Run the same command "
        f"again, and it will continue.{advice}"
    )


def _serve(function: Callable[[Job], Result], connection: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):  # The main process has died.
        while True:
            connection.send(function(connection.recv()))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent, "This runs in a worker."
    parent.join()
    os._exit(1)
