import pytest

from tests.support import hosts


@pytest.fixture
def start(job, processes, loopback_only, run_dir):
    def start(count, *overrides, **options):
        overrides = (f"run_dir={run_dir}", *overrides)
        return hosts.start(processes, loopback_only, count, job.config, *overrides, **options)

    return start
