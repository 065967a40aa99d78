import shutil

import pytest

from tests.support.loops import loop
from tests.tools.studies import make_study


@pytest.fixture(scope="session")
def _eventful(tmp_path_factory):
    run = tmp_path_factory.mktemp("eventful") / "run"
    loop(run, crash_at=6, evaluate=lambda _: {"loss": 0.5})
    (run / "attempts/1/end.json").unlink()
    loop(run, stop_at=7, evaluate=lambda _: {"loss": 0.5})
    loop(run, evaluate=lambda _: {"loss": 0.5})
    return run


@pytest.fixture
def eventful(_eventful, run_dir):
    """Killed after step 5 with step 3 saved; preempted after step 7; finished at step 9."""
    return shutil.copytree(_eventful, run_dir)


@pytest.fixture(scope="session")
def _study(tmp_path_factory):
    return make_study(tmp_path_factory.mktemp("study"))


@pytest.fixture
def study(_study, tmp_path):
    """The runs base, fork, early, killed, diverged and no-step."""
    copy = shutil.copytree(_study, tmp_path / "study")
    about = copy / "fork/run.json"
    about.write_text(about.read_text().replace(str(_study), str(copy)))
    return copy
