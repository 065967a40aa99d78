import os
import signal
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

# Before JAX is imported. Tests in this process see four devices, so data parallelism is always on.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.02"
os.environ["XDG_CACHE_HOME"] = str(Path(tempfile.gettempdir()) / f"jaxresume-tests-{os.getuid()}")

# A shell's background job ignores Ctrl-C, and so would every script that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("tests.support")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def sweeper():
    from tests.support.memory import Sweeper

    return Sweeper()


@pytest.fixture(scope="module", autouse=True)
def _free_memory(sweeper):
    yield
    sweeper.sweep_if_grown()


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def processes():
    from tests.support.processes import Processes

    with Processes() as started:
        yield started


@pytest.fixture(scope="session")
def loopback_only():
    """A command prefix for a network namespace from which nothing can leave the machine."""
    from tests.support.network import namespace

    with namespace() as prefix:
        yield prefix


@pytest.fixture(scope="session")
def seaweed(loopback_only):
    """A real S3 server in that namespace. See tests/support/bucket.py."""
    from tests.support.bucket import start_seaweed

    with start_seaweed(loopback_only) as server:
        yield server


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """A config that saves at steps 5, 7, 10, 14, 15, 20 and 21, and its uninterrupted run."""
    from tests.support.configs import mlp_config, write_config
    from tests.support.processes import Processes

    folder = tmp_path_factory.mktemp("job")
    config = write_config(folder, {**mlp_config(folder), "checkpoint": {"every_steps": 5}})
    with Processes() as processes:
        err = processes.train(config, fresh=True).ends(0).err
    return SimpleNamespace(config=config, baseline=folder / "run", err=err)


@pytest.fixture
def train(job, processes, run_dir):
    def start(*overrides, **options):
        return processes.train(job.config, f"run_dir={run_dir}", *overrides, **options)

    return start
