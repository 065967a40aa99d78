"""The compilation cache holds code, so nothing in it is used unchecked."""

import jax
import numpy as np
import pytest
from jax._src import compilation_cache, compiler

from jaxresume.config.load import load
from jaxresume.run.resume.compiled import checked_cache
from jaxresume.training import hardware
from tests.support import hosts
from tests.support.configs import mlp_config
from tests.support.runs import flip_a_bit


@pytest.fixture
def cache(tmp_path):
    wanted = {
        "jax_compilation_cache_dir": str(tmp_path / "cache"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in wanted}
    for name, value in wanted.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
    yield tmp_path / "cache"
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.fixture
def same_keys():
    """In JAX 0.10 this option is part of an entry's key, and `checked_cache` turns it off."""
    name = "jax_persistent_cache_enable_xla_caches"
    before = jax.config.values[name]
    jax.config.update(name, "none")
    yield
    jax.config.update(name, before)


def compute():
    """A new function each time, so only the persistent cache can know it. Says if that did."""
    events = []

    def triple(x):
        return 3 * x

    def note(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(note)
    assert np.asarray(jax.jit(triple)(np.arange(3))).tolist() == [0, 3, 6]
    jax.monitoring.unregister_event_listener(note)
    return "/jax/compilation_cache/cache_hits" in events


@pytest.mark.filterwarnings("error")
def test_any_flipped_bit_has_the_entry_compiled_again(cache):
    with checked_cache():
        assert not compute()
        (entry,) = cache.glob("jit_triple*")
        for at in (0, *np.random.default_rng(0).random(8), 0.9999):
            assert compute()
            flip_a_bit(entry, at)
            assert not compute()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("zstandard", [compilation_cache.zstandard, None])
@pytest.mark.usefixtures("same_keys")
def test_stock_jax_reads_our_entries_and_we_do_not_trust_its_own(cache, monkeypatch, zstandard):
    monkeypatch.setattr(compilation_cache, "zstandard", zstandard)
    assert [compute(), compute()] == [False, True]
    with checked_cache():
        assert [compute(), compute()] == [False, True]
    assert compute()


def test_no_timed_autotuning_is_looked_up_or_shared_out(cache, tmp_path):
    def autotuning_cache():
        options = compiler.get_compile_options(1, 1)
        return options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir

    assert autotuning_cache()
    with checked_cache():
        assert not autotuning_cache()
    options = hardware.compiler_options(load(mlp_config(tmp_path)), "gpu")
    assert options["xla_gpu_shard_autotuning"] is False
    jax.jit(abs, compiler_options=options)(1)  # XLA refuses an option that it does not know.


@pytest.mark.process
def test_hosts_tell_a_shared_cache_from_one_each(processes, loopback_only, tmp_path):
    started = hosts.start_script(processes, loopback_only, 2, "tests.support.caches", tmp_path)
    assert [host.out.split()[-3:] for host in started.ends(0)] == [["True", "False", "False"]] * 2
    assert not any(tmp_path.rglob("*probe*"))


@pytest.mark.usefixtures("same_keys")
def test_entries_of_an_earlier_release_get_one_line_and_are_not_called_damaged(cache, caplog):
    def compile_two():
        compute()
        jax.jit(lambda x: x + 1)(np.arange(3))

    caplog.set_level("INFO", "jaxresume")
    compile_two()
    for _ in range(2):
        with checked_cache():
            compile_two()
    (line,) = caplog.messages
    assert "without a checksum" in line
    flip_a_bit(next(cache.glob("jit_triple*")), 0.5)
    with checked_cache():
        compute()
    assert caplog.messages[1].endswith("is damaged")
