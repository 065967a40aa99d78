"""A relaunch from a bucket: its compilation cache, and the lease of a killed holder."""

import signal
import time

import pytest

from jaxresume.storage import program_cache
from jaxresume.storage.program_cache import ProgramCache
from jaxresume.storage.store import Limits
from tests.bucket.test_lease import HOLD
from tests.run.test_cache_in_a_run import cache_at, launch
from tests.support.bucket import also_on_s3_in_full, inside

pytestmark = also_on_s3_in_full

CACHE = "run/compilation-cache"


@pytest.mark.full
@pytest.mark.process
def test_a_new_machine_compiles_nothing(job, bucket, processes, tmp_path):
    def life(steps):
        env = bucket.options["env"] | {
            "JAX_COMPILATION_CACHE_DIR": f"{bucket.url}/{CACHE}",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": None,
            "XDG_CACHE_HOME": str(tmp_path / "home"),
        }
        before = len(bucket.requests())
        overrides = (
            "optimizer.decay_steps=9",
            "optimizer.schedule=constant",
            f"train.steps={steps}",
        )
        options = {**bucket.options, "env": env}
        err = (
            processes.train(job.config, f"run_dir={bucket.url}/run", *overrides, **options)
            .ends(0)
            .err
        )
        assert "warning" not in err.lower()
        return [x for x in bucket.requests()[before:] if x.startswith(f"write {CACHE}/jit")]

    assert life(2)
    assert not life(4)
    assert not (tmp_path / "home/jaxresume/xla").exists()


@pytest.mark.full
@pytest.mark.parametrize(("verb", "said_of_it"), [("read", "be read"), ("write", "be written")])
@inside
def test_a_cache_that_fails_costs_one_warning(
    bucket, monkeypatch, said, tmp_path, verb, said_of_it
):
    monkeypatch.setattr(program_cache, "_IMPATIENT", Limits(retry_timeout=0))
    bucket.fault(f"^{verb} {CACHE}", 503)
    with cache_at(f"{bucket.url}/{CACHE}"):
        assert launch(tmp_path / "run", 2) == 4
    (warning,) = [message for message in said if "compilation cache" in message]
    assert f"cannot {said_of_it}" in warning
    assert len(bucket.struck()) == 1


@pytest.mark.full
@inside
def test_the_oldest_entries_make_room(bucket, monkeypatch):
    monkeypatch.setattr(program_cache, "_LIMIT_IN_A_RUN", 350)
    bucket.put("run/run.json", b"{}")
    for key in "cba":
        time.sleep(1.1 * (key == "a"))  # S3 gives whole seconds.
        bucket.put(f"{CACHE}/{key}-cache", bytes(100))
    cache = ProgramCache(f"{bucket.url}/{CACHE}", None)
    assert cache.get("c") == bytes(100)
    cache.put("d", bytes(100))
    assert sorted(bucket.objects(f"{CACHE}/")) == ["a-cache", "c-cache", "d-cache"]


@pytest.mark.process
def test_a_killed_holder_on_this_machine_is_not_waited_for(bucket, processes, tmp_path):
    def start():
        program = HOLD.replace("= 1.0", "= 3600.0")
        process = processes.python(
            "-c", program, f"{bucket.url}/run", tmp_path / "end", **bucket.options
        )
        return process.until(lambda: process.out)

    start().send(signal.SIGKILL)
    assert bucket.objects("run/lease.json")
    second = start()
    (tmp_path / "end").touch()
    assert (second.ends(0).err, bucket.objects()) == ("", {})
