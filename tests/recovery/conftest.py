from types import SimpleNamespace

import pytest

from tests.support.configs import mlp_config, write_config
from tests.support.processes import Processes


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """A config that saves at steps 5, 7, 10, 14, 15, 20 and 21, and its uninterrupted run."""
    folder = tmp_path_factory.mktemp("job")
    config = write_config(folder, {**mlp_config(folder), "checkpoint": {"every_steps": 5}})
    with Processes() as processes:
        err = processes.train(config).ends(0).err
    return SimpleNamespace(config=config, baseline=folder / "run", err=err)


@pytest.fixture
def train(job, processes, run_dir):
    def start(*overrides, **options):
        return processes.train(job.config, f"run_dir={run_dir}", *overrides, **options)

    return start
